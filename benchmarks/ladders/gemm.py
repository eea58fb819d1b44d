"""A square product in float16."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from docs.examples import gemm
from hybrid.providers import cublas

COMPILES = False


def in_loops(a: Any, b: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        total = np.float32(0)
        for k in range(a.shape[1]):
            total += np.float32(a[i, k]) * b[k, j]
        out[i, j] = total


def _product(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def case(n: int) -> Case:
    a, b, out = hy.asarray(random((n, n), "f2")), hy.asarray(random((n, n), "f2")), hy.empty((n, n), "f2")
    sample = spread(n, 64)
    return Case(
        f"{n:,} x {n:,} x {n:,}, float16",
        {
            LOOPS: hy.TaskGraph("loops").task("gemm", in_loops, a, b, out),
            CONTEXT: gemm.product("tensor_core", a, b, out),
            LIBRARY: library_task(cublas.gemm, a, b, out),
        },
        out,
        expect=lambda: double(a[sample]) @ double(b),
        renew=lambda: refill(a[sample]),
        tolerance=1e-3,
        peers=peers.from_pytorch(peers.whole(_product), a, b, compiled=COMPILES)
        + peers.from_cupy(peers.plain(_product), a, b),
        sample=sample,
        on_host=in_numpy(np.matmul, a, b),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(256 * scale ** (1 / 3)), 1) * 16)]
