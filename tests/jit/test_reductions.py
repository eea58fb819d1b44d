"""Outer variables that a parallel loop updates."""

import math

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
from tests.support import assert_same, run

pytestmark = everywhere


def total(x, out):
    result = 0
    for i in hy.parallel(len(x)):
        result += x[i]
    out[0] = result


def extremes(x, out):
    low = least = smallest = math.inf
    high = most = largest = -math.inf
    for i in hy.parallel(len(x)):
        low, high = min(low, x[i]), max(x[i], high)
        least, most = np.fmin(least, x[i]), np.fmax(most, x[i])
        smallest, largest = np.minimum(smallest, x[i]), np.maximum(largest, x[i])
    out[0], out[1], out[2], out[3], out[4], out[5] = low, high, least, most, smallest, largest


def row_sums(x, out):
    for i in hy.parallel(x.shape[0]):
        result = 0
        for j in hy.parallel(x.shape[1]):
            result += x[i, j]
        out[i] += result


@with_and_without_optimizing
def test_awkward_sizes(where, optimize):
    def kernel(x, out):
        result, high, low = 5, -(10**6), 10**6
        for i in hy.parallel(len(x)):
            result += x[i]
            high, low = max(high, x[i]), min(low, -x[i])
        out[0], out[1], out[2] = result, high, low

    # All negative, so that padding with zeros would show.
    cases = [(-np.arange(1, n + 1, dtype=np.int32), np.zeros(3, np.int32)) for n in (0, 1, 33, 1000, 4099, 20011)]
    agree_on_each(where, kernel, cases, optimize=optimize)


def test_every_operator_on_integers(where):
    def kernel(x, out):
        added = taken = product = low = high = both = either = parity = x[0]
        for i in hy.parallel(len(x)):
            added = x[i] + added
            taken -= x[i]
            product *= x[i] | 1
            low, high = min(low, x[i]), max(high, x[i])
            both &= x[i] | 0x51
            either |= x[i] & 0x2D
            parity ^= x[i]
        for k, value in enumerate((added, taken, product, low, high, both, either, parity)):
            out[k] = value

    def anything(dtype):
        return np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 150, dtype)[::2]

    agree_on_each(where, kernel, [(anything(t), np.zeros(8, t)) for t in INTEGERS])


def test_booleans(where):
    def kernel(x, out):
        some, every, odd, count = False, True, False, 0
        for i in hy.parallel(len(x)):
            some |= x[i]
            every &= x[i]
            odd ^= x[i]
            count += x[i]
        out[0], out[1], out[2], out[3] = some, every, odd, count

    flags = np.zeros(70, bool), np.ones(70, bool), np.arange(9000) != 8999
    agree_on_each(where, kernel, [(x, np.zeros(4, np.int64)) for x in flags])


def test_real_and_complex_sums_and_products(where):
    def kernel(x, out):
        added, taken, product = 0.5, 0, 1
        for i in hy.parallel(len(x)):
            added += x[i] * x[i]
            taken = taken - x[i] + 1
            product *= x[i]
        out[0], out[1], out[2] = added, taken, product

    angles = np.random.default_rng(0).normal(size=2500)
    cases = [(np.exp(angles / 99).astype(t), np.zeros(3, t)) for t in (np.float32, np.float64)]
    cases += [(np.exp(1j * angles).astype(t), np.zeros(3, t)) for t in (np.complex64, np.complex128)]
    agree_on_each(where, kernel, cases, rtol=2e-4)


def test_narrow_floats_add_up_in_float32_and_round_once(where):
    cases = [(np.full(3001, 0.125, t), np.zeros(1, t)) for t in NARROW]
    run_each(where, total, cases)
    for _, out in cases:
        assert_same(out, np.array([3001 / 8]).astype(out.dtype))


