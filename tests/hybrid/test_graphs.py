"""Building graphs, the arrays that tasks take, and what is refused."""

import copy
import functools
import gc
import pickle

import numpy as np
import pytest

import hybrid as hy
from tests.hybrid.toys import add, blank, double, execute, gather, move, moving, numbers


def scale(x, out):
    for i, j in hy.parallel(*x.shape):
        out[i, j] = x[i, j] * 10


def test_tasks_run_in_order():
    x, y, total = numbers(), blank(), numbers()
    execute(hy.TaskGraph("g").task("a", double, x, y).task("b", add, y, total).task("c", double, total, y))
    assert y.tolist() == (numbers() * 6).tolist()
    assert total.tolist() == (numbers() * 3).tolist()


def test_snapshots_and_plans_do_not_see_later_tasks():
    x, total = numbers(), blank()
    graph = hy.TaskGraph("g").task("first", add, x, total)
    snapshot = graph.snapshot()
    with hy.ExecutionPlan(graph) as plan:
        graph.task("second", add, x, total).persist_on_device(total)
        plan.execute()
    execute(snapshot)
    assert total.tolist() == (2 * x).tolist()
    with pytest.raises(AttributeError):
        snapshot.name = "other"


def test_a_list_of_arrays_is_read_when_the_task_is_added():
    def first(arrays, out):
        double(arrays[0], out)

    arrays, out = [numbers()], blank()
    graph = hy.TaskGraph("g").task("t", first, arrays, out)
    arrays[0] = blank()
    execute(graph)
    assert out.tolist() == (2 * numbers()).tolist()


@pytest.mark.parametrize("name", ["", "step 1/*a-b", "α\n\0\ud800"], ids=["empty", "punctuation", "unprintable"])
def test_any_text_is_a_name(name):
    out = blank()
    with hy.ExecutionPlan(hy.TaskGraph(name).task(name, double, numbers(), out)) as plan:
        plan[name].execute()
        assert plan.steps[0].tasks == (name,)
    assert out[-1] == 16


LAYOUTS = {
    "transposed": lambda m: m.T,
    "fortran": np.asfortranarray,
    "strided": lambda m: m[:, ::2],
    "reversed": lambda m: m[::-1, ::-1],
    "broadcast": lambda m: np.broadcast_to(m[0], (2, 3)),
    "windows": lambda m: np.lib.stride_tricks.sliding_window_view(m.ravel(), 3),
    "odd stride of a length-1 axis": lambda m: np.lib.stride_tricks.as_strided(m, (1, 3), (7, 8)),
    "byte-swapped": lambda m: m.astype(m.dtype.newbyteorder()),
    "read-only bytes": lambda m: np.frombuffer(b"." + m.tobytes(), m.dtype, offset=1).reshape(m.shape),
    "empty": lambda m: m[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kernel_reads_any_layout(layout):
    x = LAYOUTS[layout](np.arange(6).reshape(2, 3))
    out = np.full(x.shape, -1)
    execute(hy.TaskGraph("g").task("t", scale, x, out))
    assert out.tolist() == (x * 10).tolist()


def test_zero_dimensional_arrays():
    def increment(x):
        x[()] += 1

    records = np.zeros(2, "u1, i8")
    execute(hy.TaskGraph("g").task("t", increment, records["f1"][1, ...]))
    assert records.tolist() == [(0, 0), (0, 1)]


def test_views_of_one_buffer_alias_across_tasks():
    def program(call, buffer):
        call("low to high", double, buffer[:8], buffer[8:])
        call("odd to even", add, buffer[1::2], buffer[::2])
        call("bits", add, buffer.view(np.int32)[:8], buffer.view(np.int32)[:7:-1])

    actual, expected, graph = numbers(16) * 1e-30, numbers(16) * 1e-30, hy.TaskGraph("g")
    program(graph.task, actual)
    program(lambda name, function, *args: function(*args), expected)
    execute(graph)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["u1, f4", "u1, >f4", ">f4, >f4"])
def test_overlapping_slices_of_an_unaligned_or_swapped_field(dtype):
    records = np.ones(12, dtype)
    field = records["f1"]
    execute(hy.TaskGraph("g").task("a", double, numbers(), field[:8]).task("b", add, numbers(), field[4:]))
    assert field.tolist() == [2, 4, 6, 8, 11, 14, 17, 20, 6, 7, 8, 9]
    assert (records["f0"] == 1).all()


def test_the_same_bytes_in_both_orders_are_refused():
    x = numbers()
    with pytest.raises(hy.GraphError, match="overlap.*byte order.*aligned copy"):
        execute(moving(x, blank()).library_task("other", move, x.view(x.dtype.newbyteorder()), blank()))


def test_the_same_view_may_be_read_and_written():
    x = numbers()
    execute(hy.TaskGraph("g").task("t", double, x, x[:]))
    assert x.tolist() == (2 * numbers()).tolist()


@pytest.mark.parametrize("make", [np.array, hy.asarray])
@pytest.mark.parametrize(
    "views",
    [lambda a: (a[:-1], a[1:]), lambda a: (a[::-1], a), lambda a: (a.view(np.int32), a)],
    ids=["shifted", "reversed", "retyped"],
)
def test_a_written_argument_may_not_share_elements(make, views):
    array = make(numbers())
    with pytest.raises(hy.GraphError, match="task 'shift': 'total' is written and shares elements with 'x'.*hy.temp"):
        execute(hy.TaskGraph("g").task("shift", add, *views(array)))
    assert np.array_equal(array, numbers())


@pytest.mark.parametrize("make", [np.array, hy.asarray])
def test_a_plan_keeps_its_arrays_alive(make):
    out = blank()
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, make(numbers()), out)) as plan:
        gc.collect()
        junk = [make(-numbers()) for _ in range(100)]
        plan.execute()
    assert out.tolist() == (2 * numbers()).tolist()


