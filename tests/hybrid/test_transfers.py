"""What is copied, and when."""

import numpy as np
import pytest

import hybrid as hy
from tests.hybrid.test_transfer_model import DECLARE
from tests.hybrid.toys import add, blank, double, execute, move, moving, numbers


def copies(plan):
    """The kinds of copy that `explain` lists."""
    kinds = [line.partition(":")[0].strip() for line in plan.explain().splitlines()]
    return [kind for kind in kinds if kind.startswith(("upload", "download"))]


def test_an_array_is_uploaded_only_if_its_contents_matter():
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, numbers(), blank())) as plan:
        assert copies(plan) == ["upload", "download"]
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", add, numbers(), blank())) as plan:
        assert copies(plan) == ["upload", "upload", "download"]


def where_large(x, out):
    for i in hy.parallel(x.shape[0]):
        if x[i] > 4:
            out[i] = x[i]


def all_but_the_last(x, out):
    for i in hy.parallel(x.shape[0] - 1):
        out[i] = x[i]


def until_large(x, out):
    for i in range(x.shape[0]):
        if x[i] > 4:
            return
        out[i] = x[i]


@pytest.mark.parametrize("kernel", [where_large, all_but_the_last, until_large])
def test_a_partial_write_keeps_the_other_elements(kernel):
    x, out = numbers(), blank()
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", kernel, x, out)) as plan:
        for fill in (-1, -2):
            out[:] = expected = np.full(8, fill, np.float32)
            kernel(x, expected)
            plan.execute()
            assert out.tolist() == expected.tolist()


def test_a_download_touches_only_the_views_own_elements():
    buffer = np.zeros(200, np.float32)
    graph = moving(numbers(100), buffer[::2]).library_task("all", move, buffer, hy.temp(200, np.float32))
    with hy.ExecutionPlan(graph.transfer_to_device(buffer, mode=hy.FIRST_EXECUTION)) as plan:
        plan.execute()
        buffer[:] = -1
        plan.execute()
    assert buffer[::2].tolist() == numbers(100).tolist()
    assert (buffer[1::2] == -1).all()


def test_first_execution_reads_the_host_at_that_execution_and_never_again():
    x, out = blank(), blank()
    with hy.ExecutionPlan(moving(x, out).transfer_to_device(x, mode=hy.FIRST_EXECUTION)) as plan:
        for value in (1, 2):
            x[:] = value
            plan.execute()
            assert (out == 1).all()


def test_transfer_to_device_does_not_change_downloads():
    total = blank()
    graph = hy.TaskGraph("g").transfer_to_device(total, mode=hy.FIRST_EXECUTION).task("t", add, numbers(), total)
    with hy.ExecutionPlan(graph) as plan:
        for count in (1, 2):
            plan.execute()
            assert total.tolist() == (count * numbers()).tolist()
            total[:] = 100


@pytest.mark.parametrize("part", [np.s_[:10], np.s_[::2], np.s_[::-3]])
def test_a_declaration_covers_only_the_bytes_it_names(part):
    x, out, expected = numbers(100), blank(100), -numbers(100)
    expected[part] = x[part]
    with hy.ExecutionPlan(moving(x, out).transfer_to_device(x[part], mode=hy.FIRST_EXECUTION)) as plan:
        plan.execute()
        x *= -1
        plan.execute()
    assert out.tolist() == expected.tolist()


@pytest.mark.parametrize("make", [lambda: np.zeros((6, 8), "f4"), lambda: np.zeros((6, 8), "u1, >f4")["f1"]])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[2], np.s_[:, 3], np.s_[::-2, 1::2], np.s_[1, 1, ...], np.s_[:0]])
def test_on_demand_downloads_just_the_slice(make, part):
    x, out, expected = numbers(48).reshape(6, 8), make(), make()
    with hy.ExecutionPlan(moving(x, out).transfer_to_host(out, mode=hy.ON_DEMAND)) as plan:
        plan.execute()
        assert not out.any()
        plan.transfer_to_host(out[part])
    expected[part] = x[part]
    assert out.tolist() == expected.tolist()


