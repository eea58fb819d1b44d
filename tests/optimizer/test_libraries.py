"""Epilogues, and the ways to run a library task. Every way is forced in turn, on every device."""

import contextlib
import math

import numpy as np
import pytest
from scipy import sparse

import hybrid as hy
from hybrid.devices.cuda.session import CudaSession
from hybrid.optimizer import ways
from hybrid.providers import cublas, cublaslt, cudnn, cusparse
from tests.optimizer.support import groups
from tests.support import assert_same

F16, F32 = np.float16, np.float32


@contextlib.contextmanager
def choosing(pick):
    token = ways.forced.set(pick)
    try:
        yield
    finally:
        ways.forced.reset(token)


def first(names):
    return names[0]


def whole(shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def apply(function, x, out):
    for at in hy.parallel(*x.shape):
        out[at] = function(x[at])


def add_bias(x, bias):
    for at in hy.parallel(*x.shape):
        x[at] += bias[at[-1]]


def add(x, y, out):
    for at in hy.parallel(*x.shape):
        out[at] = x[at] + y[at]


def gelu_tanh(x):
    v = F32(x)
    return 0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v**3)))


def clamp(x, out):
    for i, j in hy.parallel(*x.shape):
        if x[i, j] < 0:
            out[i, j] = 0
        else:
            out[i, j] = x[i, j]


@pytest.mark.parametrize(
    ("function", "dtype", "library"),
    [
        (lambda x: max(x, 0), F32, "cublaslt"),
        (lambda x: np.maximum(0, x), F16, "cublaslt"),
        (gelu_tanh, F16, "cublaslt"),
        (lambda x: max(0, x), F32, "cutlass"),  # NaN gives 0
        (lambda x: x if x > 0 else 0, F16, "cutlass"),
        (lambda x: gelu_tanh(x) * 1.01, F16, "cutlass"),
        (lambda x: F32(F16(x * 1.001)), F32, "cutlass"),
    ],
)
def test_a_function_joins_the_library_that_has_it_and_keeps_nan(function, dtype, library):
    a, b, bias, out = whole((24, 16), dtype), whole((16, 32), dtype), whole((32,), dtype), np.zeros((24, 32), dtype)
    a[3, 0], y = np.nan, hy.temp(out.shape, dtype)
    graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, a, b, y).task("bias", add_bias, y, bias)
    with choosing(first), hy.ExecutionPlan(graph.task("f", apply, function, y, out)) as plan:
        plan.execute()
        assert [step.tasks for step in plan.steps] == [("gemm", "bias", "f")], plan.explain()
        assert f"fused 'bias', 'f' into 'gemm': an epilogue of nvidia/{library}" in plan.explain()
    expected = np.zeros_like(out)
    apply(function, a @ b + bias, expected)
    assert_same(out, expected, *(2e-3, 2e-3) * (dtype == F16))


def test_each_way_gives_the_same_layers():
    """The arrays are reused from layer to layer, and the epilogue sees them in another shape."""
    w, bias, start, names = whole((16, 16)), whole((16,)), whole((8, 16)), []
    x, y = start.copy(), hy.temp((8, 16), F32)
    graph = hy.TaskGraph("g")
    for k in range(2):
        graph.library_task(f"gemm{k}", cublas.gemm, x, w, y).task(f"bias{k}", add_bias, y.reshape(2, 4, 16), bias)
        graph.task(f"skip{k}", add, y.T, start.T, y.T).task(f"relu{k}", apply, lambda v: max(v, 0), y, x)
    expected = np.maximum(np.maximum(start @ w + bias + start, 0) @ w + bias + start, 0)
    with choosing(lambda given: names.extend(given) or given[0]), hy.ExecutionPlan(graph) as plan:
        assert groups(plan) == [4, 4], plan.explain()
    assert "as written" in names and any("kernel" in name for name in names)
    for name in [*dict.fromkeys(names), None]:
        x[:] = start
        with choosing(name and (lambda _, name=name: name)), hy.ExecutionPlan(graph) as plan:
            plan.execute()
            if name and "kernel" in name:
                assert min(groups(plan)) >= 4 and f"{name} runs in place of nvidia/cublas/gemm" in plan.explain()
        assert_same(x, expected)


def test_a_convolution_takes_its_bias_and_activation():
    def finish(y, bias, out):
        for n, c, i, j in hy.parallel(*y.shape):
            out[n, c, i, j] = max(y[n, c, i, j] + bias[c], 0)

    x, w, bias = whole((2, 6, 6, 8), F16), whole((8, 1, 1, 8), F16), whole((8,), F16)
    out, y = np.zeros_like(x), hy.temp(x.shape, F16)
    images = [array.transpose(0, 3, 1, 2) for array in (x, w, y, out)]
    graph = hy.TaskGraph("g").library_task("conv", cudnn.conv2d, *images[:3])
    with choosing(first), hy.ExecutionPlan(graph.task("finish", finish, images[2], bias, images[3])) as plan:
        plan.execute()
        assert "an epilogue of nvidia/cudnn/conv2d" in plan.explain()
    assert_same(out, np.maximum(x @ w[:, 0, 0].T + bias, 0))