def test_a_plan_follows_edits_in_place_and_not_names():
    x, out = numbers(), blank()
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, x, out)) as plan:
        x[:] = 4
        x = numbers()
        plan.execute()
    assert out.tolist() == [8] * 8


def read_only(array):
    array.flags.writeable = False
    return array


REFUSED_CALLS = [
    (lambda g, x: g.task("move", double, x, x), "already has a task named 'move'"),
    (lambda g, x: g.library_task("move", move, x, x), "already has a task named 'move'"),
    (lambda g, x: g.task(double, x, x), "first argument is its name"),
    (lambda g, x: g.task("t", None, x), "task 't': expected a Python function"),
    (lambda g, x: g.task("t", move, x, x), "task 't': move is .* Add it with .library_task"),
    (lambda g, x: g.task("t", functools.partial(move, count=1), x, x), "Add it with .library_task"),
    (lambda g, x: g.library_task("t", double, x, x), "task 't': double is not .* with .task"),
    (lambda g, x: g.library_task("t", move, x), "task 't': cannot call move .*'out'"),
    (lambda g, x: g.library_task("t", move, x, x[1:]), "task 't': cannot move"),
    (lambda g, x: g.library_task("t", move, [1.0], x), "task 't': expected an array.*np.asarray"),
    (lambda g, x: g.library_task("t", move, x, read_only(blank())), "task 't': 'out' .* read-only"),
    (lambda g, x: g.task("t", double, x.astype(object), x), "task 't': the dtype object .* Use one of"),
    (lambda g, x: g.task("t", double, np.ma.array(x), x), "task 't': a masked array"),
    (lambda g, x: g.task("t", double, x, x, options="-G"), "task 't': options is a sequence"),
    (lambda g, x: g.transfer_to_device(x, mode=hy.ON_DEMAND), "hy.EVERY_EXECUTION or hy.FIRST_EXECUTION"),
    (lambda g, x: g.transfer_to_host(x, mode="always"), "hy.EVERY_EXECUTION or hy.ON_DEMAND"),
    (lambda g, x: g.transfer_to_host(read_only(blank())), "read-only"),
    (lambda g, x: g.persist_on_device(x, hy.temp(1, np.int8)), "a temporary lives for one execution"),
    (lambda g, x: g.persist_on_device(x, 3), "expected an array"),
]


@pytest.mark.parametrize("call, message", REFUSED_CALLS, ids=[message for _, message in REFUSED_CALLS])
def test_a_refused_call_leaves_the_graph_as_it_was(call, message):
    out = blank()
    graph = moving(numbers(), out)
    with pytest.raises(hy.GraphError, match=message):
        call(graph, out)
    assert not out.any()
    execute(graph.library_task("t", move, out, blank()))
    assert out.tolist() == numbers().tolist()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "missing a required argument: 'out'"),
        ([blank(3)], "index 7 is out of bounds"),
        (["text"], "cannot be used as an array"),
        ([read_only(blank())], "'out' .* read-only. Pass a writeable array"),
        ([np.lib.stride_tricks.as_strided(blank(), (8,), (0,))], "elements overlap, as in a broadcast"),
    ],
)
def test_a_refused_plan_changes_nothing(arguments, message):
    out = hy.zeros(8, np.float32)
    with pytest.raises(hy.HybridError, match=f"task 'bad': .*{message}"):
        hy.ExecutionPlan(moving(numbers(), out).task("bad", double, numbers(), *arguments))
    assert not out.numpy().any()


def test_a_bounds_error_is_reported_once_and_changes_no_host_array():
    index, out = np.array([0, 10**9]), blank(2)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("pick", gather, numbers(), index, out), device="cpu") as plan:
        with pytest.raises(hy.DeviceError, match=r"(?s)task 'pick': index 1000000000 is out of .*x\[index\[i\]\]"):
            plan.execute()
        assert not out.any()
        index[1] = -1
        plan.execute()
    assert out.tolist() == [1, 8]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_addresses_are_never_copied(duplicate):
    with pytest.raises(hy.GraphError, match="snapshot"):
        duplicate(hy.TaskGraph("g").task("t", double, numbers(), blank()))
    with hy.ExecutionPlan(moving(numbers(), blank())) as plan, pytest.raises(hy.GraphError, match="Build another"):
        duplicate(plan)


def test_an_array_made_read_only_after_it_joined_the_graph():
    def clear(x):
        x[0] = 0

    x = np.ones(1)
    graph = hy.TaskGraph("g").task("clear", clear, x)
    x.flags.writeable = False
    with pytest.raises(hy.GraphError, match="task 'clear'.*read-only"):
        hy.ExecutionPlan(graph)


def test_a_copied_graph_is_extended_separately():
    graph = hy.TaskGraph("g")
    copy.copy(graph).task("extra", lambda: None)
    with hy.ExecutionPlan(graph) as plan:
        assert plan.steps == () and "g" in plan and "extra" not in plan
