"""Causal attention in float16."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from benchmarks.workloads.sdpa import BACKENDS, in_pytorch
from docs.examples.gemm import piece
from hybrid.providers import cudnn

COMPILES = False
TILE, THREADS = 64, 128


def in_loops(q: Any, k: Any, v: Any, out: Any) -> None:
    batch, heads, tokens, size = q.shape
    for b, h, i in hy.parallel(batch, heads, tokens):
        scores, peak, total = hy.local(tokens, np.float32), np.float32(-np.inf), np.float32(0)
        for j in hy.parallel(i + 1):
            score = np.float32(0)
            for d in range(size):
                score += np.float32(q[b, h, i, d]) * k[b, h, j, d]
            scores[j] = score * size**-0.5
            peak = max(peak, scores[j])
        for j in hy.parallel(i + 1):
            scores[j] = np.exp(scores[j] - peak)
            total += scores[j]
        for d in hy.parallel(size):
            value = np.float32(0)
            for j in range(i + 1):
                value += scores[j] * v[b, h, j, d]
            out[b, h, i, d] = value / total


def load_queries(ctx: hy.KernelContext, q: Any, top: int, parts: int) -> tuple[Any, ...]:
    fragments: tuple[Any, ...] = ()
    for part in tuple(range(parts)):
        fragments += (ctx.mma_load_a(q, top, 16 * part),)
    return fragments


def hide(ctx: hy.KernelContext, scores: Any, ahead: Any, most: int) -> Any:
    """Masks the scores whose column is more than `most` ahead of their row."""
    return ctx.mma_map(lambda score, lead: score if lead <= most else -np.inf, scores, ahead)


def flash(ctx: hy.KernelContext, q: Any, k: Any, v: Any, out: Any) -> None:
    """FlashAttention. A warp takes 16 queries past the keys, a tile at a time, and rescales as their peak rises.

    The tokens are a multiple of TILE, and the head size of 16.
    """
    size = q.shape[3]
    keys = ctx.shared((2, TILE, size), k.dtype, swizzle=True)
    values = ctx.shared((2, TILE, size), v.dtype, swizzle=True)
    b, h, last = ctx.group_idy, ctx.group_idx, ctx.groups[2] - 1 - ctx.group_idz  # the longest start first
    top, scale = last * TILE + 16 * ctx.warp, math.log2(math.e) / math.sqrt(size)

    def copy(step: int) -> None:
        for turn in ctx.unroll(range(TILE * size // (8 * THREADS))):
            row, col = piece(ctx.local_idx, THREADS, turn, size, 8)
            ctx.async_copy(keys, (step % 2, row, col), k, (b, h, step * TILE + row, col))
            ctx.async_copy(values, (step % 2, row, col), v, (b, h, step * TILE + row, col))
        ctx.async_commit()

    copy(0)
    queries = load_queries(ctx, q[b, h], top, size // 16)
    sums, scores = ctx.mma_fragment(0, np.float32, size // 8), ctx.mma_fragment(0, np.float32, TILE // 8)
    peak, total = ctx.mma_fragment(-np.inf, np.float32), ctx.mma_fragment(0, np.float32)
    ahead = ctx.mma_map(lambda row, column: column - row, *ctx.mma_indices())
    for step in range(last + 1):
        ctx.async_wait()
        ctx.barrier()
        if step < last:
            copy(step + 1)
        for j in range(TILE // 8):
            scores[j] = ctx.mma_fragment(0, np.float32)
        for part, query in enumerate(queries):
            key = ctx.mma_load_b(keys[step % 2].T, 16 * part, 0, count=TILE // 8)
            for j in range(TILE // 8):
                scores[j] = ctx.mma(query, key[j], scores[j])
        if step == last:
            for j in range(TILE // 8):
                scores[j] = hide(ctx, scores[j], ahead, 16 * ctx.warp - 8 * j)
        before = peak
        for j in range(TILE // 8):
            peak = ctx.mma_map(np.fmax, peak, scores[j])
        peak = ctx.mma_reduce_rows(np.fmax, peak)
        shrink = ctx.mma_map(lambda old, new: np.exp2((old - new) * scale), before, peak)
        total = ctx.mma_map(np.multiply, total, shrink)
        for j in range(size // 8):
            sums[j] = ctx.mma_map(np.multiply, sums[j], shrink)
        for j in range(TILE // 8):
            scores[j] = ctx.mma_map(lambda score, most: np.exp2(score * scale - most * scale), scores[j], peak)
            total = ctx.mma_map(np.add, total, scores[j])
        for part in ctx.unroll(range(TILE // 16)):
            share = ctx.mma_as_a(scores[2 * part], scores[2 * part + 1], v.dtype)
            value = ctx.mma_load_b(values[step % 2], 16 * part, 0, count=size // 8)
            for j in range(size // 8):
                sums[j] = ctx.mma(share, value[j], sums[j])
    inverse = ctx.mma_map(lambda whole: 1 / whole, ctx.mma_reduce_rows(np.add, total))
    for j in range(size // 8):
        ctx.mma_store(ctx.mma_map(np.multiply, sums[j], inverse), out[b, h], top, 8 * j)


def _in_numpy(q: Any, k: Any, v: Any) -> Any:
    """Some queries at a time, which skips most of the keys that they cannot see."""
    out, (batch, heads, tokens, size) = np.empty_like(q), q.shape
    block = math.gcd(tokens, 256)
    mask = np.triu(np.full((block, block), -np.inf, q.dtype), 1)
    for head in np.ndindex(batch, heads):
        for end in range(block, tokens + 1, block):
            scores = (q[head][end - block : end] * size**-0.5) @ k[head][:end].T
            scores[:, -block:] += mask
            scores -= scores.max(1, keepdims=True)
            np.exp(scores, out=scores)
            out[head][end - block : end] = scores @ v[head][:end] / scores.sum(1, keepdims=True)
    return out


def case(batch: int, heads: int, tokens: int, size: int) -> Case:
    q, k, v = (hy.asarray(random((batch, heads, tokens, size), "f2")) for _ in range(3))
    out, sample = hy.empty(q.shape, q.dtype), (slice(batch - 1, None), spread(heads, 2))
    grid, fast = hy.Grid((heads, batch, tokens // TILE), THREADS), ["--use_fast_math"]
    ways = {name: peers.whole(functools.partial(in_pytorch, backend=name, causal=True)) for name in BACKENDS}
    return Case(
        f"causal, {batch} x {heads} x {tokens:,} x {size}, float16",
        {
            LOOPS: hy.TaskGraph("loops").task("attention", in_loops, q, k, v, out),
            CONTEXT: hy.TaskGraph("context").task("attention", flash, q, k, v, out, grid=grid, options=fast),
            LIBRARY: library_task(cudnn.sdpa, q, k, v, out, causal=True),
        },
        out,
        expect=lambda: _in_numpy(*(double(array[sample]) for array in (q, k, v))),
        renew=lambda: [refill(array[sample]) for array in (q, k, v)],
        tolerance=1e-3,
        peers=[
            peer
            for name, way in ways.items()
            for peer in peers.from_pytorch(way, q, k, v, compiled=COMPILES, detail=name.lower())
        ],
        sample=sample,
        on_host=in_numpy(_in_numpy, q, k, v),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, 2, 16, max(round(2048 * scale**0.5 / TILE), 1) * TILE, 128)]
