"""Lays out a plan's buffers."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hybrid.jit.types import round_up
from hybrid.options import Options
from hybrid.planning.lifetimes import Life, Timeline, Turn, successions
from hybrid.planning.packing import Block, Packing, Place, Request
from hybrid.planning.placement import Inlet, Mirror
from hybrid.planning.steps import Call, walk
from hybrid.planning.transfers import Traffic
from hybrid.view import Scratch, Storage

ALIGNMENT = 256
MOST_WORKSPACES = 16
"""For library calls that may run side by side. cuBLAS alone wants 32 MiB for each, so further calls take turns."""

Owner = Storage | Call
"""A library call stands for its workspace."""


@dataclass(frozen=True)
class Arena:
    """One build's own allocation. Mirrors last between executions, and come first. Then comes `block`, its scratch."""

    offsets: dict[Storage, int]
    labels: dict[Storage, str]
    mirror_bytes: int
    block: Block
    places: dict[Owner, Place]
    """Of all scratch and workspace, some of which may be in the first build's blocks."""
    sizes: dict[Owner, int]
    staging: frozenset[Storage]
    """The temporaries that the user did not make, and that stay within a step."""
    timeline: Timeline
    packing: Packing

    @property
    def nbytes(self) -> int:
        return self.mirror_bytes + self.block.nbytes

    @property
    def saved_bytes(self) -> int:
        """What the scratch and the workspace would take beyond their blocks, if each had memory of its own."""
        return sum(self.sizes.values()) - sum(block.nbytes for block in self.packing.blocks)


def size(storage: Storage) -> int:
    return round_up(storage.nbytes, ALIGNMENT)


def lasts(storage: Storage) -> bool:
    return isinstance(storage, Mirror) and not isinstance(storage, Inlet)


def lay_out(
    graphs: Sequence[Sequence[Turn]],
    traffic: Sequence[Sequence[Traffic]],
    declared: Container[Storage],
    options: Options,
    first: Arena | None = None,
    known: Container[Storage] = (),
) -> Arena:
    """A place for each buffer, but for the mirrors that are `known`. The `declared` temporaries are the user's.

    Builds take turns, so a later one uses the blocks of the `first`, and leaves there what it can.
    """
    timeline, labels = Timeline(declared, concurrent=options.side_by_side), dict[Storage, str]()
    for turns, moves in zip(graphs, traffic, strict=True):
        found = _labels(turns)
        found |= {each.mirror: each.label for each in moves if each.mirror not in found}
        timeline.add(turns, [storage for storage in found if isinstance(storage, Inlet)])
        labels.update((storage, label) for storage, label in found.items() if storage not in labels)
    offsets, mirror_bytes = {}, 0
    for storage in labels:
        if lasts(storage) and storage not in known:
            offsets[storage], mirror_bytes = mirror_bytes, mirror_bytes + size(storage)

    scratch = [storage for storage in labels if not lasts(storage)]
    sizes: dict[Owner, int] = {storage: size(storage) for storage in scratch}
    staging = frozenset(storage for storage in timeline.inner if storage not in declared)
    apart = {each for each in scratch if isinstance(each, Inlet) or not (options.optimize or each in staging)}
    requests = {_request(group, sizes, timeline, apart): group for group in _groups(sizes, timeline, apart)}
    packing = Packing(timeline.moments, first.packing.blocks if first else ())
    places = _inherit(requests, first, packing, sizes, timeline) if first else {}
    block, packed = packing.pack(request for request, group in requests.items() if group[0] not in places)
    places |= {owner: place for request, place in packed.items() for owner in requests[request]}
    offsets |= {storage: mirror_bytes + places[storage][1] for storage in scratch if places[storage][0] is block}
    labels = {storage: labels[storage] for storage in offsets}
    return Arena(offsets, labels, mirror_bytes, block, places, sizes, staging, timeline, packing)


