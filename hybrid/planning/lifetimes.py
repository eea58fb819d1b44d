"""Numbers a plan's calls as moments, and finds the moments for which each buffer must last."""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hybrid.planning import dependencies
from hybrid.planning.byteset import ByteSet, Growing, count_runs
from hybrid.planning.dependencies import Ancestry
from hybrid.planning.packing import Span
from hybrid.planning.placement import Inlet
from hybrid.planning.steps import Call, ControlCall, LibraryCall, Step, Use
from hybrid.view import Scratch, Storage, byte_range

_MOST_RUNS = 4096
"""A write to more runs of bytes than this is not counted on to hide what the last pass of a loop left."""
_MOST_CANDIDATES = 32
_MOST_WASTE = 16
"""A buffer takes over none that is more than so many times its size, which a larger one may soon want."""


@dataclass(frozen=True)
class Turn:
    """Steps that run as one recording, between its uploads and its downloads."""

    steps: tuple[Step, ...]
    buffers: Collection[Storage] | None = None
    """If it is repeated for each chunk of a batch, the storages that hold a chunk's rows."""


@dataclass(frozen=True, eq=False)
class Life:
    """A buffer's, in one graph."""

    owner: Storage | Call
    """A library call stands for its workspace."""
    span: Span
    turns: Span
    """The span, widened to whole turns."""
    users: tuple[int, ...] = ()
    """The moments at which its contents matter, in order. A transfer's buffer has none, and lasts for its turns."""

    def starts(self, ancestry: Ancestry) -> Iterator[int]:
        """Some of its users, one of which comes before each of the others."""
        first, precedes = self.users[0], ancestry.precedes
        yield first
        yield from (b for a, b in itertools.pairwise(self.users) if not (precedes(a, b) or precedes(first, b)))

    def ends(self, ancestry: Ancestry) -> Iterator[int]:
        """Likewise, after."""
        last, precedes = self.users[-1], ancestry.precedes
        yield last
        yield from (a for a, b in itertools.pairwise(self.users) if not (precedes(a, b) or precedes(a, last)))


@dataclass(eq=False)
class _Extent:
    """The moments of a turn, a step, a loop or a branch."""

    first: int
    last: int = 0


@dataclass(eq=False)
class _Body:
    extent: _Extent
    loops: bool = False
    written: dict[Storage, Growing] = field(default_factory=lambda: collections.defaultdict(Growing))
    """What this pass is certain to have written so far."""


@dataclass(frozen=True)
class _Site:
    """Where a use stands."""

    turn: _Extent
    bodies: tuple[_Body, ...]
    step: _Extent
    moment: int


