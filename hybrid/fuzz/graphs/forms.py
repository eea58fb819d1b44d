"""The tasks that a random graph may have, and the operands that each takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.fuzz.graphs.kernels import ACTIVATIONS

INTEGERS = "int32", "int64", "uint8", "int16"
FLOATS = "float32", "float64"
COMPLEX = "complex64", "complex128"
INEXACT = (*FLOATS, "float16")
REAL = (*INTEGERS, *INEXACT)
_ALL = (*REAL, *COMPLEX)
_BLAS = (*FLOATS, *COMPLEX)
_CUDNN = "float32", "float16"


@dataclass(frozen=True)
class Form:
    function: str
    operands: str
    """A word for each, the output last.

    `x` is the first input's shape, `m` and `n` its outer extents and `c` its second, `k` another, and a digit itself.
    `h` is `x` with half of the last extent, `l` with `k` for it, `o` with `k` channels, `s` with another number of
    rows and `p` with a border. A `#` marks integer keys, `$` a scalar, `!` a count and `%` a sparse matrix. `@` marks
    the first input where it does not come first.
    """
    dtypes: Sequence[str] = _ALL
    rank: int = 0
    weight: int = 2
    empty: bool = True
    """It takes empty arrays."""


KERNELS = (
    Form("fill", "$ x", weight=1),
    Form("copy", "x x", weight=5),
    Form("add", "x x x", weight=7),
    Form("multiply", "x x x"),
    Form("affine", "x $ x", weight=7),
    Form("relu", "x x", REAL, weight=3),
    Form("scale", "x $ x", weight=3),
    Form("rectify", "x x", INEXACT, weight=1),
    Form("maximum", "x x", REAL, weight=1),
    Form("clamp", "x", REAL),
    Form("squash", "x x", INEXACT, weight=1),
    Form("gelu", "x x", INEXACT, weight=1),
    Form("silu", "x x", INEXACT, weight=1),
    Form("sigmoid", "x x", INEXACT, weight=1),
    Form("real", "x x", COMPLEX, weight=12),
    Form("split", "x x x x"),
    Form("accumulate", "x x", weight=4),
    Form("masked", "x #x x"),
    Form("subtract_first", "x 1 x"),
    Form("add_first", "x 1 x"),
    Form("unless", "x #1 x", weight=1),
    Form("twice", "x x", weight=1),
    Form("leading", "x ! x", rank=2),
    Form("number", "x x", rank=2),
    Form("bump", "n x", rank=2),
    Form("add_channels", "x c x", rank=4),
    Form("centre_columns", "x x", rank=2),
    Form("centre_all", "x x", weight=1),
    Form("row_prefix", "x x", rank=2),
    Form("mirror_rows", "x x", rank=2, empty=False),
    Form("inner", "x x 1"),
    Form("combine", "x 1 1", rank=1, weight=4, empty=False),
    Form("poke", "x km", rank=1, empty=False),
    Form("shift", "x x", rank=2),
    Form("pad", "x p", rank=2, empty=False),
    Form("tile", "x l", rank=2, empty=False),
    Form("head", "x x", rank=2),
    Form("add_row", "x n x", rank=2, weight=3),
    Form("scale_rows", "x m x", rank=2),
    Form("centre", "x x", rank=2, weight=3),
    Form("normalize", "x x", FLOATS, 2, 3),
    Form("softmax", "x x", FLOATS, 2),
    Form("row_sum", "x m", rank=2, weight=3),
    Form("row_max", "x m", REAL, 2),
    Form("column_sum", "x n", rank=2),
    Form("total", "x 1"),
    Form("add_total", "x 1", weight=1),
    Form("transpose", "x nm", rank=2),
    Form("stencil", "x x", rank=2, empty=False),
    Form("outer", "x k mk", rank=1, weight=5),
    Form("reverse", "x x", rank=1),
    Form("prefix", "x x", rank=1),
    Form("gather", "x #k k", rank=1, empty=False),
    Form("scatter", "x #x k", rank=1, empty=False),
)
LIBRARIES = (
    Form("cublas.gemm", "x nk mk", (*_BLAS, "float16"), 2, 6),
    Form("cublas.gemv", "x n m", _BLAS, 2, 3),
    Form("cublas.dot", "x x 1", _BLAS, 1, 3),
    Form("cublas.nrm2", "x 1", FLOATS, weight=1),
    Form("cublas.axpy", "$ @ x", _BLAS, weight=3),
    Form("cublas.scal", "$ x", _BLAS),
    Form("cublaslt.matmul", "x nk mk", (*FLOATS, "float16"), 2, 4),
    Form("cufft.fft", "x x", _BLAS, weight=1, empty=False),
    Form("cufft.fft", "x l", _BLAS, weight=1, empty=False),
    Form("cufft.ifft", "x l", COMPLEX, empty=False),
    Form("cufft.ifft", "x x", COMPLEX, empty=False),
    Form("cufft.rfft", "x h", FLOATS, empty=False),
    Form("cufft.irfft", "x x", COMPLEX, weight=4, empty=False),
    Form("cusparse.spmv", "%km @ k", _BLAS, 1, 4, empty=False),
    Form("cusparse.spmm", "%km @ kn", _BLAS, 2, empty=False),
    Form("cudnn.conv2d", "x kc33 o", _CUDNN, 4, 6, empty=False),
    Form("cudnn.conv2d", "x kc11 o", _CUDNN, 4, 4, empty=False),
    Form("cudnn.max_pool2d", "x x", _CUDNN, 4, 1, empty=False),
    Form("cudnn.avg_pool2d", "x x", _CUDNN, 4, 1, empty=False),
    Form("cudnn.sdpa", "x s s x", ("float16",), 4, 1, empty=False),
    Form("cudnn.relu", "x x", _CUDNN, weight=1),
    Form("cudnn.sigmoid", "x x", _CUDNN, weight=1),
    Form("cudnn.layer_norm", "x x", ("float32",), 2, 1, empty=False),
    Form("cudnn.softmax", "x x", ("float32",), 2, empty=False),
    Form("cudnn.rms_norm", "x x", ("float32",), 2, 1, empty=False),
)

TAILS = {"add": 5, "accumulate": 2, "add_row": 6, "bump": 3, "add_channels": 9, "scale": 3, "copy": 1, "clamp": 2}
TAILS |= {"scale_rows": 1, "masked": 1, "add_first": 1, **dict.fromkeys(sorted(ACTIVATIONS), 1), "relu": 3}
"""What may follow a library task as its epilogue, or nearly, and how often."""
_ADDENDS = {"add": 2, "add_row": 3, "bump": 1, "add_channels": 6}
_FUNCTIONS = {**dict.fromkeys(sorted(ACTIVATIONS), 1), "relu": 3, "maximum": 2, "gelu": 2, "clamp": 1}
EPILOGUE = ({"scale": 1}, 0.35), (_ADDENDS, 0.7), (_ADDENDS, 0.2), (_FUNCTIONS, 0.8), ({"copy": 1}, 0.1)
"""The stages of one that a library is likely to take, and the odds of each."""
PRODUCERS = {"add_row": 3, "scale_rows": 2, "number": 2, "transpose": 2, "outer": 1, "affine": 1, "add": 1, "relu": 1}
MOVES = {"pad": 3, "tile": 3, "reverse": 2, "gather": 3, "shift": 2, "transpose": 1, "outer": 1, "stencil": 1}
"""They read an element in another iteration than its own, so its producer may be inlined."""
PRODUCTS = {"multiply": 3, "scale": 1, "scale_rows": 1, "copy": 1}
SUMS = {"add": 3, "accumulate": 1, "add_row": 1, "split": 1, "copy": 1}
"""One after the other, they show a value that is not rounded on its way."""
WAYS = {f"cublas.{name}": 1 for name in ("dot", "nrm2", "axpy", "scal")} | {"cusparse.spmv": 3, "cudnn.softmax": 2}
WAYS |= {"cudnn.max_pool2d": 2, "cudnn.avg_pool2d": 2, "cudnn.layer_norm": 1, "cudnn.rms_norm": 1, "cudnn.sigmoid": 1}
WAYS |= {"cudnn.sdpa": 1}
"""The library tasks, besides products, that have other ways to run."""
BY_ROWS = {*TAILS, "multiply", "affine", "split", "number", "centre", "normalize", "softmax", "row_prefix"}
BY_ROWS |= {"mirror_rows", "shift", "cublas.gemm", "cublaslt.matmul"}
"""Their rows are independent, and as many in the output as in the input."""
