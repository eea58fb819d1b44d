"""Fusion of kernels, against the same tasks in plain Python. The emulator would find a race."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cufft
from tests.jit.parallel_support import everywhere
from tests.optimizer.support import check, graph_of, groups
from tests.support import assert_same

F32 = np.float32


def scale(x, by, out):
    for at in hy.parallel(*x.shape):
        out[at] = x[at] * by


def add(x, y, out):
    for at in hy.parallel(*out.shape):
        out[at] = x[at] + y[at]


def add_bias(x, bias):
    for i, j in hy.parallel(*x.shape):
        x[i, j] += bias[j]


def relu(x):
    for at in hy.parallel(*x.shape):
        if x[at] < 0:
            x[at] = 0


def total(x, out):
    s = F32(0)
    for at in hy.parallel(*x.shape):
        s += x[at]
    out[0] = s


def centre(x, out):
    for i in hy.parallel(x.shape[0]):
        top = F32(-np.inf)
        for j in hy.parallel(x.shape[1]):
            top = max(top, x[i, j])
        for j in hy.parallel(x.shape[1]):
            out[i, j] = x[i, j] - top


def row_sums(x, out):
    for i in hy.parallel(x.shape[0]):
        s = F32(0)
        for j in hy.parallel(x.shape[1]):
            s += x[i, j]
        out[i] = s


def times(x, factor, out):
    for i in hy.parallel(len(x)):
        out[i] = x[i] * factor[0]


def advance(state, factor):
    factor[0] = state[0] + 1
    state[0] = factor[0]


def smooth(x, out):
    for i in hy.parallel(range(1, len(x) - 1)):
        out[i] = x[i - 1] + x[i + 1]


def gather(x, at, out):
    for i in hy.parallel(len(at)):
        out[i] = x[at[i]]


def elementwise(a):
    x, t, u = a.whole((20, 36)), a.temp((20, 36), F32), a.temp((20, 36), F32)
    return (scale, x, 2, t), (add_bias, t, a.whole(36)), (relu, t), (add, t, x, u), (scale, u.T, 3, a.whole((36, 20)))


def reshaped(a):
    t, out = a.temp((6, 40), F32), a.whole((8, 30))
    return (scale, a.whole((6, 40)), 2, t), (scale, t.reshape(8, 30), 3, out), (total, out.reshape(-1), a.whole(1))


def rows(a):
    t, u, out = a.temp((9, 70), F32), a.temp((9, 70), F32), a.whole((9, 70))
    return (add, a.whole((9, 70)), out, t), (centre, t, u), (scale, u, 2, out), (row_sums, out, a.whole(9))


def one_row(a):
    t = a.temp((1, 300), F32)
    return (centre, a.whole((1, 300)), t), (add, t[0], a.whole(300), a.whole(300))


def columns(a):
    t = a.temp((30, 12), F32)
    return (scale, a.whole((30, 12)), 2, t), (row_sums, t.T, a.whole(12))


def run_once(a):
    x, state, factor, s = a.whole(600), a.whole(1), a.temp(1, F32), a.whole(1)
    return (advance, state, factor), (times, x, factor, x), (advance, x[599:], s)


def interleaved(a):
    x = a.whole(200)
    return (scale, a.whole(100), 2, x[::2]), (add, x[::2], x[1::2], x[1::2])


def gathered(a):
    t, at = a.temp((10, 5), F32), a.of(np.arange(40) * 7 % 50)
    return (add, a.whole((10, 5)), a.whole((5, 10)).T, t), (gather, t.reshape(-1), at, a.whole(40))


def reused(a):
    x, t, u = a.whole(64), a.temp(64, F32), a.temp(64, F32)
    return (scale, x, 2, t), (smooth, t, x), (scale, x, -1, u), (add, u, t, t), (scale, t, 1, x)


def stencil(a):
    t = a.temp(100, F32)
    return (scale, a.whole(100), 2, t), (smooth, t, a.whole(100))


def shifted(a):
    x = a.whole(101)
    return (add, x[1:], a.whole(100), a.whole(100)), (scale, a.whole(100), 2, x[:-1])


def after_a_total(a):
    x, s = a.whole(100), a.temp(1, F32)
    return (total, x, s), (advance, s, s), (times, x, s, a.whole(100))


def other_dtype(a):
    x = a.whole(64)
    return (scale, a.whole(64), 2, x), (scale, x.view(np.int16), 1, a.whole(128, np.int16))


def other_extents(a):
    return (relu, a.whole(64)), (relu, a.whole(65))


@everywhere
@pytest.mark.parametrize(
    ("case", "wanted", "said"),
    [
        (elementwise, [5], "one loop; 'out' never reaches memory"),
        (reshaped, [3], "one loop"),
        (rows, [4], "one loop over rows"),
        (one_row, [2], "one loop over rows"),
        (columns, [2], "never reaches memory"),
        (run_once, [3], "the code that runs once shares a launch"),
        (interleaved, [2], "one loop"),
        (gathered, [2], "computed where it is read"),
        (reused, [1, 1, 3], "did not fuse 'smooth1' with 'scale0'"),
        (stencil, [1, 1], "it reads elements of 'out' that other iterations may have to write first"),
        (shifted, [1, 1], "it writes elements of 'x' that other iterations may have to read first"),
        (after_a_total, [2, 1], "it needs the total of the whole loop"),
        (other_dtype, [1, 1], "as different elements"),
        (other_extents, [1, 1], "different extents, 64 and 65"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_fusion_keeps_the_meaning(where, case, wanted, said):
    check(case, wanted, said, device=where)


def test_temporaries_vanish_and_it_can_be_switched_off():
    def case(a):
        t = a.temp(5000, F32)
        return (scale, a.whole(5000), 2, t), (scale, t, 3, a.whole(5000))

    assert check(case, [1, 1], optimize=False) - check(case, [2]) >= 20_000
    check(case, [1, 1], "checked plan runs each task as it is written", checked=True)


@pytest.mark.parametrize("dtype", [F32, np.float16, np.int8, np.complex64])
def test_a_forwarded_value_is_rounded_as_if_it_were_stored(dtype):
    """In float32 a multiply-add would leave the product's rounding error, where two tasks leave zero."""
    x = np.random.default_rng(0).uniform(-30, 30, 512).astype(F32)
    t, out = hy.temp(512, dtype), np.ones(512, np.result_type(dtype, F32))
    negated = -(x * F32(1.7)).astype(dtype).astype(out.dtype)
    with hy.ExecutionPlan(graph_of([(scale, x, 1.7, t), (add, t, negated, out)])) as plan:
        plan.execute()
        assert groups(plan) == [2]
    assert not out.any()


