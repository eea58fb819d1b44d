"""CUTLASS's float16 product against cuBLAS, alone and with an epilogue written in Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cublas, cutlass


def soft_cap(x: Any) -> Any:
    return 3 * np.tanh(x * (1 / 3))


def apply(function: Callable[[Any], Any], x: Any) -> None:
    for i, j in hy.parallel(*x.shape):
        x[i, j] = function(np.float32(x[i, j]))


def _case(m: int, k: int, n: int, epilogue: Callable[[Any], Any] | None) -> Result:
    a, b, out = hy.asarray(random((m, k), "f2")), hy.asarray(random((k, n), "f2", k**-0.5)), hy.empty((m, n), "f2")
    ours = hy.TaskGraph("cutlass").library_task("gemm", cutlass.gemm, a, b, out, epilogue=epilogue)
    library = hy.TaskGraph("cublas").library_task("gemm", cublas.gemm, a, b, other := hy.empty((m, n), "f2"))
    with contextlib.ExitStack() as stack:
        plan = stack.enter_context(hy.ExecutionPlan(ours.pin("gemm")))

        def check() -> None:
            rows = slice(None, None, 7)
            expected = refill(a)[rows] @ refill(b, k**-0.5)
            plan.execute()
            require_close(out.numpy()[rows], epilogue(expected) if epilogue else expected, 1e-3)

        if epilogue:
            library.task("epilogue", apply, epilogue, other).pin("epilogue")
            theirs = {"cuBLAS and a kernel": stack.enter_context(hy.ExecutionPlan(library.pin("gemm"))).execute}
        else:
            theirs = {"cuBLAS": stack.enter_context(hy.ExecutionPlan(library.pin("gemm"))).execute}
        pytorch = {} if epilogue else peers.pytorch(lambda torch, a, b: a @ b, a, b, eager=False)
        case = f"{m:,} x {k:,} x {n:,}{', Python epilogue' * bool(epilogue)}"
        return race(case, plan.execute, check, {**theirs, **pytorch}, 0.95 if epilogue else 0.9)


def measure(scale: float) -> Iterator[Result]:
    for shape in ((4096, 4096, 4096), (8192, 768, 3072), (512, 4096, 2048)):
        m, k, n = (max(round(extent * scale ** (1 / 3) / 16), 1) * 16 for extent in shape)
        yield _case(m, k, n, None)
        yield _case(m, k, n, soft_cap)
