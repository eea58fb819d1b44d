"""A case is a function from a maker of arrays to its tasks, so that a plan and plain Python can each have their own."""

import numpy as np

import hybrid as hy
from tests.support import assert_same


class Arrays:
    def __init__(self, temp):
        self.temp, self.made, self._random = temp, [], np.random.default_rng(0)

    def whole(self, shape, dtype=np.float32):
        """Small whole numbers, whose sums are exact in any order."""
        return self.of(self._random.integers(-4, 5, shape).astype(dtype))

    def real(self, shape, dtype=np.float32):
        return self.of(self._random.standard_normal(shape).astype(dtype))

    def of(self, array):
        self.made.append(array)
        return array


def graph_of(tasks):
    graph = hy.TaskGraph("test")
    for k, (function, *args) in enumerate(tasks):
        graph.task(f"{function.__name__}{k}", function, *args)
    return graph


def groups(plan):
    return [len(step.tasks) for step in plan.steps]


def check(case, wanted, *said, tolerance=0, **options):
    """The plan has steps of `wanted` tasks each, explains itself with `said`, and agrees with plain Python twice."""
    ours, theirs = Arrays(hy.temp), Arrays(lambda shape, dtype: np.full(shape, 77, dtype))
    tasks = case(theirs)
    with hy.ExecutionPlan(graph_of(case(ours)), **options) as plan:
        text = plan.explain()
        assert groups(plan) == wanted, text
        assert all(phrase in text for phrase in said), text
        for _ in range(2):
            plan.execute()
            with np.errstate(all="ignore"):
                for function, *args in tasks:
                    function(*args)
            for actual, expected in zip(ours.made, theirs.made):
                assert_same(actual, expected, tolerance, tolerance)
        return plan.memory_bytes