def test_a_long_float32_sum_is_accurate_and_repeats(where):
    x, out = np.random.default_rng(0).random(600_001, np.float32), np.zeros(1, np.float32)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", total, x, out), device=where) as plan:
        seen = {plan.execute() or out.item() for _ in range(3)}
    assert len(seen) == 1
    assert_same(out, x.sum(dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 9001), (np.float64, 70), (NARROW[0], 70), (NARROW[1], 70)])
def test_nan_is_skipped_except_by_minimum_and_maximum(where, dtype, n):
    x, out = whole(n, dtype, 1, 9), np.zeros(6, dtype)
    x[n // 3], x[n // 2] = -4, 12
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", extremes, x, out), device=where) as plan:
        plan.execute()
        assert_same(out, [-4, 12] * 3)
        for place in (0, 37, n - 1):
            x[place] = np.nan
            plan.execute()
            assert_same(out, [-4, 12, -4, 12, np.nan, np.nan])
            x[place] = 1
        x[:] = np.nan
        plan.execute()
        assert_same(out, [np.inf, -np.inf, np.inf, -np.inf, np.nan, np.nan])


def test_negative_zero_survives(where):
    def kernel(x, out):
        high, added = -math.inf, -0.0
        for i in hy.parallel(len(x)):
            high = max(high, x[i])
            added += x[i] * 0
        out[0], out[1] = high, added

    x, out = np.full(100, -8, np.float32), np.ones(2, np.float32)
    x[71] = -0.0
    run(kernel, x, out, device=where)
    assert (out == 0).all() and np.signbit(out).all()


def test_argmax_and_argmin_take_the_first_of_equals(where):
    def kernel(x, out):
        best, worst = (-math.inf, 0), (math.inf, 0)
        for i in hy.parallel(len(x)):
            best = max(best, (x[i], -i))
            worst = min((x[i], i), worst)
        out[0], out[1] = -best[1], worst[1]

    arrays = whole(1, np.float32), whole(45, np.float64), whole(777, np.float16), whole(20011, np.float32)
    arrays[-1][:5000:3] = np.nan
    cases = [(x, np.zeros(2, np.int64)) for x in arrays]
    run_each(where, kernel, cases, times=2)
    for x, out in cases:
        assert_same(out, [np.nanargmax(x), np.nanargmin(x)])


def test_longer_tuples_over_two_axes(where):
    def kernel(x, out):
        best = (np.int8(-128), 0, 0)
        for i, j in hy.parallel(*x.shape):
            if (i + j) % 3:
                best = max(best, (x[i, j], -j, i))
        out[0], out[1], out[2] = best

    agree_on_each(where, kernel, [(whole(shape, np.int8), np.zeros(3, np.int64)) for shape in ((5, 7), (61, 130))])


def test_a_reduction_over_an_extent_that_may_be_empty(where):
    def kernel(x, n, out):
        added, high = 0.25, -99
        for i in hy.parallel(n[0]):
            added += x[i]
            high = max(high, x[i])
        out[0], out[1] = added, high

    x, n, out = whole(5003, np.float32, -9, 0), np.zeros(1, np.uint16), np.zeros(2, np.float32)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", kernel, x, n, out), device=where) as plan:
        for n[0] in (5003, 0, 2):
            plan.execute()
            assert_same(out, [0.25 + x[: n[0]].sum(), x[: n[0]].max(initial=-99)])


def test_one_reduction_feeds_the_next(where):
    def kernel(x, out):
        mean = 0
        for i in hy.parallel(len(x)):
            mean += x[i]
        mean /= len(x)
        spread = 0
        for i in hy.parallel(len(x)):
            spread += (x[i] - mean) ** 2
        for i in hy.parallel(len(x)):
            out[i] = (x[i] - mean) / math.sqrt(spread / len(x))

    agree_on_each(where, kernel, [(whole(n, np.float64), np.zeros(n)) for n in (9, 9001)], atol=1e-12)


def test_few_long_rows_and_sums_down_columns(where):
    """These take two stages on a GPU."""
    arrays = whole((2, 70001)), whole((3, 65536), np.float32), whole((4100, 33)).T, whole((17, 8200)).T
    cases = [(x, np.ones(len(x), x.dtype)) for x in arrays]
    run_each(where, row_sums, cases, times=2)
    for x, out in cases:
        assert_same(out, 1 + 2 * x.sum(axis=1))


def test_two_stages_with_tuples_two_axes_and_code_around(where):
    def kernel(x, shift, where_best, out):
        everything = 0
        for c in hy.parallel(x.shape[0]):
            offset, added, best = shift[c], 0, (np.int32(-99), 0)
            for i, j in hy.parallel(x.shape[1], x.shape[2]):
                added += x[c, i, j] + offset
                best = max(best, (x[c, i, j], -(i * x.shape[2] + j)))
            shift[c], where_best[c] = added, -best[1]
            everything += added
        out[0] = everything

    arrays = whole((2, 131, 517), high=9999), whole((67, 50, 40), high=9999).transpose(2, 0, 1)
    cases = [(x, np.full(len(x), 3, np.int32), np.zeros(len(x), np.int64), np.zeros(1, np.int32)) for x in arrays]
    run_each(where, kernel, cases)
    for x, shift, where_best, out in cases:
        assert_same(shift, (x + 3).sum(axis=(1, 2)))
        assert_same(where_best, x.reshape(len(x), -1).argmax(axis=1))
        assert_same(out, shift.sum())


def test_an_inner_loop_adds_to_the_total_of_a_single_outer_iteration(where):
    def kernel(x, out):
        result = 0
        for i in hy.parallel(len(x)):
            out[1] = i
            for j in hy.parallel(x.shape[1]):
                result += x[i, j]
        out[0] = result

    x, out = whole((1, 400_000), low=1), np.zeros(2, np.int32)
    run(kernel, x, out, device=where)
    assert out[0] == x.sum()


@pytest.mark.gpu
def test_the_last_block_sees_every_partial_sum(where):
    x, out = np.zeros(5_000_011, np.int32), np.zeros(1, np.int32)
    with hy.ExecutionPlan(hy.TaskGraph("g").task("t", total, x, out), device=where) as plan:
        for value in range(200):
            x[:] = value
            plan.execute()
            assert out[0] == value * len(x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 4_000_001), (4096, 4096), (1_000_003, 5), (300, 20_000)])
