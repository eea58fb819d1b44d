"""A matrix times a vector, which the speed of memory limits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from benchmarks.workloads.gemv import gemv
from hybrid.providers import cublas

THREADS = 128


def by_groups(ctx: hy.KernelContext, a: Any, x: Any, y: Any) -> None:
    """A group takes a row, and each thread 16 bytes of it at a time."""
    sums, total = ctx.shared(THREADS // 32, np.float32), np.float32(0)
    for start in ctx.unroll(range(0, len(x), 4 * THREADS)):
        at = start + 4 * ctx.local_idx
        row, column = ctx.load_vector(a, (ctx.group_idx, at), 4, masked=True), ctx.load_vector(x, at, 4, masked=True)
        for k in (0, 1, 2, 3):
            total += row[k] * column[k]
    total = ctx.warp_sum(total)
    if ctx.lane == 0:
        sums[ctx.warp] = total
    ctx.barrier()
    if ctx.local_idx == 0:
        for warp in range(1, len(sums)):
            total += sums[warp]
        y[ctx.group_idx] = total


def _product(xp: Any, a: Any, x: Any) -> Any:
    return a @ x


def case(m: int, n: int) -> Case:
    a, x, y, sample = hy.asarray(random((m, n))), hy.asarray(random(n)), hy.empty(m, np.float32), spread(m, 256)
    return Case(
        f"{m:,} x {n:,}, float32",
        {
            LOOPS: hy.TaskGraph("loops").task("gemv", gemv, a, x, y),
            CONTEXT: hy.TaskGraph("context").task("gemv", by_groups, a, x, y, grid=hy.Grid(m, THREADS)),
            LIBRARY: library_task(cublas.gemv, a, x, y),
        },
        y,
        expect=lambda: double(a[sample]) @ double(x),
        renew=lambda: refill(x),
        tolerance=1e-5,
        peers=peers.from_pytorch(peers.whole(_product), a, x) + peers.from_cupy(peers.plain(_product), a, x),
        sample=sample,
        on_host=in_numpy(np.matmul, a, x),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(16384 * scale), 1), 4096)]
