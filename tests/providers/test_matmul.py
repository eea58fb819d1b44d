import os
import subprocess
import sys

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublaslt
from tests.providers.support import BF16, E4M3, E5M2, assert_close, call, exact, layouts, poisoned, random

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.where(x > 0, x, 0),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}
TYPES = [(t, t, t) for t in (np.float32, np.float64, np.float16, BF16)]
TYPES += [(np.float16, np.float16, np.float32), (BF16, BF16, np.float32)]
TYPES += [(E4M3, E4M3, BF16), (E4M3, E5M2, np.float16), (E5M2, E4M3, np.float32)]


def tolerance(a, out, activation=None):
    """Hopper's float8 units keep about 14 bits of a partial sum, and the library's tanh is approximate."""
    return 2e-3 if out.itemsize > 2 and (a.itemsize == 1 or activation == "gelu_tanh") else None


@pytest.mark.parametrize("left, right, result", TYPES)
@pytest.mark.parametrize("m, k, n", [(48, 64, 32), (3, 21, 7)])
def test_every_epilogue(left, right, result, m, k, n):
    a, b = (random((m, k)) / 4).astype(left), random((n, k), right).T
    bias, residual = random(n, result), random((m, n), result)
    graph, cases = hy.TaskGraph("epilogues"), []
    for activation, function in ACTIVATIONS.items():
        for addends in ({}, {"bias": bias}, {"residual": residual}, {"bias": bias, "residual": residual}):
            out = poisoned((m, n), result)
            graph.library_task(
                f"{activation} {list(addends)}", cublaslt.matmul, a, b, out, activation=activation, **addends
            )
            cases.append((out, function(exact(a) @ exact(b) + sum(map(exact, addends.values()))), activation))
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
    for out, expected, activation in cases:
        assert_close(out, expected, tolerance(a, out, activation))


@pytest.mark.parametrize("shape", [(32, 64, 16), (5, 9, 3)])
def test_float8_scales(shape):
    m, k, n = shape
    a, b, out = random((m, k), E4M3), random((k, n), E4M3), poisoned((m, n))
    scales = np.array([0.5, 3], np.float32)
    graph = hy.TaskGraph("g").library_task("scaled", cublaslt.matmul, a, b, out, scale_a=scales[:1], scale_b=scales[1:])
    with hy.ExecutionPlan(graph) as plan:
        for scales[0] in (0.5, -7):
            plan.execute()
            assert_close(out, scales[0] * 3 * exact(a) @ exact(b), 2e-3)
    call(cublaslt.matmul, a, b, out, scale_a=0.25, scale_b=np.array(8.0))
    assert_close(out, 2 * exact(a) @ exact(b), 2e-3)


@pytest.mark.parametrize("name", ["dense", "transposed", "padded", "misaligned", "stepped", "reversed"])
def test_layouts(name):
    a, b, residual = (random(shape, np.float16) for shape in ((24, 16), (16, 8), (24, 8)))
    bias, out = random(8, np.float16), layouts(poisoned((24, 8), np.float16))[name]
    x, y, z = (layouts(array)[name] for array in (a, b, residual))
    call(cublaslt.matmul, x, y, out, bias=layouts(bias[None])[name][0], residual=z, activation="relu")
    assert_close(out.numpy(), np.maximum(exact(a) @ exact(b) + exact(bias) + exact(residual), 0))
    call(cublaslt.matmul, x, y, out, cuda_graph=False)
    assert_close(out.numpy(), exact(a) @ exact(b))


def test_a_misaligned_bias():
    pool, out = hy.asarray(np.arange(16, dtype=np.float16)), poisoned((8, 8), np.float16)
    text = call(cublaslt.matmul, np.ones((8, 8), np.float16), np.eye(8, dtype=np.float16), out, bias=pool[3:11])
    assert out[0].tolist() == [4, 5, 6, 7, 8, 9, 10, 11]
    assert "staging copy of bias" in text


@pytest.mark.parametrize("left, right", [((3, 4, 16), (16, 8)), ((3, 4, 16), (3, 16, 8)), ((2, 1, 4, 16), (3, 16, 8))])
@pytest.mark.parametrize("dtype, result", [(np.float32, np.float32), (E4M3, BF16)])
def test_batches(left, right, dtype, result):
    a, b, bias, residual = random(left, dtype), random(right, dtype), random(8, result), random((4, 1), result)
    expected = exact(a) @ exact(b) + exact(bias) + exact(residual)
    out = poisoned(expected.shape, result)
    call(cublaslt.matmul, a, b, out, bias=bias, residual=residual)
    assert_close(out, expected)