def add_workspaces(arena: Arena, wanted: Mapping[Call, int]) -> tuple[Arena, Block]:
    """Each goes where nothing lasts during its call. The block is for those that find no such gap."""
    sizes: dict[Owner, int] = {call: round_up(nbytes, ALIGNMENT) for call, nbytes in wanted.items() if nbytes}
    groups = _groups(sizes, arena.timeline)
    if arena.timeline.ancestry:
        groups = _merged(groups, sizes, arena.timeline)
    requests = {_request(group, sizes, arena.timeline): group for group in groups}
    block, packed = arena.packing.pack(requests)
    places = {owner: place for request, place in packed.items() for owner in requests[request]}
    return replace(arena, places=arena.places | places, sizes=arena.sizes | sizes), block


def unmoved(call: Call, arena: Arena, first: Arena) -> bool:
    """Whether all the scratch and the workspace of a call of the first build are where they were."""
    return all(arena.places.get(owner) == first.places.get(owner) for owner in (call, *_storages(call)))


def _storages(call: Call) -> Iterator[Storage]:
    return (use.view._storage for use in call.uses)


def _labels(turns: Sequence[Turn]) -> dict[Storage, str]:
    found: dict[Storage, str] = {}
    for step in walk(step for turn in turns for step in turn.steps):
        for use in (use for call in step._calls for use in call.uses):
            if isinstance(storage := use.view._storage, (Scratch, Mirror)) and storage not in found:
                found[storage] = step._label(use)
    return found


def _groups(sizes: Mapping[Owner, int], timeline: Timeline, apart: Container[Owner] = ()) -> list[list[Owner]]:
    """Those that get one place. Where calls overlap, a buffer can follow only one for whose calls it waits."""
    alone: list[list[Owner]] = []
    others: list[Life] = []
    for owner in sizes:
        if timeline.ancestry and len(lives := timeline.lives[owner]) == 1 and owner not in apart:
            others += lives
        else:
            alone.append([owner])
    return alone + (successions(others, sizes, timeline.ancestry) if timeline.ancestry else [])


def _merged(groups: list[list[Owner]], sizes: Mapping[Owner, int], timeline: Timeline) -> list[list[Owner]]:
    """At most `MOST_WORKSPACES` for each turn."""
    lanes: dict[object, list[Owner]] = collections.defaultdict(list)
    counts: collections.Counter[object] = collections.Counter()
    for group in sorted(groups, key=lambda group: -max(sizes[owner] for owner in group)):
        turns = timeline.lives[group[0]][0].turns
        lanes[turns, counts[turns] % MOST_WORKSPACES] += group
        counts[turns] += 1
    return list(lanes.values())


def _request(
    group: Sequence[Owner], sizes: Mapping[Owner, int], timeline: Timeline, apart: Container[Owner] = ()
) -> Request:
    steady = timeline.ancestry is not None or group[0] in apart
    spans = {life.turns if steady else life.span for owner in group for life in timeline.lives[owner]}
    return Request(max(sizes[owner] for owner in group), tuple(sorted(spans)), steady)


def _inherit(
    requests: Mapping[Request, list[Owner]], first: Arena, packing: Packing, sizes: dict[Owner, int], timeline: Timeline
) -> dict[Owner, Place]:
    """The places that are still safe with this build's lifetimes. Adds the sizes of the workspaces among them."""
    places: dict[Owner, Place] = {}

    def claim(request: Request, group: Sequence[Owner]) -> None:
        place = next((first.places[owner] for owner in group if owner in first.places), None)
        if place and packing.claim(request, place):
            places.update(dict.fromkeys(group, place))
        assert not (place and isinstance(group[0], Inlet)) or group[0] in places, "all builds copy to one address"

    for request, group in sorted(requests.items(), key=lambda item: not isinstance(item[1][0], Inlet)):
        claim(request, group)
    lanes: dict[object, list[Owner]] = collections.defaultdict(list)
    for call, (life, *_) in timeline.lives.items():
        if not isinstance(call, Storage) and call in first.places:
            if all(places.get(storage) == first.places.get(storage) for storage in _storages(call)):
                lanes[(first.places[call], life.turns) if timeline.ancestry else call].append(call)
    for group in lanes.values():
        claim(_request(group, first.sizes, timeline), group)
        sizes.update((call, first.sizes[call]) for call in group if call in places)
    return places
