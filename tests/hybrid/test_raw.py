"""`hy.CudaKernel` in plans.

With no GPU, the real signature, staging and launch code runs over a stand-in driver, which builds the source with the
system's compiler and runs its threads one after another.
"""

import contextlib
import ctypes
import re
import runpy
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from hybrid.devices import cxx
from hybrid.devices.cpu import CpuDevice, CpuQueue
from hybrid.devices.cuda.module import compile_module
from hybrid.devices.cuda.queue import CudaQueue
from hybrid.providers import cublas
from tests.hybrid.toys import execute

pytestmark = pytest.mark.nvidia
EXAMPLE = Path(__file__).parents[2] / "docs/examples/fast_math.py"

SHIM = """
#define __global__
#define __launch_bounds__(n)
struct { unsigned x, y, z; } gridDim, blockDim, blockIdx, threadIdx;
struct alignas(16) float4 { float x, y, z, w; };
#define ALONG(at, of) for (at = 0; at < of; at++)
#define EACH(at, of) ALONG(at.z, of.z) ALONG(at.y, of.y) ALONG(at.x, of.x)
template <class T> T take(void**& table) { T value; __builtin_memcpy(&value, *table++, sizeof value); return value; }
struct Call { template <class F, class... P> Call(F kernel, P... values) { kernel(values...); } };
template <class... P> void launch(void (*kernel)(P...), void** table) { Call{kernel, take<P>(table)...}; }
%s
extern "C" void run(unsigned* n, void** table) {
    gridDim = {n[0], n[1], n[2]}, blockDim = {n[3], n[4], n[5]};
    EACH(blockIdx, gridDim) EACH(threadIdx, blockDim) launch(&%s, table);
}
"""


class Driver:
    """The calls of one kernel's launch, with the arguments of NVIDIA's bindings."""

    def __init__(self, queue, module):
        from cuda.bindings.driver import CUfunction_attribute

        self.CUfunction_attribute, self.queue, self.module = CUfunction_attribute, queue, module
        self.attributes = {f"CU_FUNC_ATTRIBUTE_{k}": v for k, v in queue.device.attributes.items()}

    def cuLibraryLoadData(self, cubin, *options):
        return 0, cubin

    def cuLibraryGetModule(self, cubin):
        return 0, cubin

    def cuModuleGetFunction(self, cubin, name):
        assert b"\0.text." + name + b"\0" in cubin
        return 0, name

    cuLibraryGetKernel = cuModuleGetFunction

    def cuFuncGetAttribute(self, attribute, function):
        return 0, self.attributes[attribute.name]

    def cuFuncSetAttribute(self, function, attribute, value):
        return (0,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return 0, 2

    def cuLaunchKernel(self, function, x, y, z, width, height, depth, shared_bytes, stream, table, extra):
        library, _ = self.queue.load(cxx.build(SHIM % (self.module.source, self.module.kernel.name)))
        library.run((ctypes.c_uint * 6)(x, y, z, width, height, depth), ctypes.c_void_p(table))
        return (0,)


class Queue(CpuQueue):
    def load(self, binary):
        is_cubin = binary[18:20] == (190).to_bytes(2, "little")
        return (binary, lambda: None) if is_cubin else super().load(binary)

    def raw_kernel(self, module, cubin, *rest):
        real = object.__new__(CudaQueue)
        real.cu, real.device = Driver(self, module), self.device
        real.stream = types.SimpleNamespace(handle=0, cu=real.cu, watcher=None)
        return real.raw_kernel(module, real.load(cubin)[0], *rest)


class StandIn(CpuDevice):
    multiprocessors = 100

    def __init__(self):
        super().__init__()
        self.attributes = {"SHARED_SIZE_BYTES": 0, "NUM_REGS": 32, "MAX_THREADS_PER_BLOCK": 1024}

    def compile_raw(self, kernel, options):
        return compile_module(kernel, options, "sm_90")

    def open_queue(self, resources):
        return Queue(self, resources)


@pytest.fixture
def gpu(device):
    return device if device.kind == "cuda" else StandIn()


def reporting(gpu, **attributes):
    """What a real driver finds in the cubin, the stand-in is told."""
    getattr(gpu, "attributes", {}).update(attributes)
    return gpu


def launch(gpu, kernel, *args, groups=1, group_size=1, **plan_options):
    """Runs one task, and gives the plan's explanation."""
    graph = hy.TaskGraph("g").task("raw", kernel, *args, grid=hy.Grid(groups, group_size))
    with hy.ExecutionPlan(graph, device=gpu, **plan_options) as plan:
        plan.execute()
        return plan.explain()


AXPY = hy.CudaKernel(
    """
    namespace ops {
    template <class T> __global__ void axpy(T a, const T* x, T* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] += a * x[i];
    }
    }""",
    "ops::axpy<float>",
)


def axpy(gpu, x, y, **plan_options):
    return launch(gpu, AXPY, 2, x, y, y.size, groups=2, group_size=32, **plan_options)


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape) + np.float32(1)


