"""What the compiler concludes about arrays: which need no upload, and which indices are certain to be wrong."""

import numpy as np
import pytest

import hybrid as hy
from tests.support import agree, assert_same, run


def shorter(y, n):
    for i, j in hy.parallel(5, 6):
        y[i, j] = 1


def diagonal(y, n):
    for i in hy.parallel(6):
        y[i, i] = 1


def with_gaps(y, n):
    for i, j, k in hy.parallel(6, 2, 2):
        y[i, 4 * j + k] = 1


def overlapping(y, n):
    for i in hy.parallel(6):
        for j in range(2):
            for k in range(2):
                y[i, 3 * j + 2 * k] = 1


def conditional(y, n):
    for i, j in hy.parallel(6, 6):
        if i != n[0]:
            y[i, j] = 1


def skipping(y, n):
    for i, j in hy.parallel(6, 6):
        if j == n[0]:
            continue
        y[i, j] = 1


def breaking(y, n):
    for i in hy.parallel(6):
        for j in range(6):
            y[i, j] = 1
            if j == n[0]:
                break


def returning(y, n):
    for k in range(4):
        if k == n[0]:
            return
    for i, j in hy.parallel(6, 6):
        y[i, j] = 1


def in_a_loop_that_may_not_run(y, n):
    for _ in range(n[0] - 3):
        for i, j in hy.parallel(6, 6):
            y[i, j] = 1


def up_to_a_count(y, n):
    for i, j in hy.parallel(6, min(max(n[0], 0), 6)):
        y[i, j] = 1


def scattered(y, n):
    for i, j in hy.parallel(6, 6):
        y[i, j if j < n[0] else j % 2 * 5] += 1


def from_its_old_value(y, n):
    for i, j in hy.parallel(6, 6):
        y[i, j] = y[i, j] // 2


@pytest.mark.parametrize(
    "kernel",
    [
        *(shorter, diagonal, with_gaps, overlapping, conditional, skipping, breaking, returning),
        *(in_a_loop_that_may_not_run, up_to_a_count, scattered, from_its_old_value),
    ],
)
def test_elements_that_are_not_written_keep_their_values(kernel):
    agree(kernel, np.arange(100, 136).reshape(6, 6), np.array([3]))


def test_a_wholly_written_array_is_right_in_any_order():
    def kernel(a, b, c):
        for i, j in hy.parallel(4, 6):
            a[6 * i + j] = i - j
        for i in hy.parallel(range(23, -1, -1)):
            b[i] = i
        for i in range(24):
            c[-1 - i] = i

    agree(kernel, *(np.full(24, 99) for _ in range(3)))


def test_a_recurrence_in_a_temporary_is_not_a_read_before_a_write():
    def start(t):
        t[0] = 1

    def double(t, out):
        for i in range(len(t)):
            out[i] = t[i]
            if i + 1 < len(t):
                t[i + 1] = 2 * out[i]

    t, out = hy.temp(5, np.int32), np.zeros(5, np.int32)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("start", start, t).task("double", double, t, out)) as plan:
        plan.execute()
    assert_same(out, [1, 2, 4, 8, 16])


def test_an_index_that_is_certain_to_be_wrong_is_refused():
    def kernel(x, y):
        for i in hy.parallel(len(y)):
            y[i] = x[i + 1]

    with pytest.raises(hy.CompileError, match="index 8 is out of bounds for axis 0 of 'x'"):
        run(kernel, np.zeros(8), np.zeros(8))


def test_guarded_indices_are_not_refused():
    def following(x, i):
        if i + 1 == len(x):
            return 0
        return x[i + 1]

    def kernel(x, y):
        for i in hy.parallel(len(x)):
            y[0, i] = x[i + 1] if i + 1 < len(x) else 0
            y[1, i] = i + 1 < len(x) and x[i + 1] > 2
            y[2, i] = following(x, i) + x[i - len(x)] + x[min(i + 1, len(x) - 1)]
            for j in range(i + 1, len(x)):
                y[3, i] += x[j]
            for j in range(len(x) - 1 - i):
                y[3, i] += x[i + 1]
        for i in hy.parallel(2 * len(x)):
            if i >= len(x):
                continue
            y[4, i] = x[i]
        for i in range(99):
            y[5, i] = x[i]
            if x[i] == 5:
                break
        for i in range(0):
            y[99, 0] = 1

    agree(kernel, np.arange(8), np.zeros((6, 8), np.int64))


def test_the_cpu_stops_at_a_wrong_index_in_any_worker():
    def kernel(at, x, out):
        total = 0
        for i in hy.parallel(len(at)):
            total += x[at[i]]
        out[0] = total

    at, out = np.zeros(300_000, np.int32), np.zeros(1)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", kernel, at, np.ones(4), out), device="cpu") as plan:
        at[-7] = 4
        with pytest.raises(hy.DeviceError, match="index 4 is out of bounds"):
            plan.execute()
        at[-7] = -4
        plan.execute()
    assert out[0] == len(at)