class Timeline:
    """With `concurrent`, its `ancestry` says which moments are certain to come before which."""

    def __init__(self, declared: Container[Storage], *, concurrent: bool) -> None:
        self.ancestry = Ancestry() if concurrent else None
        self.moments = 0
        self.lives: dict[Storage | Call, list[Life]] = collections.defaultdict(list)
        self.births: dict[Call, list[Use]] = collections.defaultdict(list)
        """The user's temporaries whose memory becomes theirs just before each call."""
        self.inner: set[Storage] = set()
        """Temporaries that only pass values within a step. The others last for whole steps, which `verify` compares."""
        self._declared = declared
        self._calls: dict[int, Call] = {}
        self._uses: dict[Storage, list[tuple[_Site, Use]]] = collections.defaultdict(list)
        self._inherited: set[Storage] = set()
        """Those that a pass of a loop may read before it writes them."""

    def add(self, turns: Sequence[Turn], inlets: Iterable[Inlet]) -> None:
        """One graph, with the buffers of its Params and chunks that are copied from or to the host."""
        start, chunks = self.moments, {}
        for turn in turns:
            extent = _Extent(self._moment([self.moments - 1] if self.moments else []))
            bodies = () if turn.buffers is None else (_Body(extent),)
            workspaces: list[tuple[Call, int]] = []
            extent.last = self._steps(turn.steps, extent, bodies, workspaces)
            whole = extent.first, extent.last
            chunks.update(dict.fromkeys(turn.buffers or (), whole))
            for call, moment in workspaces:
                self.lives[call].append(Life(call, (moment, moment), whole, (moment,)))
        for inlet in inlets:
            span = chunks.get(inlet, (start, self.moments - 1))
            self.lives[inlet].append(Life(inlet, span, span))
        for storage, uses in self._uses.items():
            self.lives[storage].append(self._life(storage, uses))
        self._uses.clear()
        self._inherited.clear()

    def _moment(self, after: Iterable[int]) -> int:
        if self.ancestry:
            self.ancestry.add(after)
        self.moments += 1
        return self.moments - 1

    def _steps(
        self, steps: Sequence[Step], turn: _Extent, bodies: tuple[_Body, ...], workspaces: list[tuple[Call, int]]
    ) -> int:
        """They follow the latest moment. Gives one that follows them all."""
        before, ends = self.moments - 1, list[int]()
        calls = (call for step in steps for call in step._calls)
        waits = iter(dependencies.order(map(dependencies.touches, calls)) if self.ancestry else ())
        for step in steps:
            extent = _Extent(self.moments)
            for call in step._calls:
                moment = self._moment([before, *(ends[k] for k in next(waits, ()))])
                self._calls[moment], site = call, _Site(turn, bodies, extent, moment)
                if isinstance(call, ControlCall):
                    self._note([use for use in call.uses if not use.usage.writes], site)
                    whole = _Extent(moment)
                    for body in call.bodies:
                        whole.last = self._steps(body, turn, (*bodies, _Body(whole, call.task.loops)), workspaces)
                    site = _Site(turn, bodies, extent, whole.last)
                elif isinstance(call, LibraryCall):
                    workspaces.append((call, moment))
                self._note(call.uses, site)
                ends.append(site.moment)
            extent.last = self.moments - 1
        return self._moment([before, *ends])

    def _note(self, uses: Iterable[Use], site: _Site) -> None:
        temps = [(use.view._storage, use) for use in uses if isinstance(use.view._storage, Scratch)]
        for storage, use in temps:
            self._uses[storage].append((site, use))
        if not any(body.loops for body in site.bodies):
            return
        for storage, use in temps:
            if use.usage.inherits and storage not in self._inherited:
                few = count_runs(use.view) <= _MOST_RUNS
                unwritten = ByteSet.of(use.view) if few else ByteSet.between(*byte_range(use.view))
                for body in site.bodies:
                    unwritten = body.written[storage].lacks(unwritten) if storage in body.written else unwritten
                if unwritten:
                    self._inherited.add(storage)
        for storage, use in temps:
            if use.usage.overwrites and storage not in self._inherited and count_runs(use.view) <= _MOST_RUNS:
                site.bodies[-1].written[storage].add(ByteSet.of(use.view))

    def _life(self, storage: Storage, uses: Sequence[tuple[_Site, Use]]) -> Life:
        (first, opening), (last, closing) = uses[0], uses[-1]
        depth = sum(a is b for a, b in zip(first.bodies, last.bodies, strict=False))
        staging = first.step is last.step and storage not in self._declared
        loops = [body.extent for body in first.bodies[:depth] if body.loops]
        users = {site.moment for site, _ in uses}
        if loops and storage in self._inherited and not staging:
            span = loops[0].first, loops[0].last
            users.update(span)
        elif (
            first.step is last.step
            and len(users) > 1
            and (staging or not (opening.usage.reads or closing.usage.writes))
        ):
            span = first.moment, last.moment
            self.inner.add(storage)
        else:
            # A body may run many times or not at all, so what is used both in it and outside lasts for all of it.
            entered, left = ([body.extent for body in site.bodies[depth : depth + 1]] for site in (first, last))
            users.update([each.first for each in entered], [each.last for each in left])
            span = [*entered, first.step][0].first, [*left, last.step][0].last
        if storage in self._declared:
            self.births[self._calls.get(span[0]) or self._calls[span[0] + 1]].append(opening)
        return Life(storage, span, (first.turn.first, last.turn.last), tuple(sorted(users)))


def successions(
    lives: Iterable[Life], sizes: Mapping[Storage | Call, int], ancestry: Ancestry
) -> list[list[Storage | Call]]:
    """Groups within a turn, in which each buffer's calls wait for all those of the one before in any case."""
    groups: list[_Succession] = []
    busy: list[tuple[int, int]] = []
    idle: dict[int, list[_Succession]] = collections.defaultdict(list)
    endings = 0  # a bit for each moment that has some in `idle`
    for life in sorted(lives, key=lambda life: (life.span[0], -sizes[life.owner])):
        while busy and busy[0][0] < life.span[0]:
            group = groups[heapq.heappop(busy)[1]]
            idle[group.last.users[-1]].append(group)
            endings |= 1 << group.last.users[-1]
        nbytes, (base, bits) = sizes[life.owner], ancestry.recent(life.users[0])
        near = (group for moment in _highest_bits(endings >> base & bits) for group in reversed(idle[base + moment]))
        starts = list(life.starts(ancestry))
        fitting = (
            group
            for group in itertools.islice(near, _MOST_CANDIDATES)
            if group.last.turns == life.turns and group.nbytes <= _MOST_WASTE * nbytes
            if all(ancestry.precedes(end, start) for end in group.ends for start in starts)
        )
        if chosen := min(fitting, key=lambda group: (group.nbytes < nbytes, abs(group.nbytes - nbytes)), default=None):
            (waiting := idle[chosen.last.users[-1]]).remove(chosen)
            endings ^= (not waiting) << chosen.last.users[-1]
        else:
            groups.append(chosen := _Succession(len(groups), life))
        chosen.last, chosen.ends, chosen.nbytes = life, list(life.ends(ancestry)), max(chosen.nbytes, nbytes)
        chosen.owners.append(life.owner)
        heapq.heappush(busy, (life.span[1], chosen.number))
    return [group.owners for group in groups]


@dataclass(eq=False)
class _Succession:
    number: int
    last: Life
    nbytes: int = 0
    ends: list[int] = field(default_factory=list)
    owners: list[Storage | Call] = field(default_factory=list)


def _highest_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (bit := bits.bit_length() - 1)
        bits ^= 1 << bit
