"""What `execute` adds to a bare launch and wait of its own CUDA Graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, left_out, require_close, time_together


def increment(x: Any) -> None:
    x[0] += 1


def _bare(plan: Any) -> Call:
    """The peer reaches inside the plan, as it has to launch the very same graph."""
    from cuda.bindings import driver

    launch, wait = driver.cuGraphLaunch, driver.cuStreamSynchronize
    executable, stream = plan._binder.first.runs[0].recording.executable, plan._queue.stream.handle
    driver.cuCtxSetCurrent(plan.device.context)
    return lambda: (launch(executable, stream), wait(stream))


def _case(case: str, nodes: int, x: hy.Array) -> Result:
    graph = hy.TaskGraph("overhead")
    for k in range(nodes):
        graph.task(f"increment {k}", increment, x).pin(f"increment {k}")
    with hy.ExecutionPlan(graph) as plan:
        if len(plan.steps) != nodes:
            raise AssertionError(f"the plan has {len(plan.steps)} steps, not {nodes}")

        def check(start: int) -> None:
            x.copy_from(start)
            plan.execute()
            require_close(x, np.array([start + nodes]), 0)

        check(3)
        bare = {"bare cuGraphLaunch": _bare(plan)} if plan.device.kind == "cuda" else {}
        times = time_together({"Hybrid": plan.execute, **bare})
        check(500)
    if not bare:
        left_out["bare cuGraphLaunch"] = peers.NO_GPU
        return Result(case, "no peer here", times=times)
    extra = times["Hybrid"].median - times["bare cuGraphLaunch"].median
    return Result(case, f"{extra:+.2f} us over a bare launch", "at most 3 us", extra <= 3, times)


def measure(scale: float) -> Iterator[Result]:
    yield _case("1 node", 1, hy.zeros(1, np.int64))
    yield _case("100 nodes", 100, hy.zeros(1, np.int64))
    if torch := peers.load_torch():  # its stream has to be followed, and its address checked
        yield _case("1 node, on a PyTorch tensor", 1, hy.asarray(torch.zeros(1, dtype=torch.int64, device="cuda")))
