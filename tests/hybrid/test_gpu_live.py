"""Params, launches and loops where only a GPU has them: other libraries' streams and captures, and fatal errors."""

import gc
import time

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas
from tests.hybrid.gates import Gate, gated, sleep
from tests.hybrid.test_gpu_runtime import check_usable, in_a_new_thread, scripted
from tests.hybrid.toys import add, blank, count_down, double, moving, numbers, one, python, scale

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_changing_values_captures_nothing_again():
    calls, t = [], hy.temp(8, np.float32)

    def enqueue(call):
        calls.append(call)
        call.copy(call.out, call.source)

    graph = hy.TaskGraph("g").task("scale", scale, hy.Param("x", hy.zeros(8, "f4")), hy.Param("factor", 1.0), t)
    with hy.ExecutionPlan(graph.library_task("copy", scripted, t, out := blank(), enqueue)) as plan:
        for k in range(4):
            given = {"x": hy.asarray(numbers()), "factor": k}
            in_a_new_thread(lambda: plan.launch(**given).wait() if k % 2 else plan.execute(**given))
            assert out.tolist() == (k * numbers()).tolist()
    assert len(calls) == 1


def test_a_library_call_returns_to_earlier_addresses_in_a_new_thread():
    xs, out = [hy.asarray(numbers().reshape(2, 4) + k) for k in range(2)], hy.zeros((2, 2), "f4")
    x = hy.Param("x", xs[0])
    with hy.ExecutionPlan(hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, x.T, out)) as plan:
        for given in xs * 2:
            in_a_new_thread(lambda: plan.execute(x=given))
            assert np.array_equal(out.numpy(), given.numpy() @ given.numpy().T)


def test_a_destroyed_stream_of_an_earlier_call_is_not_used():
    pytest.importorskip("cupy")
    python("""
    import cupy

    ours, theirs, out = hy.asarray(numbers()), cupy.ones(8, "f4"), blank()
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, hy.Param("x", ours), out)) as plan:
        plan.execute(x=ours)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            plan.execute(x=theirs)
        plan.execute(x=ours)
        assert not plan._queue.lenders and out.tolist() == (2 * numbers()).tolist()
    """)


def test_a_library_that_records_other_nodes_for_other_addresses():
    arrays, out = [hy.asarray(numbers() + k) for k in range(2)], blank()

    def enqueue(call):
        if call.source == address:
            call.copy(call.workspace, call.source)
            call.copy(call.out, call.workspace)
        else:
            call.copy(call.out, call.source)

    t = hy.temp(8, np.float32)
    graph = hy.TaskGraph("g").library_task("t", scripted, hy.Param("x", arrays[0]), t, enqueue)
    address = arrays[1].__cuda_array_interface__["data"][0]
    with hy.ExecutionPlan(graph.task("scale", scale, t, hy.Param("factor", 1.0), out)) as plan:
        for factor, k in enumerate([1, 0, 0, 1, 1, 0]):
            plan.launch(x=arrays[k], factor=factor).wait() if factor % 3 else plan.execute(x=arrays[k], factor=factor)
            assert out.tolist() == (factor * (numbers() + k)).tolist()


def test_a_raw_kernel_takes_params():
    kernel = hy.CudaKernel(
        "__global__ void fill(float* out, float value, signed char step) { out[threadIdx.x] = value + step; }", "fill"
    )
    args = hy.Param("out", hy.zeros(8, "f4")), hy.Param("value", 1.0), hy.Param("step", 0)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("fill", kernel, *args, grid=hy.Grid(1, 8))) as plan:
        for out in (hy.zeros(8, "f4"), hy.zeros(16, "f4")[::2], blank()):
            with pytest.raises(hy.GraphError, match="parameter 3 of fill .* holds -128 to 127"):
                plan.launch(out=out, step=200)
            assert not np.asarray(out).any()
            plan.execute(out=out, value=0.5, step=-2)
            assert (np.asarray(out) == -1.5).all()


