"""Where a matrix's entries lie, in the form that the library takes: compressed, and with no entry twice."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[Any]

ARRAYS = "indptr", "indices", "order", "groups"
NARROW_LIMIT = 2**31 - 2**20
"""The largest size that gets 32-bit indices. The margin is for kernels that round a size up to whole blocks."""


@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    shape: tuple[int, int]
    indptr: Indices
    indices: Indices
    by_columns: bool = False
    order: Indices | None = None
    """The place of each entry's value in the flattened data, unless they are in order there. Only by rows."""
    groups: Indices | None = None
    """With duplicates: entry `k` is the sum of the values at `order[groups[k]:groups[k + 1]]`."""

    def __repr__(self) -> str:
        return f"Structure(shape={self.shape}, entries={len(self.indices)}, by_columns={self.by_columns})"

    @property
    def arrays(self) -> dict[str, Indices]:
        """Those that it has, by name."""
        return {name: array for name in ARRAYS if (array := getattr(self, name)) is not None}

    @functools.cached_property
    def longest(self) -> int:
        """The entries in the longest row, or column if it is stored by columns."""
        return int(np.diff(self.indptr).max(initial=0))

    @property
    def by_rows(self) -> Structure:
        return self._turned if self.by_columns else self

    @functools.cached_property
    def _turned(self) -> Structure:
        return _narrowed(_sorted_by_rows(self))

    @functools.cached_property
    def transposed(self) -> Structure:
        """The transpose, over the same data."""
        if self.order is None:
            return replace(self, shape=self.shape[::-1], by_columns=not self.by_columns)
        rows, columns = np.repeat(np.arange(self.shape[0]), np.diff(self.indptr)), self.indices
        if self.groups is not None:
            rows, columns = (np.repeat(array, np.diff(self.groups)) for array in (rows, columns))
        return scattered(self.shape[::-1], columns, rows, self.order)


def compressed(
    shape: tuple[int, int], indptr: Indices, indices: Indices, *, by_columns: bool, order: Indices | None = None
) -> Structure:
    """From arrays that are valid, and that nobody will change. They may be unsorted, and hold duplicates."""
    given = _narrowed(Structure(shape, indptr, indices, by_columns, order))
    if order is None and not neighbours(given.indptr, given.indices, np.less_equal).any():
        return given
    tidy = _sorted_by_rows(given)
    repeated = np.flatnonzero(neighbours(tidy.indptr, tidy.indices, np.equal)) + 1
    if not repeated.size:
        return given if order is None else _narrowed(tidy)  # the library takes a row's entries in any order
    groups = np.delete(np.arange(len(indices) + 1), repeated)
    indptr = tidy.indptr - np.searchsorted(repeated, tidy.indptr)
    return _narrowed(replace(tidy, indptr=indptr, indices=tidy.indices[groups[:-1]], groups=groups))


def scattered(shape: tuple[int, int], rows: Indices, columns: Indices, order: Indices | None = None) -> Structure:
    """From valid coordinates, in any order."""
    by_columns = not _ascends(rows) and _ascends(columns)
    major, minor = (columns, rows) if by_columns else (rows, columns)
    if not _ascends(major):
        moves = np.argsort(major, kind="stable")
        minor, order = minor[moves], moves if order is None else order[moves]
    indptr = np.concatenate([[0], np.bincount(major.astype(np.intp, copy=False), minlength=shape[by_columns]).cumsum()])
    return compressed(shape, indptr, minor, by_columns=by_columns, order=order)


def neighbours(indptr: Indices, indices: Indices, compare: np.ufunc) -> NDArray[np.bool_]:
    """For each index, whether the next is in the same row and compares so with it."""
    holds = compare(indices[1:], indices[:-1])
    holds[indptr[(indptr > 0) & (indptr < len(indices))] - 1] = False
    return holds


def _ascends(values: Indices) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _sorted_by_rows(structure: Structure) -> Structure:
    """SciPy moves each entry's place in the data as if it were the value. Neither step sums duplicates."""
    from scipy import sparse

    count = len(structure.indices)
    places = np.arange(count, dtype=structure.indices.dtype) if structure.order is None else structure.order
    kind = sparse.csc_array if structure.by_columns else sparse.csr_array
    matrix = kind((places, structure.indices, structure.indptr), shape=structure.shape, copy=True).tocsr()
    matrix.sort_indices()
    return Structure(structure.shape, matrix.indptr, matrix.indices, False, matrix.data)


def _narrowed(structure: Structure) -> Structure:
    """The library wants one index type for both arrays, and the narrower one is less to read."""
    order = structure.order
    largest = max(*structure.shape, len(structure.indices), 0 if order is None else int(order.max(initial=0)))
    dtype = np.int32 if largest <= NARROW_LIMIT else np.int64
    narrow: dict[str, Any] = {name: a.astype(dtype, copy=False) for name, a in structure.arrays.items()}
    return replace(structure, **narrow)
