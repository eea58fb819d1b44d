"""Parallel loops that are not nested: sizes, layouts, and the serial code around them."""

import numpy as np
import pytest

import hybrid as hy
from tests.jit.parallel_support import (
    INTEGERS,
    NARROW,
    agree_on_each,
    everywhere,
    run_each,
    whole,
    with_and_without_optimizing,
)
from tests.support import agree, assert_same, run

pytestmark = everywhere


def accumulate(x, y):
    for i in hy.parallel(len(x)):
        y[i] = y[i] * 2 + x[i]


def accumulate_2d(x, y):
    for i, j in hy.parallel(*y.shape):
        y[i, j] = y[i, j] * 2 + x[i, j]


def number(out):
    for at in hy.parallel(*out.shape):
        code = 0
        for index in at:
            code = code * 100 + index
        out[at] += code + 1


@with_and_without_optimizing
def test_awkward_sizes_touch_nothing_past_the_end(where, optimize):
    def kernel(x, y):
        for i in hy.parallel(len(x)):
            y[i + 4] = y[i + 4] * 2 + x[i]

    sizes = 0, 1, 3, 4, 31, 33, 257, 1000, 4099
    agree_on_each(where, kernel, [(whole(n), whole(n + 40)) for n in sizes], optimize=optimize)


def test_unrolled_loops_have_tails(where):
    n = 2**20 + 2051
    x, y = whole(n, np.int8)[::-1], whole(n, np.int8, seed=1)
    expected = y * 2 + x
    run(accumulate, x, y, device=where)
    assert_same(y, expected)


def test_every_dtype_in_wide_accesses(where):
    dtypes = [*INTEGERS[:5], *NARROW, np.float32, np.float64, np.complex64, np.complex128]
    agree_on_each(where, accumulate, [(whole(83, t, 0, 3), whole(83, t, 0, 2)) for t in dtypes], times=1)


def test_mixed_element_sizes(where):
    def kernel(x, mask, out, negative):
        for i in hy.parallel(len(x)):
            out[i] = x[i] if mask[i] else -1
            negative[i] = x[i] < 0

    pairs = (np.int8, np.float64), (np.float16, np.float32), (np.int64, np.int16)
    agree_on_each(where, kernel, [(whole(301, a), whole(301) > 2, whole(301, b), whole(301) > 0) for a, b in pairs])


def test_misaligned_arrays(where):
    offsets = (1, 0), (0, 2), (3, 3), (2, 6)
    cases = [
        (whole(200, t)[a : a + 131], whole(200, t)[b : b + 131]) for t in (np.float32, np.int8) for a, b in offsets
    ]
    agree_on_each(where, accumulate, cases)


def test_neighbours_at_every_offset(where):
    def kernel(x, y):
        for i in hy.parallel(range(4, len(x) - 4)):
            y[i] = x[i - 4] + x[i - 1] * 2 + x[i] * 3 + x[i + 2] * 5 + x[i + 4] * 7 + x[-i]

    agree_on_each(where, kernel, [(whole(n), whole(n)) for n in (8, 9, 203)])


LAYOUTS = [
    lambda a: a[:12, :20].copy(),
    lambda a: a[:12, :20],
    lambda a: a[:20, :12].T,
    lambda a: np.asfortranarray(a[:12, :20]),
    lambda a: a[:24:2, :40:2],
    lambda a: a[:12, :20][::-1, ::-1],
    lambda a: a[1:13, 3:23],
    lambda a: a[:12, :21].copy()[:, :20],
]


@with_and_without_optimizing
def test_strided_views(where, optimize):
    sources = [layout(whole((40, 40))) for layout in LAYOUTS]
    sources += [np.broadcast_to(a, (12, 20)) for a in (whole(20), whole((12, 1)), np.int32(7))]
    cases = [(x, whole((12, 20))) for x in sources]
    cases += [(layout(whole((40, 40))), layout(whole((40, 40), seed=1))) for layout in LAYOUTS[1:]]
    agree_on_each(where, accumulate_2d, cases, optimize=optimize)


def test_up_to_four_dimensions(where):
    shapes = (7, 1), (1, 9), (5, 13), (3, 0), (3, 5, 8), (4, 1, 6), (2, 3, 4, 5), (1, 1, 1, 1), (3, 2, 1, 17)
    cases = [(whole(shape),) for shape in shapes] + [(whole((4, 3, 8, 5)).transpose(2, 0, 3, 1),)]
    agree_on_each(where, number, cases)


