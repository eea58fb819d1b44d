"""Exact sets of bytes, however strided."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.view import View, byte_range

_Edges = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ByteSet:
    edges: _Edges
    """Increasing offsets: the start of a run, its end, the start of the next, and so on."""

    @staticmethod
    def between(low: int, high: int) -> ByteSet:
        return ByteSet(np.array([low, high] if low < high else [], np.int64))

    @staticmethod
    def runs(starts: _Edges, ends: _Edges) -> ByteSet:
        """The union of runs in any order, which may touch or overlap."""
        if not starts.size:
            return NOTHING
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        gaps = starts[1:] > ends[:-1]
        return ByteSet(np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], axis=1).ravel())

    @staticmethod
    def of(view: View) -> ByteSet:
        low, high = byte_range(view)
        run, starts = view.dtype.itemsize, np.array([low], np.int64)
        for stride, extent in sorted((abs(s), n) for s, n in zip(view.strides, view.shape, strict=True) if n > 1):
            if stride <= run:
                run += stride * (extent - 1)
            else:
                starts = (np.arange(extent, dtype=np.int64)[:, None] * stride + starts).ravel()
        return ByteSet.between(low, high) if starts.size == 1 or not view.size else ByteSet.runs(starts, starts + run)

    @staticmethod
    def union(sets: Iterable[ByteSet]) -> ByteSet:
        edges = np.concatenate([NOTHING.edges, *(part.edges for part in sets)])
        return ByteSet.runs(edges[::2], edges[1::2])

    def holds(self, offsets: _Edges) -> NDArray[np.bool_]:
        return np.searchsorted(self.edges, offsets, side="right") % 2 == 1

    def _combine(
        self, other: ByteSet, keep: Callable[[NDArray[np.bool_], NDArray[np.bool_]], NDArray[np.bool_]]
    ) -> ByteSet:
        points = np.sort(np.concatenate([self.edges, other.edges]), kind="stable")
        inside = keep(self.holds(points), other.holds(points))
        return ByteSet(points[inside != np.append(False, inside[:-1])])

    def __or__(self, other: ByteSet) -> ByteSet:
        return self._combine(other, np.logical_or) if self and other else self or other

    def __and__(self, other: ByteSet) -> ByteSet:
        return self._combine(other, np.logical_and) if self and other else NOTHING

    def __sub__(self, other: ByteSet) -> ByteSet:
        return self._combine(other, lambda a, b: a & ~b) if self and other else self

    def __bool__(self) -> bool:
        return self.edges.size > 0

    def __len__(self) -> int:
        """The number of runs."""
        return self.edges.size // 2

    @property
    def nbytes(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    @property
    def hull(self) -> ByteSet:
        return ByteSet(self.edges[[0, -1]]) if self else self

    def mask(self) -> NDArray[np.bool_]:
        """One flag for each byte of the hull."""
        return np.repeat(np.arange(self.edges.size - 1) % 2 == 0, np.diff(self.edges))


NOTHING = ByteSet(np.empty(0, np.int64))
