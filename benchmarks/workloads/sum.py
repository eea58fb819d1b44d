"""The sum of a vector, in loop style."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, require_close


def total(x: Any, out: Any) -> None:
    s = 0
    for i in hy.parallel(len(x)):
        s += x[i]
    out[0] = s


def measure(scale: float) -> Iterator[Result]:
    n = int(2**28 * scale)
    x, out = hy.asarray(random(n)), hy.empty(1, np.float32)
    with hy.ExecutionPlan(hy.TaskGraph("sum").task("sum", total, x, out)) as plan:

        def check() -> None:
            values = random(n) + np.float32(1)  # a mean of zero would leave only rounding error to compare
            x.copy_from(values)
            plan.execute()
            require_close(out, values.sum(dtype=np.float64, keepdims=True), 1e-6)

        yield race(f"{n:,} float32", plan.execute, check, peers.pytorch(lambda torch, x: x.sum(), x), 0.95)
