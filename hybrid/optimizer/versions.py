"""Gives each value of a reused array a temporary of its own, but the last.

A layer that reads `x` and later overwrites it can then be one kernel, and only real dependencies are left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from hybrid.optimizer.regions import Regions
from hybrid.planning.steps import Call, KernelCall, LibraryCall, Step, Use, walk
from hybrid.provider import Operation
from hybrid.view import Scratch, Storage, View, byte_range, identity, overlaps

MOST_BYTES = 4 << 20
"""Of an array that is no temporary. Its earlier values take memory that the plan would not otherwise need."""
_MOST_RETREATS = 2


class Versions:
    """One graph's. A version of an array that is no temporary is kept only if fusion gains by it."""

    def __init__(self, *, frugal: bool) -> None:
        """With `frugal`, such a version must take no memory at all."""
        self._frugal = frugal
        self._made: dict[Storage, tuple[Hashable, View]] = {}
        self._unwanted: set[Hashable] = set()
        self._retreats = 0

    def separate(self, steps: Sequence[Step]) -> list[Step]:
        """For one straight run of steps."""
        used = [
            [u for each in walk([step]) for call in each._calls for u in call.uses if u.view.size] for step in steps
        ]
        regions = Regions(use.view for uses in used for use in uses)
        moves: dict[int, list[tuple[View, Scratch]]] = defaultdict(list)
        current: dict[Hashable, tuple[View, list[int]]] = {}
        for k, (step, uses) in enumerate(zip(steps, used, strict=True)):
            groups: dict[Hashable, list[Use]] = defaultdict(list)
            for use in uses:
                groups[regions.of(use.view)].append(use)
            movable = all(isinstance(call, (KernelCall, LibraryCall)) for call in step._calls) and not step._implicit
            for region, group in groups.items():
                old, new = current.pop(region, None), _overwritten(group) if movable else None
                if old and new is not None and _holds(new, old[0]) and len(old[1]) > 1:
                    if storage := self._version(steps[old[1][0]], old[0]):
                        for user in old[1]:
                            moves[user].append((old[0], storage))
                value = (new, []) if new is not None else old
                if value and movable and all(_holds(value[0], use.view) for use in group):
                    value[1].append(k)
                    current[region] = value
        return [_moved(step, moves[k]) if k in moves else step for k, step in enumerate(steps)]

    def _version(self, writer: Step, view: View) -> Scratch | None:
        storage, key = Scratch(view.nbytes), (writer._calls[0], identity(view))
        if not isinstance(view._storage, Scratch):
            if key in self._unwanted or self._retreats > _MOST_RETREATS:
                return None
            self._made[storage] = key, view
        return storage

    def retreat(self, fused: Iterable[Step]) -> bool:
        """Whether to start again, without the versions that are still stored, and that let no call read and write."""
        stored, needed = set(), set()
        for call in (call for step in walk(fused) for call in step._calls):
            versions = {use.view._storage for use in call.uses} & self._made.keys()
            stored |= versions
            for version in () if self._frugal else versions:
                others = (self._origin(use.view) for use in call.uses if use.view._storage is not version)
                if any(overlaps(self._made[version][1], other) for other in others):
                    needed.add(version)
        self._unwanted.update(self._made[version][0] for version in stored - needed)
        self._made.clear()
        self._retreats += 1
        return stored != needed

    def _origin(self, view: View) -> View:
        return self._made[view._storage][1] if view._storage in self._made else view


def _overwritten(uses: Sequence[Use]) -> View | None:
    """A run of bytes that gets a new value, which does not depend on the old."""
    for use in uses if not any(use.usage.inherits for use in uses) else ():
        view, (low, high) = use.view, byte_range(use.view)
        small = view.nbytes <= MOST_BYTES or isinstance(view._storage, Scratch)
        if use.usage.overwrites and high - low == view.nbytes and low % 16 == 0 and small:
            return view
    return None


def _holds(outer: View, inner: View) -> bool:
    (low, high), (start, end) = byte_range(outer), byte_range(inner)
    return outer._storage.space == inner._storage.space and low <= start < end <= high


def _moved(step: Step, moves: Sequence[tuple[View, Scratch]]) -> Step:
    def move(view: View) -> View:
        for whole, storage in moves:
            if _holds(whole, view):
                offset = view._offset - byte_range(whole)[0]
                return View(storage, offset, view.shape, view.strides, view.dtype, view.writeable)
        return view

    return replace(
        step,
        _calls=tuple(_moved_call(call, move) for call in step._calls),
        _arguments=tuple((name, move(view)) for name, view in step._arguments),
        _operation=step._operation and _moved_operation(step._operation, move),
    )


def _moved_call(call: Call, move: Callable[[View], View]) -> Call:
    uses = tuple(replace(use, view=move(use.view)) for use in call.uses)
    if isinstance(call, LibraryCall):
        return replace(call, uses=uses, operation=_moved_operation(call.operation, move))
    return replace(call, uses=uses)


def _moved_operation(operation: Operation, move: Callable[[View], View]) -> Operation:
    arguments = {name: replace(each, array=move(each.array)) for name, each in operation.arguments.items()}
    return replace(operation, arguments=arguments)
