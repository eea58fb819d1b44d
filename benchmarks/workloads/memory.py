"""Whether host and device memory stay flat over many executions, and over many plans."""

from __future__ import annotations

import gc
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.harness import Call, Result, random, require_close
from hybrid.providers import cublas, cublaslt

MIB = 1 << 20


def relu(y: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        y[i, j] = max(y[i, j], 0)


def _in_use(device: hy.Device) -> tuple[int, int]:
    gc.collect()
    free = total = 0
    if device.kind == "cuda":
        from cuda.bindings import runtime

        _, free, total = runtime.cudaMemGetInfo()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE, total - free


def _growth(what: str, device: hy.Device, call: Call, count: int) -> Result:
    """After a quarter as many calls again, in which allocators reach their working size."""
    marks = []
    for calls in (count // 4 + 1, count):
        for _ in range(calls):
            call()
        marks.append(_in_use(device))
    host, card = (after - before for before, after in zip(*marks, strict=True))
    figure = f"host {host / MIB:+.2f} MiB, device {card / MIB:+.2f} MiB"
    return Result(f"{count:,} {what}", figure, "under 2 MiB each", max(host, card) < 2 * MIB)


def _pipeline(rows: int) -> tuple[hy.TaskGraph, Call]:
    x, w, out = random((rows, 64)), random((64, 64)), np.empty((rows, 64), np.float32)
    hidden = hy.temp(x.shape, x.dtype)
    graph = (
        hy.TaskGraph("memory")
        .library_task("first", cublas.gemm, x, w, hidden)
        .task("relu", relu, hidden)
        .library_task("second", cublaslt.matmul, hidden, w, out)
    )
    return graph, lambda: require_close(out, np.maximum(x.astype(float) @ w, 0) @ w, 1e-5)


def measure(scale: float) -> Iterator[Result]:
    graph, check = _pipeline(8)
    with hy.ExecutionPlan(graph) as plan:
        yield _growth("executions", plan.device, plan.execute, int(100_000 * scale))
    check()
    graph, check = _pipeline(8192)  # large enough to be page-locked in place

    def cycle() -> None:
        with hy.ExecutionPlan(graph) as plan:
            plan.execute()

    yield _growth("plans built and closed", plan.device, cycle, max(int(200 * scale), 20))
    check()
