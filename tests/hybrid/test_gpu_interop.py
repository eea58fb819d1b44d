"""Other frameworks' GPU arrays, and their streams."""

import numpy as np
import pytest

import hybrid as hy
from tests.hybrid.gates import NOW, sleep
from tests.hybrid.toys import add, blank, double, execute, moving, numbers

pytestmark = pytest.mark.gpu

DELAY = 0.05  # seconds
LATE_ADD = """
extern "C" __global__ void late_add(float* x, float step, long long nanoseconds) {
    for (long long start = now(); now() - start < nanoseconds;) {}
    x[threadIdx.x] += step;
}
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.fixture
def late_add(cupy):
    """Adds to eight CuPy floats, some time after it returns."""
    kernel = cupy.RawKernel(NOW + LATE_ADD, "late_add")

    def launch(x, step):
        kernel((1,), (8,), (x, np.float32(step), np.int64(DELAY * 1e9)))

    launch(cupy.asarray(blank()), 0)  # loading a kernel may wait for the device, which would hide a race
    cupy.cuda.Device().synchronize()
    return launch


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def sums(x, write, **options):
    """What a plan sees of `x` after each of three writes, with no wait between the write and the plan."""
    out, seen = blank(), []
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, x, out), **options) as plan:
        plan.execute()
        for step in (1, 2, 3):
            write(step)
            plan.execute()
            seen.append(out.sum() / 16)
    return seen


def test_cupy_arrays_are_used_in_place(cupy):
    x, table = cupy.asarray(numbers()), cupy.asarray(np.ones((8, 2), np.float32))
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", add, x[::-1], table[:, 1])) as plan:
        assert plan.memory_bytes == 0
        plan.execute()
    assert table.get().tolist() == [[1, 1 + k] for k in range(8, 0, -1)]


@pytest.mark.parametrize("take", ["asarray", "from_dlpack"])
def test_cupy_shares_a_device_array(cupy, take):
    array = hy.zeros(8, np.float32)
    shared = getattr(cupy, take)(array)
    execute(moving(numbers(), array))
    assert shared.get().tolist() == numbers().tolist()


def test_jax_arrays_are_read_in_place_and_never_written(jax):
    x, out = jax.device_put(numbers(), jax.devices("gpu")[0]) + 1, hy.zeros(8, np.float32)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, x, out)) as plan:
        assert plan.memory_bytes == 0
        plan.execute()
    assert np.asarray(jax.dlpack.from_dlpack(out)).tolist() == (2 * numbers() + 2).tolist()
    with pytest.raises(hy.GraphError, match="task 't': .*read-only"):
        execute(hy.TaskGraph("g").task("t", double, out, x))


def test_a_bare_cuda_array_interface():
    x, out = hy.asarray(numbers(16)), hy.zeros(8, np.float32)
    frozen = OnlyInterface(x[::2], data=(x.__cuda_array_interface__["data"][0], True))
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, frozen, OnlyInterface(out))) as plan:
        assert plan.memory_bytes == 0
        plan.execute()
    assert out.numpy().tolist() == (2 * numbers(16)[::2]).tolist()
    with pytest.raises(hy.GraphError, match="read-only"):
        moving(out, frozen)


def test_an_array_on_the_wrong_device_is_refused(torch):
    for x, device in [
        (hy.zeros(8, "f4"), "cpu"),
        (torch.zeros(8).cuda(), "cpu"),
        (hy.zeros(8, "f4", device="cpu"), None),
    ]:
        with pytest.raises(hy.GraphError, match="task 'move': .* but the plan is for .*hy.asarray"):
            execute(moving(x, blank()), device=device)


@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("owner", ["torch", "hybrid"])
@pytest.mark.parametrize("default_stream", [False, True])
def test_each_execution_follows_torchs_stream(torch, default_stream, owner, cuda_graph):
    x = torch.zeros(8, device="cuda") if owner == "torch" else hy.zeros(8, np.float32)
    tensor = x if owner == "torch" else torch.from_dlpack(x)

    def write(step):
        sleep(torch, DELAY)
        tensor.add_(step)

    write(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if default_stream else torch.cuda.Stream()):
        assert sums(x, write, cuda_graph=cuda_graph) == [1, 3, 6]


def test_an_array_exported_after_building_is_followed_too(torch):
    array, out = hy.zeros(8, np.float32), blank()
    with hy.ExecutionPlan(moving(array, out)) as plan:
        plan.execute()
        tensor = torch.from_dlpack(array).add_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            sleep(torch, DELAY)
            tensor.add_(1)
            plan.execute()
            sleep(torch, DELAY)
            tensor.add_(1)
            assert (array.numpy() == 2).all()
    assert (out == 1).all()


def test_each_execution_follows_cupys_stream(cupy, late_add):
    x = cupy.asarray(blank())
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        assert sums(x, lambda step: late_add(x, step)) == [1, 3, 6]


def test_each_execution_follows_the_stream_that_an_interface_names(cupy, late_add):
    x, stream = cupy.asarray(blank()), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()

    def write(step):
        with stream:
            late_add(x, step)

    assert sums(OnlyInterface(x, stream=stream.ptr), write) == [1, 3, 6]


@pytest.mark.parametrize("held", ["tensor", "pinned", "numpy"])
def test_large_host_tensors_are_transferred_in_place(torch, held):
    x = torch.ones(1 << 20, pin_memory=held == "pinned")
    argument = x.numpy() if held == "numpy" else x
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", double, argument, argument)) as plan:
        assert "through a host buffer" not in plan.explain()
        plan.execute()
    assert (x == 2).all() and x.is_pinned() == (held == "pinned")
