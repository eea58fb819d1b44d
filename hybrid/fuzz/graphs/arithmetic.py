"""What one task computes in plain Python and NumPy, and how far from that a device may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid.fuzz.graphs.kernels import ELEMENTWISE


class Unspecified(Exception):
    """The manual does not say what happens from here on."""


def _product(a: Any, b: Any, out: Any, alpha: Any = 1, beta: Any = 0) -> Any:
    return alpha * (a @ b) + (beta * out if beta else 0)


def _matmul(a: Any, b: Any, out: Any, bias: Any = 0, residual: Any = 0, activation: str | None = None) -> Any:
    return np.maximum(a @ b + bias + residual, 0 if activation else -np.inf)


def _softmax(x: Any, out: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _layer_norm(x: Any, out: Any, eps: float) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def _windows(x: Any, size: Sequence[int], padding: int, fill: float) -> Any:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, tuple(size), (2, 3))


def _conv2d(x: Any, w: Any, out: Any, padding: int, bias: Any = None, activation: str | None = None) -> Any:
    total = np.einsum("nchwij,kcij->nkhw", _windows(x, w.shape[2:], padding, 0), w)
    return np.maximum(total + (0 if bias is None else bias[:, None, None]), 0 if activation else -np.inf)


def _sdpa(q: Any, k: Any, v: Any, out: Any, causal: bool = False, kv_lengths: Any = None) -> Any:
    queries, keys = np.indices((q.shape[2], k.shape[2]))
    seen = ((keys <= queries) | (not causal)) & (True if kv_lengths is None else keys < kv_lengths.reshape(-1, 1, 1, 1))
    scores = np.where(seen, q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3]), -np.inf)
    return np.nan_to_num(_softmax(scores, None)) @ v


LIBRARY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["gemm", "gemv", "spmv", "spmm"], _product),
    "dot": lambda x, y, out: x @ y,
    "nrm2": lambda x, out: np.linalg.norm(x),
    "axpy": lambda alpha, x, y: y + alpha * x,
    "scal": lambda alpha, x: alpha * x,
    "matmul": _matmul,
    "fft": lambda x, out: np.fft.fft(x, out.shape[-1]),
    "ifft": lambda x, out: np.fft.ifft(x, out.shape[-1]),
    "rfft": lambda x, out: np.fft.rfft(x),
    "irfft": lambda x, out: np.fft.irfft(x, out.shape[-1]),
    "relu": lambda x, out: np.maximum(x, 0),
    "sigmoid": lambda x, out: 1 / (1 + np.exp(-x)),
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "conv2d": _conv2d,
    "sdpa": _sdpa,
    "max_pool2d": lambda x, out, window, stride, padding: _windows(x, (window,) * 2, padding, -np.inf).max((4, 5)),
    "avg_pool2d": lambda x, out, window, stride, padding: _windows(x, (window,) * 2, padding, 0).mean((4, 5)),
    "rms_norm": lambda x, out, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps),
}
"""Each gives the new value of its last positional argument."""

_MOVES = {"fill", "copy", "relu", "rectify", "maximum", "clamp", "masked", "head", "row_max", "transpose", "reverse"}
_MOVES |= {"gather", "mirror_rows", "poke", "shift", "pad", "tile", "max_pool2d"}
ABSORBING = {"gemm", "gemv", "matmul", "conv2d"}
"""They may take the tasks that follow as an epilogue, and skip their roundings."""
_PRODUCTS = {"multiply", "scale", "affine", "scale_rows", "outer", "inner", "dot", "spmv", "spmm", "axpy", "scal"}
_PRODUCTS |= ABSORBING
_SPREADING = {"softmax", "nrm2", "fft", "ifft", "rfft", "irfft", "rms_norm", "layer_norm", "avg_pool2d", "sdpa"}
_ROUNDED = {"squash", "gelu", "silu", "sigmoid", "normalize", *_SPREADING}
_SINGLE = {"add", "multiply", "scale", "split", "accumulate", "add_row", "bump", "add_channels", "scale_rows", "outer"}
_SINGLE |= {"subtract_first", "add_first", "combine", "stencil", "number", "leading", "unless"}
"""Each element takes one operation, which IEEE 754 rounds in one way."""
_POINTWISE = ELEMENTWISE | _SINGLE | {"twice", "axpy", "scal"}
_KEYED = {"masked", "gather", "scatter", "leading", "unless"}
"""Only their first input holds values."""


def _largest(x: Any) -> float:
    sizes = np.abs(np.asarray(x, np.complex128))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _require_settled(name: str, values: Sequence[Any], exact: bool) -> None:
    """NaN and the infinities go the same way through real sums and products in any order, and through little else."""
    if all(np.isfinite(x).all() for x in values) or name in _MOVES:
        return
    skips = name in ("spmv", "spmm") or (name in _PRODUCTS and any(x.size == 1 and x.item() == 0 for x in values))
    padded = name == "conv2d" and not np.isfinite(values[1]).all()
    if name in _SPREADING or skips or padded or any(x.dtype.kind == "c" for x in values):
        raise Unspecified("libraries differ on where NaN goes")
    if name in _PRODUCTS and not exact:
        raise Unspecified("an infinity may meet a value that is nearly zero")


def rounding(name: str, inputs: Sequence[Any], old: Sequence[Any], out: Any, exact: bool, absorbs: bool) -> float:
    """A generous size for one rounding error of this task, or 0 if every way of computing it gives the same result.

    Two departures make ways differ: multiply-add may fuse, and sums may reassociate. Neither shows on small integers.
    `exact` says that the inputs are, and `absorbs` that the plan has a library task that takes epilogues.
    """
    if out.dtype.kind in "iu":
        return 0
    inputs = [np.asarray(x) for x in inputs[: 1 if name in _KEYED else None]]
    _require_settled(name, [*inputs, *old], exact)
    floats = [np.finfo(x.dtype) for x in (out, *inputs) if x.dtype.kind in "fc"]
    limits, sizes = max(floats, key=lambda each: float(each.eps)), [max(_largest(x), 1) for x in inputs]
    whole_array = out.size == 1 or name == "centre_all"
    terms = max([1, *(x.size if whole_array else max(x.shape, default=1) for x in inputs)])
    terms = 1 if name in _POINTWISE or name in _MOVES else inputs[1][0].size if name == "conv2d" else terms
    size, before = math.prod(sizes) if name in _PRODUCTS else sum(sizes), 3 * sum(map(_largest, old))
    bound = 2 * terms * size + before + 1
    if not bound < min(float(limits.max) / 2, 1e12):
        raise Unspecified("the values are near overflow")
    whole = all(np.array_equal(x, np.round(x), equal_nan=True) for x in (*inputs, *old))
    small = whole and bound < 2 / float(limits.eps) and name not in _ROUNDED
    if exact and (name in _MOVES or small or (name in _SINGLE and out.dtype.kind == "f" and not absorbs)):
        return 0
    return float(limits.eps) * (math.sqrt(terms) * size + before)
