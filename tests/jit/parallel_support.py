"""What the tests of parallel loops share. Without a GPU, each runs on the CPU device and on the emulator."""

import copy
import os

import ml_dtypes
import numpy as np
import pytest

from tests import emulator
from tests.support import assert_same, run

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NARROW = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]

_NEEDS_GCC = pytest.mark.skipif(not emulator.available(), reason="the CUDA emulator needs g++ 11 or later")
_DEVICES = [os.environ["HYBRID_DEVICE"]]
if _DEVICES == ["cpu"]:
    _DEVICES.append(pytest.param(emulator.Emulator(), id="emulator", marks=_NEEDS_GCC))
everywhere = pytest.mark.parametrize("where", _DEVICES)
with_and_without_optimizing = pytest.mark.parametrize("optimize", [True, False], ids=["optimized", "plain"])


def whole(shape, dtype=np.int32, low=-9, high=10, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *np.atleast_1d(shape)]).integers(low, high, shape).astype(dtype)


def _each(function, cases):
    for case in cases:
        function(*case)


def run_each(where, function, cases, **options):
    """Call `function` on each tuple of arguments, all in one kernel, as starting a compiler is what takes time."""
    run(_each, function, tuple(cases), device=where, **options)


def agree_on_each(where, function, cases, *, rtol=0, atol=0, times=2, **options):
    """As `agree`. The second execution shows state that was not reset."""
    cases = list(cases)
    expected = copy.deepcopy(cases)
    with np.errstate(all="ignore"):
        for _ in range(times):
            _each(function, expected)
    run_each(where, function, cases, times=times, **options)
    for number, (case, wanted) in enumerate(zip(cases, expected)):
        for position, (actual, array) in enumerate(zip(case, wanted)):
            if isinstance(actual, np.ndarray):
                try:
                    assert_same(actual, array, rtol, atol)
                except AssertionError as error:
                    error.add_note(f"in case {number}, argument {position}: {actual.dtype} {actual.shape}")
                    raise