def test_ranges_with_steps(where):
    def kernel(out, rows, columns):
        for i, j in hy.parallel(range(*rows), range(*columns)):
            out[i, j] += 100 * i + j

    ranges = ((2, 9), (1, 40, 3)), ((8, -1, -2), (39, 3, -1)), ((-3, 0), (4, 36)), ((5, 5), (0, 9)), ((-2, 3), (-8, 8))
    agree_on_each(where, kernel, [(whole((9, 40)), *pair) for pair in ranges])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_extents_read_from_arrays(where, dtype):
    def kernel(n, x, y, z):
        for i in hy.parallel(n[0]):
            x[i] += i
        for i, j in hy.parallel(n[1], n[2]):
            y[i, j] += 100 * i + j
        for i in hy.parallel(range(n[3], n[4], n[5])):
            z[i] += i

    n, arrays = np.zeros(6, dtype), [whole(700), whole((9, 44)), whole(90)]
    expected = [array.copy() for array in arrays]
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", kernel, n, *arrays), device=where) as plan:
        for n[:] in (700, 9, 44, 0, 90, 1), (0, -2, -3, 80, 3, -7), (-5, 4, 0, 3, 80, -1), (3, 2, 43, 5, 6, 9):
            plan.execute()
            kernel(n, *expected)
            for actual, wanted in zip(arrays, expected):
                assert_same(actual, wanted)


def test_iterations_that_take_different_paths(where):
    def steps(value, limit):
        for count in range(limit):
            if value == 1:
                return count
            value = value // 2 if value % 2 == 0 else 3 * value + 1
        return -1

    def kernel(x, limit, y, z):
        for i in hy.parallel(len(x)):
            z[i] = x[i] + 1
            if x[i] % 5 == 0:
                continue
            k = 0
            while k < limit[0]:
                k += 3
            y[i] = steps(x[i], limit[0]) + k

    n = 1027
    agree(kernel, whole(n, low=1, high=99), np.array([20], np.int32), whole(n), whole(n), device=where)


@with_and_without_optimizing
def test_serial_code_runs_once_and_in_order(where, optimize):
    def kernel(x, y, log):
        log[0] += 1
        first = x[0]
        for i in hy.parallel(len(x)):
            x[i] += first + log[0]
        scale = y[-1] % 3
        for k in range(3):
            scale += x[k] % 2
        total = 0
        for i in hy.parallel(len(x)):
            y[i] = x[-1 - i] * scale
            total += y[i]
        if total > y[-1]:
            first = y[-1]
        x[0] = log[1] = first
        for i in hy.parallel(len(x)):
            y[i] += total + first + x[0]
        log[2] += y[-1] + scale

    agree_on_each(where, kernel, [(whole(n), whole(n), whole(3)) for n in (7, 100, 9001)], optimize=optimize)


def test_the_code_after_a_reduction_may_overwrite_what_the_loop_read(where):
    def kernel(x, scale):
        factor, total = scale[0], 0
        for i in hy.parallel(len(x)):
            total += x[i] * factor
        scale[0] = total % 7

    agree_on_each(where, kernel, [(whole(n), np.array([3], np.int32)) for n in (20, 200, 20000)])


@with_and_without_optimizing
def test_parallel_loops_inside_serial_ones(where, optimize):
    def kernel(x, y, log):
        sweeps = 0
        while True:
            changed = 0
            for i in hy.parallel(range(1, len(x) - 1)):
                y[i] = max(x[i - 1] - 2, x[i], x[i + 1] - 2)
                changed += y[i] != x[i]
            log[sweeps] = changed
            sweeps += 1
            if changed == 0 or sweeps == 5:
                break
            for i in hy.parallel(range(1, len(x) - 1)):
                x[i] = y[i]
            x[0] += 1
        log[-1] = sweeps

    agree_on_each(where, kernel, [(whole(n), whole(n), whole(6)) for n in (40, 5003)], optimize=optimize)


def test_a_scan_in_doubling_steps(where):
    def kernel(x, y):
        distance = 1
        while distance < len(x):
            for i in hy.parallel(len(x)):
                y[i] = x[i] + (x[i - distance] if i >= distance else 0)
            for i in hy.parallel(len(x)):
                x[i] = y[i]
            distance *= 2

    x = whole(5000)
    expected = x.cumsum()
    run(kernel, x, np.zeros_like(x), device=where)
    assert_same(x, expected)


def test_parallel_loops_under_a_condition_that_they_change(where):
    def kernel(x):
        if x[0] > 50:
            return
        if x[1] > 0:
            for i in hy.parallel(len(x)):
                x[i] = -x[i]
        else:
            for i in hy.parallel(len(x)):
                x[i] += 30

    agree_on_each(where, kernel, [(whole(n),) for n in (10, 6000)], times=5)


