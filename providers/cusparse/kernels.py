"""Products with a matrix that is stored by rows, as loop-style kernels. Each adds a row's terms in a fixed order."""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy
from hybrid.providers.indexing import scalar


def _position(indices: Any, k: int) -> Any:
    """An unsigned index needs no test for a negative one."""
    return int(np.uint32(indices[k])) if indices.itemsize == 4 else int(indices[k])


def _bounds(matrix: Any, row: int) -> tuple[int, int]:
    """The limit changes nothing, but proves that 32 bits are enough."""
    indptr, indices, _ = matrix
    return min(_position(indptr, row), len(indices)), min(_position(indptr, row + 1), len(indices))


def _term(matrix: Any, k: int, dense: Any, column: tuple[int, ...], number: Any) -> Any:
    _, indices, data = matrix
    return number(data[k]) * number(dense[(_position(indices, k), *column)])


def _store(total: Any, index: Any, out: Any, alpha: Any, beta: Any) -> None:
    number = out.dtype.type
    total = total if alpha is None else scalar(alpha, number) * total
    out[index] = total + scalar(beta, number) * out[index] if scalar(beta, number) != 0 else total


def short_rows(matrix: Any, x: Any, out: Any, alpha: Any, beta: Any, steps: tuple[int, ...]) -> None:
    """Every row takes as many steps as the longest, and loads at each, so that no load waits for a branch."""
    (_, indices, data), number = matrix, out.dtype.type
    for i in hy.parallel(len(out)):
        start, stop = _bounds(matrix, i)
        first = min(start, len(indices) - len(steps))
        columns: Any = ()
        for k in steps:
            columns += (_position(indices, first + k),)
        # Scratch keeps the loop at one row a thread. With more, a warp's loads would lie too far apart.
        operands = hy.local(len(steps), out.dtype)
        for k in steps:
            operands[k] = x[columns[k]]
        total = number(0)
        for k in steps:
            total += np.where((start <= first + k) & (first + k < stop), number(data[first + k]) * operands[k], 0)
        _store(total, i, out, alpha, beta)


def rows(matrix: Any, x: Any, out: Any, alpha: Any, beta: Any, team: int) -> None:
    for i in hy.parallel(len(out)):
        start, stop = _bounds(matrix, i)
        total = out.dtype.type(0)
        for member in hy.parallel(team):
            for k in range(start + member, stop, team):
                total += _term(matrix, k, x, (), out.dtype.type)
        _store(total, i, out, alpha, beta)


def elements(matrix: Any, b: Any, out: Any, alpha: Any, beta: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        total = out.dtype.type(0)
        for k in range(*_bounds(matrix, i)):
            total += _term(matrix, k, b, (j,), out.dtype.type)
        _store(total, (i, j), out, alpha, beta)
