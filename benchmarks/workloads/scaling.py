"""How the time to build a plan grows with its tasks. No two of its kernels are alike."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.harness import Result, require_close
from hybrid.providers import cublas


def shift(x: Any, amount: int, out: Any) -> None:
    for i in hy.parallel(len(x)):
        out[i] = x[i] + amount


def _mixed(tasks: int) -> tuple[hy.TaskGraph, Any, int]:
    """Three kernels to each library call, each on its own rows of one NumPy array."""
    rows, graph, total = np.zeros((tasks + 1, 256), np.float32), hy.TaskGraph("scaling"), 0
    for k in range(tasks):
        if k % 4 == 3:
            graph.library_task(f"task {k}", cublas.axpy, 1, rows[k], rows[k + 1]).pin(f"task {k}")
        else:
            graph.task(f"task {k}", shift, rows[k], k, rows[k + 1])
            total += k
    return graph, rows[-1], total


def _fusing(tasks: int) -> tuple[hy.TaskGraph, Any, int]:
    """Kernels alone, each of which can fuse with the next, and a temporary between each two."""
    first, last = np.zeros((2, 256), np.float32)
    rows, graph = [first, *(hy.temp(256, np.float32) for _ in range(tasks - 1)), last], hy.TaskGraph("scaling")
    for k in range(tasks):
        graph.task(f"task {k}", shift, rows[k], k, rows[k + 1])
    return graph, last, sum(range(tasks))


def _build(make: Callable[[int], tuple[hy.TaskGraph, Any, int]], tasks: int) -> tuple[float, int]:
    """The seconds, and the plan's steps."""
    start = time.perf_counter()
    graph, out, total = make(tasks)
    with hy.ExecutionPlan(graph) as plan:
        seconds, steps = time.perf_counter() - start, len(plan.steps)
        plan.execute()
    require_close(out, np.full(256, total), 0)
    return seconds, steps


def measure(scale: float) -> Iterator[Result]:
    few = max(int(100 * scale), 4)
    for title, make in {"kernels and library calls": _mixed, "a chain that fuses": _fusing}.items():
        builds = {}
        for tasks in (8, few, 10 * few):  # the first loads the libraries
            with tempfile.TemporaryDirectory() as os.environ["HYBRID_CACHE_DIR"]:
                builds[tasks] = _build(make, tasks), min(_build(make, tasks), _build(make, tasks))
        for cache, (small, _), (large, steps) in zip(("cold", "warm"), builds[few], builds[10 * few], strict=True):
            figure = (
                f"{few:,} tasks in {small:.2f} s, and {10 * few:,} in {large:.2f} s, {large / small:.1f} times as "
                f"long; steps left: {steps:,}"
            )
            yield Result(f"{title}, {cache} cache", figure, "at most 13 times", large <= 13 * small)
