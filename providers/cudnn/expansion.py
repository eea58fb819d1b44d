"""Brings each operation into a form that cuDNN takes, with kernels before and after it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes

import hybrid as hy
from hybrid.provider import Kernel, Operation, View, same_view
from hybrid.providers.bindings import F32, I32
from hybrid.providers.cudnn import kernels
from hybrid.providers.cudnn.layouts import ALIGNMENT, NHWC, Order, dense_order, image_order
from hybrid.providers.cudnn.windows import Window
from hybrid.providers.indexing import factor
from hybrid.providers.staging import Stage, dense_temp, is_dense

Steps = list[Operation | Kernel]
_MOST_ELEMENTS = 1 << 30
"""In one call of the engines that index with 32 bits."""
_ROW, _LONGEST_ROW = 1024, 1 << 16


def sdpa(stage: Stage) -> Steps:
    views, options = stage.views, stage.options
    out, queries, keys = views["out"], views["q"].shape[2], views["k"].shape[2]
    if not keys:
        return [Kernel("zeros, as there are no keys", kernels.clear, (out,))]
    if out.dtype == F32:
        return _attention_in_a_kernel(stage)
    blind: Steps = []
    if options["causal"] == "bottom_right" and "kv_lengths" not in views and queries >= keys:
        if queries > keys:
            blind.append(Kernel("zeros for the queries that see no key", kernels.clear, (out[:, :, :-keys],)))
        views["q"], views["out"], options["causal"] = views["q"][:, :, -keys:], out[:, :, -keys:], True
    elif options["causal"] == "bottom_right" and queries == 1:
        options["causal"] = False
    # The library masks, and takes each row's maximum, before it scales. So it needs a positive scale.
    if "scale" in views:
        given = views["q"], views["scale"].reshape(1)
        made = views["q"], views["scale"] = hy.temp(views["q"].shape, out.dtype), hy.temp(1, F32)
        stage.before.append(Kernel("read scale, and move its sign into q", kernels.split_scale, (*given, *made)))
    elif (scale := options["scale"]) <= 0:
        q, views["q"], options["scale"] = views["q"], hy.temp(views["q"].shape, out.dtype), -scale or 1.0
        stage.before.append(Kernel("move scale's sign into q", kernels.multiply, (q, -1 if scale else 0, views["q"])))
    for name in ("q", "k", "v", "out"):
        view = views[name]
        *outer, size = view.shape
        if size % 8 or not size:
            stage.copy(name, "head size", padded=(*outer, size + 8 - size % 8))
        elif view.strides[3] != view.dtype.itemsize or min(view.strides) <= 0:
            stage.copy(name, "layout")
        elif math.gcd(view.alignment, *view.strides[:3]) % ALIGNMENT:
            stage.copy(name, "alignment")
        elif name == "out" and stage.clashes("out", "q", "k", "v", "kv_lengths"):
            stage.copy(name, "it overlaps an input")
    return (_with_lengths(stage) if "kv_lengths" in views else stage.steps()) + blind


def _attention_in_a_kernel(stage: Stage) -> Steps:
    views, options = stage.views, stage.options
    if stage.clashes("out", *(name for name in views if name != "out")):
        stage.copy("out", "it overlaps an input")
    q, k, v, out = (views[name] for name in ("q", "k", "v", "out"))
    scale = factor(views["scale"] if "scale" in views else options["scale"])
    args = q, k, v, views.get("kv_lengths"), out, scale, options["causal"]
    return [*stage.before, Kernel("attention in float32, which cuDNN lacks", kernels.attend, args), *stage.after]


def _with_lengths(stage: Stage) -> Steps:
    """One call for each run of the batch that 32-bit offsets reach."""
    whole, bottom_right = dict(stage.views), stage.options["causal"] == "bottom_right"
    run = max((2**31 - 1) // max(whole[name].strides[0] // whole[name].dtype.itemsize for name in "kv"), 1)
    calls: Steps = []
    for start in range(0, len(whole["q"]), run):
        part = {name: view[start : start + run] for name, view in whole.items() if name != "scale"}
        batch, steps = len(part["q"]), tuple(part[name].strides[0] // part[name].dtype.itemsize for name in "kv")
        made = {name: hy.temp(batch, I32) for name in ("q_lengths", "kv_lengths")}
        made |= {name: hy.temp(batch + 1, I32) for name in ("k_offsets", "v_offsets")}
        args = part["kv_lengths"], part["k"].shape[2], bottom_right, steps, tuple(made.values()), part["out"]
        stage.views.update(part | made)
        calls += [Kernel("read and clamp kv_lengths", kernels.read_lengths, args), _call(stage)]
    return [*stage.before, *calls, *stage.after]


def conv2d(stage: Stage) -> Steps:
    views, options = stage.views, stage.options
    x, w, out = views["x"], views["w"], views["out"]
    order = image_order(out, x, w)
    for name in ("x", "w"):
        if not x.size:  # an empty sum is zero, which one channel of zeros gives too
            shape = views[name].shape
            stage.copy(name, "size", padded=(shape[0], options["groups"] if name == "x" else 1, *shape[2:]))
        else:
            stage.dense(name, image_order(views[name], x, out), alignment=ALIGNMENT)
    stage.dense("out", order, alignment=ALIGNMENT)
    if stage.clashes("out", "x", "w", "bias"):
        stage.copy("out", "it overlaps an input", order=order)
    if "residual" in views:
        residual = views["residual"]
        clash = stage.clashes("residual", "out") and not same_view(residual, views["out"])
        if clash or (residual.shape, residual.dtype) != (out.shape, out.dtype):
            stage.copy("residual", "shape, type or overlap", out.shape, dtype=out.dtype, order=order)
        stage.dense("residual", order, alignment=ALIGNMENT)
    options["transforms"] = _transforms_may_pay(stage)
    if views.keys().isdisjoint(("bias", "residual")) and options["activation"] is None:
        return stage.steps()
    if "bias" in views and views["bias"].dtype != out.dtype:
        stage.copy("bias", "type", dtype=out.dtype)
    if options["groups"] > 1 and w.shape[1] < 8:
        _finish_in_kernel(stage, "cuDNN's fast engines for narrow groups fuse nothing", everything=True)
        return stage.steps()
    if options["transforms"]:
        _finish_in_kernel(stage, "cuDNN's FFT and Winograd engines fuse nothing", everything=True)
        return stage.steps()
    if "bias" in views:
        stage.dense("bias", alignment=ALIGNMENT)
    fuses_any = options["groups"] == 1 and all(_suits_tensor_cores(views[name]) for name in ("x", "w", "out"))
    if options["activation"] not in (None, "relu") and not fuses_any:
        _finish_in_kernel(stage, "cuDNN fuses only relu for this dtype, shape and layout", everything=False)
    return stage.steps()


def _transforms_may_pay(stage: Stage) -> bool:
    """FFT and Winograd engines mix distant pixels. So they are tried only for much work that has no tensor cores."""
    w, options, window = stage.views["w"], stage.options, stage.options["window"]
    plain = options["groups"] == 1 and window.stride == window.dilation == (1, 1) and window.size != (1, 1)
    return bool(plain and w.dtype == F32 and not options["tf32"] and stage.views["out"].size * w[0].size >= 1 << 29)


def _suits_tensor_cores(view: View) -> bool:
    return bool(view.dtype != F32 and is_dense(view, NHWC) and view.shape[1] % 8 == 0)


def _finish_in_kernel(stage: Stage, why: str, *, everything: bool) -> None:
    """Take the activation from the library, or the bias and the residual too."""
    views, activation = stage.views, stage.options["activation"]
    out, order = views["out"], image_order(views["out"], views["x"], views["w"])
    bias, residual = (views.pop(name, None) if everything else None for name in ("bias", "residual"))
    if residual is not None and same_view(residual, out):
        views["out"] = dense_temp(out.shape, out.dtype, order)
    stage.options["activation"] = None
    added = None if residual is None else residual.transpose(order)
    args = views["out"].transpose(order), bias, order.index(1), added, activation, out.transpose(order)
    what = "bias, residual and activation" if everything else activation
    stage.after.insert(0, Kernel(f"{what} in a kernel ({why})", kernels.finish, args))


def pool(stage: Stage) -> Steps:
    x, window = stage.views["x"], stage.options["window"]
    order = image_order(x, stage.views["out"])
    if stage.options.get("count_include_pad") and window.after != window.before:
        # The user's padding counts in the mean, and what ceil_mode adds does not. The library knows one kind.
        stage.options["count_include_pad"] = False
        if any(window.before):
            image = replace(window, after=window.before).padded(x.shape[2:])
            stage.views["x"] = framed = dense_temp((*x.shape[:2], *image), x.dtype, order)
            stage.before.append(Kernel("staging copy of x (padding)", kernels.frame, (x, *window.before, framed)))
            overhang = tuple(max(after - before, 0) for before, after in zip(window.before, window.after, strict=True))
            stage.options["window"] = Window(window.size, window.stride, (0, 0), overhang)
    _dense_pair(stage, order)
    if stage.operation.function == "max_pool2d":
        x, out = (_pixels(stage.views[name], order) for name in ("x", "out"))
        args = x, (window.size, window.stride, window.before), float(ml_dtypes.finfo(x.dtype).min), out
        stage.after.insert(0, Kernel("restore minus infinity", kernels.restore_minus_infinity, args))
    return _in_pieces(stage)


def _pixels(view: View, order: Order) -> View:
    """Dense images as (image, height, width, channel), in the order of memory."""
    return view.transpose(NHWC) if order == NHWC else view.reshape(-1, *view.shape[2:], 1)


def softmax(stage: Stage) -> Steps:
    order = dense_order(stage.views["x"], stage.views["out"])
    _dense_pair(stage, order)
    axis = order.index(stage.options["axis"])
    shape = stage.views["x"].transpose(order).shape
    _reshape_pair(stage, order, math.prod(shape[:axis]), shape[axis], -1)
    stage.options["axis"] = 1
    args = stage.views["x"], stage.views["out"]
    stage.after.insert(0, Kernel("mend fully masked rows", kernels.mend_masked_rows, args))
    return _in_pieces(stage)


def activation(stage: Stage) -> Steps:
    order = dense_order(stage.views["x"], stage.views["out"])
    _dense_pair(stage, order, in_place=True)
    _reshape_pair(stage, order, -1)
    # The engine tiles a matrix, and cannot launch on one long row.
    flat, size = {name: stage.views[name] for name in ("x", "out")}, stage.views["x"].size
    body = 0 if size <= _LONGEST_ROW else size - size % _ROW
    calls: Steps = []
    for start, stop, length in ((0, body, _ROW), (body, size, size - body)):
        if start < stop:
            stage.views.update({name: view[start:stop].reshape(-1, length) for name, view in flat.items()})
            calls += _calls(stage)
    return [*stage.before, *calls, *stage.after]


def norm(stage: Stage) -> Steps:
    views, x = stage.views, stage.views["x"]
    leading = x.ndim - stage.options["axes"]
    rows = [axis for axis in dense_order(x, views["out"]) if axis < leading]
    order = (*rows, *range(leading, x.ndim))
    parameters = [name for name in ("weight", "bias") if name in views]
    dtype = x.dtype if all(views[name].dtype == x.dtype for name in parameters) else F32
    for name in parameters:
        if views[name].dtype != dtype or stage.clashes(name, "out"):
            stage.copy(name, "type or overlap", dtype=dtype)
        stage.dense(name, alignment=ALIGNMENT)
        views[name] = views[name].reshape(-1)
    _dense_pair(stage, order, in_place="eps" in views)
    _reshape_pair(stage, order, -1, math.prod(x.shape[leading:]))
    if "eps" in views:
        stage.scalars(["eps"], "out")
        function = stage.operation.function
        args = *map(views.get, ("x", "weight", "bias", "eps", "out")), function == "layer_norm"
        purpose = f"{function} in a kernel (cuDNN reads eps on the host)"
        return [*stage.before, Kernel(purpose, kernels.normalize, args), *stage.after]
    stage.options["axes"] = 1
    return _in_pieces(stage)


def _dense_pair(stage: Stage, order: Order, *, in_place: bool = False) -> None:
    for name in ("x", "out"):
        stage.dense(name, order, alignment=ALIGNMENT)
    if stage.clashes("out", "x") and not (in_place and same_view(stage.views["x"], stage.views["out"])):
        stage.copy("out", "it overlaps an input", order=order)


def _reshape_pair(stage: Stage, order: Order, *shape: int) -> None:
    for name in ("x", "out"):
        stage.views[name] = stage.views[name].transpose(order).reshape(shape)


def _in_pieces(stage: Stage) -> Steps:
    return [*stage.before, *_calls(stage), *stage.after]


def _calls(stage: Stage) -> Steps:
    """One call for each run of the first axis that the library can index."""
    whole = {name: stage.views[name] for name in ("x", "out")}
    count, each = len(whole["x"]), max(view[0].size for view in whole.values())
    step = max(_MOST_ELEMENTS // each // 8, 1) * 8  # whole multiples keep each piece aligned
    if min(step, count) * each >= 2**31:
        raise hy.ProviderError(
            f"cuDNN's {stage.operation.function} takes fewer than 2**31 elements in a call, and {min(step, count)} "
            f"image(s) or row(s) of {each:,} are more. Give slices of the array to several tasks"
        )
    calls: Steps = []
    for start in range(0, count, step):
        stage.views.update({name: view[start : start + step] for name, view in whole.items()})
        calls.append(_call(stage))
    return calls


def _call(stage: Stage) -> Operation:
    """The library's part alone, on the stage's present views."""
    return next(step for step in stage.steps() if isinstance(step, Operation))


EXPANSIONS: dict[str, Callable[[Stage], Steps]] = {
    "sdpa": sdpa,
    "conv2d": conv2d,
    "softmax": softmax,
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), pool),
    **dict.fromkeys(("relu", "sigmoid", "tanh"), activation),
    **dict.fromkeys(("layer_norm", "rms_norm"), norm),
}