def test_large_rows_and_columns(where, shape):
    x = whole(shape, np.float32)
    cases = [(view, np.zeros(len(view), np.float32)) for view in (x, x.T)]
    run_each(where, row_sums, cases, times=3)
    for view, out in cases:
        assert_same(out, 3 * view.sum(axis=1))


def test_extrema_of_negated_integers(where):
    """NVIDIA's assembler miscompiles these for Hopper, unless the generated code keeps it from fusing them."""

    def kernel(x, out):
        for i in hy.parallel(len(x)):
            a, b, c, d = x[i]
            out[i, 0] = min(-a, -b, -c, -d)
            out[i, 1] = max(0 - a, b * -1, abs(c), d)
            low = -a
            for value in (-b, -c, -d):
                if value < low:
                    low = value
            out[i, 2] = low
            out[i, 3] = max(max(a, -a), b)

    def values(dtype):
        x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (64, 4), dtype)
        np.fill_diagonal(x, np.iinfo(dtype).min)
        return x

    agree_on_each(where, kernel, [(values(t), np.zeros((64, 4), np.int64)) for t in (np.int8, np.int16, np.int32)])


def test_only_the_winning_python_integer_has_to_fit(where):
    def kernel(out):
        small, large = np.uint8(255), np.int32(99)
        for i in hy.parallel(256):
            small, large = min(small, i + 3), min(large, 2**32 * (i + 1))
        out[0], out[1] = small, large

    out = np.zeros(2, np.int64)
    run_each(where, kernel, [(out,)])
    assert out.tolist() == [3, 99]