def increment(x):
    for i, j in hy.parallel(*x.shape):
        x[i, j] += 1


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_it_mixes_with_loops_and_libraries_and_replays(gpu, cuda_graph):
    copy = hy.CudaKernel(
        'extern "C" __global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }', "copy"
    )
    x, out, between = counting(4, 4), np.zeros((4, 4), np.float32), hy.temp((4, 4), np.float32)
    graph = (
        hy.TaskGraph("g")
        .task("first write", copy, x, between, grid=hy.Grid(1, 16))
        .task("loop", increment, between)
        .library_task("gemm", cublas.gemm, between, x, out)
        .task("again", AXPY, 3.0, x, out, 16, grid=hy.Grid(1, 16))
    )
    with hy.ExecutionPlan(graph, device=gpu, cuda_graph=cuda_graph) as plan:
        for _ in range(2):
            x += 1
            plan.execute()
            np.testing.assert_array_equal(out, (x + 1) @ x + 3 * x)
        text = plan.explain()
    assert "CUDA kernel copy: reads parameter 1 float32[4, 4], parameter 2 float32[4, 4]; writes parameter 2" in text
    assert "copy: (1, 1, 1) x (16, 1, 1) threads" in text
    assert text.count("download:") == 1


def test_the_launch_has_three_dimensions(gpu):
    source = """__global__ void where(int (*out)[3][4][5][6][7]) {
        auto& group = out[blockIdx.z][blockIdx.y][blockIdx.x];
        group[threadIdx.z][threadIdx.y][threadIdx.x] += 1 + blockIdx.z + 10 * threadIdx.y;
    }"""
    out = np.zeros((2, 3, 4, 5, 6, 7), np.int32)
    launch(gpu, hy.CudaKernel(source, "where"), out, groups=(4, 3, 2), group_size=(7, 6, 5))
    index = np.indices(out.shape)
    np.testing.assert_array_equal(out, 1 + index[0] + 10 * index[4])


def test_values_arrive_whole(gpu):
    source = """struct Pair { short a; double b; };
    enum class Mode : unsigned char { on = 200 };
    __global__ void echo(double* out, char c, double d, bool b, Pair p, short s, float4 v, unsigned long long u, Mode m,
                         const int* none, float f, long l) {
        double all[] = {double(c), d, double(b), double(p.a), p.b, double(s), v.x, v.w, double(u % 1000),
                        double(m == Mode::on), double(!none), f, double(l)};
        for (int k = 0; k < 13; k++) out[k] = all[k];
    }"""
    pair = np.array((-7, 0.1), np.dtype([("a", "i2"), ("b", "f8")], align=True))[()]
    out = np.zeros(13)
    args = 65, 0.1, np.True_, pair, np.int64(-300), [1, 2, 3, 4.5], 2**64 - 1, 200, None, np.float64(0.1), -(2**40)
    launch(gpu, hy.CudaKernel(source, "echo"), out, *args)
    assert out.tolist() == [65, 0.1, 1, -7, 0.1, -300, 1, 4.5, 615, 1, 1, float(np.float32(0.1)), -(2**40)]


def test_a_byte_swapped_struct_arrives_in_native_order(gpu):
    source = "struct P { short a[2]; float b; };\n__global__ void k(P p, float* out) { *out = p.a[1] + p.b; }"
    out = np.zeros(1, np.float32)
    launch(gpu, hy.CudaKernel(source, "k"), np.array(([0, 3], 0.5), [("a", ">i2", 2), ("b", ">f4")])[()], out)
    assert out[0] == 3.5


