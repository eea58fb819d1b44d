"""Copies that bring arrays into a form that a library takes, and its results back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import hybrid as hy
from hybrid.provider import Access, Argument, Kernel, Operation, View, overlaps
from hybrid.providers.bindings import DType


def copy(source: Any, target: Any, shape: tuple[int, ...]) -> None:
    """`source`, broadcast to `shape`, in the corner of `target`. The rest of `target` is zero."""
    for index in hy.parallel(*target.shape):
        inside = True
        at: tuple[int, ...] = ()
        for k, extent, available in zip(index, shape, source.shape, strict=True):
            inside = inside and k < extent
            at += (0 if available == 1 else k,)
        target[index] = source[at] if inside else 0


def put(value: Any, target: Any) -> None:
    target[0] = value


class Stage:
    """An operation on its way to the library, with the kernels that it has gained."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.views = {name: argument.array for name, argument in operation.arguments.items()}
        self.options = dict(operation.options)
        self.before: list[Kernel] = []
        self._after: list[Kernel] = []

    def clashes(self, name: str, *others: str) -> bool:
        """Whether the argument shares memory with any of the others that are present."""
        return any(overlaps(self.views[name], self.views[other]) for other in others if other in self.views)

    def copy(
        self,
        name: str,
        why: str,
        shape: Sequence[int] | None = None,
        *,
        padded: Sequence[int] | None = None,
        dtype: DType | None = None,
        by_columns: bool = False,
    ) -> None:
        """Replace an argument with a dense temporary: broadcast to `shape`, then `padded` with zeros."""
        view, access = self.views[name], self.operation.arguments[name].access
        shape = tuple(view.shape if shape is None else shape)
        padded = tuple(shape if padded is None else padded)
        staged: View = hy.temp((*padded[:-2], *padded[:-3:-1]) if by_columns else padded, dtype or view.dtype)
        self.views[name] = staged = transposed(staged) if by_columns else staged
        # Two leading axes, so that the kernel's index is a tuple whatever the rank.
        outer, inner = view[(None,) * (2 + len(shape) - view.ndim)], staged[None, None]
        if access is not Access.WRITE:
            self.before.append(Kernel(f"staging copy of {name} ({why})", copy, (outer, inner, (1, 1, *shape))))
        if access is not Access.READ:
            corner = inner[tuple(map(slice, outer.shape))]
            self._after.append(Kernel(f"staging copy into {name} ({why})", copy, (corner, outer, outer.shape)))

    def factors(self, names: Sequence[str], dtype: DType, output: str) -> None:
        """A library reads all of its scalars from the host or all from the device, and in one type."""
        if not any(name in self.views for name in names):
            return
        for name in names:
            if name in self.options:
                self.views[name] = hy.temp(1, dtype)
                self.before.append(Kernel(f"put {name} on the device", put, (self.options.pop(name), self.views[name])))
            elif (
                self.views[name].dtype != dtype
                or self.views[name].alignment < dtype.itemsize
                or self.clashes(name, output)
            ):
                self.copy(name, "type, alignment or overlap", dtype=dtype)

    def steps(self) -> list[Operation | Kernel]:
        access = {name: argument.access for name, argument in self.operation.arguments.items()}
        arguments = {name: Argument(view, access.get(name, Access.READ)) for name, view in self.views.items()}
        return [*self.before, replace(self.operation, arguments=arguments, options=self.options), *self._after]


def transposed(view: View) -> View:
    """With its last two axes swapped."""
    return view.transpose(*range(view.ndim - 2), -1, -2)


def reshaped(view: View, *shape: int) -> View | None:
    """None where that would take a copy."""
    try:
        return view.reshape(*shape)
    except hy.GraphError:
        return None
