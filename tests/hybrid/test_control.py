"""Loops and branches on the device."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from hybrid.provider import operation
from hybrid.providers import cublas
from tests.hybrid.toys import add, blank, count_down, double, execute, move, moving, numbers, one, scale

both_modes = pytest.mark.parametrize("cuda_graph", [True, False])


def adding(total, name="body"):
    return hy.TaskGraph(name).task("add", add, numbers(), total)


@both_modes
def test_a_loop_tests_first_and_stops_at_its_cap(cuda_graph):
    left, flag, count, total = one(0), one(0), one(-1, np.int64), blank()
    body = adding(total).task("count", count_down, left, flag)
    graph = hy.TaskGraph("g").loop_while("loop", flag, body, max_iterations=10, iterations=count)
    with hy.ExecutionPlan(graph, cuda_graph=cuda_graph) as plan:
        for wanted, passes in [(3, 3), (0, 0), (1, 1), (10, 10), (50, 10), (2, 2)]:
            left[0], flag[0], total[:] = wanted, wanted, 0
            plan.execute()
            assert (count[0], left[0], flag[0] != 0) == (passes, wanted - passes, wanted > 10)
            assert total.tolist() == (passes * numbers()).tolist()
        assert [step.tasks for step in plan.steps] == [("loop",), ("add", "count")]
        unrolled = ", 8 iterations in each pass" * (cuda_graph and plan.device.overlaps_launches)
        assert f"while the flag is set, at most 10 times{unrolled}:\n      step 2: 'add', 'count'" in plan.explain()


@both_modes
def test_params_in_and_round_a_loop(cuda_graph):
    x, flag, count = (
        hy.Param(name, hy.asarray(a)) for name, a in [("x", blank()), ("flag", one(1)), ("n", one(0, "u1"))]
    )
    body = (
        hy.TaskGraph("body")
        .task("scale", scale, x, hy.Param("factor", 2.0), x)
        .library_task("half", cublas.scal, 0.5, x)
    )
    graph = hy.TaskGraph("g").loop_while("loop", flag, body, hy.Param("most", np.int16(2)), count)
    with hy.ExecutionPlan(graph, cuda_graph=cuda_graph) as plan:
        for most, go in [(3, 1), (0, 1), (-5, 1), (4, 0), (5, 7)]:
            x, n = hy.asarray(numbers()), hy.asarray(np.full(2, 9, np.uint8))
            plan.execute(x=x, flag=hy.asarray(one(go)), n=n[1:], most=most, factor=6)
            passes = max(most, 0) * bool(go)
            assert (x.numpy().tolist(), n.numpy().tolist()) == ((numbers() * 3**passes).tolist(), [9, passes])


@both_modes
def test_a_branch_takes_one_side(cuda_graph):
    flag, a, b, c = one(0), blank(), blank(), blank()
    graph = hy.TaskGraph("g").branch("either", flag, moving(numbers(), a), moving(numbers(), b))
    graph.branch("perhaps", hy.Param("go", False), moving(numbers(), c)).branch("idle", flag, hy.TaskGraph("nothing"))
    with hy.ExecutionPlan(graph, cuda_graph=cuda_graph) as plan:
        for flag[0], go in [(1, False), (0, True), (-3, True), (0, False)]:
            a[:] = b[:] = c[:] = -1
            plan.execute(go=go)
            for array, written in [(a, flag[0]), (b, not flag[0]), (c, go)]:
                assert array.tolist() == (numbers().tolist() if written else [-1] * 8)


@both_modes
def test_a_flag_is_true_where_numpy_says_so(cuda_graph):
    floats = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32, np.float64, np.complex64
    flags = [one(value, dtype) for dtype in floats for value in (0, -0.0, np.nan, -0.5)]
    flags += [one(v, np.complex128) for v in (complex(-0.0, -0.0), 5e-324j)] + [np.array(True), one(1e-45, "f4")[None]]
    flags += [one(-128, np.int8), one(256, ">i2"), one(2**63, np.uint64), one(0, np.int64), one(False, bool)]
    graph, taken = hy.TaskGraph("g"), blank(len(flags))
    for k, flag in enumerate(flags):
        graph.branch(str(k), flag, moving(numbers(1), taken[k : k + 1]))
    execute(graph, cuda_graph=cuda_graph)
    assert taken.tolist() == [bool(flag.item()) for flag in flags]


@both_modes
@pytest.mark.parametrize("seed", range(6))
def test_random_nests_against_python(seed, cuda_graph):
    rng = random.Random(seed)
    ints, floats = [one(rng.randrange(4)) for _ in range(6)], [numbers() * k for k in range(3)]

    def grow(depth):
        """A graph, and a function that does the same to other arrays."""
        graph, parts = hy.TaskGraph("g"), []
        for k in range(rng.randint(1, 4)):
            kind = rng.choice(["add", "count", "move", "axpy"] + ["loop", "branch"] * 2 * (depth < 3))
            (i, j), (a, b), most = rng.sample(range(6), 2), rng.sample(range(3), 2), rng.randrange(4)
            (then, run_then), (other, run_other) = (grow(depth + 1) if kind in "loop branch" else (0, 0) for _ in "ab")
            {
                "add": lambda: graph.task(str(k), add, floats[a], floats[b]),
                "count": lambda: graph.task(str(k), count_down, ints[i], ints[j]),
                "move": lambda: graph.library_task(str(k), move, ints[i], ints[j]),
                "axpy": lambda: graph.library_task(str(k), cublas.axpy, -1, floats[a], floats[b]),
                "loop": lambda: graph.loop_while(str(k), ints[i], then, most, ints[j]),
                "branch": lambda: graph.branch(str(k), ints[i], then, other),
            }[kind]()
            parts.append((kind, i, j, a, b, most, run_then, run_other))

        def run(ints, floats):
            for kind, i, j, a, b, most, run_then, run_other in parts:
                if kind in ("add", "axpy"):
                    floats[b] += floats[a] if kind == "add" else -floats[a]
                elif kind == "count":
                    count_down(ints[i], ints[j])
                elif kind == "move":
                    ints[j][:] = ints[i]
                elif kind == "branch":
                    (run_then if ints[i][0] else run_other)(ints, floats)
                else:
                    count = 0
                    while ints[i][0] and count < most:
                        run_then(ints, floats)
                        count += 1
                    ints[j][0] = count

        return graph, run

    graph, run = grow(0)
    with hy.ExecutionPlan(graph, cuda_graph=cuda_graph) as plan:
        for _ in range(4):
            for array in ints:
                array[0] = rng.randrange(4)
            expected = [[array.copy() for array in arrays] for arrays in (ints, floats)]
            run(*expected)
            plan.execute()
            assert np.array_equal(ints, expected[0]) and np.array_equal(floats, expected[1])


def test_a_temporary_lasts_through_the_passes_and_a_body_may_be_used_twice():
    t, out = hy.temp(8, np.float32), blank()
    body = hy.TaskGraph("body").task("double", double, t, t)
    graph = moving(numbers(), t).loop_while("a", one(1), body, 3).loop_while("b", one(1), body.snapshot(), 2)
    body.task("too late", double, t, t)
    execute(graph.library_task("out", move, t, out))
    assert out.tolist() == (32 * numbers()).tolist()


def test_reads_of_a_temporary_that_only_an_earlier_pass_writes():
    t, out, later = hy.temp(8, np.float32), blank(), one(0)
    with pytest.raises(hy.GraphError, match="task 'move': .* read before it is written"):
        execute(hy.TaskGraph("g").loop_while("loop", one(1), moving(t, out).library_task("w", move, numbers(), t), 2))
    with pytest.raises(hy.GraphError, match="task 'loop': 'flag', a temporary, is read before it is written"):
        execute(hy.TaskGraph("g").loop_while("loop", t[:1], moving(numbers(), t), 2))
    body = hy.TaskGraph("body").branch("not the first", later, moving(t, out))
    body.library_task("write", move, numbers(), t).library_task("mark", move, one(1), later)
    execute(hy.TaskGraph("g").loop_while("loop", one(1), body, 2))
    assert out.tolist() == numbers().tolist()


def test_declarations_in_a_body_hold():
    total = blank()
    with hy.ExecutionPlan(
        hy.TaskGraph("g").loop_while("loop", one(1), adding(total).persist_on_device(total), 3)
    ) as plan:
        plan.execute()
        plan.execute()
        assert not total.any()
        plan.transfer_to_host(total)
    assert total.tolist() == (6 * numbers()).tolist()


@operation
def unfit(source, out):
    return dataclasses.replace(move(source, out), loop_safe=False)


def test_an_operation_that_cannot_sit_in_a_body_is_refused_by_name():
    body, graph = hy.TaskGraph("body").library_task("talk", unfit, numbers(), blank()), hy.TaskGraph("g")
    for control in (graph.loop_while, graph.branch):
        with pytest.raises(hy.GraphError, match="task 'talk': toy/mover/move cannot stand in the body of 'outer'"):
            control("outer", one(1), body)
    assert not graph.snapshot()._tasks


@pytest.mark.parametrize(
    "change, message",
    [
        ({"flag": True}, "flag is a one-element array"),
        ({"flag": blank(2)}, r"flag must hold one element, but is float32\[2\]"),
        ({"body": double}, "a body is a hy.TaskGraph, not function"),
        ({"max_iterations": -1}, "max_iterations is an integer of 0 or more"),
        ({"max_iterations": 2.0}, "max_iterations is an integer"),
        ({"max_iterations": hy.Param("n", 2.0)}, "max_iterations is an integer"),
        ({"iterations": blank(1)}, "array of integers"),
        ({"iterations": np.frombuffer(bytes(4), np.int32)}, "iterations is written, but the array is read-only"),
        (dict.fromkeys(["flag", "iterations"], one(1)), "are the same element"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises(hy.GraphError, match=f"task 'loop': .*{message}"):
        hy.TaskGraph("g").loop_while("loop", **{"flag": one(1), "body": hy.TaskGraph("body")} | change)


def test_nesting_has_a_limit():
    graph = adding(total := blank())
    for _ in range(32):
        graph = hy.TaskGraph("g").loop_while("loop", one(1), graph, 1)
    execute(graph)
    assert total.tolist() == numbers().tolist()
    with pytest.raises(hy.GraphError, match="nest at most 32 deep"):
        hy.TaskGraph("g").branch("deeper", one(1), graph)