def test_a_fault_names_its_own_task(device):
    at, t = np.array([0, 9, 1]), hy.temp(3, F32)
    graph = graph_of([(gather, np.ones(4, F32), at, t), (scale, t, 2, np.ones(3, F32))])
    with hy.ExecutionPlan(graph, checked=device.kind != "cpu") as plan:
        with pytest.raises(hy.DeviceError, match=r"^task 'gather0': index 9"):
            plan.execute()


def test_a_temporary_that_the_next_iteration_reads_stays():
    def count_down(left):
        left[0] -= 1

    x, out, left = np.arange(8, dtype=F32), np.zeros(8, F32), np.array([3])
    carried, t = hy.temp(8, F32), hy.temp(8, F32)
    body = graph_of([(scale, carried, 2, t), (add, t, x, carried), (scale, carried, 1, out), (count_down, left)])
    with hy.ExecutionPlan(graph_of([(scale, x, 1, carried)]).loop_while("loop", left, body)) as plan:
        plan.execute()
        assert groups(plan) == [1, 1, 4]
    assert_same(out, 15 * x)


def test_params_and_batches_fuse_too():
    def first(x, n, by, out):
        for i in hy.parallel(n):
            out[i] = x[i] * by

    x, out, n, by = np.arange(50, dtype=F32), np.zeros(50, F32), hy.Param("n", 50), hy.Param("by", 2.0)
    with hy.ExecutionPlan(graph_of([(first, x, n, by, out), (first, out, n, 5, out)])) as plan:
        plan.execute(n=20, by=3.0)
        assert groups(plan) == [2]
    assert_same(out, np.where(x < 20, 15 * x, 0))

    x, t, out = np.arange(1000, dtype=F32).reshape(100, 10), hy.temp((100, 10), F32), np.zeros(100, F32)
    with hy.ExecutionPlan(graph_of([(scale, x, by, t), (row_sums, t, out)]), batch=1500) as plan:
        plan.execute()
        assert groups(plan) == [2]
    assert_same(out, 2 * x.sum(1))


