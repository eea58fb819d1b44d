"""CUTLASS: a matrix product with any function applied to each element before it is stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hybrid as hy
from hybrid.provider import Access, Argument, Operation, operation
from hybrid.providers import checks
from hybrid.providers.activations import BY_NAME
from hybrid.providers.bindings import BF16, F16, F32, F64
from hybrid.providers.cutlass.provider import Cutlass

__all__ = ["Cutlass", "gemm"]

_RESULTS = {F32: (F32,), F16: (F16, F32), BF16: (BF16, F32)}
_LONGEST = 2**31 - 1024
"""The kernels count in 32 bits, and run on to the end of the last tile."""


@operation
def gemm(
    a: Any,
    b: Any,
    out: Any,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    bias: Any = None,
    epilogue: str | Callable[[Any], Any] | None = None,
) -> Operation:
    """`out = epilogue(alpha * (a @ b) + beta * out + bias)`. Leading axes are a batch, and broadcast.

    `bias` has one entry for each column of `out`. `epilogue` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid",
    "tanh" or "hardswish", or a Python function of one float32, in the language of kernels.
    """
    a, b, out = checks.arrays(a=a, b=b, out=out)
    checks.product_shapes(a, b, out)
    checks.fixed(epilogue=epilogue)
    checks.dtype_in("a", a, _RESULTS, "Cast it first; float64, complex and int8 go through cublas.gemm")
    checks.dtype_in("b", b, [a.dtype])
    checks.dtype_in("out", out, _RESULTS[a.dtype], "Cast the result afterwards, in a kernel")
    if out.size and max(out.size // out.shape[-1], *b.shape[-2:]) > _LONGEST:
        raise hy.GraphError(
            f"CUTLASS takes at most {_LONGEST:,} rows (over the whole batch), columns or terms, and this is the "
            f"product of {a.shape} and {b.shape}. Split it into several tasks"
        )
    function = BY_NAME.get(epilogue, epilogue) if isinstance(epilogue, str) else epilogue
    if function is not None and not callable(function):
        raise hy.GraphError(
            f"epilogue is one of {', '.join(map(repr, BY_NAME))}, or a Python function of one value, not {epilogue!r}"
        )
    on_device, numbers = checks.factors(F32, alpha=alpha, beta=beta)
    access = Access.WRITE_MAY_READ if "beta" in on_device else Access.READ_WRITE if numbers["beta"] else Access.WRITE
    arguments = {"a": Argument(a), "b": Argument(b), "out": Argument(out, access)} | on_device
    if bias is not None:
        (bias,) = checks.arrays(bias=bias)
        checks.dtype_in("bias", bias, (F32, F16, BF16, F64))
        checks.shape_is("bias", bias, out.shape[-1:], "one entry for each column of out")
        arguments["bias"] = Argument(bias)
    options = numbers | {"epilogue": function}
    return Operation(Cutlass.id, "gemm", arguments, options, empty=not out.size, rows=checks.product_rows(arguments))