def test_transfer_to_host_checks_every_array_before_it_copies():
    buffer = blank(16)
    out = buffer[::2]
    with hy.ExecutionPlan(moving(numbers(), out).persist_on_device(out)) as plan:
        with pytest.raises(hy.GraphError, match="not on the device yet"):
            plan.transfer_to_host(out)
        plan.execute()
        for wrong, message in [
            (out.copy(), "not one that this plan keeps"),
            (buffer[1::2], "not one that this plan keeps"),
            (hy.zeros(1), r"\.numpy\(\)"),
            (np.broadcast_to(out, (8,)), "read-only"),
            (buffer.view(np.uint8)[:2], "only some bytes"),
            ([out], "expected an array"),
        ]:
            with pytest.raises(hy.GraphError, match=message):
                plan.transfer_to_host(out, wrong)
    assert not buffer.any()


def test_a_persistent_array_accumulates_across_executions_and_graphs():
    total, seen = numbers(), blank()
    step = hy.TaskGraph("step").persist_on_device(total).task("t", add, numbers(), total)
    with hy.ExecutionPlan(step, moving(total, seen, "look")) as plan:
        plan["look"].execute()
        assert seen.tolist() == numbers().tolist()
        total[:] = -1
        plan["step"].execute()
        plan.execute()
        assert (total == -1).all()
        plan.transfer_to_host(total)
    assert total.tolist() == seen.tolist() == (3 * numbers()).tolist()


@pytest.mark.parametrize("declared", [True, False])
def test_a_later_graph_sees_what_an_earlier_one_left(declared):
    middle, out = blank(), blank()
    first, second = moving(numbers(), middle, "first"), moving(middle, out, "second")
    first.transfer_to_host(middle, mode=hy.ON_DEMAND)
    with hy.ExecutionPlan(first, second.consume_from_device(middle) if declared else second) as plan:
        with pytest.raises(hy.GraphError, match="graph 'second' .* Execute that graph first"):
            plan["second"].execute()
        plan.execute()
    assert out.tolist() == numbers().tolist()
    assert not middle.any()


def test_consuming_needs_an_earlier_graph():
    x = numbers()
    with pytest.raises(hy.GraphError, match="graph 'early'.*no earlier graph"):
        execute(moving(x, blank(), "early").consume_from_device(x), moving(blank(), x, "late"))


@pytest.mark.parametrize(
    "a, b",
    [
        ("first", "upload"),
        ("upload", "persist"),
        ("upload", "consume"),
        ("first", "consume"),
        ("download", "demand"),
        ("download", "persist"),
    ],
)
def test_declarations_conflict_only_on_shared_bytes(a, b):
    def graphs(one, other):
        x = blank()
        second = moving(x, blank(), "second")
        return moving(numbers(), x), DECLARE[a](DECLARE[b](second, x[one]), x[other])

    execute(*graphs(np.s_[::2], np.s_[1::2]))
    with pytest.raises(hy.GraphError, match="graph 'second'.*declared with both .* Keep one"):
        execute(*graphs(np.s_[:5], np.s_[4:]))


def test_uploads_conflict_across_the_graphs_of_a_plan():
    x = numbers()
    with pytest.raises(hy.GraphError, match="graph 'b'.*persist_on_device .in another graph"):
        execute(moving(x, blank(), "a").persist_on_device(x), moving(x, blank(), "b").transfer_to_device(x))


def test_plans_do_not_share_their_copies_of_numpy_arrays():
    total = blank()
    graph = hy.TaskGraph("g").persist_on_device(total).task("t", add, numbers(), total)
    with hy.ExecutionPlan(graph) as a, hy.ExecutionPlan(graph) as b:
        for plan in (a, a, b):
            plan.execute()
        b.transfer_to_host(total)
    assert total.tolist() == numbers().tolist()


def test_columns_of_a_large_array_take_only_their_own_room():
    table, a, b = np.ones((8, 1 << 16), np.float32), blank(), blank(7)
    with hy.ExecutionPlan(moving(table[:, 3], a).library_task("b", move, table[1:, 3], b)) as plan:
        plan.execute()
        assert plan.memory_bytes < 4096
    assert a.all() and b.all()
