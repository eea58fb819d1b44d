"""`batch=` streams large host arrays, and a graph still means what it means in plain Python."""

import inspect
import re
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas, cufft
from tests.hybrid.gates import sleep
from tests.hybrid.toys import add, double, execute, gather, move

ROWS, WIDTH = 40, 4
"""Most tests take these in chunks of 16 and a remainder of 8, so that they share their kernels."""


def twice(x, out):
    for i, j in hy.parallel(*x.shape):
        out[i, j] = x[i, j] * 2


def bump(x):
    for i, j in hy.parallel(*x.shape):
        x[i, j] += i


def weigh(x, w, scale, out):
    for i in hy.parallel(len(x)):
        total = np.float32(0)
        for j in hy.parallel(x.shape[1]):
            total += x[i, j] * w[j]
        out[i] = total * scale + (i + len(x) + x.size)


def table(rows=ROWS, width=WIDTH, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, (rows, width)).astype(np.float32)


def vector(size=ROWS, seed=1):
    return table(size, 1, seed)[:, 0].copy()


def batch_of(*arrays, rows=16):
    """Room for so many rows of each array."""
    return rows * sum(array.nbytes // len(array) for array in arrays)


def graph_of(*tasks, name="g"):
    graph = hy.TaskGraph(name)
    for k, (function, *args) in enumerate(tasks):
        graph.task(f"{function.__name__}{k}", function, *args)
    return graph


def weighed(x, w, scale=1):
    out = np.zeros(len(x), np.float32)
    weigh(x, w, scale, out)
    return out


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(k for k, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("options", [{}, {"cuda_graph": False}, {"checked": True}], ids=str)
def test_rows_keep_their_numbers_and_arrays_their_shapes(options):
    x, w, out = table(), vector(WIDTH), np.zeros(ROWS, np.float32)
    with hy.ExecutionPlan(graph_of((weigh, x, w, 1, out)), batch=batch_of(x, out), **options) as plan:
        assert not out.any()
        for seed in range(2):
            x[:], w[:] = table(seed=seed), vector(WIDTH, seed)
            plan.execute()
            assert out.tolist() == weighed(x, w).tolist()
        text = plan.explain()
    assert "streams 40 rows in 3 chunks" in text
    assert "for 2 chunks of 16 rows" in text and "for the last 8 rows" in text
    assert re.findall(r"streamed: (\w+)", text) == ["x", "out"]
    assert text.count("upload: w of") == 1
    assert "-" not in text.partition("Memory:")[2]


def test_a_plan_with_nothing_large_is_an_ordinary_one():
    x, out = vector(8), np.zeros(8, np.float32)
    graph = graph_of((gather, x, np.arange(8)[::-1].copy(), out))
    with hy.ExecutionPlan(graph, batch=64) as plan, hy.ExecutionPlan(graph) as ordinary:
        plan.execute()
        assert plan.explain() == ordinary.explain()
    assert out.tolist() == x[::-1].tolist()


def _mapped(values, folder):
    np.save(folder / "x.npy", values)
    return np.load(folder / "x.npy", mmap_mode="r+")


LAYOUTS = {
    "dense": lambda values, folder: values.copy(),
    "transposed": lambda values, folder: np.asfortranarray(values),
    "strided": lambda values, folder: np.repeat(np.repeat(values, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda values, folder: values[::-1, ::-1].copy()[::-1, ::-1],
    "swapped": lambda values, folder: values.astype(values.dtype.newbyteorder()),
    "mapped": _mapped,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_updated_in_place(layout, tmp_path):
    values = table()
    x, out = LAYOUTS[layout](values, tmp_path), np.zeros_like(values)
    execute(graph_of((bump, x)), batch=batch_of(x))
    bump(values)
    assert x.tolist() == values.tolist()
    x.flags.writeable = False
    execute(graph_of((twice, x, out)), batch=batch_of(x, out))
    assert out.tolist() == (values * 2).tolist()
    with pytest.raises(hy.GraphError, match="'x'.* is written, but the array is read-only"):
        hy.ExecutionPlan(graph_of((bump, x)), batch=batch_of(x))


def test_a_download_touches_only_the_views_own_elements():
    wide = table(width=2 * WIDTH)
    expected = wide.copy()
    twice(expected[:, ::2], expected[:, 1::2])
    execute(graph_of((twice, wide[:, ::2], wide[:, 1::2])), batch=batch_of(wide))
    assert wide.tolist() == expected.tolist()


def test_rows_that_a_kernel_skips_keep_their_values():
    def positive(x, out):
        for i in hy.parallel(len(x)):
            if i % 3 and x[i] > 0:
                out[i] = x[i]

    x, out, expected = vector(32), vector(32, 2), vector(32, 2)
    execute(graph_of((positive, x, out)), batch=batch_of(x, out, rows=8))
    positive(x, expected)
    assert out.tolist() == expected.tolist()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("param", [False, True])
def test_views_with_the_same_rows_alias(order, param):
    x = np.array(table(), order=order)
    expected, given = x.copy(), hy.Param("x", x) if param else x

    def tasks(x):
        return (bump, x), (add, x[:, 0], x[:, 3])

    execute(graph_of(*tasks(given)), batch=batch_of(x))
    for function, *args in tasks(expected):
        function(*args)
    assert x.tolist() == expected.tolist()


def test_views_that_overlap_in_part_alias():
    x, expected = table(), table()
    execute(graph_of((bump, x[:, :3]), (bump, x[:, 1:])), batch=batch_of(x))
    bump(expected[:, :3])
    bump(expected[:, 1:])
    assert x.tolist() == expected.tolist()


def test_shifted_views_of_an_array_that_is_only_read():
    x, out = vector(97), np.zeros(96, np.float32)
    execute(graph_of((double, x[1:], out), (add, x[:-1], out)), batch=16 * 12)
    assert out.tolist() == (2 * x[1:] + x[:-1]).tolist()


@pytest.mark.parametrize("checked", [False, True])
def test_other_tasks_run_once_before_or_after_the_chunks(checked):
    x, w, out = table(), vector(WIDTH), np.zeros(ROWS, np.float32)
    count, one, doubled = np.zeros(WIDTH, np.float32), np.ones(WIDTH, np.float32), hy.temp(WIDTH, np.float32)
    graph = graph_of((double, w, doubled), (weigh, x, doubled, 1, out), (add, one, doubled), (add, doubled, count))
    graph.task("moved", add, one, w)
    with hy.ExecutionPlan(graph, batch=batch_of(x, out), checked=checked) as plan:
        before = w.copy()
        plan.execute()
        fused = [("double0", "moved"), ("weigh1",), ("add2", "add3")]
        apart = [(task,) for tasks in fused for task in tasks]
        assert [step.tasks for step in plan.steps] == (apart if checked else fused)
    assert out.tolist() == weighed(x, 2 * before).tolist()
    assert (count.tolist(), w.tolist()) == ((2 * before + 1).tolist(), (before + 1).tolist())


def test_declarations_hold_for_whole_arrays():
    x, w, one, out = table(), vector(WIDTH), np.ones(WIDTH, np.float32), np.zeros(ROWS, np.float32)
    first = w.copy()
    graph = graph_of((weigh, x, w, 1, out), (add, one, w)).persist_on_device(w)
    with hy.ExecutionPlan(graph.transfer_to_device(x).transfer_to_host(out), batch=batch_of(x, out)) as plan:
        plan.execute()
        w[:] = 100
        plan.execute()
        assert out.tolist() == weighed(x, first + 1).tolist()
        plan.transfer_to_host(w)
    assert w.tolist() == (first + 2).tolist()


def test_temporaries_are_streamed_along_and_memory_is_bounded():
    def ramp(like, out):
        for i in hy.parallel(len(like)):
            out[i] = i % 7

    rows = 100_003
    x, out, scratch = vector(rows), np.zeros(rows, np.float32), hy.temp(rows, np.float32)
    graph = graph_of((ramp, x, scratch), (double, x, out), (add, scratch, out)).pin("ramp0")
    with pytest.raises(hy.HybridError, match="memory_limit"):
        hy.ExecutionPlan(graph, memory_limit="70KB")
    with hy.ExecutionPlan(graph, batch="64KB", memory_limit="70KB") as plan:
        plan.execute()
        assert 60_000 < plan.memory_bytes < 70_000
    assert np.array_equal(out, 2 * x + np.arange(rows) % 7)


def test_an_array_with_as_many_rows_stays_whole_if_it_must():
    def mirror(x, small, out):
        for i in hy.parallel(len(x)):
            out[i] = x[i, 0] + small[i] - small[-1 - i]

    x, small, out = table(48), vector(48), np.zeros(48, np.float32)
    with hy.ExecutionPlan(graph_of((mirror, x, small, out)), batch=batch_of(x, out)) as plan:
        plan.execute()
        assert re.findall(r"streamed: (\w+)", plan.explain()) == ["x", "out"]
    assert out.tolist() == (x[:, 0] + small - small[::-1]).tolist()


def test_uniform_control_flow_and_local_arrays_around_the_rows():
    def relax(x, steps):
        factors = hy.local(WIDTH, np.float32)
        for j in range(WIDTH):
            factors[j] = j + 1
        for _ in range(steps[0]):
            for j in hy.parallel(x.shape[1]):
                for i in hy.parallel(len(x)):
                    x[i, j] += factors[j] * i

    x, expected, steps = table(48), table(48), np.array([3])
    execute(graph_of((relax, x, steps)), batch=batch_of(x))
    relax(expected, steps)
    assert x.tolist() == expected.tolist()


def test_only_the_shape_of_a_large_array_is_taken():
    def measure(x, out):
        out[0] = x.size

    x, out = np.empty((1000, 1000), np.float32), np.zeros(1, np.int64)
    with hy.ExecutionPlan(graph_of((measure, x, out)), batch="1KB") as plan:
        plan.execute()
        assert plan.memory_bytes < 2000
    assert out[0] == x.size


@pytest.mark.parametrize("rows", [16, 3])
def test_device_arrays_with_the_same_rows_are_used_in_place(rows):
    x, w, out = table(), table(WIDTH, 3), hy.zeros((ROWS, 3), np.float32)
    graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, w, out).task("bump", bump, out)
    expected = x @ w
    bump(expected)
    with hy.ExecutionPlan(graph, batch=batch_of(x, rows=rows)) as plan:
        plan.launch()
        assert out.numpy().tolist() == expected.tolist()


def test_library_tasks_take_rows():
    x, w = table(100, 8), table(8, 8)
    spectrum, y = np.zeros((100, 5), np.complex64), hy.temp((100, 8), np.float32)
    graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, w, y, alpha=hy.Param("alpha", 1.0))
    with hy.ExecutionPlan(graph.library_task("fft", cufft.rfft, y, spectrum), batch=3000) as plan:
        plan.execute(alpha=3.0)
    np.testing.assert_allclose(spectrum, np.fft.rfft(3 * x @ w), atol=1e-2)


def test_a_library_operand_with_empty_rows():
    out = table()
    execute(hy.TaskGraph("g").library_task("gemm", cublas.gemm, table(ROWS, 0), table(0), out), batch=batch_of(out))
    assert not out.any()


def test_a_librarys_staging_counts_against_the_batch():
    x, w = table(4096, 64), table(64, 64)
    expected = x @ w
    with hy.ExecutionPlan(hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, w, x), batch="256KiB") as plan:
        plan.execute()
        assert "8 chunks of 512 rows" in plan.explain()
    assert np.array_equal(x, expected)


def test_params_change_at_each_execution():
    x, w, out = table(), vector(WIDTH), np.zeros(ROWS, np.float32)
    params = hy.Param("rows", x), hy.Param("w", w), hy.Param("scale", 1.0), hy.Param("out", out)
    with hy.ExecutionPlan(graph_of((weigh, *params)), batch=batch_of(x, out)) as plan:
        other, result = np.asfortranarray(table(seed=5)), np.zeros(2 * ROWS, np.float32)[::2]
        plan.execute(rows=other, w=-w, scale=2.0, out=result)
        assert result.tolist() == weighed(other, -w, 2).tolist() and not out.any()
        for on_device in [hy.zeros(ROWS, np.float32) for _ in range(2)]:
            plan.execute(out=on_device)
            assert on_device.numpy().tolist() == weighed(x, w).tolist()
        with pytest.raises(hy.GraphError, match=r"'rows' has shape \(40, 4\)"):
            plan.execute(rows=x[:16])
        assert not out.any()
        plan.execute()
    assert out.tolist() == weighed(x, w).tolist()


def test_params_that_are_given_one_array_alias():
    x, out = table(), np.zeros((ROWS, WIDTH), np.float32)
    with hy.ExecutionPlan(graph_of((twice, hy.Param("x", x), hy.Param("out", out))), batch=batch_of(x, out)) as plan:
        plan.execute(out=x)
        assert x.tolist() == (2 * table()).tolist()
        longer = table(ROWS + 1)
        with pytest.raises(hy.GraphError, match="shares elements"):
            plan.execute(x=longer[:-1], out=longer[1:])
    assert longer.tolist() == table(ROWS + 1).tolist()


def test_views_of_a_param_are_taken_from_the_array_that_is_given():
    x, out = table(WIDTH, ROWS), np.zeros((ROWS, WIDTH), np.float32)
    with hy.ExecutionPlan(graph_of((twice, hy.Param("x", x).T, out)), batch=batch_of(out, out)) as plan:
        for given in (table(WIDTH, ROWS, 1), np.asfortranarray(table(WIDTH, ROWS, 2))[::-1]):
            plan.execute(x=given)
            assert out.tolist() == (2 * given.T).tolist()
    cube = table().reshape(4, 10, WIDTH)
    with hy.ExecutionPlan(graph_of((bump, hy.Param("x", cube).reshape(ROWS, WIDTH))), batch=batch_of(out)) as plan:
        plan.execute()
        with pytest.raises(hy.GraphError, match=r"Param 'x' is streamed.*contiguous"):
            plan.execute(x=np.asfortranarray(cube))
    assert cube.reshape(ROWS, WIDTH).tolist() == (table() + np.arange(ROWS)[:, None]).tolist()


def test_graphs_of_one_plan_see_each_others_results():
    def total(x, out):
        for i in hy.parallel(len(x)):
            out[0] += x[i]

    x, w, sums, out = table(), vector(WIDTH), np.zeros(ROWS, np.float32), np.zeros(1, np.float32)
    graphs = graph_of((weigh, x, w, 1, sums), name="rows"), graph_of((total, sums, out), name="total")
    expected = weighed(x, w).sum()
    with hy.ExecutionPlan(*graphs, batch=batch_of(x, sums)) as plan:
        plan["total"].execute()
        plan["rows"].launch().wait()
        assert (sums.sum(), out[0]) == (expected, 0)
        sums[:] = 0
        plan.launch().wait()
        assert out[0] == expected
        plan.execute()
    assert out[0] == 2 * expected


def test_launches_have_read_their_inputs_and_queue_in_order():
    x, outs = table(), np.zeros((3, ROWS, WIDTH), np.float32)
    with hy.ExecutionPlan(graph_of((twice, x, hy.Param("out", outs[0]))), batch=batch_of(x, x)) as plan:
        for k, out in enumerate(outs):
            x[:] = k + 1
            last = plan.launch(out=out)
        x[:] = 0
        last.wait()
    assert [np.unique(out).tolist() for out in outs] == [[2], [4], [6]]
    with hy.ExecutionPlan(graph_of((bump, x)), batch=batch_of(x)) as plan:
        [plan.launch() for _ in range(3)][-1].wait()
    assert x[:, 1].tolist() == list(range(0, 3 * ROWS, 3))


def test_a_pipeline_streams_the_calls_that_are_large():
    @hy.pipeline(batch=512)
    def run(x, out):
        return graph_of((twice, x, out))

    for rows in (ROWS, 8, ROWS, 56):
        x, out = table(rows, seed=rows), np.zeros((rows, WIDTH), np.float32)
        run(x, out)
        assert out.tolist() == (2 * x).tolist()
        assert ("chunks" in run.plan(x, out).explain()) == (rows > 8)


def test_a_fault_names_the_row_of_the_whole_array():
    def shifted(x, small):
        for i in hy.parallel(len(x)):
            x[i, 0] = small[i + int(x[i, 1])]

    x, small = np.zeros((48, WIDTH), np.float32), vector(50)
    x[37, 1] = 20
    with hy.ExecutionPlan(graph_of((shifted, x, small)), batch=batch_of(x), checked=True) as plan:
        with pytest.raises(hy.DeviceError, match=r"'shifted0': index 57 is out of bounds .*'small', which has size 50"):
            plan.execute()
        assert x[:, 0].tolist() == [*small[:32], *[0] * 16]
        x[37, 1] = 0
        plan.execute()
    assert x[:, 0].tolist() == small[:48].tolist()


def test_each_row_prints_once(capsys):
    def show(x):
        for i in hy.parallel(len(x)):
            if i % 20 == 0:
                print(i, len(x))
            x[i, 0] = 1

    execute(graph_of((show, table(48))), batch=16 * WIDTH * 4)
    assert capsys.readouterr().out == "0 48\n20 48\n40 48\n"


def test_tools_on_a_streamed_plan():
    x = table()
    with hy.ExecutionPlan(graph_of((bump, x)), batch=batch_of(x)) as plan:
        text = " ".join(ElementTree.fromstring(plan.svg()).itertext())
        assert "for 2 chunks of 16 rows" in text and "for the last 8 rows" in text
        for tool in (plan.verify, plan.profile):
            with pytest.raises(hy.GraphError, match=r"'g' is streamed in batches.*without batch="):
                tool()
    assert x.tolist() == table().tolist()


def summed(x, out):
    total = 0.0
    for i in hy.parallel(len(x)):
        total += x[i, 0]  # here
    out[0] = total


def by_columns(x, out):
    for i, j in hy.parallel(*x.shape):
        out[j] += x[i, j]  # here


def column_by_column(x, out):
    for j in hy.parallel(x.shape[1]):
        most = x.dtype.type(0)
        for i in hy.parallel(len(x)):
            most = max(most, x[i, j])  # here
        out[j] = most


def previous(x, out):
    for i in hy.parallel(len(x)):
        out[i] = x[i, 0] - x[i - 1, 0]  # here


def first_row(x, out):
    for i in hy.parallel(len(x)):
        out[i] = x[i, 0] - x[0, 0]  # here


def scatter(x, out):
    for i in hy.parallel(len(x)):
        out[int(x[i, 0])] = 1  # here


def all_pairs(x, out):
    for i in hy.parallel(len(x)):
        for k in range(len(x)):
            out[i] += x[i, 0] * x[k, 0]  # here


def serial(x, out):
    for i in range(len(x)):
        out[i] = x[i, 0]  # here


def all_but_one(x, out):
    for i in hy.parallel(len(x) - 1):
        out[i] = x[i, 0]  # here


def counts_calls(x, out):
    out[0] += 1  # here
    for i in hy.parallel(len(x)):
        x[i, 0] = 0


def announces(x, out):
    print("starting")  # here
    for i in hy.parallel(len(x)):
        out[i] = x[i, 0]


@pytest.mark.parametrize(
    ("kernel", "size", "reason"),
    [
        (summed, 1, "'total' is a reduction over the rows"),
        (by_columns, WIDTH, "writes 'out', of shape .4,., which all the rows share"),
        (column_by_column, WIDTH, "'most' is a reduction over the rows"),
        (previous, ROWS, "reads a row of 'x' other than the loop's own"),
        (first_row, ROWS, "reads a row of 'x' other than the loop's own"),
        (scatter, ROWS, "writes a row of 'out' other than the loop's own"),
        (all_pairs, ROWS, "reads a row of 'x' other than the loop's own"),
        (serial, ROWS, "a serial loop walks the rows of 'x'"),
        (all_but_one, ROWS, "does not provably cover the 40 rows of 'x'"),
        (counts_calls, 1, "writes 'out' outside its parallel loop"),
        (announces, ROWS, "prints outside its parallel loop"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_kernel_that_mixes_rows_is_refused_at_its_line(kernel, size, reason):
    with pytest.raises(hy.GraphError, match=f"task '{kernel.__name__}0': 'x' .* cannot be streamed.*{reason}") as error:
        hy.ExecutionPlan(graph_of((kernel, table(), np.zeros(size, np.float32))), batch=256)
    assert f"line {line_of(kernel, '# here')}, in {kernel.__name__}" in str(error.value)


def per_thread(ctx, x):
    x[ctx.global_idx, 0] = 0


def _refused():
    x, w, out, square = table(), vector(WIDTH), np.zeros(ROWS, np.float32), table(ROWS, ROWS)
    flag, new = np.ones(1, np.int32), hy.TaskGraph
    yield "threads of a kernel with a grid", new("g").task("t", per_thread, x, grid=hy.Grid(1, ROWS))
    yield "'t'.* a loop is decided once", new("g").loop_while("t", flag, graph_of((bump, x)), max_iterations=1)
    yield "'t'.* a branch is decided once", new("g").branch("t", flag, graph_of((bump, x)))
    yield "'bump1'.* has other rows", graph_of((bump, square), (bump, square.T))
    yield "'bump1'.* has other rows", graph_of((bump, x), (bump, x[1:]))
    yield "'bump1'.* has other rows", graph_of((bump, x), (bump, x[::-1]))
    yield "'weigh0': 'w'.* has other rows", graph_of((weigh, x, x[0], 1, out), (bump, x))
    yield "30 rows, but 'x' of task 'bump0' has 40", graph_of((bump, x), (bump, table(30)))
    yield "'summed1': 'x'.* reduction", graph_of((twice, x, y := hy.temp(x.shape, x.dtype)), (summed, y, w))
    yield "needs 'w' from task 'double1'", graph_of((weigh, x, w, 1, out), (double, w, w), (weigh, x, w, 1, out))
    yield "persist_on_device keeps it", graph_of((bump, x)).persist_on_device(x[3])
    yield "FIRST_EXECUTION.* keeps it", graph_of((bump, x)).transfer_to_device(x, mode=hy.FIRST_EXECUTION)
    yield "'out'.*ON_DEMAND.* keeps it", graph_of((weigh, x, w, 1, out)).transfer_to_host(out, mode=hy.ON_DEMAND)
    yield "toy/mover/move needs all of 'source'", new("g").library_task("t", move, x, table())
    yield "needs all of 'b'.* 'a', 'out'", new("g").library_task("t", cublas.gemm, table(1, ROWS), x, table(1, WIDTH))
    yield "fft needs all of 'x'", new("g").library_task("t", cufft.fft, z := x.astype(np.complex64), z, axes=(0,))
    yield "takes 400 bytes on the device, but batch is 256", graph_of((bump, table(2, 100)))
    yield "no view that the graph uses holds", graph_of((bump, square.T[:, :3]), (bump, square.T[:, 1:4]))
    yield "part of the Param 'p', whose 640 B", graph_of((gather, hy.Param("p", x)[0], np.arange(WIDTH), w))
    yield (
        "'gather1': 'x'.* along with 'x' of task 'weigh0'",
        graph_of((weigh, x, w, 1, out), (gather, out, flag, w[:1])),
    )
    yield "temporary, is read before it is written", graph_of((twice, hy.temp(x.shape, x.dtype), x))


@pytest.mark.parametrize(("reason", "graph"), list(_refused()), ids=lambda value: value if type(value) is str else "")
def test_other_graphs_are_refused_with_the_reason(reason, graph):
    with pytest.raises(hy.GraphError, match=reason):
        hy.ExecutionPlan(graph, batch=256)


@pytest.mark.parametrize("batch", ["big", -1, 1.5, True])
def test_a_batch_is_a_size(batch):
    with pytest.raises(hy.GraphError, match="batch is a whole number of bytes"):
        hy.ExecutionPlan(graph_of((bump, table())), batch=batch)


def mix(x, labels, w, y):
    for i in hy.parallel(len(x)):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] * w[(i + j) % len(w)] + labels[i]
        x[i, 0] = len(x) - i


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(5, 30))])
def test_any_number_of_rows_in_any_batch(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.choice([4, 17, 64, 257, 1000])) + int(rng.integers(3)), int(rng.integers(3, 9))
    x, labels, w = table(rows, width, seed), vector(rows, seed + 1), vector(3, seed + 2)
    x = np.asfortranarray(x) if rng.integers(2) else x
    y = np.zeros_like(x)
    least = batch_of(x, labels, y, rows=1)
    batch = int(rng.choice([least, rng.integers(least, x.nbytes), x.nbytes - 1]))
    expected = x.copy(), labels, w, y.copy()
    with hy.ExecutionPlan(graph_of((mix, x, labels, w, y)), batch=batch) as plan:
        for run in (plan.execute, lambda: plan.launch().wait()):
            run()
            mix(*expected)
            assert np.array_equal(x, expected[0]) and np.array_equal(y, expected[3])
        assert plan.memory_bytes <= batch + 2048


@pytest.mark.gpu
def test_raw_cuda_runs_once_and_may_not_touch_a_streamed_array():
    kernel = hy.CudaKernel('extern "C" __global__ void inc(float* x) { x[threadIdx.x] += 1; }', "inc")
    x, w, out = table(), vector(WIDTH), np.zeros(ROWS, np.float32)
    graph = hy.TaskGraph("g").task("inc", kernel, w, grid=hy.Grid(1, WIDTH)).task("weigh", weigh, x, w, 1, out)
    execute(graph, batch=batch_of(x, out))
    assert out.tolist() == weighed(x, vector(WIDTH) + 1).tolist()
    with pytest.raises(hy.GraphError, match=r"'raw'.* threads of a hy\.CudaKernel"):
        hy.ExecutionPlan(graph.task("raw", kernel, x, grid=hy.Grid(1, WIDTH)), batch=batch_of(x, out))


@pytest.mark.gpu
def test_a_tensor_with_the_same_rows_is_ordered_against_its_stream():
    torch = pytest.importorskip("torch")
    x, w = table(4099, 64), table(64, 64)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(4099, 64, device="cuda")
        graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, w, out, beta=1).task("bump", bump, out)
        with hy.ExecutionPlan(graph, batch="100KB") as plan:
            sleep(torch, 0.025)
            out.fill_(5)
            plan.launch()
            result = (out * 2).cpu().numpy()
    assert np.array_equal(result, 2 * (x @ w + 5 + np.arange(4099)[:, None]))


@pytest.mark.gpu
def test_an_array_of_several_gigabytes():
    def number(x):
        for i in hy.parallel(len(x)):
            x[i] += i % 251 + (i >> 31)

    x = np.ones(2**31 + 2**30 + 5, np.uint8)
    with hy.ExecutionPlan(graph_of((number, x)), batch="256MB", memory_limit="257MB") as plan:
        plan.execute()
    period = np.arange(251, dtype=np.uint8)
    for part, first in ((x[: 2**31], 0), (x[2**31 :], 2**31)):
        expected = np.roll(period, -(first % 251)) + (1 + (first >> 31))
        full = len(part) // 251 * 251
        assert (part[:full].reshape(-1, 251) == expected).all()
        assert np.array_equal(part[full:], expected[: len(part) - full])
