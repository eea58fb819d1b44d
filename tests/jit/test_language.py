"""Control flow, tuples, helpers and names, against the same functions run as Python."""

import collections
import dataclasses
import enum
import functools

import numpy as np
import pytest

import hybrid as hy
from tests.jit.cases import cell
from tests.support import agree, run


def tabulate(functions, n, out):
    for i in hy.parallel(len(n)):
        for k, function in enumerate(functions):
            out[k, i] = function(int(n[i]))


def agree_on_integers(*functions):
    """Each function of one integer, known only at run time."""
    n = np.arange(-3, 14)
    agree(tabulate, functions, n, np.zeros((len(functions), len(n)), np.int64))


def test_branches():
    def both(n):
        if n % 2:
            r = 1
            for _ in range(n):
                r *= 3
        else:
            r = 50
            for _ in range(n):
                r -= 4
        return r

    def ladder(n):
        a, b = 1, 2
        if n < 0:
            a, b = b, a
        elif n == 0:
            return 99
        elif 2 < n <= 5:
            b = n
            if n == 4:
                a = b = -n
        else:
            pass
        return 10 * a + b

    def bound_where_it_matters(n):
        if n > 4:
            r = n
        else:
            return -1
        return r

    agree_on_integers(both, ladder, bound_where_it_matters, lambda n: 1 if n < 0 else 2 if n < 5 else n)


def test_loops():
    def reused(n):
        t, k = 0, -1
        for k in range(n):
            t += k
            k += 10
            n = 0
        last = k
        k = 2
        while k:
            t += 100
            k -= 1
        return 100 * t + last

    def steps(n):
        t = 0
        for k in range(n, -2, -3):
            t = 3 * t + k
        for k in range(1, n, n % 3 + 1):
            t = 2 * t + k
        for k in range(5, n, n % 2 * 4 - 2):
            t -= k
        for j, k in enumerate(reversed(range(2, n, 2)), 7):
            t += j * k
        return t

    def fibonacci(n):
        a, b = 0, 1
        for _ in range(n):
            a, b = b, a + b
        return a

    def collatz(n):
        count = 0
        while n > 1:
            n = 3 * n + 1 if n & 1 else n >> 1
            count += 1
        return count

    def last_index(n):
        for k in range(4):
            previous = k * n
        return previous + k

    agree_on_integers(reused, steps, fibonacci, collatz, last_index)


def test_early_exits():
    def nested(n):
        t = 0
        for a in range(6):
            if a == n:
                continue
            for b in range(a):
                if a + b > n + 3:
                    break
                if a * b == n:
                    return -t
                t += b
            if t > 12:
                break
            t += 1
        return 10 * t + a

    def forever(n):
        while True:
            n += 3
            if n % 4 == 0:
                continue
            if n > 9:
                found = n
                break
        return found

    def search(n):
        for k in range(10):
            if k * k >= n + 5:
                return k
        return -1

    def unrolled(n):
        t = 0
        for k in (2, n, 7, -n):
            if k == 3:
                continue
            if k > 8:
                break
            if k == -5:
                return 1000
            t = 2 * t + k
        return t + k

    agree_on_integers(nested, forever, search, unrolled)


def test_return_and_continue_in_a_task():
    def kernel(x, out):
        for i in hy.parallel(len(x)):
            if x[i] < 0:
                continue
            out[i] = x[i]
        if x[0] > 0:
            return
        out[0] = 77

    for first in (1, -1):
        agree(kernel, np.array([first, -2, 3]), np.zeros(3, int))


def test_short_circuits_guard_their_operands_and_return_one():
    def kernel(x, at, out):
        for i in hy.parallel(len(at)):
            j = at[i]
            out[i, 0] = j < len(x) and x[j] > 0
            out[i, 1] = x[j] if j < 3 else -1
            out[i, 2] = j >= 3 or x[j]
            out[i, 3] = 0 <= j < 3 > x[j]
            out[i, 4], out[i, 5], out[i, 6] = j or 7, j and 8, (j and j - 1) or not j
        out[0, 7], out[1, 7], out[2, 7] = 0 or 7, 3 and 8, None or 4

    agree(kernel, np.array([5, 0, 9]), np.array([0, 1, 2, 10**9]), np.zeros((4, 8), int))


