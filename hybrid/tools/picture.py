"""`plan.svg()`: turns a plan's steps and copies into a diagram."""

from __future__ import annotations

import collections
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from hybrid.errors import GraphError
from hybrid.execution import Run
from hybrid.param import Origin
from hybrid.planning.byteset import count_runs
from hybrid.planning.params import Slot
from hybrid.planning.placement import Inlet, Mirror
from hybrid.planning.steps import ControlCall, KernelCall, LibraryCall, RawCall, Step
from hybrid.planning.transfers import Graph, Traffic
from hybrid.task import UNLIMITED
from hybrid.tools.diagram import Card, Chip, Member, Section
from hybrid.tools.drawing import draw
from hybrid.tools.leeway import Argument, arguments
from hybrid.tools.text import counted, duration, visible
from hybrid.tools.timings import ONCE, Profile, Timing
from hybrid.view import Memory, Storage, View, byte_range, describe, format_bytes, identity, overlaps

MOST_INPUTS = MOST_MEMBERS = 6
_DECLARED = "declared copies", "no task of this graph makes them"
_WHOLE = "copies of whole arrays", "once for all the chunks"


@dataclass(frozen=True, eq=False)
class _Write:
    view: View
    chip: Chip
    card: Card


def _covers(outer: View, inner: View) -> bool:
    if outer._storage.space != inner._storage.space:
        return False
    (start, end), (low, high) = byte_range(outer), byte_range(inner)
    return identity(outer) == identity(inner) or (count_runs(outer) == 1 and start <= low and high <= end)


def _chip(name: str, view: View, params: Container[str]) -> Chip:
    storage = view._storage
    array = storage.space, view._offset if isinstance(storage, Memory) else 0
    if isinstance(storage, Origin):
        return Chip(storage.name, f"= {storage.default!s}" * (storage.name in params), "Param")
    if isinstance(storage, (Inlet, Slot)):  # the rows that `batch` streams move as a Param's array does
        kind = "Param" if storage.name in params else "host array" if isinstance(storage, Inlet) else "device array"
        return Chip(storage.name, describe(view), kind, array=array)
    kind = (
        "host array" if isinstance(storage, Mirror) else "device array" if isinstance(storage, Memory) else "temporary"
    )
    return Chip(name, describe(view), kind, array=array)


def _card(step: Step) -> Card:
    if step.tasks[1:]:
        return _fused_card(step)
    calls = step._calls
    main = [call for call in calls if isinstance(call, (LibraryCall, RawCall, ControlCall))] or calls[:1]
    kinds = {LibraryCall: "library call", RawCall: "CUDA kernel", ControlCall: "loop or branch"}
    kind = "library call" if step._arguments else kinds.get(type(main[0]), "Python kernel") if main else "Python kernel"
    subtitle = ", ".join(dict.fromkeys(call.title for call in main)) or "nothing to do"
    if len(calls) > 1:
        subtitle += f" · {len(calls)} calls"
    hint = "\n".join([visible(step._name), *(call.title for call in calls)])
    if step._implicit:
        subtitle = "added by the plan"
    return Card(step._name, subtitle, kind, hint)


def _fused_card(step: Step) -> Card:
    """It says what runs, and under that what was written."""
    members = [Member(card.title, card.subtitle, card.kind) for card in map(_card, step._parts)]
    kernels = sum(isinstance(call, KernelCall) for call in step._calls)
    running = [*dict.fromkeys(call.title for call in step._calls if not isinstance(call, KernelCall))]
    subtitle = ", ".join(running + [counted(kernels, "kernel")] * bool(kernels))
    stored = {use.view._storage for call in step._calls for use in call.uses if use.usage.writes}
    given = (argument for part in step._parts for argument in arguments(part) if argument.writes)
    gone = {each.view._storage: each for each in given if each.view._storage not in stored}
    lines = [*map(visible, step.tasks), subtitle]
    lines += [f"never stored: {visible(each.name)} of {each.task!r}, {describe(each.view)}" for each in gone.values()]
    if len(members) > MOST_MEMBERS:
        members[MOST_MEMBERS - 3 : -2] = [Member("", f"{len(members) - MOST_MEMBERS + 1:,} more tasks", None)]
    if gone:
        members.append(Member("", f"{counted(len(gone), 'temporary', 'temporaries')} never stored", None))
    return Card(f"{len(step.tasks):,} fused tasks", subtitle, "fused tasks", "\n".join(lines), members=members)