LAYOUTS = {
    "transposed": lambda a: a.reshape(6, 8).T,
    "reversed": lambda a: a[::-1],
    "strided": lambda a: a[1::3],
    "corner": lambda a: a.reshape(2, 4, 6)[:, 1:, :5],
    "0-d": lambda a: a[5, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_result_of_a_clean_one(gpu, layout):
    view, x, y = LAYOUTS[layout], counting(48), counting(48) * 100
    expected, x_there, y_there = y.copy(), hy.asarray(x, device=gpu), hy.asarray(y, device=gpu)
    view(expected)[...] += 2 * view(x)
    text = axpy(gpu, view(x_there), view(y_there))
    np.testing.assert_array_equal(y_there.numpy(), expected)
    staged = ["of parameter 2", "of parameter 3", "into parameter 3"] * (layout not in ("0-d", "empty"))
    assert re.findall(r"staging copy (.*?) \(layout\)", text) == staged
    axpy(gpu, view(x), view(y))
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(x, counting(48))


def test_kernels_that_fuse_with_its_staging_are_still_verified(gpu):
    x, y = (hy.asarray(counting(6, 8), device=gpu).T for _ in "xy")
    graph = hy.TaskGraph("g").task("before", increment, x).task("raw", AXPY, 2, x, y, 48, grid=hy.Grid(2, 32))
    with hy.ExecutionPlan(graph.task("after", increment, y), device=gpu) as plan:
        assert [step.tasks for step in plan.steps] == [("before", "raw", "after")]
        report = plan.verify()
        assert report and (report.checked, report.unchecked) == (("before", "after"), ("raw",))
        plan.execute()
    np.testing.assert_array_equal(y.numpy(), 3 * counting(6, 8).T + 3)


def test_a_broadcast_is_read_and_never_written(gpu):
    x, y = np.broadcast_to(counting(4), (3, 4)), counting(3, 4)
    axpy(gpu, x, y)
    np.testing.assert_array_equal(y, counting(3, 4) + 2 * x)
    with pytest.raises(hy.GraphError, match=r"parameter 3 .*\(float \*\) is not a pointer to const.*read-only"):
        axpy(gpu, y, x)


def test_a_misaligned_array_is_staged(gpu):
    source = """__global__ void swap(float4* v) {
        float4 old = *v;
        *v = {old.w, old.z, old.y, (unsigned long long)v % 16 ? -1 : old.x};
    }"""
    x = hy.asarray(counting(6), device=gpu)
    assert "staging copy into parameter 1 (alignment)" in launch(gpu, hy.CudaKernel(source, "swap"), x[1:5])
    assert x.numpy().tolist() == [1, 5, 4, 3, 2, 6]


def test_aliases(gpu):
    source = "__global__ void both(float* a, float* b, const float* c) { a[1] = 10; b[2] = c[1] + 1; a[3] = a == b; }"
    x = counting(2, 2)
    frozen = x.T.view()
    frozen.flags.writeable = False
    assert launch(gpu, hy.CudaKernel(source, "both"), x.T, x.T, frozen).count("staging copy") == 2
    assert x.T.ravel().tolist() == [1, 10, 11, 1]

    x = counting(8)
    axpy(gpu, x[::2], x[1::2])
    assert x.tolist() == [1, 4, 3, 10, 5, 16, 7, 22]
    square = counting(3, 3)
    for read, written in [(x[1:], x[:-1]), (square.T, square)]:
        with pytest.raises(hy.GraphError, match="'parameter 3' is written and shares elements with 'parameter 2'"):
            axpy(gpu, read, written)


def test_a_temporary_may_be_written_first_but_not_read_first(gpu):
    fill = hy.CudaKernel("__global__ void fill(float* x) { x[threadIdx.x] = threadIdx.x; }", "fill")
    between, out, grid = hy.temp((2, 3), np.float32), np.zeros(6, np.float32), hy.Grid(1, 6)
    graph = hy.TaskGraph("g").task("fill", fill, between.T, grid=grid).task("use", AXPY, 1, between, out, 6, grid=grid)
    execute(graph, device=gpu)
    assert out.tolist() == [0, 2, 4, 1, 3, 5]
    for unwritten in (between, between.T):
        with pytest.raises(hy.GraphError, match="'parameter 2', a temporary, is read before it is written"):
            axpy(gpu, unwritten, out)


def test_no_groups_do_nothing_and_no_parameters_are_fine(gpu):
    y = counting(4)
    assert "'raw', empty" in launch(gpu, AXPY, 2, counting(4), y, 4, groups=(3, 0))
    assert y.tolist() == [1, 2, 3, 4]
    assert "touches no array" in launch(gpu, hy.CudaKernel("__global__ void idle() {}", "idle"))


def test_a_file_is_read_for_each_plan_and_printed_on_request(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HYBRID_PRINT_KERNEL", "1")
    (file := tmp_path / "put.cu").touch()
    kernel, out = hy.CudaKernel(file, "put"), np.zeros(1, np.int32)
    for value in (1, 2):
        file.write_text(source := f"__global__ void put(int* out) {{ *out = {value}; }}")
        launch(gpu, kernel, out)
        assert out[0] == value
        assert capsys.readouterr().out == f"// task 'raw', for cuda\n{source}\n"


@contextlib.contextmanager
def refused_at_the_task(kind, pattern):
    with pytest.raises(kind, match=pattern) as caught:
        yield
    assert str(caught.value).startswith("task 'raw': ")
    assert f'File "{__file__}"' in str(caught.value) and '.task("raw", kernel' in str(caught.value)


def test_the_cpu_device_refuses_it():
    with refused_at_the_task(hy.CompileError, "is CUDA C.., which the CPU device cannot run. Use device='cuda'"):
        axpy("cpu", counting(4), counting(4))


def test_a_wrong_argument_shows_the_users_line(gpu):
    with refused_at_the_task(hy.GraphError, r"parameter 2 of ops::axpy<float> \(const float \*\) takes .* float32"):
        axpy(gpu, np.zeros(4), counting(4))


@pytest.mark.parametrize(
    ("declared", "groups", "group_size", "shared_bytes", "message"),
    [
        ("", 1, (32, 33), 0, "at most 1,024 threads, not 1,056"),
        ("", 1, (1, 1, 65), 0, "group_size to 64 along z"),
        ("", (1, 65536), 1, 0, "groups to 65,535 along y"),
        ("", 2**31, 1, 0, "groups to 2,147,483,647 along x"),
        ("", 1, 1, 1 << 20, r"1,048,576 bytes of shared memory, but .* at most [\d,]+"),
        ("__launch_bounds__(128)", 1, (16, 9), 0, "__launch_bounds__ of k allow 128 threads in a group, not 144"),
    ],
)
def test_launches_past_a_limit(gpu, declared, groups, group_size, shared_bytes, message):
    source = f"__global__ void __launch_bounds__(1) other() {{}}\n__global__ void {declared} k() {{}}"
    with refused_at_the_task(hy.CompileError, message):
        launch(gpu, hy.CudaKernel(source, "k", shared_bytes=shared_bytes), groups=groups, group_size=group_size)


def test_a_group_too_large_for_the_kernels_registers(gpu):
    source = """__global__ void hungry(volatile float* x) {
        float kept[160];
        #pragma unroll
        for (int k = 0; k < 160; k++) kept[k] = x[k];
        #pragma unroll
        for (int k = 0; k < 160; k++) x[k] = kept[159 - k];
    }"""
    gpu = reporting(gpu, NUM_REGS=168, MAX_THREADS_PER_BLOCK=384)
    with refused_at_the_task(hy.CompileError, r"uses 1\d\d registers .* at most \d\d\d threads, not 1,024"):
        launch(gpu, hy.CudaKernel(source, "hungry"), counting(160), group_size=1024)


SHARING = """__global__ void turn(int* x, int n) {
    __shared__ int fixed[256];
    extern __shared__ int rest[];
    fixed[threadIdx.x] = rest[n - 1 - threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = fixed[255 - threadIdx.x] + rest[n - 256 + threadIdx.x];
}"""


def test_static_shared_memory_counts_too(gpu):
    kernel = hy.CudaKernel(SHARING, "turn", shared_bytes=gpu.limits.shared_bytes)
    with refused_at_the_task(hy.CompileError, r"\(1,024 of them in its __shared__ arrays\)"):
        launch(reporting(gpu, SHARED_SIZE_BYTES=1024), kernel, np.zeros(256, np.int32), 256)


@pytest.mark.gpu
def test_all_of_the_cards_shared_memory(gpu):
    x, size = np.arange(256, dtype=np.int32), gpu.limits.shared_bytes - 1024
    launch(gpu, hy.CudaKernel(SHARING, "turn", shared_bytes=size), x, size // 4, group_size=256)
    np.testing.assert_array_equal(x, 2 * np.arange(256)[::-1])


GROUPS = """#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void turn(int* x) {
    cg::grid_group grid = cg::this_grid();
    int value = x[grid.thread_rank()];
    grid.sync();
    x[grid.size() - 1 - grid.thread_rank()] = value;
}
__global__ void rank(int* x) { atomicAdd(x, cg::this_grid().thread_rank()); }
"""


def test_only_a_kernel_that_waits_for_its_grid_must_fit_at_once(gpu):
    x = np.zeros(1, np.int32)
    with refused_at_the_task(hy.CompileError, "all groups must run at once.* not 100,000"):
        launch(gpu, hy.CudaKernel(GROUPS, "turn"), x, groups=100_000)
    graph = hy.TaskGraph("g").task("t", hy.CudaKernel(GROUPS, "rank"), x, grid=hy.Grid(100_000, 1))
    with hy.ExecutionPlan(graph, device=gpu) as plan:
        assert "cooperative" not in plan.explain()


CALLS = """
__device__ __noinline__ int wait(int* x) {
    unsigned counter;
    asm volatile("mov.u32 %0, %%envreg1;" : "=r"(counter));
    return atomicAdd(x, counter);
}
__device__ __noinline__ void outer(int* x) { x[1] = wait(x); }
__device__ int (*table[])(int*) = {wait, nullptr};
__global__ void direct(int* x) { outer(x); }
__global__ void indirect(int* x) { table[*x](x); }
__global__ void apart(int* x) { *x = 1; }
"""


@pytest.mark.parametrize("options", [(), ("-G",)])
def test_a_function_that_waits_for_the_grid_counts_only_for_its_callers(options):
    modules = {k: compile_module(hy.CudaKernel(CALLS, k), options, "sm_90") for k in ("direct", "indirect", "apart")}
    assert [name for name, module in modules.items() if module.cooperative] == ["direct", "indirect"]


@pytest.mark.gpu
def test_a_barrier_for_the_whole_grid(gpu):
    x = np.arange(16 * 64, dtype=np.int32)
    assert "cooperative" in launch(gpu, hy.CudaKernel(GROUPS, "turn"), x, groups=16, group_size=64)
    np.testing.assert_array_equal(x, np.arange(16 * 64)[::-1])


@pytest.mark.gpu
def test_narrow_and_complex_numbers(gpu):
    source = """#include <cuda_bf16.h>
    #include <cuda_fp8.h>
    #include <cuda/std/complex>
    using Complex = cuda::std::complex<float>;
    __global__ void mix(const __half2* a, __nv_bfloat16 b, const __nv_fp8_e4m3* c, Complex z, Complex* out) {
        *out = z * (float(a->y) + float(b) + float(*c));
    }"""
    out = np.zeros(1, np.complex64)
    args = np.array([1, 2], np.float16), 0.5, np.array([4], ml_dtypes.float8_e4m3fn), 1 + 2j, out
    launch(gpu, hy.CudaKernel(source, "mix"), *args)
    assert out[0] == 6.5 + 13j


def test_the_example(gpu, device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["fast_math.py"])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    text = capsys.readouterr().out
    assert re.findall(r"^([-+])\t(\S+)", text, re.M) == [("-", "add.f32"), ("+", "add.ftz.f32")]
    sums = example["sums"](gpu)
    assert sums["default"].all() and np.array_equal(sums["default"], example["A"] + example["B"])
    if device.kind == "cuda":
        assert sums["fast math"].tolist() == [3.75, 0, 0, 0]
        assert text.splitlines()[-1].split() == ["2e-38", "-1.5e-38", "5e-39", "5e-39", "0"]