def test_cupy_and_jax_arrays_as_params(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    x, out = hy.Param("x", jax.numpy.zeros((2, 4))), hy.Param("out", cupy.zeros((2, 2), "f4"))
    with hy.ExecutionPlan(hy.TaskGraph("g").library_task("gemm", cublas.gemm, x, x.T, out)) as plan:
        needed = plan.memory_bytes
        for k in range(4):
            values = numbers().reshape(2, 4) + k
            with cupy.cuda.Stream(non_blocking=True):
                result = cupy.empty((2, 2), "f4")
                plan.launch(x=(jax.numpy if k % 2 else cupy).asarray(values), out=result)
                assert np.array_equal(result.get(), values @ values.T)
        assert plan.memory_bytes == needed
        with pytest.raises(hy.GraphError, match="'out' is written, but the array is read-only"):
            plan.execute(out=jax.numpy.zeros((2, 2)))
        with pytest.raises(hy.GraphError, match="'x': the array .* is on cpu"):
            plan.execute(x=hy.zeros((2, 4), "f4", device="cpu"))


@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("owner", ["torch", "hybrid"])
def test_a_launch_is_ordered_on_any_torch_stream_without_waiting(torch, device, owner, cuda_graph):
    gate, streams = Gate(device), [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    total = torch.zeros(8, device="cuda") if owner == "torch" else hy.zeros(8, np.float32)
    tensor, xs, seen = torch.from_dlpack(total), torch.zeros(6, 8, device="cuda"), torch.zeros(6, 8, device="cuda")
    with hy.ExecutionPlan(gated(gate).task("add", add, hy.Param("x", xs[0]), total), cuda_graph=cuda_graph) as plan:

        def run(step):
            for k in range(6):
                streams[k % 3].wait_stream(streams[k % 3 - 1])
                with torch.cuda.stream(streams[k % 3]):
                    sleep(torch, 0.0005)
                    xs[k].add_(step * (k + 1))
                    handle = plan.launch(x=xs[k])
                    seen[k].copy_(tensor)
            return handle

        run(0)
        torch.cuda.synchronize()
        with gate:
            assert not run(1).done()
        torch.cuda.synchronize()
    assert seen[:, 0].tolist() == [1, 3, 6, 10, 15, 21]


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("how", ["execute", "launch", "pipeline"])
def test_inside_a_torch_graph(torch, how, loop):
    weights = numbers(64).reshape(8, 8)

    def build(x, out, factor):
        t, left, flag = hy.temp(8, np.float32), hy.temp(1, np.int32), hy.temp(1, np.int32)
        graph = hy.TaskGraph("g").transfer_to_device(weights, mode=hy.FIRST_EXECUTION)
        graph.library_task("gemv", cublas.gemv, weights, x, t)
        if loop:
            graph.task("start", double, hy.asarray(one(2)), left).task("first", count_down, left, flag)
            graph.loop_while("loop", flag, hy.TaskGraph("b").task("t", double, t, t).task("c", count_down, left, flag))
        return graph.task("scale", scale, t, factor, out)

    x, zeros = torch.zeros(8, device="cuda"), hy.zeros(8, np.float32)
    if how == "pipeline":
        owner = call = hy.pipeline(build)
    else:
        owner = hy.ExecutionPlan(
            build(hy.Param("x", zeros), hy.Param("out", hy.zeros(8, "f4")), hy.Param("factor", 1.0))
        )
        call = getattr(owner, how)
    x.add_(0)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        middle, out = x + 1, torch.empty(16, device="cuda")[::2]
        call(x=middle, out=out, factor=3.0)
        result = out - 1
    for k in range(3):
        if k == 1:
            call(x=torch.ones(8, device="cuda"), out=torch.empty(8, device="cuda"), factor=5.0)
        if k == 2:  # the graph outlives the plan
            owner.close()
            del owner, call
            gc.collect()
            check_usable()
        x.fill_(k)
        captured.replay()
        assert result.tolist() == (weights.sum(1) * (k + 1) * 3 * (8 if loop else 1) - 1).tolist()


def test_a_plan_is_released_after_the_torch_graph_that_holds_it(torch, device):
    size = device.memory_bytes // 32
    x = torch.zeros(8, device="cuda")
    for _ in range(36):
        with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, x, hy.temp(size // 4, "f4")[:8])) as plan:
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                plan.execute()
        captured.replay()
        torch.cuda.synchronize()
        del captured
        time.sleep(0.005)


def test_a_torch_graph_holds_only_its_own_plan_of_a_pipeline(torch, device):
    size, x = device.memory_bytes // 128, torch.ones(8, device="cuda")

    @hy.pipeline(max_plans=1)
    def doubled(x, version):
        return hy.TaskGraph("g").task("t", double, x, x).task("u", double, x, hy.empty(size, "f4")[:8])

    doubled.plan(x, 0)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        doubled(x, 0)
    for version in range(1, 37):
        doubled(torch.zeros_like(x), version)
    captured.replay()
    assert x.tolist() == [2] * 8


def test_a_torch_capture_survives_our_releases_and_refusals(torch):
    x, private = torch.zeros(8, device="cuda"), hy.asarray(numbers())
    garbage = [hy.ExecutionPlan(moving(numbers(), blank())), hy.zeros(1 << 20)]
    hosted, checked = hy.ExecutionPlan(moving(x, blank())), hy.ExecutionPlan(moving(private, x), checked=True)
    apart = hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, private, private))
    x.add_(0)
    pending = garbage[0].launch()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        assert pending.done()
        garbage[0].close()
        garbage.clear()
        gc.collect()
        with pytest.raises(hy.GraphError, match="copies an array .* Use a device array, or declare persist"):
            hosted.execute()
        with pytest.raises(hy.GraphError, match="a checked plan waits"):
            checked.execute()
        apart.launch().wait()
        x.add_(1)
    captured.replay()
    captured.replay()
    assert x.tolist() == [2] * 8 and private.numpy().tolist() == (4 * numbers()).tolist()


@pytest.mark.parametrize("fault", ["event", "pageable", "wait"])
def test_what_a_library_records_in_a_body_is_audited(fault):
    from cuda.bindings import driver

    pageable, t = numbers(), hy.temp(8, np.float32)

    def enqueue(call):
        call.copy(call.out, call.source)
        if fault == "event":
            driver.cuEventRecordWithFlags(driver.cuEventCreate(2)[1], call.stream, 1)
        elif fault == "pageable":
            driver.cuMemcpyHtoDAsync(call.out, pageable.ctypes.data, 32, call.stream)
        else:
            driver.cuStreamSynchronize(call.stream)

    body = hy.TaskGraph("body").library_task("odd", scripted, numbers(), t, enqueue)
    message = "broke the capture" if fault == "wait" else "cannot stand in the body of 'loop'"
    with pytest.raises(hy.HybridError, match=f"task 'odd': toy/scripted/move .*{message}"):
        hy.ExecutionPlan(hy.TaskGraph("g").loop_while("loop", one(1), body, 1))
    check_usable()


@pytest.mark.parametrize("how", ["plan.execute()", "plan.launch().wait()", "checked.execute()"])
def test_after_a_fatal_error_later_calls_say_what_came_first(how):
    code = f"""
        wild = hy.CudaKernel("__global__ void wild(float* x) {{ x[1LL << 40] = 1; }}", "wild")
        graph = moving(numbers(), blank()).task("culprit", wild, blank(), grid=hy.Grid(1, 1))
        plan, checked = hy.ExecutionPlan(graph), hy.ExecutionPlan(graph, checked=True)
        other, array = hy.ExecutionPlan(moving(numbers(), blank())), hy.zeros(1)
        for call in (lambda: {how}, other.execute, other.launch, array.numpy, lambda: hy.ExecutionPlan(graph)):
            try:
                call()
            except hy.DeviceError as error:
                print(error)
        for each in (plan, checked, other):
            each.close()
        execute(moving(numbers(), blank()), device="cpu")
    """
    done = python(code)
    first, *later = done.stdout.splitlines()
    assert first.startswith("task 'culprit': " if "checked" in how else "graph 'g' (tasks 'move', 'culprit'): ")
    assert "ILLEGAL_ADDRESS" in first and "checked=True" in first and not done.stderr
    assert later == [f"the GPU failed earlier in this process, which must be restarted. First came: {first}"] * 4
