import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas
from tests.providers.support import BF16, assert_close, call, exact, layouts, poisoned, random

FLOATS = [np.float32, np.float64, np.complex64, np.complex128, np.float16, BF16]


def vectors(values):
    for key in (slice(0, None), slice(0, None, 3), slice(None, None, -1)):
        view = hy.zeros(3 * len(values), values.dtype)[key][: len(values)]
        view.copy_from(values)
        yield view


@pytest.mark.parametrize("dtype, result", [*zip(FLOATS, FLOATS), (np.float16, np.float32), (np.int8, np.int32)])
def test_gemv(dtype, result):
    a, x, out = random((33, 70), dtype), random(70, dtype), poisoned(33, result)
    call(cublas.gemv, a, x, out)
    assert_close(out, exact(a) @ exact(x))
    y, back = random(33, dtype), random(70, result)
    expected = 2 * exact(a).T @ exact(y) + 3 * exact(back)
    call(cublas.gemv, a.T, y, back, alpha=2, beta=np.array([3]))
    assert_close(back, expected)


def test_gemv_layouts():
    a, x = random((6, 9)), random(9)
    for matrix in layouts(a).values():
        for vector, out in zip(vectors(x), vectors(poisoned(6))):
            call(cublas.gemv, matrix, vector, out)
            assert_close(out.numpy(), exact(a) @ exact(x))


def test_gemv_in_place_and_empty():
    a, x = random((300, 300)), random(300)
    expected = exact(a) @ exact(x)
    call(cublas.gemv, a, x, x)
    assert_close(x, expected)
    call(cublas.gemv, random((300, 0)), random(0), x)
    assert (x == 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_level_one(dtype):
    x, y = random(1000, dtype), random(1000, dtype)
    y += x
    dots, norm = poisoned(2, dtype), poisoned((), x.real.dtype)
    alpha = 0.5 + 2j if x.dtype.kind == "c" else 0.5
    a, b = exact(x), exact(y)
    graph = (
        hy.TaskGraph("level one")
        .library_task("dot", cublas.dot, x, y, dots[:1])
        .library_task("vdot", cublas.dot, x, y, dots[1:], conjugate=True)
        .library_task("norm", cublas.nrm2, x, norm)
        .library_task("axpy", cublas.axpy, alpha, x, y)
        .library_task("scal", cublas.scal, alpha, x)
    )
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
    assert_close(dots, [np.dot(a, b), np.vdot(a, b)])
    assert_close(norm, np.linalg.norm(a))
    assert_close(y, b + alpha * a)
    assert_close(x, alpha * a)


def test_strided_vectors():
    x, y, out = random(50), random(50), poisoned(1)
    for left in vectors(x):
        for right in vectors(y):
            call(cublas.dot, left, right, out)
            assert abs(out[0] - exact(x) @ exact(y)) < 1e-4
            call(cublas.axpy, 2, left, right)
            assert_close(right.numpy(), exact(y) + 2 * exact(x))


def test_arrays_of_any_shape():
    x, y, norm = random((5, 4)), random((5, 4)), poisoned(1)
    for left, right in zip(list(layouts(x).values())[::-1], layouts(y).values()):
        call(cublas.axpy, -1, left, right)
        call(cublas.scal, 3, right)
        call(cublas.nrm2, right, norm)
        assert_close(right.numpy(), 3 * (exact(y) - exact(x)))
        assert_close(norm, [3 * np.linalg.norm(exact(y) - exact(x))])
    assert "staging" not in call(cublas.axpy, 1, x.T, y.T)


def test_a_result_feeds_the_next_call_on_the_device():
    x, y, square = random(100), random(100), hy.temp(1, np.float32)
    graph = (
        hy.TaskGraph("g").library_task("dot", cublas.dot, x, x, square).library_task("axpy", cublas.axpy, square, x, y)
    )
    with hy.ExecutionPlan(graph) as plan:
        for _ in range(2):
            x[:] = random(100)
            expected = exact(y) + exact(x) @ exact(x) * exact(x)
            plan.execute()
            assert_close(y, expected)


def test_overlaps_mean_what_numpy_means():
    x = np.arange(1.0, 6.0)
    call(cublas.axpy, 1, x[:-1], x[1:])
    assert x.tolist() == [1, 3, 5, 7, 9]
    call(cublas.axpy, 1, x, x)
    call(cublas.scal, x[:1], x)
    assert x.tolist() == [4, 12, 20, 28, 36]
    call(cublas.dot, x[:2], x[:2], x[:1])
    assert x[0] == 160


def test_empty_vectors():
    out = poisoned(2)
    call(cublas.dot, random(0), random(0), out[:1])
    call(cublas.nrm2, random((0, 3)), out[1:])
    assert out.tolist() == [0, 0]
    assert "empty" in call(cublas.scal, 2, random(0))


def test_a_norm_does_not_overflow_early():
    out = poisoned(1)
    call(cublas.nrm2, np.array([3e30, 4e30], np.float32), out)
    assert_close(out, [5e30])


@pytest.mark.parametrize(
    "op, args, message",
    [
        (cublas.gemv, (np.ones((2, 3)), np.ones(2), np.ones(2)), r"x has shape \(2,\), but must have shape \(3,\)"),
        (cublas.gemv, (np.ones(3), np.ones(3), np.ones(1)), "a must have 2 dimension"),
        (cublas.dot, (np.ones(3), np.ones(4), np.ones(1)), "y has shape"),
        (cublas.dot, (np.ones(3), np.ones(3), np.ones(2)), "out must hold one element"),
        (cublas.dot, (np.ones(3), np.ones(3), np.ones(2)[0]), "out is a number"),
        (cublas.nrm2, (np.ones(3, complex), np.ones(1, complex)), "must be float64"),
        (cublas.axpy, (1, [1.0], np.ones(1)), "x: expected an array"),
        (cublas.scal, (2, np.ones(3, int)), "x is int64"),
    ],
)
def test_mistakes(op, args, message):
    with pytest.raises(hy.GraphError, match=f"task 'call'.*{message}"):
        call(op, *args)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex128])
@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("beta", [0, 1, 2])
def test_factors_for_which_the_library_takes_a_shortcut(dtype, alpha, beta):
    a, x, y, z, w, c = (random(shape, dtype) for shape in ((4, 4), 4, 4, 4, 4, (4, 4)))
    expected = [alpha * exact(a) @ exact(x) + beta * exact(y), alpha * exact(x) + exact(z), alpha * exact(w)]
    expected.append(alpha * exact(a) @ exact(a) + beta * exact(c))
    graph = (
        hy.TaskGraph("g")
        .library_task("gemv", cublas.gemv, a, x, y, alpha=alpha, beta=beta)
        .library_task("axpy", cublas.axpy, alpha, x, z)
        .library_task("scal", cublas.scal, alpha, w)
        .library_task("gemm", cublas.gemm, a, a, c, alpha=alpha, beta=beta)
    )
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
    for actual, wanted in zip((y, z, w, c), expected):
        assert_close(actual, wanted)
