"""What the fuzzer's graphs have found in the optimiser, shrunk."""

import numpy as np

import hybrid as hy
from hybrid.fuzz.graphs import kernels
from hybrid.providers import cublas


def test_a_task_with_nothing_to_do_may_stand_between_two_kernels():
    x, y, out = np.arange(4.0), hy.temp(4, np.float64), np.empty(4)
    graph = (
        hy.TaskGraph("g")
        .task("first", kernels.scale, x, 2, y)
        .library_task("nothing", cublas.scal, 3, np.empty(0))
        .task("second", kernels.add, x, y, out)
    )
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
    assert out.tolist() == [0, 3, 6, 9]