def test_each_operand_is_evaluated_once_in_order():
    def kernel(log, out):
        def note(k):
            log[0] += 1
            log[log[0]] = k
            return k

        out[note(1)] = note(2) - note(3) * note(4)
        out[note(2)] += note(5)
        out[3] = note(1) < note(6) < note(0) < note(9)
        out[4] = max(note(7), note(8)) + abs(note(-1)) + note(3) ** 2
        out[note(5)], out[note(6)] = note(10), note(11)
        out[7] = log[0] + note(0) + log[0]
        out[0] = (note(0) and note(12)) or (note(13) if note(14) else note(15))
        log[0] += note(1) * 0

    agree(kernel, np.zeros(40, int), np.zeros(8, int))


def test_a_value_read_from_an_array_is_a_copy():
    def kernel(x, at):
        old, row = x[0, 0], x[0]
        x[at[0], 0] = 50
        x[1, 0], x[1, 1] = old, row[0]
        x[2, 0], x[2, 1] = x[2, 1], x[2, 0]
        for k, value in enumerate(row):
            row[(k + 1) % 3] += value

    agree(kernel, np.arange(9).reshape(3, 3), np.array([0]))


def test_tuple_assignment_stores_from_left_to_right():
    def kernel(w, at):
        def bump(row):
            row[1] += 10
            return 2

        a, b = at
        w[0, a], w[0, b] = w[0, a] + 1, w[0, b] + 2
        w[1, a], w[1, w[1, 0] % 4], w[1, b] = 6, 7, w[1, b] + 2
        w[2, 0], w[2, w[2, 0] % 4], w[2, 0] = w[2, 0] + 1, 5, w[2, 0] + 1
        w[3, a], w[3, bump(w[3])], w[3, 1] = 4, 5, w[3, 1] + 1

    agree(kernel, np.arange(16).reshape(4, 4), np.array([0, 0]))


Point = collections.namedtuple("Point", "x y")


def test_tuples():
    def unpacking(n):
        (a, b), *rest, z = (n, 2), 3, n + 4, 5
        whole = (a, *rest) + (b,) * 2
        return whole[-1] + 10 * whole[1:None][1] + 100 * len(whole[::2]) + z

    def merged(n):
        pair = (n, (1, 2)) if n > 2 else (0, (n, 5))
        for _ in range(n):
            pair = pair[1][0], (pair[1][1], pair[0] + 1)
        return pair[0] + 7 * pair[1][1]

    def named(n):
        p = Point(n, y=3) if n % 2 else Point(1, n)
        return p.x * 10 + p[1]

    agree_on_integers(
        unpacking,
        merged,
        named,
        lambda n: (4, n, 6)[n % 6 - 3] + ((1, 2), (3, 4))[n > 2][1],
        lambda n: ((n, 2) < (3, n)) + 2 * ((n, 1) == (1, n)) + 4 * ((n,) < (n, 0)) + 8 * ((n, 1) == None),
        lambda n: (n in (1, 5)) + 2 * (n not in range(3)),
        lambda n: max((n % 3, -n), (1, -4))[1],
    )


def test_arrays_rows_and_attributes():
    def dot(a, b):
        total = 0.0
        for p, q in zip(a, b):
            total += p * q
        return total

    def kernel(x, at, single, out):
        for i in hy.parallel(x.shape[0]):
            row = x[i] if at[i] > 0 else x[-1]
            out[i, 0], out[i, 1], out[i, 2] = dot(row[0], x[i][-1]), x[i, at[i], -at[i] - 1], x[(i, 0, 1)]
            out[i, 3] = x.size + 100 * x.ndim + 1000 * len(row) + row.shape[-1] + x.itemsize + single[()]
            scratch = hy.local((2, 2), x.dtype)
            scratch[i % 2, 0] = i
            out[i, 4] = scratch[i % 2][0]

    x = np.arange(24.0).reshape(3, 2, 4)
    agree(kernel, x, np.array([1, -2, 0]), np.array(0.5), np.zeros((3, 5)))


def test_indices_are_checked_on_the_cpu():
    def kernel(x, at):
        x[at[0]] = 1

    for index in (3, -4, 2**40):
        with pytest.raises(hy.DeviceError, match=rf"(?s)index {index} is out of bounds.*size 3.*x\[at\[0\]\] = 1"):
            run(kernel, np.zeros(3), np.array([index]), device="cpu")
    with pytest.raises(hy.DeviceError, match="out of bounds"):
        run(kernel, np.zeros(3), np.array([2**64 - 1], np.uint64), device="cpu")


