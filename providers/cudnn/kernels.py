"""Python kernels for what cuDNN leaves undone."""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy
from hybrid.providers import activations
from hybrid.providers.indexing import scalar

_LOWEST = np.finfo(np.float32).min


def clear(out: Any) -> None:
    for index in hy.parallel(*out.shape):
        out[index] = 0


def multiply(x: Any, factor: int, out: Any) -> None:
    for index in hy.parallel(*out.shape):
        out[index] = x[index] * factor


def split_scale(q: Any, scale: Any, signed: Any, positive: Any) -> None:
    """`signed * positive` is exactly `q * scale`."""
    factor = np.float32(scale[0])
    for b, h, i, j in hy.parallel(*q.shape[:3], max(q.shape[3], 1)):
        if q.size:
            signed[b, h, i, j] = q[b, h, i, j] * np.sign(factor)
        if b + h + i + j == 0:
            positive[0] = abs(factor) if factor != 0 else 1


def normalize(x: Any, weight: Any, bias: Any, eps: Any, out: Any, centred: bool) -> None:
    rows, length = x.shape
    for i in hy.parallel(rows):
        total, squares = np.float32(0), np.float32(0)
        if centred:
            for j in hy.parallel(length):
                total += x[i, j]
        mean = total / length
        for j in hy.parallel(length):
            squares += (x[i, j] - mean) ** 2
        scale = 1 / np.sqrt(squares / length + np.float32(eps[0]))
        for j in hy.parallel(length):
            value = (x[i, j] - mean) * scale * (1 if weight is None else weight[j])
            out[i, j] = value if bias is None else value + bias[j]


def keys_in_use(lengths: Any, b: int, keys: int) -> int:
    return keys if lengths is None or lengths[b] > keys else min(max(int(lengths[b]), 0), keys)


def keys_seen(query: Any, queries: int, length: int, causal: bool | str) -> Any:
    """It may be less than none."""
    return min(query + 1 + (length - queries if causal == "bottom_right" else 0), length) if causal else length


def attend(q: Any, k: Any, v: Any, lengths: Any, out: Any, scale: Any, causal: bool | str) -> None:
    batch, heads, queries, size = q.shape
    for b, h, i in hy.parallel(batch, heads, queries):
        keys, values = k[b, h // (heads // k.shape[1])], v[b, h // (heads // k.shape[1])]
        seen = max(keys_seen(i, queries, keys_in_use(lengths, b, len(keys)), causal), 0)
        shares, peak, total = hy.local(len(keys), np.float32), np.float32(-np.inf), np.float32(0)
        for j in hy.parallel(seen):
            score = np.float32(0)
            for d in range(size):
                score += q[b, h, i, d] * keys[j, d]
            shares[j] = score = score * scalar(scale, np.float32)
            peak = max(peak, score)
        for j in hy.parallel(seen):
            shares[j] = share = np.exp(shares[j] - peak)
            total += share
        for d in hy.parallel(out.shape[3]):
            mean = np.float32(0)
            for j in range(seen):
                mean += shares[j] * values[j, d]
            out[b, h, i, d] = mean / total if seen else 0


def read_lengths(lengths: Any, keys: int, bottom_right: bool, steps: Any, made: Any, out: Any) -> None:
    """Fills the library's arrays, and clears the rows that see no key, which it may leave unwritten."""
    q_lengths, kv_lengths, k_offsets, v_offsets = made
    batch, heads, queries, size = out.shape
    for b, h in hy.parallel(batch, heads):
        length = keys_in_use(lengths, b, keys)
        if h == 0:
            q_lengths[b], kv_lengths[b] = queries, length
            k_offsets[b], v_offsets[b] = b * steps[0], b * steps[1]
            if b == 0:
                k_offsets[batch], v_offsets[batch] = batch * steps[0], batch * steps[1]
        blind = max(queries - length, 0) if bottom_right or length == 0 else 0
        for i, j in hy.parallel(blind, size):
            out[b, h, i, j] = 0


def restore_minus_infinity(x: Any, window: Any, lowest: float, out: Any) -> None:
    """The library's maximum starts from the lowest finite number. The axes are (image, height, width, channel)."""
    size, stride, before = window
    for n, i, j, c in hy.parallel(*out.shape):
        if out[n, i, j, c] == lowest:
            top, left = i * stride[0] - before[0], j * stride[1] - before[1]
            largest = np.float32(-np.inf)
            for row in range(max(top, 0), min(top + size[0], x.shape[1])):
                for column in range(max(left, 0), min(left + size[1], x.shape[2])):
                    largest = max(largest, np.float32(x[n, row, column, c]))
            out[n, i, j, c] = largest


def mend_masked_rows(x: Any, out: Any) -> None:
    """The library pads a row with the lowest float32, which shows if nothing in it is higher.

    Rows lie along the middle axis. One that is all minus infinity gives 0 / 0.
    """
    for i, k in hy.parallel(x.shape[0], x.shape[2]):
        masked, finite = 0, 0
        while masked < x.shape[1] and np.float32(x[i, masked, k]) <= _LOWEST:
            finite += int(x[i, masked, k] > -np.inf)
            masked += 1
        if masked == x.shape[1]:
            for j in range(masked):
                out[i, j, k] = np.float32(x[i, j, k] > -np.inf) / finite


def frame(x: Any, top: int, left: int, out: Any) -> None:
    """`x` with a border of zeros."""
    for n, c, i, j in hy.parallel(*out.shape):
        inside = top <= i < top + x.shape[2] and left <= j < left + x.shape[3]
        out[n, c, i, j] = x[n, c, i - top, j - left] if inside else 0


def finish(sums: Any, bias: Any, channel_axis: int, residual: Any, activation: str | None, out: Any) -> None:
    """What follows a convolution. The axes are in `out`'s memory order."""
    for index in hy.parallel(*out.shape):
        total = np.float32(sums[index])
        if bias is not None:
            total += bias[index[channel_axis]]
        if residual is not None:
            total += residual[index]
        out[index] = total if activation is None else activations.BY_NAME[activation](total)
