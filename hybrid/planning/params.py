"""Replaces each Param with views that a step can use, once it is known how the Params' arrays lie."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from hybrid import foreign
from hybrid.errors import GraphError
from hybrid.graph import GraphSnapshot
from hybrid.param import Number, Origin, Param, is_scalar
from hybrid.planning.placement import Inlet
from hybrid.planning.steps import copy_task
from hybrid.task import ControlTask, KernelTask, LibraryTask, RawTask, Task, map_tasks, map_views, walk
from hybrid.view import Storage, View, identity, is_aligned, temp

MOST_BY_VALUE = 3
"""Changing a kernel's argument costs about as much as one more kernel. Past this many, one stores it for the rest."""


@dataclass(eq=False)
class Slot(Storage):
    """Wherever a Param's device array lies in this execution."""

    name: str = ""
    skew: int = 0
    """The offset of the array's first element."""
    alignment: ClassVar[int] = 16


@dataclass(frozen=True)
class Form:
    """How a Param's array lies, without its address."""

    name: str
    """The Param. Of several that are given the very same array, one that is written."""
    strides: tuple[int, ...] | None = None
    """None on the host, from where it is copied."""
    skew: int = 0
    """Its address, modulo `Slot.alignment`."""


Forms = Mapping[str, Form | View]
"""An array that overlaps another has no free address, and so stands there itself."""


def _uses(tasks: Sequence[Task]) -> Iterator[tuple[Task, Param]]:
    return ((task, view) for task in walk(tasks) for view in task.views() if isinstance(view, Param))


def _default(origin: Origin) -> Hashable:
    return (origin.dtype, origin.weak, origin.number) if origin.number else identity(foreign.as_view(origin.default))


def collect(snapshots: Sequence[GraphSnapshot]) -> dict[str, Origin]:
    found: dict[str, Origin] = {}
    for task, param in (use for snapshot in snapshots for use in _uses(snapshot._tasks)):
        first = found.setdefault(param.name, param._storage)
        if first is not param._storage and _default(first) != _default(param._storage):
            raise GraphError(
                f"task {task.name!r}: two Params are named {param.name!r}, with different defaults. "
                "Make the Param once and use it in both places, or give each its own name"
            )
    return found


def _put(value: Any, cell: Any) -> None:
    cell[()] = value


def _derived(whole: View, param: Param) -> View | None:
    """None if this layout has no such view, as a transposed array has no flat one."""
    try:
        view = functools.reduce(lambda view, change: view._derive("", change), param._changes, whole)
    except GraphError:
        return None
    return view if not param._changes or is_aligned(view) or not is_aligned(whole) else None


class Substitution:
    """One plan's Params. It gives equal forms the same storage, so that steps can be shared between layouts."""

    def __init__(self, origins: Mapping[str, Origin]) -> None:
        self.origins = origins
        self.wholes: dict[Form, View] = {}
        self.scratch: dict[str, View] = {}
        """For a scalar that is stored, or the dense copy of an array."""

    def fork(self, forms: Forms, graphs: int, settled: Container[Storage]) -> Substitution:
        """Graphs share their scratch, so a copy that now stands for several Params cannot keep its place among it."""
        counts = collections.Counter(form for form in forms.values() if isinstance(form, Form))
        shared = {form.name for form, count in counts.items() if count > 1 and graphs > 1}
        other = Substitution(self.origins)
        other.wholes = {f: view for f, view in self.wholes.items() if f.name not in shared or f.strides is not None}
        other.wholes = {f: v for f, v in other.wholes.items() if f.strides is not None or v._storage in settled}
        other.scratch = {name: view for name, view in self.scratch.items() if name not in shared}
        return other

    def _whole(self, form: Form | View) -> View:
        if isinstance(form, View):
            return form
        if form not in self.wholes:
            origin = self.origins[form.name]
            inlet = Inlet(origin.nbytes, name=form.name)
            storage = inlet if form.strides is None else Slot(name=form.name, skew=form.skew)
            self.wholes[form] = View(storage, form.skew, origin.shape, form.strides, origin.dtype)
        return self.wholes[form]

    def _scratch(self, name: str) -> View:
        origin = self.origins[name]
        return self.scratch.setdefault(name, temp(origin.shape, origin.dtype))

    def apply(self, snapshot: GraphSnapshot, forms: Forms, written: Collection[str]) -> GraphSnapshot:
        """The graph with no Param. Those in `written` are copied back, if they had to be copied."""
        uses = list(_uses(snapshot._tasks))
        if not uses:
            return snapshot
        scalars = [(task, param.name) for task, param in uses if param.name not in forms]
        readers = collections.Counter(name for task, name in scalars if not isinstance(task, RawTask))
        tested = {name for task, name in scalars if isinstance(task, ControlTask)}
        stored = dict.fromkeys(name for name, count in readers.items() if count > MOST_BY_VALUE or name in tested)
        dense: dict[Hashable, str] = {}
        for _, param in uses:
            if (form := forms.get(param.name)) is not None and _derived(self._whole(form), param) is None:
                if isinstance(form, View):
                    raise GraphError(
                        f"the array given for the Param {param.name!r} overlaps another that is written, and its "
                        "layout does not have the views that the graph takes. Pass a contiguous array"
                    )
                dense[form] = form.name

        def change(task: Task) -> Task:
            def resolved(view: View) -> View:
                if not isinstance(view, Param):
                    return view
                origin = self.origins[view.name]
                if origin.number is None:
                    form = forms[view.name]
                    whole = self._scratch(dense[form]) if form in dense else self._whole(form)
                else:
                    in_memory = view.name in stored and not isinstance(task, RawTask)
                    storage = self._scratch(view.name)._storage if in_memory else origin
                    if is_scalar(view) and not isinstance(task, LibraryTask):
                        return Number(storage, origin.dtype, origin.weak)
                    whole = View(storage, 0, (), None, origin.dtype, writeable=False)
                derived = _derived(whole, view)
                assert derived is not None
                return derived

            return map_views(task, resolved)

        before: list[Task] = []
        after: list[Task] = []
        for name in stored:
            origin = self.origins[name]
            args = Number(origin, origin.dtype, weak=False), self._scratch(name)
            before.append(KernelTask(f"store Param {name}", _put, args, implicit=True))
        for name in dense.values():
            ends = self._whole(forms[name]), self._scratch(name)
            before.append(copy_task(f"copy Param {name}", *ends))
            if any(forms[other] == forms[name] for other in written):
                after.append(copy_task(f"copy Param {name} back", *ends[::-1]))
        return replace(snapshot, _tasks=(*before, *map_tasks(snapshot._tasks, change), *after))