@dataclasses.dataclass(frozen=True)
class Affine:
    scale: int
    unhashable: list

    def __call__(self, n):
        return self.scale * n + self.offset

    @property
    def offset(self):
        return self.unhashable[0]

    def twice(self, n):
        return self(self(n))


def test_helpers():
    def signature(a, /, b=2, *rest, c=3):
        return a + 10 * b + 100 * sum(rest) + 1000 * c

    def power(x, n):
        return 1 if n == 0 else x * power(x, n - 1)

    def compose(f, g):
        return lambda n: f(g(n))

    def late(n):
        k = 1

        def add(m, early=k):
            return m + 10 * k + 100 * early

        first = add(n)
        if n > 2:
            k = n
        return first + add(1)

    def spoil(n):
        n += 1
        return n, n * 2

    agree_on_integers(
        lambda n: signature(n) + signature(1, c=n, b=4) + signature(*(1, 2, n, 4)),
        lambda n: power(n, 5),
        compose(abs, lambda n: n - 5),
        lambda n: compose(lambda m: m * n, abs)(n - 2),
        late,
        lambda n: spoil(n)[1] + n,
        functools.partial(signature, 7, c=1),
        Affine(3, [4]),
        Affine(2, [1]).twice,
    )


class Mode(enum.Enum):
    ADD = 1
    SKIP = 2


def test_what_is_known_at_build_picks_a_branch():
    def kernel(x, bias, mode, name, table, out):
        if bias is not None:
            out[0] = bias[0]
        if mode is Mode.ADD and name in ("relu", "gelu"):
            out[1] = mode.value
        if x.dtype == np.float32 and x.ndim == 1:
            out[2] = x[0]
        else:
            out[2] = x[0, 0]
        if table and "k" in table:
            out[3] = table["k"] + len(table)
        assert x.size > 0, "accepted"

    agree(kernel, np.ones(2, np.float32), None, Mode.ADD, "relu", {"k": 4}, np.zeros(4))
    agree(kernel, np.ones((2, 2)), np.ones(1), Mode.SKIP, "none", {}, np.zeros(4))


def test_globals_closures_and_helpers_are_read_for_each_plan():
    names = cell("""
        SCALE = 2
        def helper(x): return x + 1
        def make():
            offset = 0
            def kernel(out): out[0] = helper(SCALE) + offset
            def change(value):
                nonlocal offset
                offset = value
            return kernel, change
    """)
    kernel, change = names["make"]()
    out = np.zeros(1)
    graph = hy.TaskGraph("g").task("t", kernel, out)
    with hy.ExecutionPlan(graph) as first:
        names.update(SCALE=5, helper=lambda x: x * 10)
        change(100)
        first.execute()
        assert out[0] == 3
    with hy.ExecutionPlan(graph) as second:
        second.execute()
        assert out[0] == 150


@pytest.mark.parametrize("task", ["step 1/*a-b", "main", '"\\\n', "7 α", "hy_add"])
def test_names_do_not_reach_the_generated_code(task):
    def main(double, new, threadIdx, NULL, α, state):
        for int in hy.parallel(1):
            template = double[int] * new[int]
            β, hy_add, __global__, _, Template = template + 1, template + 2, template + 3, template + 4, template + 5
            state[int] = template + threadIdx[0] - NULL[0] + α[0] + (β + Template - hy_add - _) * __global__

    args = [np.array([k]) for k in (2, 3, 4, 5, 6, 0)]
    with hy.ExecutionPlan(hy.TaskGraph("g").task(task, main, *args)) as plan:
        plan.execute()
    assert args[-1][0] == 11


def test_two_hundred_arguments():
    names = [f"a{k}" for k in range(200)]
    source = f"def kernel(out, {', '.join(names)}):\n    out[0] = {' + '.join(f'{a}[0, 0, 0]' for a in names)}"
    out = np.zeros(1, int)
    run(cell(source)["kernel"], out, *(np.full((1, 1, 1), k) for k in range(200)))
    assert out[0] == 19900


def test_long_expressions_and_repeated_squaring_stay_small():
    lines = [f"t = {' + '.join(['x[0]'] * 600)}", "k = int(x[0])", *["t = t * t + t; k = (k * k + k) % 1009"] * 60]
    source = "def kernel(x):\n    " + "\n    ".join([*lines, "x[0], x[1] = t, k"])
    agree(cell(source)["kernel"], np.array([3, 0], np.uint32))
