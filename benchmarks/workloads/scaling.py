"""How the time to build a plan grows with its tasks. No two of its kernels are alike."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.harness import Result, require_close
from hybrid.providers import cublas


def shift(x: Any, amount: int, out: Any) -> None:
    for i in hy.parallel(len(x)):
        out[i] = x[i] + amount


def _build(tasks: int) -> float:
    """Three kernels to each library call, each on its own rows of one NumPy array."""
    rows, graph, total = np.zeros((tasks + 1, 256), np.float32), hy.TaskGraph("scaling"), 0
    start = time.perf_counter()
    for k in range(tasks):
        if k % 4 == 3:
            graph.library_task(f"task {k}", cublas.axpy, 1, rows[k], rows[k + 1])
        else:
            graph.task(f"task {k}", shift, rows[k], k, rows[k + 1])
            total += k
    with hy.ExecutionPlan(graph) as plan:
        seconds = time.perf_counter() - start
        plan.execute()
    require_close(rows[-1], np.full(256, total), 0)
    return seconds


def measure(scale: float) -> Iterator[Result]:
    few = max(int(100 * scale), 4)
    times = {}
    for tasks in (8, few, 10 * few):  # the first loads the libraries
        with tempfile.TemporaryDirectory() as os.environ["HYBRID_CACHE_DIR"]:
            times[tasks] = _build(tasks), min(_build(tasks), _build(tasks))
    for cache, small, large in zip(("cold", "warm"), times[few], times[10 * few], strict=True):
        figure = f"{few} tasks in {small:.2f} s, {10 * few:,} in {large:.2f} s: {large / small:.1f} times as long"
        yield Result(f"{cache} cache", figure, "at most 13 times", large <= 13 * small)
