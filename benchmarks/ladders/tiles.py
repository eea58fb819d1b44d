"""The tensor-core product of docs/examples/gemm.py, for kernels that gather its operand or add to its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import hybrid as hy
from docs.examples.gemm import Tiling, ceil_div, group_corner, piece, warp_corner


def grid(out: Any, t: Tiling) -> hy.Grid:
    return hy.Grid(ceil_div(out.shape[0], t.rows) * ceil_div(out.shape[1], t.cols), t.threads)


def product(
    ctx: hy.KernelContext,
    a: Any,
    place: Callable[[int, int], tuple[int, ...]],
    w: Any,
    finish: Callable[[Any, int, int], None],
    out: Any,
    t: Tiling,
) -> None:
    """`out[i, j]` is the sum over k of `a[place(i, k)] * w[j, k]`, with zeros outside `a`.

    Eight k in a row are neighbours in `a`. `finish(values, i, j)` may change the eight results from `[i, j]` on.
    """
    a_tiles = ctx.shared((t.stages, t.rows, t.depth), a.dtype, swizzle=True)
    w_tiles = ctx.shared((t.stages, t.cols, t.depth), w.dtype, swizzle=True)
    strips = ctx.shared((t.threads // 32, 16, t.warp_cols), out.dtype, swizzle=True)
    down, across, slices = t.warp_rows // 16, t.warp_cols // 8, t.depth // 16
    sums, values = ctx.mma_fragment(0, np.float32, (down, across)), ctx.local(8, out.dtype)
    (top, left), (y, x) = group_corner(ctx, out, t), warp_corner(ctx, t)
    steps = ceil_div(w.shape[1], t.depth)

    def copy(step: int) -> None:
        """Past the last step, that one is copied again."""
        stage, start = step % t.stages, min(step, steps - 1) * t.depth
        for turn in ctx.unroll(range(t.rows * t.depth // (8 * t.threads))):
            row, k = piece(ctx.local_idx, t.threads, turn, t.depth, 8)
            ctx.async_copy(a_tiles, (stage, row, k), a, place(top + row, start + k), masked=True)
        for turn in ctx.unroll(range(t.cols * t.depth // (8 * t.threads))):
            col, k = piece(ctx.local_idx, t.threads, turn, t.depth, 8)
            ctx.async_copy(w_tiles, (stage, col, k), w, (left + col, start + k), masked=True)
        ctx.async_commit()

    for step in ctx.unroll(range(t.stages - 1)):
        copy(step)
    for step in range(steps):
        ctx.async_wait(t.stages - 2)
        ctx.barrier()
        for part in ctx.unroll(range(slices)):
            a_slice = ctx.mma_load_a(a_tiles[step % t.stages], y, 16 * part, count=down)
            w_slice = ctx.mma_load_b(w_tiles[step % t.stages].T, 16 * part, x, count=across)
            if part == 0:
                copy(step + t.stages - 1)
            for i in range(down):
                for j in range(across):
                    sums[i, j] = ctx.mma(a_slice[i], w_slice[j], sums[i, j])
    ctx.async_wait()

    # A lane holds pairs of neighbours. Through shared memory, they become pieces of 16 bytes.
    strip = strips[ctx.warp]
    for i in range(down):
        for j in range(across):
            ctx.mma_store(sums[i, j], strip, 0, 8 * j)
        ctx.warp_barrier()
        for turn in range(t.warp_cols // 16):
            row, col = piece(ctx.lane, 32, turn, t.warp_cols, 8)
            ctx.store_vector(values, 0, ctx.load_vector(strip, (row, col), 8))
            finish(values, top + y + 16 * i + row, left + x + col)
            ctx.store_vector(out, (top + y + 16 * i + row, left + x + col), ctx.load_vector(values, 0, 8), masked=True)
        ctx.warp_barrier()
