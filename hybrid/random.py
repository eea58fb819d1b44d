"""Counter-based random numbers, for kernels and for plain Python.

A number is a pure function of `(seed, index, stream)`, so it has no state to share, and does not depend on the device
or on the order of the iterations. Each of the three is an integer, of which the low 64 bits count.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

__all__ = ["bits", "integer", "normal", "uniform"]

_LOW = 0xFFFFFFFF
_DIGITS = {"float32": 24, "float64": 53}
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = tuple((turn * 0x9E3779B9 & _LOW, turn * 0xBB67AE85 & _LOW) for turn in range(10))


def _halves(value: Any) -> tuple[np.uint32, np.uint32]:
    whole = int(value | 0)  # which refuses a float
    return np.uint32(whole & _LOW), np.uint32(whole >> 32 & _LOW)


def _split(value: np.uint64) -> tuple[np.uint32, np.uint32]:
    return np.uint32(value & _LOW), np.uint32(value >> 32)


def bits(seed: Any, index: Any, stream: Any = 0) -> tuple[np.uint32, np.uint32, np.uint32, np.uint32]:
    """Four uint32, by Philox4x32-10. The key is `seed`, and the counter is `index` and then `stream`."""
    key, (a, b), (c, d) = _halves(seed), _halves(index), _halves(stream)
    for step in _KEY_STEPS:
        first, second = _split(np.uint64(key[0]) + step[0])[0], _split(np.uint64(key[1]) + step[1])[0]
        left, right = _split(np.uint64(a) * _MULTIPLIERS[0]), _split(np.uint64(c) * _MULTIPLIERS[1])
        a, b, c, d = right[1] ^ b ^ first, right[0], left[1] ^ d ^ second, left[0]
    return a, b, c, d


def _joined(high: np.uint32, low: np.uint32) -> np.uint64:
    return np.uint64(high) << 32 | np.uint64(low)


def _fraction(high: np.uint32, low: np.uint32, dtype: DTypeLike) -> Any:
    """An odd multiple of half the dtype's epsilon. Every step is exact."""
    if np.dtype(dtype).name not in _DIGITS:
        raise TypeError("dtype must be float32 or float64")
    number: Any = np.dtype(dtype).type
    digits = _DIGITS[np.dtype(dtype).name]
    whole = high >> 32 - digits if digits <= 32 else _joined(high, low) >> 64 - digits
    return number(whole | 1) * 2.0**-digits


def uniform(seed: Any, index: Any, stream: Any = 0, *, dtype: DTypeLike = np.float32) -> Any:
    """A float32 or float64 between 0 and 1, and never either, so that its logarithm is finite."""
    a, b, _, _ = bits(seed, index, stream)
    return _fraction(a, b, dtype)


def normal(seed: Any, index: Any, stream: Any = 0, *, dtype: DTypeLike = np.float32) -> Any:
    """A float32 or float64 of mean 0 and variance 1. Its last bits vary with the device's `log` and `cos`."""
    a, b, c, d = bits(seed, index, stream)
    return np.sqrt(-2 * np.log(_fraction(a, b, dtype))) * np.cos(2 * np.pi * _fraction(c, d, dtype))


def integer(seed: Any, index: Any, stream: Any = 0, *, below: Any) -> int:
    """A Python integer from 0 to `below - 1`: the remainder of 63 random bits."""
    assert below > 0, "below must be positive"
    a, b, _, _ = bits(seed, index, stream)
    return int((_joined(a, b) >> 1) % np.uint64(below | 0))
