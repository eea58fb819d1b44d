"""The 5-point Poisson matrix in CSR, times a vector. NumPy has no sparse matrices, so its rung is SciPy."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task
from benchmarks.harness import random, refill
from benchmarks.workloads.spmv import csr_arrays, in_cupy, in_pytorch, poisson
from hybrid.providers import cusparse

COMPILES = False
THREADS, TURNS = 256, 8


def in_loops(data: Any, indices: Any, indptr: Any, x: Any, y: Any) -> None:
    for i in hy.parallel(len(y)):
        total = 0.0
        for k in range(indptr[i], indptr[i + 1]):
            total += data[k] * x[indices[k]]
        y[i] = total


def streamed(ctx: hy.KernelContext, data: Any, indices: Any, indptr: Any, x: Any, y: Any) -> None:
    """A group reads all its rows' entries in order, so that loads coalesce. Then each thread adds up one row's."""
    products, rows = ctx.shared(THREADS * TURNS, y.dtype), len(y)
    columns, terms = ctx.local(TURNS, indices.dtype), ctx.local(TURNS, y.dtype)
    first, last = indptr[ctx.group_idx * THREADS], indptr[min((ctx.group_idx + 1) * THREADS, rows)]
    begin, end = indptr[min(ctx.global_idx, rows)], indptr[min(ctx.global_idx + 1, rows)]
    total = 0.0
    for start in range(first, last, len(products)):
        for turn in range(TURNS):
            k = start + turn * THREADS + ctx.local_idx
            columns[turn], terms[turn] = (indices[k], data[k]) if k < last else (0, 0.0)
        for turn in range(TURNS):
            products[turn * THREADS + ctx.local_idx] = terms[turn] * x[columns[turn]]
        ctx.barrier()
        for k in range(max(begin - start, 0), min(end - start, len(products))):
            total += products[k]
        ctx.barrier()
    if ctx.global_idx < rows:
        y[ctx.global_idx] = total


def case(a: Any, name: str) -> Case:
    rows = a.shape[0]
    x, y = hy.asarray(random(a.shape[1], np.float64)), hy.zeros(rows)
    arrays, grid = (*map(hy.asarray, csr_arrays(a)), x, y), hy.Grid(-(-rows // THREADS), THREADS)
    theirs = *csr_arrays(a), x, np.zeros(rows)
    return Case(
        f"{name}, {rows:,} rows, float64",
        {
            LOOPS: hy.TaskGraph("loops").task("spmv", in_loops, *arrays),
            CONTEXT: hy.TaskGraph("context").task("spmv", streamed, *arrays, grid=grid),
            LIBRARY: library_task(cusparse.spmv, a, x, y).transfer_to_device(a, mode=hy.FIRST_EXECUTION),
        },
        y,
        expect=lambda: a @ x.numpy(),
        renew=lambda: refill(x),
        tolerance=1e-14,
        peers=peers.from_pytorch(functools.partial(in_pytorch, a), *theirs, compiled=COMPILES)
        + peers.from_cupy(functools.partial(in_cupy, a), *theirs),
        on_host=in_numpy(a.dot, x),
    )


def cases(scale: float) -> list[Maker]:
    return [lambda: case(poisson(max(round(2048 * scale**0.5), 2)), "Poisson")]
