"""hy.random, against the known answers of Random123's Philox4x32-10, and between Python and the device."""

import numpy as np
import pytest
from scipy import stats

import hybrid as hy
from tests.support import agree, run

KNOWN = [
    ((0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**64 - 1,) * 3, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    ((0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E), (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
]


def words(given, out):
    for i in hy.parallel(len(out)):
        for k, word in enumerate(hy.random.bits(*given[i])):
            out[i, k] = word


@pytest.mark.parametrize("dtype", [np.uint64, np.int64])
def test_known_answers(dtype):
    given, out = np.array([each for each, _ in KNOWN], np.uint64).view(dtype), np.zeros((3, 4), np.uint32)
    run(words, given, out)
    for row, found, (constants, expected) in zip(given, out, KNOWN):
        assert tuple(found) == hy.random.bits(*row) == hy.random.bits(*constants) == expected


def exact(seed, single, double, whole):
    for i in hy.parallel(len(single)):
        single[i] = hy.random.uniform(seed, i)
        double[i] = hy.random.uniform(seed, np.int16(-i), stream=np.uint8(3), dtype=np.float64)
        whole[i] = hy.random.integer(seed, i << 33, 1, below=np.uint64(i + 1) << i % 58)


@pytest.mark.parametrize("seed", [-1, 2**63 + 5, np.int32(7)])
def test_the_device_gives_pythons_stream_bit_for_bit(seed):
    agree(exact, seed, np.zeros(100, np.float32), np.zeros(100), np.zeros(100, np.int64))


def many(seed, uniform, normal, precise, dice):
    for stream, i in hy.parallel(*uniform.shape):
        uniform[stream, i] = hy.random.uniform(seed, i, stream)
        normal[stream, i] = hy.random.normal(seed + 1, i, stream)
        precise[stream, i] = hy.random.normal(seed + 2, i, stream, dtype=np.float64)
        dice[stream, i] = hy.random.integer(seed + 3, i, stream, below=6)


def test_distributions_and_a_seed_that_is_a_param():
    uniform, normal, precise, dice = arrays = [np.zeros((2, 50_000), dtype) for dtype in ("f4", "f4", "f8", "i1")]
    with hy.ExecutionPlan(hy.TaskGraph("g").task("draw", many, hy.Param("seed", 0), *arrays)) as plan:
        plan.execute()
        other = uniform[0].copy()
        plan.execute(seed=10)
    assert 0 < uniform.min() and uniform.max() < 1 and set(dice.ravel()) == set(range(6))
    tests = stats.kstest(uniform.ravel(), "uniform"), stats.chisquare(np.bincount(dice.ravel()))
    tests += stats.kstest(normal.ravel(), "norm"), stats.kstest(precise.ravel(), "norm")
    assert all(test.pvalue > 1e-3 for test in tests)
    assert np.abs(np.corrcoef([*uniform, other, np.roll(other, 1)]) - np.eye(4)).max() < 0.02
    np.testing.assert_allclose(normal[1, :50], [hy.random.normal(11, i, 1) for i in range(50)], atol=1e-5)
    assert type(hy.random.normal(0, 0)) is type(hy.random.uniform(0, 0)) is np.float32


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda i: hy.random.uniform(0.5, i), "integer"),
        (lambda i: hy.random.uniform(0, i, dtype=np.float16), "float32 or float64"),
        (lambda i: hy.random.integer(0, i, below=2.5), "integer"),
    ],
)
def test_refusals(draw, message):
    def kernel(out):
        for i in hy.parallel(len(out)):
            out[i] = draw(i)

    with pytest.raises(hy.CompileError, match=message):
        run(kernel, np.zeros(4))
    with pytest.raises((TypeError, ValueError)):
        draw(0)
