"""Whole operations as loop-style kernels, which need no staging and can fuse. They compute in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Kernel, Operation
from hybrid.providers.activations import BY_NAME
from hybrid.providers.indexing import Index, as_tuple, indices, is_safe
from hybrid.providers.staging import memory_order

Ways = dict[str, list[Operation | Kernel]]
_MOST_UNROLLED = 16
_WARP = 32


def activate(x: Any, out: Any, function: Any) -> None:
    for item in indices(x.shape):
        index = as_tuple(item, x.shape)
        out[index] = function(np.float32(x[index]))


def softmax(x: Any, out: Any, axis: int, along: Any) -> None:
    """A NaN that the maximum skips still reaches the total."""
    others, length = x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis]
    for item in indices(others):
        row = as_tuple(item, others)
        before, after = row[:axis], row[axis:]
        largest, total = np.float32(-np.inf), np.float32(0)
        for j in along(length):
            largest = max(largest, np.float32(x[(*before, j, *after)]))
        for j in along(length):
            total += np.exp(np.float32(x[(*before, j, *after)]) - largest)
        inverse = 1 / total
        for j in along(length):
            out[(*before, j, *after)] = np.exp(np.float32(x[(*before, j, *after)]) - largest) * inverse


def normalize(x: Any, weight: Any, bias: Any, out: Any, eps: float, axes: int, centred: bool) -> None:
    rows, shape = x.shape[:-axes], x.shape[-axes:]
    for item in indices(rows):
        row = as_tuple(item, rows)
        total, squares = np.float32(0), np.float32(0)
        if centred:
            for j in indices(shape):
                total += np.float32(x[row + as_tuple(j, shape)])
        mean = total / math.prod(shape)
        for j in indices(shape):
            squares += (np.float32(x[row + as_tuple(j, shape)]) - mean) ** 2
        scale = 1 / np.sqrt(squares / math.prod(shape) + eps)
        for j in indices(shape):
            value = (np.float32(x[row + as_tuple(j, shape)]) - mean) * scale
            value = value if weight is None else value * np.float32(weight[j])
            out[row + as_tuple(j, shape)] = value if bias is None else value + np.float32(bias[j])


def _nearest(x: Any, n: int, c: int, row: int, column: int) -> Any:
    """The pixel, or for padding the nearest one, which is in the same window. So no load needs a guard."""
    return np.float32(x[n, c, min(max(row, 0), x.shape[2] - 1), min(max(column, 0), x.shape[3] - 1)])


def max_pool(x: Any, out: Any, window: Any, taps: Any) -> None:
    size, stride, before = window
    for n, c, i, j in hy.parallel(*out.shape):
        top, left = i * stride[0] - before[0], j * stride[1] - before[1]
        largest = np.float32(-np.inf)
        for tap in taps(size[0] * size[1]):
            largest = np.maximum(largest, _nearest(x, n, c, top + tap // size[1], left + tap % size[1]))
        out[n, c, i, j] = largest


def avg_pool(x: Any, out: Any, window: Any, taps: Any, margin: Index) -> None:
    """`margin` is the padding that counts."""
    size, stride, before = window
    for n, c, i, j in hy.parallel(*out.shape):
        top, left = i * stride[0] - before[0], j * stride[1] - before[1]
        total = np.float32(0)
        for tap in taps(size[0] * size[1]):
            row, column = top + tap // size[1], left + tap % size[1]
            value = _nearest(x, n, c, row, column)
            total += value if 0 <= row < x.shape[2] and 0 <= column < x.shape[3] else 0
        height = min(top + size[0], x.shape[2] + margin[0]) - max(top, -margin[0])
        width = min(left + size[1], x.shape[3] + margin[1]) - max(left, -margin[1])
        out[n, c, i, j] = total / (height * width)


def _unrolled(count: int) -> Index:
    return tuple(range(count))


def alternatives(operation: Operation) -> Ways:
    function, options = operation.function, operation.options
    if function == "conv2d" or "eps" in operation:  # with eps on the device, a norm is a kernel anyway
        return {}
    x, out = operation["x"], operation["out"]

    def way(name: str, kernel: Any, *args: Any) -> Ways:
        return {name: [Kernel(f"{function} in {name}", kernel, args)]}

    if function in ("max_pool2d", "avg_pool2d"):
        window = options["window"]
        count, geometry = math.prod(window.size), (window.size, window.stride, window.before)
        loops: dict[str, Any] = {"a kernel, a thread a window": _unrolled if count <= _MOST_UNROLLED else range}
        loops |= {"a kernel, a team a window": hy.parallel} if count >= _WARP else {}
        margin = window.before if options.get("count_include_pad") else (0, 0)
        kernel, rest = (max_pool, ()) if function == "max_pool2d" else (avg_pool, (margin,))
        ways: Ways = {}
        for name, taps in loops.items() if is_safe(out, x) else ():
            ways |= way(name, kernel, x, out, geometry, taps, *rest)
        return ways
    # A constant weight or bias is the neutral one, which only the library needs.
    given = {name: argument.array for name, argument in operation.arguments.items() if not argument.constant}
    weight, bias = given.get("weight"), given.get("bias")
    if not is_safe(out, weight, bias, elementwise=x):
        return {}
    if function == "softmax":
        ways = way("a kernel, a team a row", softmax, x, out, options["axis"], hy.parallel)
        if memory_order(x)[-1] != options["axis"]:
            ways |= way("a kernel, a thread a row", softmax, x, out, options["axis"], range)
        return ways
    if function in ("layer_norm", "rms_norm"):
        centred = function == "layer_norm"
        return way("a kernel", normalize, x, weight, bias, out, options["eps"], options["axes"], centred)
    return way("a kernel", activate, x, out, BY_NAME[function])
