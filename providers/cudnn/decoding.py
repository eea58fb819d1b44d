"""Attention for one query a head, as in decoding from a cache. It reads each key once, so tensor cores gain nothing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import hybrid as hy
from hybrid.provider import Kernel, Operation, View
from hybrid.providers.cudnn.kernels import keys_in_use, keys_seen
from hybrid.providers.indexing import scalar

_WARP, _PIECE_BYTES = 32, 16
_MANY_GROUPS, _MOST_PARTS = 256, 32
_TURNS = 4
"""The keys that a thread loads before it uses any."""
_FEW_BYTES = 16 << 20
"""That the L2 cache gives in less time than a launch or two take."""


class _Shape(NamedTuple):
    warps: int
    heads: int
    """That a group takes. They share their keys."""
    parts: int
    """The groups that divide a head's keys."""


def _lanes(k: View, v: View) -> int:
    """That share a key, each with 16 bytes of it."""
    return 1 << ((max(k.shape[3], v.shape[3]) * k.dtype.itemsize - 1) // _PIECE_BYTES).bit_length()


def _weight(score: Any, peak: Any) -> Any:
    return np.exp2((score - (peak if peak > -np.inf else 0)) * math.log2(math.e))


def _merged(rows: Any, numbers: tuple[int, ...], d: int) -> tuple[Any, Any, Any]:
    """Each row has weighted sums of values, then the weights' total, then the score that has weight 1."""
    value, total, peak = np.float32(0), np.float32(0), np.float32(-np.inf)
    for n in numbers:
        peak = np.fmax(peak, rows[n, -1])
    for n in numbers:
        weight = _weight(rows[n, -1], peak)
        value, total = value + weight * rows[n, d], total + weight * rows[n, -2]
    return value, total, peak


def attend(
    ctx: hy.KernelContext,
    q: Any,
    k: Any,
    v: Any,
    lengths: Any,
    out: Any,
    scale: Any,
    causal: bool | str,
    shape: _Shape,
    lanes: int,
) -> None:
    """A few lanes take a key at a time, and rescale their sums as their peak rises. In parts, `out` is for `merge`."""
    piece, width, sets = _PIECE_BYTES // k.dtype.itemsize, v.shape[3], q.shape[1] // shape.heads
    teams, team, column = shape.warps * _WARP // lanes, ctx.local_idx // lanes, ctx.local_idx % lanes * piece
    part, head = ctx.group_idx // sets % shape.parts, ctx.group_idx % sets * shape.heads
    b = ctx.group_idx // sets // shape.parts
    keys, values = k[b, head // (q.shape[1] // k.shape[1])], v[b, head // (q.shape[1] // k.shape[1])]
    seen = keys_seen(0, 1, keys_in_use(lengths, b, len(keys)), causal)
    found = ctx.shared((shape.heads, shape.warps, lanes * piece + 2), np.float32)

    def load(rows: Any, row: int) -> Any:
        return ctx.load_vector(rows, (row, column), piece, masked=rows.shape[1] != lanes * piece)

    queries, sums = ctx.local((shape.heads, piece), np.float32), ctx.local((shape.heads, piece + 1), np.float32)
    peaks, scores = ctx.local(shape.heads, np.float32), ctx.local(_TURNS, np.float32)
    pairs = ctx.local((_TURNS, 2, piece), k.dtype)
    for h in range(shape.heads):
        peaks[h], sums[h, piece] = -np.inf, 0
        for d, element in enumerate(load(q[b, head + h], 0)):
            queries[h, d], sums[h, d] = element, 0

    first = part * teams * _TURNS
    while True:  # the first loads do not wait for the length
        for turn in range(_TURNS):
            for side, rows in enumerate((keys, values)):
                for d, element in enumerate(load(rows, min(first + turn * teams + team, len(keys) - 1))):
                    pairs[turn, side, d] = element
        for h in range(shape.heads):
            before = peaks[h]
            for turn in range(_TURNS):
                score = np.float32(0)
                for d in range(piece):
                    score += queries[h, d] * np.float32(pairs[turn, 0, d])
                for distance in (1, 2, 4, 8, 16):
                    score += ctx.shuffle_xor(score, distance) if distance < lanes else 0
                score *= scalar(scale, np.float32)
                scores[turn] = score if first + turn * teams + team < seen else -np.inf
                peaks[h] = np.fmax(peaks[h], scores[turn])  # a NaN that it skips still reaches the total
            for d in range(piece + 1):
                sums[h, d] *= _weight(before, peaks[h])
            for turn in range(_TURNS):
                if first + turn * teams + team < seen:
                    weight = _weight(scores[turn], peaks[h])
                    sums[h, piece] += weight
                    for d in range(piece):
                        sums[h, d] += weight * np.float32(pairs[turn, 1, d])
        first += shape.parts * teams * _TURNS
        if first >= seen:
            break

    for h in range(shape.heads):
        peak = peaks[h]
        for distance in (1, 2, 4, 8, 16):
            peak = np.fmax(peak, ctx.shuffle_xor(peak, distance)) if distance >= lanes else peak
        for d in range(piece + 1):
            sums[h, d] *= _weight(peaks[h], peak)
            for distance in (1, 2, 4, 8, 16):
                sums[h, d] += ctx.shuffle_xor(sums[h, d], distance) if distance >= lanes else 0
        if ctx.lane < lanes:
            for d in range(piece):
                found[h, ctx.warp, column + d] = sums[h, d]
        if ctx.lane == 0:
            found[h, ctx.warp, -2], found[h, ctx.warp, -1] = sums[h, piece], peak
    ctx.barrier()
    for item in range(ctx.local_idx, shape.heads * width, shape.warps * _WARP):
        h, d = item // width, item % width
        value, total, peak = _merged(found[h], tuple(range(shape.warps)), d)
        total, peak = (total, peak) if seen > 0 else (np.float32(1), np.float32(0))  # no keys give zeros
        if shape.parts == 1:
            out[b, head + h, 0, d] = value / total
        else:
            out[b, head + h, part, d] = value
            if d == 0:
                out[b, head + h, part, -2], out[b, head + h, part, -1] = total, peak


def merge(ctx: hy.KernelContext, parts: Any, out: Any) -> None:
    b, h, d = ctx.group_idy, ctx.group_idx, ctx.local_idx
    value, total, _ = _merged(parts[b, h], tuple(range(parts.shape[2])), d)
    out[b, h, 0, d] = value / total


def is_small(q: View, k: View, v: View) -> bool:
    """Whether there is one query, and every head can afford to read the keys and the values for itself."""
    return q.shape[2] == 1 and (k.nbytes + v.nbytes) * q.shape[1] <= _FEW_BYTES * k.shape[1] and _lanes(k, v) <= _WARP


def _shapes(q: View, k: View, v: View, lanes: int) -> list[_Shape]:
    count, keys, run = len(q) * q.shape[1], k.shape[2], q.shape[1] // k.shape[1]

    def divided(warps: int, heads: int) -> _Shape:
        tiles = -(-keys // (warps * _WARP // lanes * _TURNS))
        return _Shape(warps, heads, min(tiles, -(-_MANY_GROUPS * heads // count), _MOST_PARTS))

    together = max(heads for heads in range(1, 5) if run % heads == 0)
    return [divided(4, 1)] if is_small(q, k, v) else [divided(4, together), divided(8, together)]


def ways(
    q: View, k: View, v: View, lengths: View | None, out: View, scale: Any, causal: bool | str
) -> dict[str, list[Operation | Kernel]]:
    lanes, found = _lanes(k, v), dict[str, list[Operation | Kernel]]()
    for shape in _shapes(q, k, v, lanes) if lanes <= _WARP else ():
        name = f"a kernel, {shape.warps} warps for {shape.heads} head{'s' * (shape.heads > 1)}"
        name += f" and 1/{shape.parts} of the keys" * (shape.parts > 1)
        grid = hy.Grid(len(q) * q.shape[1] // shape.heads * shape.parts, shape.warps * _WARP)
        target = out if shape.parts == 1 else hy.temp((*out.shape[:2], shape.parts, out.shape[3] + 2), np.float32)
        args = q, k, v, lengths, target, scale, causal, shape, lanes
        found[name] = [Kernel(f"attention in {name}", attend, args, grid)]
        if shape.parts > 1:
            found[name].append(Kernel("merge the parts", merge, (target, out), hy.Grid(q.shape[1::-1], out.shape[3])))
    return found
