"""What it costs to change a Param at every execution, beside the same one-node plan with nothing to change."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, require_close, time_together
from benchmarks.workloads.overhead import increment
from hybrid.providers import cublas


def advance(x: Any, step: Any) -> None:
    x[0] += step


def _plan(*args: Any) -> hy.ExecutionPlan:
    return hy.ExecutionPlan(hy.TaskGraph("params").task("increment", *args))


def _compare(case: str, plain: hy.ExecutionPlan, ours: Call, check: Call, most: float | None) -> Result:
    values = itertools.cycle((0, 1))

    def unchanged() -> None:
        next(values)  # as our side does, since making up a value is no part of the cost
        plain.execute()

    check()
    with plain:
        times = time_together({"Hybrid": ours, "with no Param": unchanged}, 0.6, rounds=200)
    check()
    extra = 100 * (times["Hybrid"].median / times["with no Param"].median - 1)
    judged = most is not None and plain.device.kind == "cuda"
    return Result(case, f"{extra:+.0f}%", f"at most {most}%" * judged, extra <= (most or 0) if judged else None, times)


def _scalar(kind: type) -> Result:
    x = hy.zeros(1, kind)
    steps = itertools.cycle([kind(k) for k in range(100)])
    with _plan(advance, x, hy.Param("step", kind(0))) as plan:

        def check() -> None:
            x.copy_from(1)
            plan.execute(step=kind(5))
            plan.execute(step=kind(7))
            require_close(x, np.array([13]), 0)

        plain = _plan(increment, hy.zeros(1, np.int64))
        return _compare(f"a new {kind.__name__}", plain, lambda: plan.execute(step=next(steps)), check, 25)


def _arrays(case: str, make: Callable[[], Any], add: Callable[[Any], hy.ExecutionPlan], most: float | None) -> Result:
    """`add(x)` is a plan that adds 1 to the one element of `x`."""
    pair = make(), make()
    turns = itertools.cycle(pair)
    with add(hy.Param("x", make())) as plan:

        def check() -> None:
            before = [hy.asarray(x).numpy() for x in pair]
            for k in (0, 1, 0):
                plan.execute(x=pair[k])
            require_close(
                [hy.asarray(x).numpy() - start for x, start in zip(pair, before, strict=True)], np.array([[2], [1]]), 0
            )

        return _compare(case, add(make()), lambda: plan.execute(x=next(turns)), check, most)


def measure(scale: float) -> Iterator[Result]:
    def by_a_kernel(x: Any) -> hy.ExecutionPlan:
        return _plan(increment, x)

    def by_cublas(x: Any) -> hy.ExecutionPlan:
        graph = hy.TaskGraph("params").library_task("axpy", cublas.axpy, 1, hy.asarray([1.0]), x)
        return hy.ExecutionPlan(graph.pin("axpy"))

    yield _scalar(float)
    yield _scalar(int)
    yield _arrays("two device arrays in turn", lambda: hy.zeros(1, np.int64), by_a_kernel, 50)
    yield _arrays("the same, in cuBLAS", lambda: hy.zeros(1), by_cublas, 50)
    if torch := peers.load_torch():
        yield _arrays("two PyTorch tensors in turn", lambda: torch.zeros(1, dtype=torch.int64).cuda(), by_a_kernel, 50)
