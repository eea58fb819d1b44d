"""`concurrent=True`: what waits for what, and that any order that this allows gives the same results."""

import dataclasses
import random

import numpy as np
import pytest

import hybrid as hy
from hybrid.devices.commands import Concurrent, Control, linked, walk
from hybrid.devices.cuda.driver import check
from hybrid.provider import operation
from hybrid.providers import cublas
from tests.hybrid.toys import count_down, double, move, one, scale
from tests.hybrid.workspaces import ROW, chain, relay, row, values, with_libraries


@pytest.fixture(autouse=True)
def any_order(monkeypatch):
    monkeypatch.setattr(Concurrent, "_shuffle", random.Random(0))


def items_of(plan):
    return plan._binder.first.runs[0].items


def waits(items):
    """For each task, those that it waits for directly."""
    links = linked(items)
    return {item.task: {links[k][0].task for k in after} for item, after in links}


def order_of(graph, **options):
    with hy.ExecutionPlan(graph, concurrent=True, **options) as plan:
        return waits(items_of(plan))


def moves(**pairs):
    graph = hy.TaskGraph("g")
    for name, pair in pairs.items():
        graph.library_task(name, move, *pair)
    return graph


def test_calls_wait_for_the_bytes_that_they_share():
    x, y, a, b = hy.zeros(8, "f4"), hy.zeros(4, "f4"), hy.zeros(4, "f4"), hy.Param("b", hy.zeros(4, "f4"))
    graph = moves(
        even=(y, x[::2]), odd=(y, x[1::2]), evens=(x[::2], a), half=(x[:4], b), back=(a, y), tail=(b[:1], x[7:])
    )
    assert order_of(graph) == {
        **{"even": set(), "odd": set(), "evens": {"even"}, "half": {"even", "odd"}},
        **{"back": {"odd", "evens"}, "tail": {"half"}},
    }


def test_one_order_is_the_default_and_explain_says_which_holds(device):
    graph = moves(a=(hy.zeros(4), hy.zeros(4)), b=(hy.zeros(4), hy.zeros(4)))
    with hy.ExecutionPlan(graph) as plan:
        assert waits(items_of(plan)) == {"a": set(), "b": {"a"}} and "Steps run" not in plan.explain()
    for options in ({}, {"cuda_graph": False}, {"checked": True}):
        with hy.ExecutionPlan(graph, concurrent=True, **options) as plan:
            apart = device.kind == "cuda" and not options
            assert ("side by side" if apart else "in order: concurrent=True needs a CUDA Graph") in plan.explain()


def test_uploads_come_first_and_downloads_last():
    with hy.ExecutionPlan(moves(a=(values(), values()), b=(values(), values())), concurrent=True) as plan:
        links = linked(items_of(plan))
    assert [(item.transfer, after) for item, after in links] == [
        *((True, ()), (True, (0,)), (False, (1,)), (False, (1,)), (True, (2, 3)), (True, (4,)))
    ]


@pytest.mark.parametrize("optimize", [True, False])
def test_memory_ties_no_two_chains_together_and_each_still_reuses_its_own(device, optimize):
    device, graph = with_libraries(device), hy.TaskGraph("g")
    x, outs = hy.asarray(values(), device=device), [hy.asarray(values(7), device=device) for _ in "abc"]
    for name, out in zip("abc", outs):
        chain(graph, name, x, out, 10, relay)
    with hy.ExecutionPlan(graph, device=device, concurrent=True, optimize=optimize) as plan:
        plan.execute()
        assert waits(items_of(plan)) == {
            f"{name} {k}": {f"{name} {k - 1}"} if k else set() for name in "abc" for k in range(11)
        }
        assert plan.memory_bytes == 3 * (3 if optimize else 11) * ROW
        assert len(plan.profile().tasks) == 33 and plan.verify()
    assert all(np.array_equal(out.numpy(), values()) for out in outs)


def test_calls_beyond_the_sixteenth_take_turns_with_a_workspace(device):
    device, graph, outs = with_libraries(device), hy.TaskGraph("g"), [values(-1) for _ in range(20)]
    for k, out in enumerate(outs):
        graph.library_task(str(k), relay, values(k), out)
    with hy.ExecutionPlan(graph, device=device, concurrent=True) as plan:
        plan.execute()
        (block,) = (item for item in items_of(plan) if isinstance(item, Concurrent))
        assert sum(map(len, block.after)) == 4 and plan.memory_bytes == (40 + 16) * ROW
    assert np.array_equal(outs, [values(k) for k in range(20)])


def test_calls_that_may_have_other_effects_keep_their_order():
    @operation
    def talk(source, out):
        return dataclasses.replace(move(source, out), loop_safe=False)

    graph = hy.TaskGraph("g")
    for name, op in zip("abc", (talk, move, talk)):
        graph.library_task(name, op, hy.zeros(4), hy.zeros(4))
    assert order_of(graph) == {"a": set(), "b": set(), "c": {"a"}}


def test_many_writers_and_readers_of_one_array_make_few_edges():
    x, source, graph = hy.zeros(300, "f4"), hy.zeros(1, "f4"), hy.TaskGraph("g")
    for k in range(300):
        graph.library_task(f"write {k}", move, source, x[k : k + 1])
    for k in range(300):
        graph.library_task(f"read {k}", move, x, hy.zeros(300, "f4"))
    assert sum(map(len, order_of(graph).values())) < 4 * 600