def test_a_sparse_product_as_a_kernel_takes_the_dot_product_along():
    def dot(x, y, out):
        total = 0.0
        for i in hy.parallel(len(x)):
            total += x[i] * y[i]
        out[0] = total

    a = sparse.diags_array([-1.0, 2.0, 3.0], offsets=[-1, 0, 7], shape=(900, 900), format="csr")
    x, q, out = whole((900,), np.float64), hy.temp(900, np.float64), np.zeros(1)
    graph = hy.TaskGraph("g").library_task("spmv", cusparse.spmv, a, x, q).task("dot", dot, x, q, out)
    with choosing(lambda names: names[-1]), hy.ExecutionPlan(graph) as plan:
        plan.execute()
        assert groups(plan) == [2] and "never reaches memory" in plan.explain()
    assert out[0] == x @ (a @ x)


def by_position(y, out):
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] + j


def scaled(y, by, out):
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] * by


def gated(y, gate, out):
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] * gate[i, j]


def symmetric(y, out):
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] + y[j, i]


@pytest.mark.parametrize(
    ("task", "kept", "why"),
    [
        ((clamp,), True, "the library's own result is needed as well"),
        ((by_position,), False, "depend on where they stand"),
        ((scaled, hy.Param("by", 2.0)), False, "it uses a Param"),
        ((gated, whole((8, 8), seed=1)), False, "before the function, and no more"),
        ((symmetric,), False, "more of the result than one element"),
    ],
)
def test_what_is_no_epilogue_is_explained(task, kept, why):
    a, out = whole((8, 8)), np.zeros((8, 8), F32)
    y = np.zeros_like(out) if kept else hy.temp(out.shape, F32)
    graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, a, a, y).task("next", task[0], y, *task[1:], out)
    with choosing(first), hy.ExecutionPlan(graph) as plan:
        plan.execute()
        assert groups(plan) == [1, 1]
        assert "did not fuse 'next' into the library of 'gemm'" in plan.explain() and why in plan.explain()
    expected = np.zeros_like(out)
    task[0](a @ a, *(2.0 if isinstance(arg, hy.Param) else arg for arg in task[1:]), expected)
    assert_same(out, expected)


def test_a_pinned_task_stays_in_its_library():
    a, y = whole((8, 8)), np.zeros((8, 8), F32)
    graph = hy.TaskGraph("g").library_task("product", cublaslt.matmul, a, a, y).task("relu", clamp, y, y)
    with choosing(first), hy.ExecutionPlan(graph) as plan:
        assert groups(plan) == [2]
    with choosing(lambda names: names[-1]), hy.ExecutionPlan(graph.pin("product")) as plan:
        plan.execute()
        assert groups(plan) == [1, 1] and "nvidia/cublaslt/matmul: reads" in plan.explain()
    assert_same(y, np.maximum(a @ a, 0))


@pytest.mark.gpu
def test_ways_are_timed_on_scratch_data_and_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    a, out = hy.asarray(whole((8, 64))), hy.asarray(np.full((8, 8), math.pi, F32))
    graph = hy.TaskGraph("g").library_task("gemm", cublas.gemm, a, a.T, out, beta=1).task("relu", clamp, out, out)
    texts = []
    for _ in range(2):
        with hy.ExecutionPlan(graph) as plan:
            texts.append(plan.explain())
        monkeypatch.setattr(CudaSession, "time", None)
    assert "timed 'gemm', 'relu': " in texts[0] and texts[0] == texts[1]
    assert (out.numpy() == F32(math.pi)).all()


@pytest.mark.gpu
def test_cutlass_is_not_compiled_to_be_timed_on_a_small_result():
    def cube(y):
        for i, j in hy.parallel(*y.shape):
            y[i, j] = y[i, j] ** 3

    a, out = whole((64, 64)), np.zeros((64, 64), F32)
    with hy.ExecutionPlan(
        hy.TaskGraph("g").library_task("gemm", cublas.gemm, a, a, out).task("cube", cube, out)
    ) as plan:
        plan.execute()
        assert "nvidia/cutlass takes seconds to prepare" in plan.explain()
    np.testing.assert_allclose(out, (a @ a) ** 3, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_relu_stays_out_of_cublaslt_if_no_algorithm_keeps_nan(monkeypatch, tmp_path, deterministic):
    def relu(y):
        for i, j in hy.parallel(*y.shape):
            y[i, j] = max(y[i, j], 0)

    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("hybrid.providers.cublaslt.plans._Plan._probe", lambda *_: [])
    a, b, out = whole((37, 21), F16), whole((21, 19), F16), np.zeros((37, 19), F16)
    b[3, 5] = np.nan
    graph = hy.TaskGraph("g").library_task("product", cublas.gemm, a, b, out).task("relu", relu, out)
    with hy.ExecutionPlan(graph, deterministic=deterministic) as plan:
        plan.execute()
        assert "would turn NaN into zero" in plan.explain()
    assert (np.isnan(out) == (np.arange(19) == 5)).all()
