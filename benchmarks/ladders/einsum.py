"""A contraction over two axes, which its operands have in opposite orders."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from docs.examples import gemm
from hybrid.providers import cutensor

SUBSCRIPTS, THREADS = "ikl,lkj->ij", 128


def in_loops(a: Any, b: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        total = np.float32(0)
        for k in range(a.shape[1]):
            for m in range(a.shape[2]):
                total += a[i, k, m] * b[m, k, j]
        out[i, j] = total


def swap_axes(ctx: hy.KernelContext, b: Any, out: Any) -> None:
    k, m, j = ctx.group_idz, ctx.group_idy, 4 * ctx.global_idx
    ctx.store_vector(out, (k, m, j), ctx.load_vector(b, (m, k, j), 4, masked=True), masked=True)


def _as_a_product(a: hy.Array, b: hy.Array, out: hy.Array) -> hy.TaskGraph:
    """With `b`'s first two axes swapped, it is the float32 product of docs/examples/gemm.py."""
    swapped = hy.temp((*a.shape[1:], b.shape[2]), b.dtype)
    copies = hy.Grid((gemm.ceil_div(b.shape[2], 4 * THREADS), *b.shape[:2]), THREADS)
    grid, tiling = gemm.launch("register_tiled", out.shape)
    matrices = a.reshape(len(a), -1), swapped.reshape(-1, b.shape[2])
    graph = hy.TaskGraph("context").task("swap", swap_axes, b, swapped, grid=copies)
    return graph.task("product", gemm.register_tiled, *matrices, out, *tiling, grid=grid)


def _contract(xp: Any, a: Any, b: Any) -> Any:
    return xp.einsum(SUBSCRIPTS, a, b)


def case(n: int, depth: int) -> Case:
    a, b, out = hy.asarray(random((n, depth, depth))), hy.asarray(random((depth, depth, n))), hy.empty((n, n), "f4")
    sample, contract = spread(n, 32), functools.partial(np.einsum, SUBSCRIPTS, optimize=True)
    return Case(
        f"{SUBSCRIPTS}, {n:,} x {depth} x {depth}, float32",
        {
            LOOPS: hy.TaskGraph("loops").task("einsum", in_loops, a, b, out),
            CONTEXT: _as_a_product(a, b, out),
            LIBRARY: library_task(cutensor.einsum, SUBSCRIPTS, a, b, out=out),
        },
        out,
        expect=lambda: contract(double(a[sample]), double(b)),
        renew=lambda: refill(a[sample]),
        tolerance=1e-5,
        peers=peers.from_pytorch(peers.whole(_contract), a, b) + peers.from_cupy(peers.plain(_contract), a, b),
        sample=sample,
        on_host=in_numpy(contract, a, b),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(128 * scale**0.5), 1) * 16, 64)]
