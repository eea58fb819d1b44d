"""Square matrix products as library tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cublas, cublaslt


def _case(n: int, dtype: Any, result: Any, tolerance: float) -> Result:
    a, b, out = hy.asarray(random((n, n), dtype)), hy.asarray(random((n, n), dtype)), hy.empty((n, n), result)
    graph = hy.TaskGraph("gemm")
    if a.dtype.itemsize == 1:  # on both sides, float8 takes its second operand by columns
        scales = [hy.asarray(np.ones(1, np.float32)) for _ in range(2)]
        graph.library_task("gemm", cublaslt.matmul, a, b.T, out, scale_a=scales[0], scale_b=scales[1])
        theirs = peers.pytorch(
            lambda torch, a, b, s, t: torch._scaled_mm(a, b.T, s, t, out_dtype=torch.bfloat16), a, b, *scales
        )
    else:
        graph.library_task("gemm", cublas.gemm, a, b, out)
        theirs = peers.pytorch(lambda torch, a, b: a @ b, a, b)
    with hy.ExecutionPlan(graph.pin("gemm")) as plan:

        def check() -> None:
            expected = refill(a) @ refill(b.T if a.dtype.itemsize == 1 else b)
            plan.execute()
            require_close(out, expected, tolerance)

        return race(f"{n:,} cubed, {a.dtype}", plan.execute, check, theirs, 0.97)


def measure(scale: float) -> Iterator[Result]:
    n = max(round(256 * scale ** (1 / 3)), 1) * 16
    yield _case(n, np.float32, np.float32, 1e-5)
    yield _case(n, np.float16, np.float16, 1e-3)
    yield _case(n, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, 5e-3)
