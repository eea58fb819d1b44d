"""A matrix-vector product in loop style, against cuBLAS."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cublas


def gemv(a: Any, x: Any, y: Any) -> None:
    for i in hy.parallel(a.shape[0]):
        total = 0
        for j in hy.parallel(a.shape[1]):
            total += a[i, j] * x[j]
        y[i] = total


def measure(scale: float) -> Iterator[Result]:
    m, n = max(int(16384 * scale), 1), 4096
    a, x, y = hy.asarray(random((m, n))), hy.asarray(random(n)), hy.empty(m, np.float32)
    with (
        hy.ExecutionPlan(hy.TaskGraph("gemv").task("gemv", gemv, a, x, y)) as plan,
        hy.ExecutionPlan(hy.TaskGraph("library").library_task("gemv", cublas.gemv, a, x, y).pin("gemv")) as library,
    ):

        def check() -> None:
            expected = refill(a) @ refill(x)
            plan.execute()
            require_close(y, expected, 1e-6)

        theirs = peers.pytorch(lambda torch, a, x: torch.mv(a, x), a, x)
        theirs |= {"cuBLAS as a library task": library.execute} if plan.device.kind == "cuda" else {}
        yield race(f"{m:,} x {n:,} float32", plan.execute, check, theirs, 1.0)