def _ends(step: Step) -> tuple[list[Argument], list[Argument]]:
    """The arrays whose earlier values a step needs, and those that it leaves in memory, as its tasks name them."""
    inputs: dict[Hashable, Argument] = {}
    outputs: list[Argument] = []
    made: list[View] = []
    for part in step._parts or [step]:
        given = arguments(part)[:: -1 if part._arguments else 1]
        whole = [use.view for call in part._calls for use in call.uses if use.usage.overwrites]
        for argument in given:
            needs = argument.reads or not any(overlaps(argument.view, view) for view in whole)
            if needs and (argument.reads or argument.writes) and not any(_covers(v, argument.view) for v in made):
                inputs.setdefault(identity(argument.view), argument)
        written = [argument for argument in given if argument.writes]
        outputs = [old for old in outputs if not any(_covers(new.view, old.view) for new in written)] + written
        made = [argument.view for argument in outputs]
    stored = {use.view._storage for call in step._calls for use in call.uses if use.usage.writes}
    return list(inputs.values()), [argument for argument in outputs if argument.view._storage in stored]


class _Reader:
    """Goes through a plan in order, and knows who last wrote each array."""

    def __init__(self, params: Container[str], profile: Profile | None) -> None:
        self.params = params
        self.writes: list[_Write] = []
        self.reads: list[tuple[Card, View, list[_Write]]] = []
        self.arriving: dict[Storage, Traffic] = {}
        self.graph = ""
        self.timings: dict[tuple[str, str], collections.deque[Timing]] = collections.defaultdict(collections.deque)
        for timing in profile._timings if profile else ():
            self.timings[timing.graph, f"{timing.kind} {timing.name}" if timing._is_copy else timing.name].append(
                timing
            )
        self.longest = max((t.seconds for t in (profile.steps if profile else ()) if t.passes is None), default=0)

    def _timing(self, name: str) -> Timing | None:
        found = self.timings[self.graph, name]
        return found.popleft() if found else None

    def _copy(self, traffic: Traffic, kind: str) -> str:
        moved = traffic.download if kind == "download" else traffic.upload | traffic.upload_once
        once = " once" * (kind == "upload" and not traffic.upload)
        timing = self._timing(f"{kind} {traffic.label}{ONCE * bool(once)}")
        return f"{kind} {format_bytes(moved.nbytes)}{once}" + (f" · {duration(timing.seconds)}" if timing else "")

    def sections(self, parts: Sequence[Run], captions: Iterable[str]) -> Iterator[Section]:
        """One graph's. If it is streamed it has several parts, and what one writes lasts into the next."""
        kept = {t.mirror for t in parts[0].traffic if t.consumed or not t.upload}
        self.writes = [w for w in self.writes if isinstance(w.view._storage, Memory) or w.view._storage in kept]
        for run, caption in zip(parts, captions, strict=True):
            yield self._section(run.graph, run.traffic, caption, streamed=len(parts) > 1)

    def _section(self, graph: Graph, traffic: Sequence[Traffic], caption: str, *, streamed: bool) -> Section:
        self.graph = graph.name
        self.arriving = {t.mirror: t for t in traffic if t.upload or t.upload_once}
        earlier = set(self.writes)
        cards = self._cards(graph.steps)
        title, subtitle = _WHOLE if streamed else _DECLARED
        rest = Card(title, subtitle, "Python kernel", f"{title}\n{subtitle}")
        rest.inputs += [Chip("", t.label, "host array", self._copy(t, "upload")) for t in self.arriving.values()]
        for leaving in (t for t in traffic if t.download):
            last = next((w for w in self.writes[::-1] if w.view._storage is leaving.mirror and w not in earlier), None)
            card, chip = (last.card, last.chip) if last else (rest, Chip("", leaving.label, "host array"))
            card.outputs += [] if last else [chip]
            card.downloads[chip] = Chip("", "host", chip.kind, self._copy(leaving, "download"))
        return Section(graph.name, caption, cards + [rest] * bool(rest.inputs or rest.outputs))

    def _cards(self, steps: Sequence[Step]) -> list[Card]:
        return [self._step(step) for step in steps]

    def _step(self, step: Step) -> Card:
        card, (inputs, outputs) = _card(step), _ends(step)
        for argument in inputs:
            self._read(card, argument)
        if len(card.inputs) > MOST_INPUTS:
            hidden = card.inputs[MOST_INPUTS - 1 :]
            card.hint += "".join(f"\n{visible(chip.name)} {chip.detail} {chip.note}" for chip in hidden)
            card.inputs[MOST_INPUTS - 1 :] = [Chip("", f"and {len(hidden):,} more", hidden[0].kind)]
        timing = self._timing(step._name)
        for call in step._calls:
            if isinstance(call, ControlCall):
                self._bodies(card, call, timing)
        for argument in outputs:
            if not any(w.card is card and _covers(w.view, argument.view) for w in self.writes):
                card.outputs.append(chip := _chip(argument.name, argument.view, self.params))
                self.writes = [w for w in self.writes if not _covers(argument.view, w.view)]
                self.writes.append(_Write(argument.view, chip, card))
        if timing:
            card.time = duration(timing.seconds) if timing.count else "not run"
            card.share = timing.seconds / self.longest if self.longest and not card.arms else None
            card.subtitle += f" · {timing.count:,} runs" * (timing.count > 1)
        return card

    def _read(self, card: Card, argument: Argument) -> None:
        view = argument.view
        sources = [write for write in self.writes if overlaps(write.view, view)]
        self.reads.append((card, view, sources))
        card.sources += [write.chip for write in sources]
        chip, arrives = _chip(argument.name, view, self.params), self.arriving.pop(view._storage, None)
        if arrives:
            card.inputs.append(replace(chip, note=self._copy(arrives, "upload")))
        elif not sources and chip.kind != "temporary":
            card.inputs.append(chip)

    def _bodies(self, card: Card, call: ControlCall, timing: Timing | None) -> None:
        task, before, first = call.task, self.writes, len(self.reads) - 1
        after: list[_Write] = before * (not task.loops and len(call.bodies) == 1)
        for name, body in zip(("",) if task.loops else ("then", "otherwise"), call.bodies, strict=False):
            self.writes = list(before)
            card.arms.append((name, self._cards(body)))
            after += self.writes
        self.writes = list(dict.fromkeys(after))
        if not task.loops:
            card.subtitle = "if the flag is set"
            return
        card.subtitle = "while the flag is set"
        if timing and timing.passes is not None:
            card.subtitle += f" · {counted(timing.passes, 'pass', 'passes')}"
        elif isinstance(task.limit, int) and task.limit != UNLIMITED:
            card.subtitle += f" · at most {task.limit:,}"
        outside = set(before)
        for reader, view, sources in self.reads[first:]:  # what one pass leaves for the next
            if not any(write not in outside and _covers(write.view, view) for write in sources):
                carried = (
                    w for w in self.writes if w not in outside and w.card is not reader and overlaps(w.view, view)
                )
                reader.sources += [write.chip for write in carried if write.chip not in reader.sources]


def picture(
    graphs: Sequence[Sequence[Run]],
    params: Container[str],
    device: str,
    profile: Profile | None,
    columns: int | None,
    most_columns: int,
) -> str:
    if columns is not None and (not isinstance(columns, Integral) or isinstance(columns, bool) or columns < 1):
        raise GraphError(f"columns is an integer of 1 or more, or None, not {columns!r}")

    def caption(run: Run) -> str:
        if not profile:
            return device
        seconds = sum(t.seconds for t in profile._timings if t.graph == run.graph.name and not t.within)
        return f"{device} · {duration(seconds)}"

    reader = _Reader(params, profile)
    sections = [section for parts in graphs for section in reader.sections(parts, map(caption, parts))]
    return draw(sections, f"The plan of {', '.join(section.title for section in sections)}", columns, most_columns)