def looping(x, outs):
    """Two chains in a loop's body, beside a third outside it."""
    left, flag, seed = hy.temp(1, "i4"), hy.temp(1, "i4"), row()
    body = chain(chain(hy.TaskGraph("body"), "a", seed, outs[0], 2), "b", x, outs[1], 2)
    graph = hy.TaskGraph("g").library_task("seed", move, x, seed)
    for name, target in (("left", left), ("flag", flag)):
        graph.library_task(name, move, hy.asarray(one(3)), target)
    graph.loop_while("loop", flag, body.task("count", count_down, left, flag), max_iterations=9)
    return chain(graph, "c", x, outs[2], 1).library_task("after", move, outs[0], outs[3])


def test_a_loop_waits_for_its_flag_and_its_bodys_arrays():
    outs = [hy.asarray(values(7)) for _ in range(4)]
    with hy.ExecutionPlan(looping(hy.Param("x", hy.asarray(values())), outs), concurrent=True) as plan:
        outer, (loop,) = waits(items_of(plan)), (item for item in walk(items_of(plan)) if isinstance(item, Control))
        assert (outer["loop"], outer["c 0"], outer["after"]) == ({"seed", "left", "flag"}, set(), {"loop"})
        assert {name for name, after in waits(loop.bodies[0]).items() if not after} == {"a 0", "b 0", "count"}
        for k in range(4):
            plan.launch(x=hy.asarray(values(k))).wait() if k % 2 else plan.execute(x=hy.asarray(values(k)))
            assert all(np.array_equal(out.numpy(), values(k)) for out in outs)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("op", [move, relay])
def test_random_copies_give_numpys_results(device, op, seed):
    draw, device = random.Random(seed), with_libraries(device) if op is relay else device
    ours = [values(100 * k)[:16].copy() for k in range(4)]
    pairs, graph = [(array, array.copy()) for array in ours], hy.TaskGraph("g")
    parts = slice(8), slice(8, 16), slice(4, 12), *[slice(0, 16, 2), slice(1, 16, 2)] * (op is move)
    for k in range(150):
        (source, known), (out, expected) = draw.sample(pairs[:4] + pairs[4:][-5:], 2)
        if draw.random() < 0.4:
            pairs.append((hy.temp(16, "f4"), known.copy()))
            graph.library_task(str(k), op, source, pairs[-1][0])
        else:
            a, b = draw.choices(parts, k=2)
            graph.library_task(str(k), op, source[a], out[b])
            expected[b] = known[a]
    with hy.ExecutionPlan(graph, device=device, concurrent=True) as plan:
        plan.execute()
    assert np.array_equal(ours, [expected for _, expected in pairs[:4]])


def degrees(graph):
    """For each node of a CUDA Graph, in the order in which they were made, how many it waits for."""
    from cuda.bindings import driver as cu

    nodes = check(cu.cuGraphGetNodes(graph, check(cu.cuGraphGetNodes(graph, 0))[1]))[0]
    return [check(cu.cuGraphNodeGetDependencies(node, 0))[-1] for node in nodes]


@pytest.mark.gpu
@pytest.mark.parametrize("concurrent", [False, True])
def test_the_cuda_graph_forks_after_the_upload_and_joins_before_the_downloads(concurrent):
    x, outs, graph = values(), [values(7) for _ in "abc"], hy.TaskGraph("g")
    for name, out in zip("abc", outs):
        chain(graph, name, x, out, 1)
    with hy.ExecutionPlan(graph, concurrent=concurrent) as plan:
        assert degrees(plan._binder.first.runs[0].recording._capture.graph) == [0, *[1] * 6, 1 + 2 * concurrent, 1, 1]
        for k in range(4):
            x[:] = values(k)
            plan.launch().wait() if k % 2 else plan.execute()
            assert np.array_equal(outs, [x] * 3)


@pytest.mark.gpu
def test_kernels_and_products_on_params_are_separate_roots():
    x, w = hy.Param("x", hy.zeros((64, 64), "f4")), hy.asarray(np.eye(64, dtype="f4") * 3)
    outs = [hy.zeros((64, 64), "f4") for _ in range(4)]
    graph = hy.TaskGraph("g").task("double", double, x.reshape(-1), outs[0].reshape(-1))
    graph.task("scale", scale, x.reshape(-1), hy.Param("factor", 1.0), outs[1].reshape(-1))
    graph.library_task("left", cublas.gemm, x, w, outs[2]).library_task("right", cublas.gemm, w, x, outs[3])
    with hy.ExecutionPlan(graph.pin("double", "scale", "left", "right"), concurrent=True) as plan:
        assert degrees(plan._binder.first.runs[0].recording._capture.graph) == [0] * 4
        for k in range(3):
            given = values(k, 16).reshape(64, 64)
            plan.execute(x=hy.asarray(given), factor=float(k))
            assert np.array_equal([out.numpy() for out in outs], [given * factor for factor in (2, k, 3, 3)])


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [False, True])
def test_in_a_torch_capture(loop):
    torch = pytest.importorskip("torch")
    x, *outs = (torch.zeros(ROW // 4, device="cuda") for _ in range(5))
    graph = looping(x, outs) if loop else hy.TaskGraph("g")
    for k, out in enumerate(() if loop else outs):
        chain(graph, str(k), x, out, 2)
    with hy.ExecutionPlan(graph, concurrent=True) as plan:
        x.add_(0).add(outs[0])
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            x.add_(1)
            plan.execute()
            total = outs[0] + outs[1] + outs[2] + outs[3]
        for k in (1, 2, 3):
            captured.replay()
            assert total.tolist() == [4 * k] * len(x)
