"""Helpers for kernels that take arrays of any rank. They keep the user's views, so that neighbours can fuse."""

from __future__ import annotations

from typing import Any

import hybrid as hy
from hybrid.provider import View, overlaps, same_view

Index = tuple[int, ...]


def indices(shape: Index) -> Any:
    """A parallel loop over `shape`. `as_tuple` makes an index of each item."""
    return hy.parallel(*shape) if len(shape) else hy.parallel(1)


def as_tuple(item: Any, shape: Index) -> Any:
    return item if len(shape) > 1 else (item,)[: len(shape)]


def broadcast(array: Any, index: Index) -> Any:
    """The element that NumPy's broadcasting puts at `index`."""
    at: Index = ()
    for k, extent in zip(index[len(index) - array.ndim :], array.shape, strict=True):
        at += (0 if extent == 1 else k,)
    return array[at]


def scalar(value: Any, number: Any) -> Any:
    """The value of what `factor` gave, as a `number`."""
    return number(value[0])


def factor(value: Any) -> Any:
    """A number or a one-element view, as a kernel's argument."""
    return value.reshape(1) if isinstance(value, View) else (value,)


def is_safe(out: View, *inputs: Any, elementwise: View | None = None) -> bool:
    """Whether a kernel may write `out` while it reads these. Only an `elementwise` input may be `out` itself."""
    others = inputs if elementwise is None or same_view(out, elementwise) else (*inputs, elementwise)
    return not any(overlaps(out, view) for view in others if isinstance(view, View))
