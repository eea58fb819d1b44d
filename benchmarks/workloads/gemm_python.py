"""The two fast kernels of docs/examples/gemm.py, against cuBLAS with TF32 off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.harness import Call, Result, left_out, race, random, require_close, rng
from benchmarks.peers import NO_GPU
from docs.examples import gemm
from hybrid.providers import cublas


def _case(kernel: str, n: int, dtype: Any, tolerance: float, target: float) -> Result:
    a, b, out = (hy.empty((n, n), dtype) for _ in range(3))
    with contextlib.ExitStack() as stack:
        plan = stack.enter_context(hy.ExecutionPlan(gemm.product(kernel, a, b, out)))

        def check() -> None:
            left, right = random((2, n, n), dtype)
            rows = np.append(rng.integers(n, size=126), [0, -1])
            a.copy_from(left)
            b.copy_from(right)
            plan.execute()
            require_close(out.numpy()[rows], left[rows].astype(np.float64) @ right.astype(np.float64), tolerance)

        theirs: dict[str, Call] = {}
        if out.device.kind == "cuda":
            library = hy.TaskGraph("cublas").library_task("gemm", cublas.gemm, a, b, hy.empty((n, n), dtype))
            theirs["cuBLAS"] = stack.enter_context(hy.ExecutionPlan(library.pin("gemm"))).execute
        else:
            left_out["cuBLAS"] = NO_GPU
        return race(f"{n:,} cubed, {out.dtype}, {kernel}", plan.execute, check, theirs, target)


def measure(scale: float) -> Iterator[Result]:
    n = max(round(256 * scale ** (1 / 3)), 1) * 16
    yield _case("tensor_core", n, np.float16, 1e-3, 0.55)
    yield _case("register_tiled", n, np.float32, 1e-5, 0.7)
