"""Softmax by rows, in loop style."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close


def softmax(x: Any, out: Any) -> None:
    rows, columns = x.shape
    for i in hy.parallel(rows):
        top = -np.inf
        for j in hy.parallel(columns):
            top = max(top, x[i, j])
        total = 0
        for j in hy.parallel(columns):
            total += np.exp(x[i, j] - top)
        for j in hy.parallel(columns):
            out[i, j] = np.exp(x[i, j] - top) / total


def measure(scale: float) -> Iterator[Result]:
    shape = max(int(16384 * scale), 1), 4096
    x, out = hy.asarray(random(shape)), hy.empty(shape, np.float32)
    with hy.ExecutionPlan(hy.TaskGraph("softmax").task("softmax", softmax, x, out)) as plan:

        def check() -> None:
            weights = np.exp(refill(x))
            plan.execute()
            require_close(out, weights / weights.sum(axis=1, keepdims=True), 1e-6)

        theirs = peers.pytorch(lambda torch, x: torch.softmax(x, dim=1), x)
        yield race(f"{shape[0]:,} x {shape[1]:,} float32", plan.execute, check, theirs, 1.4)
