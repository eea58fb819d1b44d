"""A ResNet layer: 3 x 3 filters in float16, channels last. Arrays here have their axes in that order too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from benchmarks.ladders import tiles
from docs.examples.gemm import Tiling
from hybrid.providers import cudnn

COMPILES = False
TILING = Tiling(rows=256, cols=64, depth=32, warp_rows=64, warp_cols=64, stages=3)


def in_loops(x: Any, w: Any, out: Any) -> None:
    """`w` has its filters along the last axis, so that neighbouring iterations read neighbouring weights."""
    _, height, width, channels = x.shape
    for n, row, col, f in hy.parallel(*out.shape):
        total = np.float32(0)
        for r in range(max(row - 1, 0), min(row + 2, height)):
            for s in range(max(col - 1, 0), min(col + 2, width)):
                for c in range(channels):
                    total += np.float32(x[n, r, s, c]) * w[r - row + 1, s - col + 1, c, f]
        out[n, row, col, f] = total


def implicit_gemm(ctx: hy.KernelContext, x: Any, w: Any, out: Any) -> None:
    """A product with a row for each pixel, whose windows are gathered as they are copied. A mask is the padding."""
    _, height, width, channels = x.shape

    def place(pixel: int, k: int) -> tuple[int, ...]:
        tap = k // channels
        return (
            pixel // (height * width),
            pixel // width % height + tap // 3 - 1,
            pixel % width + tap % 3 - 1,
            k % channels,
        )

    tiles.product(ctx, x, place, w, lambda values, row, col: None, out, TILING)


def _in_numpy(x: Any, w: Any) -> Any:
    """An image at a time, whose windows fit in the cache."""
    out, filters = np.empty((*x.shape[:3], len(w)), x.dtype), w.reshape(len(w), -1).T
    for image, result in zip(x, out, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
        np.matmul(windows.transpose(0, 1, 3, 4, 2).reshape(-1, len(filters)), filters, out=result.reshape(-1, len(w)))
    return out


def _in_pytorch(torch: Any, compiler: Any, x: Any, w: Any) -> Callable[[], Any]:
    x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    return lambda: torch.nn.functional.conv2d(x, w, padding=1).permute(0, 2, 3, 1)


def case(batch: int, side: int, channels: int) -> Case:
    x, w = hy.asarray(random((batch, side, side, channels), "f2")), hy.asarray(random((channels, 3, 3, channels), "f2"))
    out, filters_last = hy.empty(x.shape, x.dtype), hy.asarray(w.numpy().transpose(1, 2, 3, 0).copy())
    matrix, pixels, sample = w.reshape(channels, -1), out.reshape(-1, channels), spread(batch, 3)
    return Case(
        f"{batch} x {channels} x {side} x {side}, 3 x 3 filters, float16",
        {
            LOOPS: hy.TaskGraph("loops").task("conv", in_loops, x, filters_last, out),
            CONTEXT: hy.TaskGraph("context").task(
                "conv", implicit_gemm, x, matrix, pixels, grid=tiles.grid(pixels, TILING)
            ),
            LIBRARY: library_task(cudnn.conv2d, *(array.transpose(0, 3, 1, 2) for array in (x, w, out)), padding=1),
        },
        out,
        expect=lambda: _in_numpy(double(x[sample]), double(w)),
        renew=lambda: refill(x[sample]),
        tolerance=1e-3,
        peers=peers.from_pytorch(_in_pytorch, x, w, compiled=COMPILES),
        sample=sample,
        on_host=in_numpy(_in_numpy, x, w),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(64 * scale), 1), 56, 64)]
