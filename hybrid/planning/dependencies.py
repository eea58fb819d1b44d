"""Which calls must wait for which, judged by the bytes that they read and write."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hybrid.jit.types import U8
from hybrid.planning.byteset import count_runs
from hybrid.planning.steps import Call, ControlCall, LibraryCall
from hybrid.view import Storage, View, byte_range, identity, overlaps

MOST_PENDING = 64
"""Accesses to one buffer that wait for none of each other. The next waits for them all, which keeps edges linear."""
_HORIZON = 4096
"""How many nodes back `Ancestry` remembers."""

Touch = tuple[View, bool]
"""Some bytes, and whether they are written."""
ONE_AT_A_TIME: Touch = View(Storage(), 0, (1,), None, U8), True
"""The calls that touch this keep their order, whatever their arrays."""


def touches(call: Call, more: Callable[[Call], Iterable[Touch]] = lambda call: ()) -> Iterator[Touch]:
    """A loop or a branch touches all that its bodies may. `more` adds what a call's arguments do not show."""
    yield from ((use.view, use.usage.writes) for use in call.uses if use.usage.reads or use.usage.writes)
    yield from more(call)
    if isinstance(call, LibraryCall) and not call.operation.loop_safe:  # it may talk to the host, or to other ranks
        yield ONE_AT_A_TIME
    for body in call.bodies if isinstance(call, ControlCall) else ():
        for inner in (inner for step in body for inner in step._calls):
            yield from touches(inner, more)


class Ancestry:
    """Nodes, numbered as they are added, and which of the recent ones each waits for, however indirectly."""

    def __init__(self) -> None:
        self._bits: list[int] = []

    def recent(self, node: int) -> tuple[int, int]:
        """A base, and a number whose bit `k` says that node `base + k` precedes this one."""
        return max(node - _HORIZON, 0), self._bits[node]

    def precedes(self, earlier: int, node: int) -> bool:
        """False if that is too long ago to know."""
        base, bits = self.recent(node)
        return earlier >= base and bool(bits >> (earlier - base) & 1)

    def add(self, after: Iterable[int]) -> tuple[int, ...]:
        """Gives those of `after` that the others do not imply."""
        base, bits, needed = max(len(self._bits) - _HORIZON, 0), 0, []
        for node in sorted(set(after), reverse=True):
            if node < base:
                needed.append(node)
            elif not bits >> (node - base) & 1:
                needed.append(node)
                start, theirs = self.recent(node)
                bits |= theirs >> (base - start) | 1 << (node - base)
        self._bits.append(bits)
        return tuple(reversed(needed))


@dataclass(frozen=True, eq=False)
class _Region:
    view: View | None
    """None if it has every byte of its range."""
    low: int
    high: int

    def holds(self, other: _Region) -> bool:
        return self is other or (self.view is None and self.low <= other.low and other.high <= self.high)

    def meets(self, other: _Region) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        if self.holds(other) or other.holds(self) or self.view is other.view:
            return True
        ours, theirs = self.view, other.view
        if ours is None or theirs is None:
            dense, strided = (self, theirs) if ours is None else (other, ours)
            assert strided is not None
            return overlaps(View(strided._storage, dense.low, (dense.high - dense.low,), None, U8), strided)
        return overlaps(ours, theirs)


_Pending = list[tuple[_Region, bool, int]]
"""The accesses that a later one may have to wait for: where, whether it writes, and its node."""


def _buffers(views: dict[Hashable, View]) -> dict[Hashable, tuple[_Region, _Pending]]:
    """Views whose ranges chain together share one list."""
    spaces: dict[Hashable, list[tuple[_Region, Hashable]]] = collections.defaultdict(list)
    for key, view in views.items():
        spaces[view._storage.space].append((_Region(view if count_runs(view) > 1 else None, *byte_range(view)), key))
    found: dict[Hashable, tuple[_Region, _Pending]] = {}
    for regions in spaces.values():
        pending: _Pending = []
        reach = 0
        for region, key in sorted(regions, key=lambda each: each[0].low):
            pending, reach = pending if region.low < reach else [], max(reach, region.high)
            found[key] = region, pending
    return found


_EVERYTHING = _Region(None, -(1 << 64), 1 << 64)


def order(nodes: Iterable[Iterable[Touch]]) -> Sequence[tuple[int, ...]]:
    """For each node, the earlier ones that it must wait for."""
    views: dict[Hashable, View] = {}
    accesses: list[dict[Hashable, bool]] = []
    for touched in nodes:
        accesses.append({})
        for view, writes in touched:
            if view.size:
                views[key := identity(view)] = view
                accesses[-1][key] = writes or accesses[-1].get(key, False)
    buffers, ancestry, found = _buffers(views), Ancestry(), []
    written = {id(buffers[key][1]) for keys in accesses for key, writes in keys.items() if writes}
    for node, keys in enumerate(accesses):
        after, made = set[int](), []
        for key, writes in keys.items():
            region, pending = buffers[key]
            if id(pending) not in written:
                continue
            if len(pending) >= MOST_PENDING:
                region, writes = _EVERYTHING, True
            after.update(k for other, wrote, k in pending if k < node and (writes or wrote) and region.meets(other))
            if writes:
                pending[:] = [each for each in pending if not region.holds(each[0])]
            else:
                made.append((region, pending))
            pending.append((region, writes, node))
        found.append(ancestry.add(after))
        for region, pending in made:  # whatever waits for this read has waited for the reads before it too
            pending[:] = [
                (other, wrote, k)
                for other, wrote, k in pending
                if wrote or not (region.holds(other) and ancestry.precedes(k, node))
            ]
    return found
