"""The names that kernels use, with their meaning in plain Python."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def parallel(*extents: int | range) -> Iterable[Any]:
    """Iterate over independent iterations: indices for one extent, tuples of them for several.

    In plain Python this just counts, last extent fastest. Compiled, the iterations run in any
    order and at the same time.
    """
    if not extents:
        raise TypeError("hy.parallel needs at least one extent")
    ranges = [extent if isinstance(extent, range) else range(extent) for extent in extents]
    return ranges[0] if len(ranges) == 1 else itertools.product(*ranges)


def local(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Uninitialised scratch for one iteration of a parallel loop, shared by the loops nested in it."""
    return np.empty(shape, dtype)
