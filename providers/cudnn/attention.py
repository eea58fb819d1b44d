"""Attention over few keys as one context kernel. cuDNN's tiles are made for long sequences and large heads."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Kernel, Operation
from hybrid.providers.cudnn import decoding
from hybrid.providers.cudnn.kernels import keys_in_use, keys_seen
from hybrid.providers.indexing import factor, is_safe, scalar

_MOST_KEYS, _MOST_HEAD_SIZE = 1024, 128
_KEYS = 64
"""In a tile."""
_PIECE = 8
"""The elements in 16 bytes."""
_MANY_WARPS = 2048


def _pieces(ctx: hy.KernelContext, tile: Any, thread: int, threads: int, move: Any) -> None:
    """Calls `move(row, column)` for this thread's share of the tile."""
    across = tile.shape[1] // _PIECE
    count = len(tile) * across
    for turn in ctx.unroll(range(-(-count // threads))):
        piece = turn * threads + thread
        if count % threads == 0 or piece < count:
            if threads % across == 0:  # which leaves the compiler constant offsets
                move(turn * (threads // across) + thread // across, thread % across * _PIECE)
            else:
                move(piece // across, piece % across * _PIECE)


def _fetch(ctx: hy.KernelContext, tile: Any, rows: Any, top: int, length: int, thread: int, threads: int) -> None:
    """Rows from `length` on become zeros, whatever they hold."""

    def copy(row: int, column: int) -> None:
        ctx.async_copy(tile, (row, column), rows, (top + row if top + row < length else -1, column), masked=True)

    _pieces(ctx, tile, thread, threads, copy)


def attend(
    ctx: hy.KernelContext, q: Any, k: Any, v: Any, lengths: Any, out: Any, scale: Any, causal: bool | str
) -> None:
    """A warp takes 16 queries past the keys, a tile at a time, and rescales its sums as their peak rises."""
    (_, heads, queries, size), warps = q.shape, ctx.group_size[0] // 32
    depth, width = -(-size // 16) * 16, -(-v.shape[3] // 16) * 16
    keys = ctx.shared((2, _KEYS, depth), k.dtype, swizzle=True)
    values = ctx.shared((2, _KEYS, width), v.dtype, swizzle=True)
    own = ctx.shared((warps, 16, max(depth, width)), q.dtype, swizzle=True)[ctx.warp]
    blocks = -(-queries // (16 * warps))
    b, h, block = ctx.group_idx // blocks // heads, ctx.group_idx // blocks % heads, ctx.group_idx % blocks
    top, shared_head = (block * warps + ctx.warp) * 16, h // (heads // k.shape[1])
    length = keys_in_use(lengths, b, k.shape[2])
    factor = scalar(scale, np.float32)
    steepness = np.float32(math.log2(math.e)) * (abs(factor) if factor != 0 else 1)

    def seen(query: Any) -> Any:
        return keys_seen(query, queries, length, causal)

    needed = seen((block + 1) * warps * 16 - 1)

    def stage(step: int) -> None:
        if step * _KEYS < needed:
            _fetch(ctx, keys[step % 2], k[b, shared_head], step * _KEYS, length, ctx.local_idx, 32 * warps)
            _fetch(ctx, values[step % 2], v[b, shared_head], step * _KEYS, length, ctx.local_idx, 32 * warps)
        ctx.async_commit()

    _fetch(ctx, own, q[b, h], top, queries, ctx.lane, 32)
    stage(0)
    stage(1)
    rows, columns = ctx.mma_indices()
    limits = ctx.mma_map(lambda row: np.int32(seen(top + row)), rows)
    sums, scores = ctx.mma_fragment(0, np.float32, width // 8), ctx.mma_fragment(0, np.float32, _KEYS // 8)
    peak, total = ctx.mma_fragment(-np.inf, np.float32), ctx.mma_fragment(0, np.float32)

    def hidden(scores: Any, first: int) -> Any:
        return ctx.mma_map(lambda score, j, limit: score if first + j < limit else -np.inf, scores, columns, limits)

    def weight(score: Any, peak: Any) -> Any:
        return np.exp2((score - (peak if peak > -np.inf else 0)) * steepness)

    for step in range(-(-max(needed, 0) // _KEYS)):
        ctx.async_wait(1)
        ctx.barrier()
        for j in range(_KEYS // 8):
            scores[j] = ctx.mma_fragment(0, np.float32)
        for part in ctx.unroll(range(0, depth, 16)):
            query, key = ctx.mma_load_a(own, 0, part), ctx.mma_load_b(keys[step % 2].T, part, 0, count=_KEYS // 8)
            for j in range(_KEYS // 8):
                scores[j] = ctx.mma(query, key[j], scores[j])
        if not factor > 0:
            for j in range(_KEYS // 8):
                scores[j] = ctx.mma_map(lambda score: score * np.sign(factor), scores[j])
        if (step + 1) * _KEYS > seen(top):
            for j in range(_KEYS // 8):
                scores[j] = hidden(scores[j], step * _KEYS + 8 * j)
        before = peak
        for j in range(_KEYS // 8):
            peak = ctx.mma_map(np.fmax, peak, scores[j])  # a NaN that it skips still reaches the total
        peak = ctx.mma_reduce_rows(np.fmax, peak)
        shrink = ctx.mma_map(weight, before, peak)
        total = ctx.mma_map(np.multiply, total, shrink)
        for j in range(width // 8):
            sums[j] = ctx.mma_map(np.multiply, sums[j], shrink)
        for part in ctx.unroll(range(_KEYS // 16)):
            left, right = ctx.mma_map(weight, scores[2 * part], peak), ctx.mma_map(weight, scores[2 * part + 1], peak)
            total = ctx.mma_map(lambda whole, a, b: whole + (a + b), total, left, right)
            shares = ctx.mma_as_a(left, right, v.dtype)
            value = ctx.mma_load_b(values[step % 2], 16 * part, 0, count=width // 8)
            for j in range(width // 8):
                sums[j] = ctx.mma(shares, value[j], sums[j])
        if (step + 2) * _KEYS < needed:
            ctx.barrier()
        stage(step + 2)
    ctx.async_wait()
    ctx.warp_barrier()
    inverse = ctx.mma_map(lambda whole: 1 / whole, ctx.mma_reduce_rows(np.add, total))
    for j in range(width // 8):
        ctx.mma_store(
            ctx.mma_map(lambda s, r, limit: s * r if limit > 0 else 0, sums[j], inverse, limits), own, 0, 8 * j
        )
    ctx.warp_barrier()

    def store(row: int, column: int) -> None:
        ctx.store_vector(out[b, h], (top + row, column), ctx.load_vector(own, (row, column), _PIECE), masked=True)

    _pieces(ctx, own, ctx.lane, 32, store)


def alternatives(operation: Operation) -> dict[str, list[Operation | Kernel]]:
    q, k, v, out = (operation[name] for name in ("q", "k", "v", "out"))
    lengths = operation["kv_lengths"] if "kv_lengths" in operation else None
    scale = operation["scale"] if "scale" in operation else operation.options["scale"]
    batch, heads, queries, size = q.shape
    if not (q.size and k.size and v.size and is_safe(out, q, k, v, lengths, scale)):
        return {}
    args = q, k, v, lengths, out, factor(scale), operation.options["causal"]
    if queries == 1 and (found := decoding.ways(*args)):
        return found
    if k.shape[2] > _MOST_KEYS or max(size, v.shape[3]) > _MOST_HEAD_SIZE or q.dtype.itemsize != 2:
        return {}
    # A larger group shares its keys among more queries, and a smaller one spreads little work over more of the GPU.
    tiles, ways = -(-queries // 16), dict[str, list[Operation | Kernel]]()
    for most in (8, 4) if batch * heads * tiles >= _MANY_WARPS else (4, 2):
        warps = min(most, 1 << (tiles - 1).bit_length())
        name, grid = f"a kernel, {16 * warps} queries a group", hy.Grid(batch * heads * -(-tiles // warps), 32 * warps)
        ways[name] = [Kernel(f"attention in {name}", attend, args, grid)]
    return ways
