"""Packs buffers into blocks of memory, so that those that last at the same time never overlap."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Span = tuple[int, int]
"""The first moment and the last."""
_MOST_ROUNDS = 24
"""Of one search for a gap. Among thousands of scattered buffers, a full search would make planning quadratic."""


@dataclass(frozen=True, eq=False)
class Block:
    """One allocation."""

    nbytes: int


Place = tuple[Block, int]


@dataclass(frozen=True, eq=False)
class Request:
    nbytes: int
    spans: tuple[Span, ...]
    """In order."""
    steady: bool = False
    """It lasts for a whole turn, so it goes at the bottom, where it splits no gap."""


class _Occupancy:
    """A segment tree over time. A node has the edges of the bytes in use throughout it, and at any moment of it."""

    def __init__(self, moments: int) -> None:
        self._leaves = 1 << (moments - 1).bit_length()
        self._throughout: dict[int, list[int]] = {}
        self._ever: dict[int, list[int]] = {}
        self._latest = 0

    def _nodes(self, request: Request) -> tuple[list[int], set[int]]:
        """Those that tile its spans, and those above them."""
        tiles, above = [], set()
        for first, last in request.spans:
            low, high = first + self._leaves, last + 1 + self._leaves
            while low < high:
                if low & 1:
                    tiles.append(low)
                if high & 1:
                    tiles.append(high - 1)
                low, high = (low + 1) >> 1, high >> 1
        for node in tiles:
            while (node := node >> 1) and node not in above:
                above.add(node)
        return tiles, above

    def take(self, request: Request, at: int | None = None, end: int | None = None) -> int | None:
        """Occupy the lowest gap that is found, or the one `at`, unless it would pass `end`. Gives its offset."""
        tiles, above = self._nodes(request)
        used = list(filter(None, [*map(self._ever.get, tiles), *map(self._throughout.get, above)]))
        for start in (0, self._latest, max((edges[-1] for edges in used), default=0)) if at is None else (at,):
            if (low := _gap(used, start, request.nbytes, _MOST_ROUNDS if at is None else 1)) is not None:
                break
        if low is None or (end is not None and low + request.nbytes > end):
            return None
        self._latest = high = low + request.nbytes
        for table, nodes in ((self._throughout, tiles), (self._ever, (*tiles, *above))):
            for node in nodes:
                edges = table.setdefault(node, [])
                j, k = bisect.bisect_left(edges, low), bisect.bisect_right(edges, high)
                if j != k or not j & 1:
                    edges[j:k] = (low, high)[j & 1 : 2 - (k & 1)]
        return low


def _gap(used: Sequence[list[int]], low: int, nbytes: int, rounds: int) -> int | None:
    for _ in range(rounds):
        before = low
        for edges in used:
            k = bisect.bisect_right(edges, low)
            if k & 1 or (k < len(edges) and edges[k] < low + nbytes):
                low = edges[k | 1]
        if low == before:
            return low
    return None


def _largest_first(request: Request) -> tuple[int, ...]:
    return not request.steady, -request.nbytes, request.spans[0][0]


def _earliest_first(request: Request) -> tuple[int, ...]:
    return not request.steady, request.spans[0][0], -request.spans[-1][1]


def _widest(requests: Iterable[Request]) -> int:
    changes: dict[int, int] = collections.defaultdict(int)
    for request in requests:
        for first, last in request.spans:
            changes[first] += request.nbytes
            changes[last + 1] -= request.nbytes
    return max(itertools.accumulate(changes[moment] for moment in sorted(changes)), default=0)


class Packing:
    """What lies where, and when. It starts with `blocks` empty."""

    def __init__(self, moments: int, blocks: Iterable[Block]) -> None:
        self._moments = moments
        self.blocks = {block: _Occupancy(moments) for block in blocks}

    def claim(self, request: Request, place: Place) -> bool:
        """Take that very place, if it is free."""
        block, offset = place
        return self.blocks[block].take(request, offset, block.nbytes) is not None

    def pack(self, requests: Iterable[Request]) -> tuple[Block, dict[Request, Place]]:
        """Fill the gaps of the blocks that there are, and add one for the rest."""
        places, rest = {}, []
        for request in sorted(requests, key=_largest_first):
            if place := next(self._gaps(request), None):
                places[request] = place
            else:
                rest.append(request)
        attempts, least = [], _widest(rest)
        # Taking the two ends in turn wastes nothing on a chain, whatever its sizes. Other graphs do better by size.
        ways = (_earliest_first, least), (_largest_first, None), (_earliest_first, None)
        for order, ceiling in ways if len(rest) <= 1000 else ways[:2]:
            occupancy, offsets = _Occupancy(self._moments), {}
            for each in sorted(rest, key=order):
                top = occupancy.take(each, ceiling - each.nbytes) if ceiling and not each.steady else None
                offsets[each] = top if top is not None else occupancy.take(each) or 0
            attempts.append((max((at + each.nbytes for each, at in offsets.items()), default=0), occupancy, offsets))
            if attempts[-1][0] <= least * 1.01:
                break
        nbytes, occupancy, offsets = min(attempts, key=lambda attempt: attempt[0])
        block = Block(nbytes)
        self.blocks[block] = occupancy
        return block, places | {request: (block, offset) for request, offset in offsets.items()}

    def _gaps(self, request: Request) -> Iterator[Place]:
        for block, occupancy in self.blocks.items():
            if request.nbytes <= block.nbytes and (offset := occupancy.take(request, end=block.nbytes)) is not None:
                yield block, offset
