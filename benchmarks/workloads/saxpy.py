"""y = a * x + y, in loop style."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close


def saxpy(a: float, x: Any, y: Any) -> None:
    for i in hy.parallel(len(x)):
        y[i] += a * x[i]


def measure(scale: float) -> Iterator[Result]:
    n = int(2**28 * scale)
    x, y = (hy.asarray(random(n)) for _ in range(2))
    with hy.ExecutionPlan(hy.TaskGraph("saxpy").task("saxpy", saxpy, 0.5, x, y)) as plan:

        def check() -> None:
            expected = 0.5 * refill(x) + refill(y)
            plan.execute()
            require_close(y, expected, 1e-7)

        theirs = peers.pytorch(lambda torch, x, y: y.add_(x, alpha=0.5), x, y)
        yield race(f"{n:,} float32", plan.execute, check, theirs, 0.95)