def test_a_providers_kernels_join_the_users():
    def respond(spectrum, response):
        for i, j in hy.parallel(*spectrum.shape):
            spectrum[i, j] *= response[j]

    random = np.random.default_rng(0)
    x, response = random.standard_normal((3, 50)).astype(F32), np.exp(1j * random.random(33)).astype(np.complex64)
    t, spectrum, out = hy.temp(x.shape, F32), hy.temp((3, 33), np.complex64), np.zeros((3, 64), F32)
    graph = hy.TaskGraph("filter").task("window", scale, x, 0.5, t).library_task("rfft", cufft.rfft, t, spectrum)
    graph.task("respond", respond, spectrum, response).library_task("irfft", cufft.irfft, spectrum, out)
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
        assert [step.tasks for step in plan.steps] == [("window", "rfft"), ("respond", "irfft")]
    assert_same(out, np.fft.irfft(np.fft.rfft(x * 0.5, 64) * response), atol=1e-5)


def test_what_keeps_tasks_apart_is_explained():
    def shout(x):
        print(x[0])

    x = np.ones(8, F32)
    graph = graph_of([(relu, x), (relu, x), (relu, x), (shout, x), (relu, x)]).pin("relu1")
    graph.task("fast", relu, x, options=["--use_fast_math"])
    with hy.ExecutionPlan(graph) as plan:
        assert groups(plan) == [1] * 6
        assert all(why in plan.explain() for why in ("'relu1' is pinned", "'shout3' prints", "compiler options"))
    with pytest.raises(hy.GraphError, match="no task named 'missing' to pin"):
        graph.pin("relu0", "missing")


def test_a_long_chain_is_cut_into_bounded_kernels():
    x = np.zeros(16, F32)
    with hy.ExecutionPlan(graph_of([(add, x, np.ones(16, F32), x)] * 70)) as plan:
        plan.execute()
        assert groups(plan) == [32, 32, 6]
    assert (x == 70).all()


def test_a_value_is_not_forwarded_past_a_branch_whose_loops_change_it():
    def first(s):
        s[0] = 1

    def update(flag, s, x):
        if flag[0]:
            for k in range(len(x)):
                s[0] += x[k]
        else:
            for k in range(len(x)):
                s[0] -= x[k]

    def copy(s, out):
        out[0] = s[0]

    def case(a):
        s = a.temp(1, np.float32)
        return [(first, s), (update, a.of(np.ones(1)), s, a.of(np.ones(100, np.float32))), (copy, s, a.whole(1))]

    check(case, [3])


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("columns", [4, 128])
@everywhere
def test_a_product_is_rounded_before_a_later_loop_of_its_row_subtracts(kept, columns, where):
    def product(a, b, out):
        for i, j in hy.parallel(*a.shape):
            out[i, j] = a[i, j] * b[i, j]

    def less_the_peak(x, y, out):
        for i in hy.parallel(len(x)):
            peak = np.float32(-np.inf)
            for j in hy.parallel(x.shape[1]):
                peak = max(peak, x[i, j])
            for j in hy.parallel(x.shape[1]):
                out[i, j] = y[i, j] - peak

    def case(a):
        x, y, z, out = (a.real((8, columns)) for _ in range(4))
        between = a.real(x.shape) if kept else a.temp(x.shape, x.dtype)
        return [(product, x, y, between), (less_the_peak, z, between, out)]

    check(case, [2], device=where)


def test_a_kernel_with_nothing_to_do_keeps_no_others_apart():
    def double(x, out):
        for i in hy.parallel(len(x)):
            out[i] = 2 * x[i]

    def case(a):
        x, none = a.whole(9), a.whole(0)
        return [(double, x, x), (double, none, none), (double, x, x)]

    check(case, [3], "nothing to do")


def test_an_extent_from_an_array_is_given_as_the_reason():
    def double(n, x):
        for i in hy.parallel(n[0]):
            x[i] *= 2

    check(lambda a: [(double, a.of(np.array([5])), a.whole(9))] * 2, [1, 1], "extent is read from an array")