def test_a_local_array_at_the_top_level_lasts_from_loop_to_loop(where):
    def kernel(x):
        saved = hy.local(len(x), x.dtype)
        for i in hy.parallel(len(x)):
            saved[i] = x[i]
        saved[0] += 5
        for i in hy.parallel(len(x)):
            x[i] = saved[-1 - i]

    agree_on_each(where, kernel, [(whole(n),) for n in (5, 3001)])


def test_axes_longer_than_a_grid_dimension(where):
    cases = [(np.zeros(shape, np.int32),) for shape in ((70001, 2), (2, 70001), (2, 2, 70001))]
    run_each(where, number, cases)
    for (out,) in cases:
        assert_same(out, 1 + sum(index * 100**k for k, index in enumerate(np.indices(out.shape)[::-1])))


def test_index_arithmetic_past_32_bits(where):
    def kernel(out):
        for i, j in hy.parallel(range(69990, 70001), 8):
            out[i - 69990, j] = i * 40000 + j

    agree(kernel, np.zeros((11, 8), np.int64), device=where)


def test_offsets_past_32_bits(where):
    """Only a few pages of the 4 GiB are ever touched."""

    def write_rows(rows):
        for i, j in hy.parallel(range(0, len(rows), 4096), 16):
            rows[i, j] = i // 4096 + j

    def write_words(words):
        for i in hy.parallel(range(len(words) - 40, len(words))):
            words[i] = i

    def read(flat, at, out):
        for i in hy.parallel(len(at)):
            out[i] = flat[at[i]]

    pool = hy.temp(2**32 + 2**16, np.uint8)
    at = np.array([k * 2**28 + 5 for k in range(17)] + [-4, -3, -2, -1])
    out = np.zeros(len(at), np.uint8)
    graph = (
        hy.TaskGraph("g")
        .task("rows", write_rows, pool.reshape(-1, 2**16))
        .task("words", write_words, pool.view(np.int32))
        .task("read", read, pool, at, out)
        .pin("rows", "words", "read")
    )
    with hy.ExecutionPlan(graph, device=where) as plan:
        plan.execute()
    assert_same(out, [*range(5, 22), *np.array([2**30 + 2**14 - 1], np.int32).view(np.uint8)])


@pytest.mark.gpu
def test_more_than_four_billion_iterations(where):
    def fill(x):
        for i in hy.parallel(len(x)):
            x[i] = i % 251

    def check(x, out):
        total, last = 0, -1
        for i in hy.parallel(len(x)):
            total += np.int64(x[i])
            if x[i] == 0:
                last = max(last, i)
        out[0], out[1] = total, last

    n = 2**32 + 9
    x, out = hy.temp(n, np.uint8), np.zeros(2, np.int64)
    graph = hy.TaskGraph("g").task("fill", fill, x).task("check", check, x, out)
    for each in (graph.snapshot(), graph.pin("fill")):  # fused, `x` is never stored
        out[:] = 0
        with hy.ExecutionPlan(each, device=where) as plan:
            plan.execute()
        assert_same(out, [n // 251 * sum(range(251)) + sum(range(n % 251)), (n - 1) // 251 * 251])


@pytest.mark.gpu
def test_many_grid_barriers(where):
    def kernel(x, y, sums):
        for step in range(len(sums)):
            total = 0
            for i in hy.parallel(len(x)):
                y[i] = x[i - 70001] + 1
                total += y[i]
            sums[step] = total
            for i in hy.parallel(len(x)):
                x[i] = y[i]

    x, sums = whole(1_000_003, np.int64), np.zeros(300, np.int64)
    expected = np.roll(x, 300 * 70001) + 300, x.sum() + len(x) * np.arange(1, 301)
    run(kernel, x, np.zeros_like(x), sums, device=where)
    assert_same(x, expected[0])
    assert_same(sums, expected[1])


def test_interleaved_elements(where):
    def kernel(x, keys, out):
        for i in hy.parallel(len(x) // 4):
            out[4 * i + 1] = x[4 * i]
            out[4 * i] = x[4 * i + 1] + x[4 * i + 3]
            out[4 * i + keys[i]] = 99
            out[4 * i + 2] = x[4 * i + 2]
            out[4 * i + 3] = 1
            out[4 * i + 2] = -x[4 * i + 2]

    cases = [(whole(256, t), whole(64, low=0, high=4), np.zeros(256, t)) for t in (np.int8, np.float16, np.float64)]
    agree_on_each(where, kernel, cases)
