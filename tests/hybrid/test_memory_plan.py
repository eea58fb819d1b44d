"""Temporaries and workspaces share memory by lifetime."""

import itertools
import random
import time

import numpy as np
import pytest

import hybrid as hy
from hybrid.planning.packing import Packing, Request
from hybrid.provider import Argument, Operation, operation
from tests.hybrid.toys import Mover, count_down, move, one
from tests.hybrid.workspaces import ROW, chain, relay, row, values, with_libraries


def on_device(start=0, count=1, device=None):
    return hy.asarray(values(start, count), device=device)


def test_a_deep_chain_needs_two_buffers_unless_optimisation_is_off():
    out = on_device(7)
    graph = chain(hy.TaskGraph("g"), "layer", on_device(), out, 20)
    with hy.ExecutionPlan(graph, memory_limit=2 * ROW) as plan:
        plan.execute()
        assert plan.memory_bytes == 2 * ROW and plan.verify()
        assert "Memory: 2.0 KiB" in plan.explain() and "saves 18.0 KiB" in plan.explain()
    assert np.array_equal(out.numpy(), values())
    with hy.ExecutionPlan(graph, optimize=False) as plan:
        assert plan.memory_bytes == 20 * ROW and "saves" not in plan.explain()


def test_a_chain_of_any_widths_needs_its_widest_pair():
    widths, out = [10, 5, 6, 10, 1, 3, 12, 2, 7, 8], on_device(7)
    arrays, graph = [on_device(), *(row(width)[: ROW // 4] for width in widths), out], hy.TaskGraph("g")
    for k, pair in enumerate(itertools.pairwise(arrays)):
        graph.library_task(str(k), move, *pair)
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
        assert plan.memory_bytes == 16 * ROW
    assert np.array_equal(out.numpy(), values())


def passes(body, count=3):
    left, flag = one(count), one(1)
    return "loop", flag, body.task("count", count_down, left, flag)


@pytest.mark.parametrize("options", [{}, {"checked": True}, {"concurrent": True}])
def test_values_enter_a_loop_cross_its_passes_and_leave_it(options):
    """Each has other temporaries before and after it in the pass, which would overwrite it if they could."""
    entering, carried, leaving, later = row(), row(), row(), one(0)
    outs = [values(-1) for _ in range(5)]
    body = chain(hy.TaskGraph("body"), "head", values(1), outs[0], 3)
    body.library_task("enter", move, entering, outs[1])
    body.branch("not first", later, hy.TaskGraph("then").library_task("take", move, carried, outs[2]))
    body.branch("first", later, hy.TaskGraph("no"), hy.TaskGraph("yes").library_task("leave", move, values(5), leaving))
    body.library_task("carry", move, values(3), carried).library_task("mark", move, one(1), later)
    chain(body, "tail", values(1), outs[3], 3)
    graph = hy.TaskGraph("g").library_task("start", move, values(2), entering)
    graph.loop_while(*passes(body), max_iterations=9).library_task("end", move, leaving, outs[4])
    with hy.ExecutionPlan(graph, **options) as plan:
        plan.execute()
    assert np.array_equal(outs, [values(start) for start in (1, 2, 3, 1, 5)])


def test_a_pass_reuses_memory_and_the_bodies_of_a_branch_share():
    def memory(depth):
        x, out = on_device(), on_device(7)
        arms = (chain(hy.TaskGraph(name), name, x, out, depth) for name in "ab")
        graph = hy.TaskGraph("g").loop_while(
            *passes(hy.TaskGraph("body").branch("if", one(0), *arms)), max_iterations=9
        )
        with hy.ExecutionPlan(graph) as plan:
            plan.execute()
            assert np.array_equal(out.numpy(), values())
            return plan.memory_bytes

    assert memory(12) == memory(0) + 2 * ROW


@pytest.mark.parametrize("options", [{}, {"concurrent": True}])
def test_a_temporary_from_before_the_chunks_outlasts_those_of_each_chunk(options):
    def add_rows(x, weights, out):
        for i, j in hy.parallel(*x.shape):
            out[i, j] = x[i, j] + weights[j]

    def negate(x, out):
        for i, j in hy.parallel(*x.shape):
            out[i, j] = -x[i, j]

    x, weights = values(0, 24).reshape(24, -1), row()
    a, b, out = hy.temp(x.shape, x.dtype), hy.temp(x.shape, x.dtype), np.zeros_like(x)
    graph = hy.TaskGraph("g").library_task("weights", move, values(1), weights).task("add", add_rows, x, weights, a)
    graph.task("minus", negate, a, b).task("plus", negate, b, out).pin("add", "minus", "plus")
    with hy.ExecutionPlan(graph, batch=4 * ROW, **options) as plan:
        plan.execute()
    assert np.array_equal(out, x + values(1))


@pytest.mark.parametrize("run", ["execute", "profile"])
def test_a_checked_plan_poisons_memory_that_another_temporary_has_used(run):
    unwritten, out = row(), values()
    graph = chain(hy.TaskGraph("g"), "layer", values(), values(), 4)
    graph.branch("never", one(0), hy.TaskGraph("then").library_task("write", move, values(), unwritten))
    with hy.ExecutionPlan(graph.library_task("read", move, unwritten, out), checked=True) as plan:
        getattr(plan, run)()
        assert "saves 3.0 KiB" in plan.explain()
    assert np.isnan(out).all()


def test_a_workspace_takes_a_gap_and_only_a_larger_one_costs_more(device):
    device = with_libraries(device)

    def memory(workspace):
        """The first graph is 16 rows wide, which leaves 14 free in the second."""
        wide, out = on_device(0, 8, device), on_device(7, device=device)
        first = chain(hy.TaskGraph("wide"), "layer", wide, on_device(7, 8, device), 2, relay, workspace=8 * ROW)
        second = chain(hy.TaskGraph("narrow"), "layer", wide[: ROW // 4], out, 5, relay, workspace=workspace)
        with hy.ExecutionPlan(first, second, device=device) as plan:
            plan.execute()
            assert np.array_equal(out.numpy(), values()) and plan.verify()
            return plan.memory_bytes / ROW

    assert (memory(14 * ROW), memory(20 * ROW)) == (16 + 8, 16 + 20)


@operation
def detour(source, out, hops):
    """A copy that goes through `hops[0]` staging arrays, or `hops[1]` if its source is strided."""
    return Operation("toy/detour", "detour", move(source, out).arguments, {"hops": hops})


class Detour(Mover):
    id = "toy/detour"

    def expand(self, operation):
        source, out = operation["source"], operation["out"]
        count = operation.options["hops"][source.strides != out.strides]
        arrays = [source, *(hy.temp(out.shape, out.dtype) for _ in range(count)), out]
        return [move(*pair) for pair in itertools.pairwise(arrays)]


def test_the_calls_of_one_step_share_and_it_can_still_be_verified():
    a, b, out = row(), row(), on_device(7)
    graph = hy.TaskGraph("g").library_task("in", move, on_device(), a).library_task("long", detour, a, b, (9, 9))
    with hy.ExecutionPlan(graph.library_task("out", move, b, out)) as plan:
        assert plan.memory_bytes == 4 * ROW and plan.verify().checked == ("in", "long", "out")
        plan.execute()
    assert np.array_equal(out.numpy(), values())


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_later_build_uses_the_first_ones_memory_where_it_fits(concurrent):
    x, out = hy.Param("x", on_device()), on_device(7)
    graph = hy.TaskGraph("g").library_task("in", detour, x, first := row(), (0, 1))
    with hy.ExecutionPlan(chain(graph, "layer", first, out, 5), concurrent=concurrent) as plan:
        for k, given in enumerate([on_device(1), hy.asarray(values(2).repeat(2))[::2], on_device(3)]):
            plan.execute(x=given)
            assert np.array_equal(out.numpy(), values(k + 1)) and plan.memory_bytes == 2 * ROW


@operation
def pick(chooser, first, second, out):
    """Copies `first`, or `second` if `chooser` is strided. So the lifetimes depend on a layout."""
    arguments = {**move(first, out).arguments, "second": Argument(second), "chooser": Argument(chooser)}
    return Operation("toy/picker", "pick", arguments)


class Picker(Mover):
    id = "toy/picker"

    def expand(self, operation):
        strided = operation["chooser"].strides != operation["out"].strides
        return [relay(operation["second" if strided else "source"], operation["out"])]


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_later_build_moves_what_its_longer_lifetimes_would_overwrite(device, concurrent):
    device = with_libraries(device)
    x, early, late, out = hy.Param("x", on_device(device=device)), row(), row(), values(7)
    graph = hy.TaskGraph("g").library_task("early", relay, values(1), early)
    graph.library_task("use", relay, early, values()).library_task("apart", relay, values(3), values())
    chain(graph, "layer", values(2), late, 3, relay).library_task("pick", pick, x, late, early, out)
    strided = hy.asarray(values().repeat(2), device=device)[::2]
    with hy.ExecutionPlan(graph, device=device, concurrent=concurrent) as plan:
        for params, start in [({}, 2), ({"x": strided}, 1)] * 2:
            plan.execute(**params)
            assert np.array_equal(out, values(start))


def requests(count, longest):
    draw = random.Random(count).randint
    return [Request(draw(1, 999), ((k, k + draw(0, longest)),)) for k in range(count)]


def test_buffers_that_last_together_never_overlap_even_in_the_gaps_of_an_earlier_block():
    packing, wanted = Packing(400, ()), requests(300, 60)
    places = packing.pack(wanted[::2])[1] | packing.pack(wanted[1::2])[1]
    assert all(0 <= offset <= block.nbytes - each.nbytes for each, (block, offset) in places.items())
    for a, b in itertools.combinations(wanted, 2):
        (ours, low), (theirs, other) = places[a], places[b]
        assert ours is not theirs or a.spans[0][1] < b.spans[0][0] or not -b.nbytes < other - low < a.nbytes


def test_packing_is_about_linear_with_thousands_of_buffers_at_once():
    def seconds(count):
        wanted = [Request(1 + k * k % 997, ((k, k + count // 2),)) for k in range(count)]
        start = time.process_time()
        Packing(2 * count, ()).pack(wanted)
        return time.process_time() - start

    assert seconds(6000) < 40 * seconds(600)