def test_the_residual_and_an_operand_may_be_the_output():
    w, x = random((64, 64)), random((200, 64))
    other = random((200, 64))
    expected = exact(other) @ exact(w) + exact(x)
    assert "staging" not in call(cublaslt.matmul, other, w, x, residual=x)
    assert_close(x, expected)
    expected = exact(x) @ exact(w) + exact(x)[::-1] + exact(x)[0]
    call(cublaslt.matmul, x, w, x, residual=x[::-1], bias=x[0])
    assert_close(x, expected)


def test_relu_of_nan():
    a, out = np.array([[np.nan] * 8, [1] * 8], np.float32), poisoned((2, 8))
    call(cublaslt.matmul, a, np.ones((8, 8), np.float32), out, activation="relu")
    assert np.isnan(out[0]).all() and (out[1] == 8).all()


def test_an_empty_sum_leaves_the_epilogue():
    out = poisoned((2, 3))
    call(cublaslt.matmul, random((2, 0)), random((0, 3)), out, bias=np.array([-1.0, 0, 2]), activation="relu")
    assert out.tolist() == [[0, 0, 2]] * 2


def test_choosing_an_algorithm_touches_no_user_data():
    a, b, out = (hy.asarray(np.full((256, 256), value, np.float16)) for value in (1, 2, 3))
    with hy.ExecutionPlan(hy.TaskGraph("g").library_task("add", cublaslt.matmul, a, b, out, residual=out)) as plan:
        assert [np.unique(array.numpy()).tolist() for array in (a, b, out)] == [[1], [2], [3]]
        plan.execute()
    assert np.unique(out.numpy()).tolist() == [515]


@pytest.mark.gpu
def test_the_choice_is_timed_once_and_remembered(tmp_path, monkeypatch):
    from hybrid.devices.cuda.session import CudaSession

    timed, time = [], CudaSession.time
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CudaSession, "time", lambda self, enqueue: timed.append(1) or time(self, enqueue))
    a, graph = random((128, 128), np.float16), hy.TaskGraph("g")
    for k in range(20):
        graph.library_task(str(k), cublaslt.matmul, a, a, hy.temp(a.shape, a.dtype))
    hy.ExecutionPlan(graph).close()
    assert 1 < len(timed) <= 8
    timed.clear()
    hy.ExecutionPlan(graph).close()
    assert not timed


@pytest.mark.parametrize(
    "dtypes, keywords, message",
    [
        ("fff", {"activation": "gelu"}, "'gelu_tanh'"),
        ("fff", {"bias": np.ones(2, "f")}, r"bias has shape \(2,\), but must have shape \(4,\)"),
        ("fff", {"bias": np.ones(4, int)}, "bias is int64"),
        ("fff", {"residual": np.ones((4, 2), "f")}, "residual has shape"),
        ("fff", {"scale_a": 2.0}, "Scales are for float8"),
        ("FFF", {}, "cublas.gemm"),
        ((E5M2, E5M2, "f"), {}, "b is float8_e5m2, but must be float8_e4m3fn"),
        ((E4M3, E4M3, E4M3), {}, "out is float8_e4m3fn"),
    ],
)
def test_mistakes(dtypes, keywords, message):
    with pytest.raises(hy.GraphError, match=f"task 'call'.*{message}"):
        call(cublaslt.matmul, *map(np.ones, ((2, 3), (3, 4), (2, 4)), dtypes), **keywords)


def test_a_staged_batch_of_one():
    a, b, residual = random((3, 4)), hy.asarray(random((1, 4, 10)))[..., ::2], random((1, 3, 5))
    out = hy.zeros((1, 3, 10), np.float32)[..., ::2]
    call(cublaslt.matmul, a, b, out, residual=residual)
    assert_close(out.numpy(), exact(a) @ exact(b) + exact(residual))


def test_a_scale_of_zero():
    a, residual = random((16, 16), E4M3), random((16, 16), BF16)
    expected = exact(residual)
    call(cublaslt.matmul, a, a.T, residual, residual=residual, scale_a=0)
    assert_close(residual, expected)


@pytest.mark.gpu
def test_the_next_process_times_nothing(tmp_path):
    """Whatever is timed is written to the cache."""
    program = """
import numpy as np, hybrid as hy
from hybrid.providers import cublaslt
graph = hy.TaskGraph("g")
for k, (dtype, rows) in enumerate([("f4", 8), ("f4", 128), ("f4", 1000), ("f2", 128)]):
    a, b, out = np.ones((rows, 384), dtype), np.ones((384, 256), dtype), np.zeros((rows, 256), dtype)
    graph.library_task(str(k), cublaslt.matmul, a, b, out, activation="relu").pin(str(k))
hy.ExecutionPlan(graph).close()
"""
    entries = []
    for _ in range(2):
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"HYBRID_CACHE_DIR": str(tmp_path)}, check=True
        )
        entries.append({(path, path.stat().st_ino) for path in tmp_path.rglob("*") if path.is_file()})
    assert entries[0] and entries[0] == entries[1]
