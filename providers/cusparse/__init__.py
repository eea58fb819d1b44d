"""cuSPARSE: products of a sparse matrix with a dense vector or matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Access, Argument, Operation, as_view, operation
from hybrid.providers import checks
from hybrid.providers.bindings import C64, C128, F32, F64, DType
from hybrid.providers.cusparse.csr import Csr
from hybrid.providers.cusparse.provider import Cusparse
from hybrid.providers.cusparse.sources import shape_of, source_of

__all__ = ["Csr", "Cusparse", "spmm", "spmv"]


@operation
def spmv(a: Any, x: Any, out: Any, *, alpha: Any = 1, beta: Any = 0, transpose: bool = False) -> Operation:
    """`out = alpha * (a @ x) + beta * out`, for a SciPy sparse matrix or a `Csr`, and two vectors.

    `transpose=True` multiplies by the transpose, and follows later changes to `a`, which SciPy's `a.T` may not.
    """
    return _product("spmv", a, "x", x, out, alpha, beta, transpose)


@operation
def spmm(a: Any, b: Any, out: Any, *, alpha: Any = 1, beta: Any = 0, transpose: bool = False) -> Operation:
    """`out = alpha * (a @ b) + beta * out`, for a SciPy sparse matrix or a `Csr`, and two dense matrices.

    `transpose=True` multiplies by the transpose, and follows later changes to `a`, which SciPy's `a.T` may not.
    """
    return _product("spmm", a, "b", b, out, alpha, beta, transpose)


def _product(
    function: str, a: Any, name: str, dense: Any, out: Any, alpha: Any, beta: Any, transpose: bool
) -> Operation:
    checks.fixed(transpose=transpose)
    if not isinstance(transpose, (bool, np.bool_)):
        raise hy.GraphError(f"transpose is True or False, not {transpose!r}")
    rows, columns = shape = shape_of(a)[:: -1 if transpose else 1]
    dense, out = checks.arrays(**{name: dense, "out": out})
    if dense.ndim != (1 if function == "spmv" else 2):
        raise hy.GraphError(f"{name} has shape {dense.shape}, but spmv takes a vector, and spmm a matrix")
    width = dense.shape[1:]
    why = f"a's transpose has shape {shape}" if transpose else f"a has shape {shape}. For a.T, pass transpose=True"
    checks.shape_is(name, dense, (columns, *width), f"since {why}")
    checks.shape_is("out", out, (rows, *width), f"the product of {shape} and {dense.shape}")
    checks.dtype_in("out", out, (F32, F64, C64, C128), "Cast the result afterwards, in a kernel")
    on_device, numbers = checks.factors(out.dtype, alpha=alpha, beta=beta)
    source = source_of(a)
    _check_converts("a", source.data.dtype, out.dtype)
    _check_converts(name, dense.dtype, out.dtype)
    structure = source.pattern.structure.transposed if transpose else source.pattern.structure
    # With a vector, the library's atomic product by columns beats putting the values in order first.
    structure = structure if function == "spmv" else structure.by_rows
    access = Access.WRITE_MAY_READ if "beta" in on_device else Access.READ_WRITE if numbers["beta"] else Access.WRITE
    arguments = {"data": Argument(source.data), name: Argument(dense), "out": Argument(out, access)}
    arguments |= checks.on_one_side(on_device, numbers)
    arguments |= {key: Argument(as_view(indices), constant=True) for key, indices in structure.arrays.items()}
    # The pattern is shared with later tasks for as long as an operation holds it.
    options = {**numbers, "by_columns": structure.by_columns, "pattern": source.pattern, "transpose": bool(transpose)}
    return Operation(Cusparse.id, function, arguments, options, empty=not out.size, refresh=source.refresh)


def _check_converts(name: str, dtype: DType, result: DType) -> None:
    if dtype.kind not in "biu" and not np.can_cast(dtype, result):
        raise hy.GraphError(
            f"{name} is {dtype}, which does not fit in out's {result}. "
            f"Make out {np.result_type(dtype, result)}, or convert {name} first"
        )
