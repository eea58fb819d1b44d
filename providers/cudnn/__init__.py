"""cuDNN: attention, convolution, pooling, softmax, activations and norms. Each means what PyTorch's function means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Access, Argument, Operation, View, is_array, operation
from hybrid.providers import checks
from hybrid.providers.bindings import BF16, F16, F32, F64
from hybrid.providers.cudnn.provider import Cudnn
from hybrid.providers.cudnn.reference import ACTIVATIONS
from hybrid.providers.cudnn.windows import Window, integers

__all__ = [
    "Cudnn",
    "avg_pool2d",
    "conv2d",
    "layer_norm",
    "max_pool2d",
    "relu",
    "rms_norm",
    "sdpa",
    "sigmoid",
    "softmax",
    "tanh",
]

_FLOATS = F32, F16, BF16
_MOST_ELEMENTS = 1 << 40
"""More than any device holds. Large arrays are cut into many calls, so finding that out later would take minutes."""
_Pair = int | Sequence[int]


@operation
def sdpa(
    q: Any, k: Any, v: Any, out: Any, *, causal: bool | str = False, scale: Any = None, kv_lengths: Any = None
) -> Operation:
    """`out = softmax(scale * q @ k.T) @ v` over arrays of shape (batch, heads, positions, head size).

    `k` and `v` may have fewer heads than `q`: each then serves a run of query heads. With `causal=True` query `i` sees
    keys `0..i`; with `"bottom_right"` the last query sees the last key. `kv_lengths` holds the number of keys in use
    for each batch entry, and is read on the device, as `scale` is if it is a `hy.Param` or a one-element array.
    A query that sees no key gives zeros. cuDNN fuses no float32 attention, so that runs as a plain kernel.
    """
    q, k, v, out = _arrays(q=q, k=k, v=v, out=out)
    checks.fixed(causal=causal)
    checks.dtype_in("q", q, _FLOATS, "Cast it, or use cublas.gemm and softmax")
    for name, view in {"q": q, "k": k, "v": v, "out": out}.items():
        checks.rank_is(name, view, 4)
        checks.dtype_in(name, view, (q.dtype,))
    batch, heads, _, size = q.shape
    checks.shape_is("k", k, (batch, *k.shape[1:3], size), "with q's batch and head size")
    checks.shape_is("v", v, (*k.shape[:3], v.shape[3]), "with k's batch, heads and positions")
    checks.shape_is("out", out, (*q.shape[:3], v.shape[3]), "which is q's with v's head size")
    if heads and (not k.shape[1] or heads % k.shape[1]):
        raise hy.GraphError(
            f"q has {heads} heads, which is no multiple of k's {k.shape[1]}. The axes are (batch, heads, positions, "
            "head size): for another order, pass a transposed view"
        )
    if max(size, v.shape[3]) > 256:
        raise hy.GraphError(
            f"the head size is {max(size, v.shape[3])}, and cuDNN takes at most 256. Use cublas.gemm and softmax"
        )
    if isinstance(causal, (bool, np.bool_)):
        causal = bool(causal)
    elif not (isinstance(causal, str) and causal == "bottom_right"):
        raise hy.GraphError(f"causal is False, True or 'bottom_right', not {causal!r}")
    inputs = {"q": q, "k": k, "v": v}
    if kv_lengths is not None:
        (lengths,) = checks.arrays(kv_lengths=kv_lengths)
        if lengths.dtype.kind not in "iu":
            raise hy.GraphError(f"kv_lengths is {lengths.dtype}, but must hold integers. Cast it first")
        checks.shape_is("kv_lengths", lengths, (batch,), "one length for each batch entry")
        inputs["kv_lengths"] = lengths
    on_device, number = _real("scale", 1 / math.sqrt(max(size, 1)) if scale is None else scale)
    made = _operation("sdpa", inputs | on_device, out, rows=(*inputs, "out"), causal=causal, **number)
    full = {} if kv_lengths is None else {"kv_lengths": Argument(inputs["kv_lengths"], typical=k.shape[2])}
    return replace(made, arguments={**made.arguments, **full})


@operation
def conv2d(
    x: Any,
    w: Any,
    out: Any,
    *,
    bias: Any = None,
    stride: _Pair = 1,
    padding: _Pair | str = 0,
    dilation: _Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: Any = None,
    tf32: bool = False,
) -> Operation:
    """`out = activation(conv2d(x, w) + bias + residual)`. Shapes are NCHW, in any memory order.

    `w` has shape (output channels, input channels / groups, height, width). `padding` may be "same" or "valid".
    `residual` broadcasts to `out`, and may be `out`. `activation` is "relu", "sigmoid", "tanh", "silu", "gelu" or
    "gelu_tanh".
    """
    x, w, out = _arrays(x=x, w=w, out=out)
    checks.fixed(stride=stride, padding=padding, dilation=dilation, groups=groups, activation=activation, tf32=tf32)
    _images(x, out)
    checks.rank_is("w", w, 4)
    checks.dtype_in("w", w, (x.dtype,))
    if tf32:
        checks.dtype_in("x", x, [F32], "Leave out tf32=True")
    (groups,) = integers("groups", groups, 1, least=1)
    if w.shape[0] % groups or x.shape[-3] != w.shape[1] * groups:
        raise hy.GraphError(
            f"x has shape {x.shape} and w has shape {w.shape}, which do not make {groups} group(s). w's axes are "
            "(output channels, input channels / groups, height, width), and groups must divide the first"
        )
    window = Window.of_convolution(w.shape[2:], stride, padding, dilation)
    shape = (*x.shape[:-3], w.shape[0], *window.positions(x.shape[-2:]))
    checks.shape_is("out", out, shape, "for this filter, stride, padding and dilation")
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise hy.GraphError(
            f"activation is {', '.join(map(repr, ACTIVATIONS))} or None, not {activation!r}. "
            "Apply any other in a kernel"
        )
    inputs = {"x": _batched(x), "w": w} | _parameters(shape[-3:-2], "one entry for each output channel", bias=bias)
    if residual is not None:
        (view,) = checks.arrays(residual=residual)
        checks.dtype_in("residual", view, (*_FLOATS, F64))
        if view.ndim > out.ndim or any(n not in (1, m) for n, m in zip(view.shape[::-1], shape[::-1], strict=False)):
            checks.shape_is("residual", view, shape, "as out has, or one that broadcasts to it")
        inputs["residual"] = _batched(view)
    options: dict[str, Any] = {"window": window, "groups": groups, "activation": activation, "tf32": bool(tf32)}
    per_image = ["residual"] * (residual is not None and len(inputs["residual"]) == len(out))
    rows = ("x", *per_image, "out") if x.ndim == 4 else ()
    return _operation("conv2d", inputs, _batched(out), rows=rows, **options)


@operation
def max_pool2d(
    x: Any, out: Any, window: _Pair, *, stride: _Pair | None = None, padding: _Pair = 0, ceil_mode: bool = False
) -> Operation:
    """The largest value in each window, or NaN if it holds one. `stride` defaults to `window`."""
    return _pool("max_pool2d", x, out, window, stride, padding, ceil_mode)


@operation
def avg_pool2d(
    x: Any,
    out: Any,
    window: _Pair,
    *,
    stride: _Pair | None = None,
    padding: _Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Operation:
    """The mean of each window. `stride` defaults to `window`, and padding counts as zeros unless told otherwise."""
    checks.fixed(count_include_pad=count_include_pad)
    return _pool("avg_pool2d", x, out, window, stride, padding, ceil_mode, count_include_pad=bool(count_include_pad))


@operation
def softmax(x: Any, out: Any, *, axis: int = -1) -> Operation:
    """`exp(x)`, scaled to sum to one along `axis`."""
    x, out = _alike(x, out)
    checks.fixed(axis=axis)
    if not x.ndim:
        x, out = x[None], out[None]
    if isinstance(axis, bool) or not isinstance(axis, (int, np.integer)) or not -x.ndim <= axis < x.ndim:
        raise hy.GraphError(f"axis is {axis!r}, but must be an integer from {-x.ndim} to {x.ndim - 1}")
    axis = int(axis) % x.ndim
    return _operation("softmax", {"x": x}, out, rows=_paired(axis > 0), axis=axis)


@operation
def relu(x: Any, out: Any) -> Operation:
    """`out = max(x, 0)`. NaN stays NaN."""
    return _activation("relu", x, out)


@operation
def sigmoid(x: Any, out: Any) -> Operation:
    """`out = 1 / (1 + exp(-x))`."""
    return _activation("sigmoid", x, out)


@operation
def tanh(x: Any, out: Any) -> Operation:
    """`out = tanh(x)`."""
    return _activation("tanh", x, out)


@operation
def layer_norm(
    x: Any,
    out: Any,
    *,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    normalized_shape: int | Sequence[int] | None = None,
) -> Operation:
    """`out = (x - mean) / sqrt(variance + eps) * weight + bias`, over the trailing axes of `normalized_shape`.

    That defaults to the shape of `weight` or `bias`, or else to the last axis. `eps` may be a `hy.Param` or a
    one-element array, and a kernel then does the work.
    """
    return _norm("layer_norm", x, out, eps, normalized_shape, weight=weight, bias=bias)


@operation
def rms_norm(
    x: Any,
    out: Any,
    *,
    weight: Any = None,
    eps: Any = None,
    normalized_shape: int | Sequence[int] | None = None,
) -> Operation:
    """`out = x / sqrt(mean(x * x) + eps) * weight`, over the same axes as `layer_norm`.

    `eps` defaults to the machine epsilon of float32, in which the mean is computed.
    """
    return _norm("rms_norm", x, out, float(np.finfo(F32).eps) if eps is None else eps, normalized_shape, weight=weight)


def _operation(
    function: str,
    inputs: dict[str, View],
    out: View,
    constants: dict[str, Any] | None = None,
    *,
    rows: tuple[str, ...],
    **options: Any,
) -> Operation:
    arguments = {name: Argument(view) for name, view in inputs.items()} | {"out": Argument(out, Access.WRITE)}
    arguments |= {name: Argument(array, constant=True) for name, array in (constants or {}).items()}
    return Operation(Cudnn.id, function, arguments, options, empty=not out.size, rows=rows)


def _paired(independent: bool) -> tuple[str, ...]:
    return ("x", "out") if independent else ()


def _arrays(**given: Any) -> list[View]:
    views = checks.arrays(**given)
    for name, view in zip(given, views, strict=True):
        if view.size >= _MOST_ELEMENTS:
            raise hy.GraphError(f"{name} has shape {view.shape}, but must have fewer than 2**40 elements. Use slices")
    return views


def _real(name: str, value: Any) -> tuple[dict[str, View], dict[str, Any]]:
    """As an input that is read on the device, or else as an option."""
    if is_array(value):
        (view,) = checks.arrays(**{name: value})
        checks.one_element(name, view)
        if view.dtype.kind in "bc":
            raise hy.GraphError(f"{name} is {view.dtype}, but must be a real number. Give it a floating dtype")
        return {name: view}, {}
    real = isinstance(value, (int, float, np.integer, np.floating)) and not isinstance(value, bool)
    if not (real and abs(value.item() if isinstance(value, np.generic) else value) <= float(np.finfo(F32).max)):
        raise hy.GraphError(f"{name} must be a real number that is finite in float32, not {value!r}")
    return {}, {name: float(value)}


def _floats(x: View, out: View) -> None:
    checks.dtype_in("x", x, _FLOATS, "Cast it first, or write the operation as a kernel")
    checks.dtype_in("out", out, (x.dtype,), "Cast the result afterwards, in a kernel")


def _alike(x: Any, out: Any) -> tuple[View, View]:
    x, out = _arrays(x=x, out=out)
    _floats(x, out)
    checks.shape_is("out", out, x.shape, "as x has")
    return x, out


def _images(x: View, out: View) -> None:
    _floats(x, out)
    if x.ndim not in (3, 4):
        raise hy.GraphError(
            f"x has shape {x.shape}, but must be (batch, channels, height, width) or (channels, height, width). "
            "Add an axis with None"
        )


def _batched(view: View) -> View:
    return view[(None,) * (4 - view.ndim)]


def _parameters(shape: tuple[int, ...], because: str, **given: Any) -> dict[str, View]:
    present = {name: array for name, array in given.items() if array is not None}
    views = dict(zip(present, checks.arrays(**present), strict=True))
    for name, view in views.items():
        checks.dtype_in(name, view, (*_FLOATS, F64))
        checks.shape_is(name, view, shape, because)
    return views


def _activation(function: str, x: Any, out: Any) -> Operation:
    x, out = _alike(x, out)
    return _operation(function, {"x": x}, out, rows=_paired(x.ndim > 0))


def _pool(
    function: str, x: Any, out: Any, size: _Pair, stride: _Pair | None, padding: _Pair, ceil_mode: bool, **options: Any
) -> Operation:
    x, out = _arrays(x=x, out=out)
    _images(x, out)
    checks.fixed(window=size, stride=stride, padding=padding, ceil_mode=ceil_mode)
    window = Window.of_pooling(x.shape[-2:], size, stride, padding, bool(ceil_mode))
    shape = (*x.shape[:-2], *window.positions(x.shape[-2:]))
    checks.shape_is("out", out, shape, "for this window, stride and padding")
    return _operation(function, {"x": _batched(x)}, _batched(out), rows=_paired(x.ndim == 4), window=window, **options)


def _norm(function: str, x: Any, out: Any, eps: Any, shape: Any, **given: Any) -> Operation:
    x, out = _alike(x, out)
    checks.fixed(normalized_shape=shape)
    if shape is None:
        present = checks.arrays(**{name: array for name, array in given.items() if array is not None})
        shape = present[0].shape if present else x.shape[-1:]
    shape = integers("normalized_shape", shape, None, least=0)
    if not shape or x.shape[-len(shape) :] != shape:
        raise hy.GraphError(
            f"x has shape {x.shape}, which does not end in the normalized shape {shape}. That is the weight's shape "
            "unless normalized_shape is given, and takes one axis or more: transpose x to bring them last"
        )
    on_device, number = _real("eps", eps)
    if number.get("eps", 0) < 0:
        raise hy.GraphError(f"eps is {eps}, but must not be negative")
    parameters = _parameters(shape, "the normalized shape", **given)
    dtype = x.dtype if all(view.dtype == x.dtype for view in parameters.values()) else F32
    # The library cannot do without either.
    missing = [name for name in given if name not in parameters and x.size and not on_device]
    neutral = {name: np.full(shape, name == "weight", dtype) for name in missing}
    rows = _paired(x.ndim > len(shape))
    return _operation(function, {"x": x} | parameters | on_device, out, neutral, rows=rows, axes=len(shape), **number)
