"""Operators, promotion and casts, against NumPy and Python."""

import math
import sys

import numpy as np
import pytest

import hybrid as hy
from tests.jit.cases import COMPLEX, DTYPES, FLOATS, INTEGERS, NARROW, cell, check, edges, elementwise, pairs
from tests.support import agree, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ORDER = ["a < b", "a <= b", "a > b", "a >= b", "max(a, b)", "min(a, b)"]
COMMON = ["a + b", "a * b", "a / b", "a == b", "a != b", "abs(a)", "a and b", "a or b"]
SIGNED = ["a - b", "-a", "+a"]
FLOORED = ["a // b", "a % b"]
BITS = ["a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b"]


def operators(dtype):
    if dtype == bool:
        return COMMON + ORDER + FLOORED + BITS
    if dtype in COMPLEX:
        return COMMON + SIGNED
    return COMMON + SIGNED + ORDER + FLOORED + ([*BITS, "a ** (b & 7)"] if dtype in INTEGERS else ["a ** b"])


def literal(value):
    if value.dtype in COMPLEX:
        return f"T(complex({float(value.real)}, {float(value.imag)}))"
    return f"T({float(value) if value.dtype in FLOATS else int(value)})"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operators_as_elements_scalar_arguments_and_literals(dtype):
    texts = operators(dtype)
    a, b = pairs(edges(dtype), edges(dtype))
    few = np.random.default_rng(0).permutation(len(a))[:8]
    source = f"""
        def results(a, b):
            return {", ".join(texts)}

        def put(outs, at, values):
            for out, value in zip(outs, values):
                out[at] = value

        def kernel(a, b, scalars, elements, arguments, literals, typed):
            for i in hy.parallel(len(a)):
                put(elements, i, results(a[i], b[i]))
            for k, (out, value) in enumerate(zip(elements, results(a[0], b[0]))):
                typed[k] = value.dtype == out.dtype
            for k, pair in enumerate(scalars):
                put(arguments, k, results(*pair))
            for k, pair in enumerate(({", ".join(f"({literal(a[k])}, {literal(b[k])})" for k in few)})):
                put(literals, k, results(*pair))
    """
    names = cell(source, T=dtype.type, inf=math.inf, nan=math.nan)
    expected = [np.array(column) for column in zip(*map(names["results"], a, b))]
    elements, arguments, literals = ([np.zeros(n, e.dtype) for e in expected] for n in (len(a), len(few), len(few)))
    typed = np.zeros(len(texts), bool)
    run(names["kernel"], a, b, [(a[k], b[k]) for k in few], elements, arguments, literals, typed)
    assert [text for text, right in zip(texts, typed) if not right] == []
    for k, text in enumerate(texts):
        ulps = (1 if dtype in NARROW else 8) if "**" in text or dtype in COMPLEX else 0
        check(elements[k], expected[k], text, (a, b), ulps)
        check(arguments[k], expected[k][few], f"{text} on arguments", (a[few], b[few]), ulps)
        check(literals[k], expected[k][few], f"{text} on literals", (a[few], b[few]), ulps)


