"""cuBLASLt: a matrix product with its bias, residual and activation in one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Access, Argument, Operation, operation
from hybrid.providers import checks
from hybrid.providers.bindings import BF16, E4M3, E5M2, F16, F32, F64, computed_in
from hybrid.providers.cublaslt.provider import CublasLt

__all__ = ["CublasLt", "matmul"]

_FLOAT8 = E4M3, E5M2
_RESULTS = {F32: (F32,), F64: (F64,), F16: (F16, F32), BF16: (BF16, F32), **dict.fromkeys(_FLOAT8, (BF16, F16, F32))}


@operation
def matmul(
    a: Any,
    b: Any,
    out: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    tf32: bool = False,
) -> Operation:
    """`out = activation(scale_a * scale_b * (a @ b) + bias + residual)`. Leading axes are a batch, and broadcast.

    `bias` has one entry for each column of `out`. `residual` broadcasts to `out`, and may be `out`.
    `activation` is "relu" or "gelu_tanh". The scales are for float8 operands: numbers, or
    `hy.Param`s or one-element arrays that are read on the device.
    """
    a, b, out = checks.arrays(a=a, b=b, out=out)
    checks.product_shapes(a, b, out)
    checks.fixed(activation=activation, tf32=tf32)
    checks.dtype_in("a", a, _RESULTS, "Cast it first; complex and int8 go through cublas.gemm")
    checks.dtype_in("b", b, {E4M3: _FLOAT8, E5M2: (E4M3,)}.get(a.dtype, (a.dtype,)))
    checks.dtype_in("out", out, _RESULTS[a.dtype], "Cast the result afterwards, in a kernel")
    if tf32:
        checks.dtype_in("a", a, [F32], "Leave out tf32=True")
    if not (activation is None or (isinstance(activation, str) and activation in ("relu", "gelu_tanh"))):
        raise hy.GraphError(
            f"activation is 'relu', 'gelu_tanh' or None, not {activation!r}. Apply any other in a kernel"
        )
    arguments = {"a": Argument(a), "b": Argument(b), "out": Argument(out, Access.WRITE)}
    for name, addend in {"bias": bias, "residual": residual}.items():
        if addend is not None:
            (view,) = checks.arrays(**{name: addend})
            checks.dtype_in(name, view, (out.dtype, F32, F16, BF16, F64))
            fits = view.ndim <= out.ndim and all(
                n in (1, m) for n, m in zip(view.shape[::-1], out.shape[::-1], strict=False)
            )
            if name == "bias":
                checks.shape_is(name, view, out.shape[-1:], "one entry for each column of out")
            elif not fits:
                checks.shape_is(name, view, out.shape, "as out has, or one that broadcasts to it")
            arguments[name] = Argument(view)
    scales = {name: scale for name, scale in {"scale_a": scale_a, "scale_b": scale_b}.items() if scale is not None}
    if scales:
        checks.dtype_in("a", a, _FLOAT8, "Scales are for float8; cublas.gemm has alpha")
    on_device, numbers = checks.factors(F32, **scales)
    alpha, beta = map(computed_in(a.dtype).type, (np.prod(list(numbers.values())), residual is not None))
    options = {"activation": activation, "alpha": alpha, "beta": beta, "tf32": bool(tf32)}
    rows = checks.product_rows(arguments)
    return Operation(CublasLt.id, "matmul", arguments | on_device, options, empty=not out.size, rows=rows)