@pytest.mark.parametrize(
    "python, cases",
    [
        (int, [(-11, 4), (11, -4), (-12, 4), (-(2**31), -1), (2**40 + 1, 7), (5, -(2**33))]),
        (float, [(-9.5, 4.0), (9.5, -4.0), (8.0, -4.0), (1.0, 0.1), (-0.0, 3.0), (-1e-30, 1e30)]),
    ],
)
def test_python_numbers_three_ways(python, cases):
    source = f"""
        def put(out, a, b):
            out[0], out[1], out[2], out[3], out[4], out[5] = a // b, a % b, a / b, a - b, a * b, -a
            out[6], out[7] = divmod(a, b)

        def kernel(x, scalars, out):
            for i in hy.parallel(len(x)):
                put(out[0, i], python(x[i, 0]), python(x[i, 1]))
            for k, (a, b) in enumerate(scalars):
                put(out[1, k], a, b)
            for k, (a, b) in enumerate({tuple(cases)}):
                put(out[2, k], a, b)
    """
    out = np.zeros((3, len(cases), 8))
    run(cell(source, python=python)["kernel"], np.array(cases), cases, out)
    expected = np.array([(a // b, a % b, a / b, a - b, a * b, -a, *divmod(a, b)) for a, b in cases] * 3)
    check(out.ravel(), expected.ravel(), python.__name__)


def test_floor_division_and_modulo():
    def kernel(a, b, quotient, rest, x, y, real):
        for i in hy.parallel(len(a)):
            quotient[i], rest[i] = a[i] // b[i], a[i] % b[i]
        for i in hy.parallel(len(x)):
            real[i] = x[i] % y[i]
        real[3] = np.float64(a[0] + 12) // 0.1

    a, b = np.array([[-11, 11, -12, -(2**31), 5], [4, -4, 4, -1, 0]], np.int32)
    x, y = np.array([[-9.5, 9.5, 8], [4, -4, -4]], np.float32)
    quotient, rest, real = np.ones_like(a), np.ones_like(a), np.ones(4)
    run(kernel, a, b, quotient, rest, x, y, real)
    assert (quotient.tolist(), rest.tolist()) == ([-3, -3, -3, -(2**31), 0], [1, -1, 0, 0, 0])
    assert repr(real.tolist()) == "[2.5, -2.5, -0.0, 9.0]"


def test_overflow_wraps_where_a_c_compiler_would_assume_none():
    def kernel(a, u, out):
        for i in hy.parallel(len(a)):
            out[i, 0], out[i, 1], out[i, 2], out[i, 3] = (a[i] * a[i]) >> 16, a[i] + 1 > a[i], -a[i], abs(a[i])
            out[i, 4], out[i, 5], out[i, 6] = abs(a[i]) < 0, a[i] * 2 // 2, u[0] * u[0]

    agree(kernel, np.array([50000, 2**31 - 1, -(2**31)], np.int32), np.array([65535], np.uint16), np.zeros((3, 7), int))


def test_indices_that_outgrow_32_bits():
    def kernel(x, out):
        for i in hy.parallel(len(out)):
            near, small = i * 2**23 - 2**30, int(x[i])
            values = (
                (near * 3, near + near, near * near, -near - 2**30, abs(near) * 2, near << 20, near >> 40, ~near),
                (i << (i % 50), 1 << (i % 63), i**7, near // -1, near // 7, near % 7, near % -7, near ^ -i),
                (small * 2**24 * 2, small << 31, small & -2, small | i, small // (i + 1), small % (i + 1), -small, 0),
                (max(near, small), min(near * 4, i), i * 2**31 >> 31, (i * 2**32 + i) % 2**32, near & 255, 0, 0, 0),
                (
                    near if small > 0 else 2**40,
                    (near or 2**35) * 4,
                    np.int32(near) * 4,
                    np.uint32(near & 2**31),
                    0,
                    0,
                    0,
                    0,
                ),
            )
            for j, row in enumerate(values):
                for k, value in enumerate(row):
                    out[i, j, k] = value

    agree(kernel, np.arange(257).astype(np.int8), np.zeros((257, 5, 8), np.int64))


def test_a_condition_made_of_casts_is_not_a_declaration():
    def kernel(x, out):
        for i in range(len(x)):
            k = int(x[i])
            if (k << (k & 3)) > 1 + k:
                out[i] = 1

    agree(kernel, np.arange(-4, 8, dtype=np.int8), np.zeros(12))


def test_every_pair_of_types_promotes_as_in_numpy():
    def kernel(arrays, like, typed, out):
        for i, a in enumerate(arrays):
            for j, b in enumerate(arrays):
                if like[i][j] is not None:
                    typed[i, j] = (a[0] + b[1]).dtype == like[i][j]
                    out[i, j] = a[0] + b[1]

    arrays = [np.array([3, 1]).astype(dtype) for dtype in DTYPES]
    sums = [[a[:1] + b[1:] for b in arrays] for a in arrays]
    refused = np.array([[{a.kind, b.kind} == {"i", "u"} and "uint64" in (a, b) for b in DTYPES] for a in DTYPES])
    like = [[None if no else total.dtype for total, no in zip(*rows)] for rows in zip(sums, refused)]
    typed, out = np.zeros_like(refused), np.zeros(refused.shape, complex)
    run(kernel, arrays, like, typed, out)
    assert (typed == ~refused).all()
    assert (out == [[total.astype(complex)[0] for total in row] for row in sums])[typed].all()


def test_python_numbers_take_the_other_operands_type():
    functions = [
        lambda x: x + True,
        lambda x: x * 3,
        lambda x: 5 - x,
        lambda x: x * 0.7,
        lambda x: x * 2j,
        lambda x: x / 4,
        lambda x: x == 0.7,
        lambda x: x * (1e-9 + 1e-10),
    ]
    inputs = [np.array([3, 0.7, 100]).astype(dtype) for dtype in DTYPES if dtype not in NARROW[1:]]
    groups = [(functions, [x], [f(x) for f in functions]) for x in inputs]
    for (_, (x,), expected), results in zip(groups, elementwise(*groups)):
        for k in range(len(functions)):
            check(results[k], expected[k], f"case {k} on {x.dtype}", [x], ulps=2 * (x.dtype in COMPLEX))


def test_indices_shapes_and_math_results_are_weak():
    def kernel(x, out):
        for i in hy.parallel(len(x)):
            out[i, 0], out[i, 1], out[i, 2] = x[i] * i, x[i] / x.shape[0], x[i] * math.sqrt(i)
            out[i, 3], out[i, 4], out[i, 5] = x[i] * (i / 3), x[i] * np.int64(i), x[i] * np.float64(0.1)

    for dtype in (np.float16, np.float32):
        agree(kernel, np.linspace(0.1, 9, 7).astype(dtype), np.zeros((7, 6)))


def test_float32_code_uses_no_float64():
    def kernel(x, out):
        for i in hy.parallel(len(x)):
            out[i] = 0.5 * x[i] * (1 + np.tanh(0.79 * x[i] ** 3)) + math.exp(x[i]) + i + max(x[i], 0) / len(x)

    x = np.ones(8, np.float32)
    assert "double" not in hy.compile(kernel, x, x.copy()).source


def test_integers_compare_exactly_whatever_their_types():
    functions = [lambda a, b: a < b, lambda a, b: a == b, lambda a, b: a >= b, lambda a, b: a > int(b > 0) * 300 - 1]
    types = [("i8", "u8"), ("u8", "i1"), ("i4", "u4"), ("u1", "i1"), ("u8", "u2"), ("?", "i2")]
    groups = []
    for a, b in (pairs(edges(s), edges(t)) for s, t in types):
        groups.append((functions, [a, b], [np.array([f(int(p), int(q)) for p, q in zip(a, b)]) for f in functions]))
    for (_, inputs, expected), results in zip(groups, elementwise(*groups)):
        for k in range(len(functions)):
            check(results[k], expected[k], f"comparison {k}", inputs)


def test_wide_constants():
    def kernel(u, n, out):
        out[0], out[1], out[2] = u[0] + 1, u[0] >= u[0] + 1, u[0] * 0x9E3779B97F4A7C15
        out[3], out[4], out[5] = (u[0] - 1) & ((1 << 64) - 1), (1 << 2000) >> 1999, ~(-(2**64))
        out[6], out[7], out[8] = n[0] < 2**70, u[0] > -1, min(n[0], 2**70)

    agree(kernel, np.array([2**62], np.uint64), np.array([3], np.int32), np.zeros(9, np.uint64))


def test_ranges_at_the_ends_of_int64():
    def kernel(x, out):
        for i in hy.parallel(len(x)):
            for count, k in enumerate(range(x[i, 0], x[i, 1], x[i, 2])):
                out[i, 0], out[i, 1] = count, k
                if count == 6:
                    break
        out[0, 2], out[1, 2] = len(range(0, sys.maxsize, 2)), len(range(x[0, 2], sys.maxsize, 5))

    ends = -(2**63), -2, 0, 5, 2**63 - 1
    x = np.array([(a, b, step) for a in ends for b in ends for step in (1, 3, -2, 2**62, -(2**63))])
    agree(kernel, x, np.full((len(x), 3), -1))


def test_powers_of_python_integers():
    def kernel(n, out):
        for i in hy.parallel(len(out)):
            out[i, 0], out[i, 1], out[i, 2], out[i, 3] = 2**i, 2**-i, (-1) ** i, 2 ** (i - 2)
        k = 0
        while k < n[0]:
            out[k, 4], out[k, 5], out[k, 6], out[k, 7] = 2**-k, 3**k & 5, 2 ** (-k - 1), 2 ** (-2 * k)
            k += 1

    agree(kernel, np.array([5]), np.zeros((5, 8)), rtol=1e-15)


def test_three_kinds_of_maximum():
    def kernel(x, out):
        nan, four = x[0], x[1]
        out[0], out[1], out[2], out[3] = max(nan, four), max(four, nan), np.maximum(four, nan), np.fmax(nan, four)
        out[4], out[5], out[6], out[7] = min(nan, 4.0), min(4.0, nan), np.minimum(4.0, nan), np.fmin(nan, 4.0)
        out[8], out[9] = max(math.nan, 4.0), max(4.0, math.nan)
        kept, top = four, -math.inf
        for i in hy.parallel(3):
            kept = np.maximum(kept, x[i])
        for i in hy.parallel(range(3, 5)):
            top = max(top, x[i])
            out[12] = max(out[12], x[i])
        out[10], out[11] = kept, top

    out = np.full(13, -100, np.float32)
    run(kernel, np.array([np.nan, 4, 6, -0.0, -8], np.float32), out)
    assert repr(out.tolist()) == "[nan, 4.0, nan, 4.0, nan, 4.0, nan, 4.0, nan, 4.0, nan, -0.0, -0.0]"


def saturated(values, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0 if math.isnan(v) else int(min(max(v, low), high)) for v in map(float, values)], dtype)


def converted(x, dtype):
    if x.dtype in FLOATS and dtype in INTEGERS:
        return saturated(x, dtype)
    return (x.astype(np.float32) if x.dtype in NARROW else x).astype(dtype)


@pytest.mark.parametrize("sources", [DTYPES[:5], DTYPES[5:9], NARROW, DTYPES[13:]], ids=lambda types: str(types[-1]))
def test_casts_at_run_time_and_folded(sources):
    def folded(groups):
        for values, outs in groups:
            for out in outs:
                for k, value in enumerate(values):
                    out[k] = out.dtype.type(value)

    groups = []
    for source in sources:
        x = edges(source)
        if source in FLOATS:
            x = np.concatenate([x, np.array([-3.9, 127.5, 250, 256, 2**31, 4e9, 2.0**63, 2.0**64]).astype(source)])
        targets = [dtype for dtype in DTYPES if source not in COMPLEX or dtype.kind in "bc"]
        groups.append(([dtype.type for dtype in targets], [x], [converted(x, dtype) for dtype in targets]))
    constants = [(tuple(x[::3]), [np.zeros_like(e[::3]) for e in expected]) for _, (x,), expected in groups]
    run(folded, constants)
    for (_, (x,), expected), results, (_, known) in zip(groups, elementwise(*groups), constants):
        for wanted, result, constant in zip(expected, results, known):
            check(result, wanted, f"{x.dtype} to {wanted.dtype}", [x])
            check(constant, wanted[::3], f"constant {x.dtype} to {wanted.dtype}", [x[::3]])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_widen_exactly_and_round_to_nearest_even(dtype):
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    wide = every.astype(np.float32)
    steps = np.unique(wide[np.isfinite(wide)]).astype(float)
    ties = (steps[1:] + steps[:-1]) / 2
    beyond = steps[-1] + np.array([0.49, 0.5, 0.51, 3]) * (steps[-1] - steps[-2])
    middle = np.concatenate([ties, beyond, -beyond]).astype(np.float32)
    singles = np.concatenate([middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf), wide])
    # Rounding through float32 would make ties of these.
    doubles = np.concatenate([np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    nearest = np.concatenate([steps[1:], steps[:-1]]).astype(dtype)
    (widened,), (rounded,), (once,) = elementwise(
        ([np.float32], [every], [wide]),
        ([dtype.type], [singles], [singles.astype(dtype)]),
        ([dtype.type], [doubles], [nearest]),
    )
    check(widened, wide, "widening", [every])
    check(rounded, singles.astype(dtype), "from float32", [singles])
    check(once, nearest, "from float64", [doubles], zeros=False)


def test_python_conversions():
    def kernel(x, flag, out):
        for i in hy.parallel(len(x)):
            out[i, 0], out[i, 1], out[i, 2], out[i, 3] = int(x[i]), round(x[i]), bool(x[i]), int(flag[0])
            out[i, 4], out[i, 5], out[i, 6] = x[i].item() * 0.1, x[i].astype(np.int8), complex(x[i], i).imag
        out[0, 7], out[1, 7], out[2, 7], out[3, 7] = int(-3.9), round(4.5), round(5.5), float("-inf")
        out[4, 7], out[5, 7] = True + True, -(not flag[0]) + round(float(x[0]) * 1e307, 2)

    agree(kernel, np.array([-3.9, 4.5, 5.5, 0.25, -0.0, 4], np.float32), np.array([True]), np.zeros((6, 8)))


def test_departures_where_python_or_numpy_would_raise():
    def results(zero, one, big):
        return (
            *(one // zero, one % zero, one / zero, one << -one, np.int32(2) ** -np.int32(one), np.reciprocal(zero)),
            *(int(big), math.floor(big), round(-big), int(big * math.nan), np.uint8(big), np.uint8(-big)),
            *(math.sqrt(-one), math.log(zero), math.exp(big), (-8.0 * one) ** 0.5, math.isqrt(-one), math.perm(-one)),
        )

    def kernel(n, x, out, byte):
        for k, (a, b) in enumerate(zip(results(0, 1, 1e30), results(int(n[0]), int(n[1]), float(x[0])))):
            out[0, k], out[1, k] = a, b
        byte[0] = int(n[1]) * 300

    out, byte, inf, nan = np.ones((2, 18)), np.zeros(1, np.uint8), math.inf, math.nan
    run(kernel, np.array([0, 1]), np.array([1e30]), out, byte)
    expected = [0, 0, inf, 0, 0, 0, 2.0**63, 2.0**63, -(2.0**63), 0, 255, 0, nan, -inf, inf, nan, 0, 0]
    np.testing.assert_array_equal(out, [expected] * 2)
    assert byte[0] == 300 % 256


def test_an_accumulator_takes_the_type_of_what_it_adds():
    def total(x):
        s = 0
        for v in x:
            s += v
        return s

    def kernel(x, u, out, typed):
        out[0], out[1] = total(x), total(u)
        typed[0], typed[1] = total(x).dtype == np.float32, total(u).dtype == np.uint8
        t = u[0]
        t = x[0]  # no join, so no merging
        typed[2] = t.dtype == np.float32
        a = b = c = 0
        for v in x:  # the type reaches `a` only in the third iteration
            a, b, c = b, c, v
        out[2] = a

    out, typed = np.zeros(3), np.zeros(3, bool)
    run(kernel, np.array([0.25, 0.5, 0.125], np.float32), np.array([200, 100], np.uint8), out, typed)
    assert out.tolist() == [0.875, 44, 0.25] and typed.all()


def test_an_integer_to_a_power_that_turns_out_negative():
    def scales(x, out):
        for i in hy.parallel(len(x)):
            out[i] = 10 ** math.floor(math.log10(x[i])) + 2 ** math.ceil(math.log2(x[i]))

    def counted(k, out):
        out[0] = 2 ** int(k[0])

    agree(scales, np.array([0.2, 0.003, 42.0]), np.zeros(3), rtol=1e-14)
    with pytest.raises(hy.DeviceError, match="exponent -2 is negative"):
        run(counted, np.array([-2]), np.zeros(1), device="cpu")
