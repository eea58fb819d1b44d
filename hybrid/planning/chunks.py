"""Rewrites a graph for `batch=`: what runs before, a full chunk, the remainder, and what runs after."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from hybrid import registry
from hybrid.errors import GraphError, blame
from hybrid.graph import GraphSnapshot
from hybrid.jit.types import I64
from hybrid.param import Number, Origin
from hybrid.planning.batches import Split, Tracer, Work, footprint, split
from hybrid.planning.params import Slot
from hybrid.planning.placement import Inlet, Mirror, Placement
from hybrid.planning.steps import Step, expanded
from hybrid.planning.streams import Stream, find_streams, in_a_dense_row
from hybrid.provider import Kernel
from hybrid.task import Declaration, KernelTask, LibraryTask, Rows, Rule, Task, leaves, map_tasks, map_views, walk
from hybrid.view import (
    Scratch,
    Storage,
    View,
    format_bytes,
    identity,
    overlaps,
    require_writeable,
)

_EVERY = Rule.UPLOAD_EVERY, Rule.DOWNLOAD_EVERY


@dataclass(eq=False)
class _Window(Slot):
    """Some rows of a device array. They move from chunk to chunk, which may keep less of the alignment."""

    alignment: int = Slot.alignment  # type: ignore[misc]


@dataclass(frozen=True)
class Chunk:
    """The streamed tasks, for so many rows."""

    count: int
    starts: range
    tasks: tuple[Task, ...]
    first: str
    """The name of the value that says where it starts."""
    buffers: dict[Stream, Storage]


@dataclass(frozen=True)
class Batch:
    """How a graph is streamed. Its tasks are now those before, those of each chunk, and those after."""

    rows: int
    streams: tuple[Stream, ...]
    sizes: tuple[int, ...]
    """The number of steps in each of those parts."""
    chunks: tuple[Chunk, ...]
    wholes: Mapping[Storage, View]
    """The dense layout in which views of a Param's host array are described."""

    def parts(self, steps: tuple[Step, ...]) -> list[tuple[Step, ...]]:
        ends = itertools.accumulate(self.sizes, initial=0)
        return [steps[start:end] for start, end in itertools.pairwise(ends)]

    def written(self, views: Iterable[View]) -> list[View]:
        """Those of the graph's own views that the chunks write."""
        keys = {identity(member.view) for stream in self.streams for member in stream.members if member.written}
        return [view for view in views if identity(view) in keys]


class Cutter:
    """One plan's. Builds for other layouts of its Params keep the first one's buffers where they can."""

    def __init__(self, batch: int, taken: Collection[str], tracer: Tracer) -> None:
        self.batch, self.tracer = batch, tracer
        self._names = set(taken)
        """Those of the Params, and of the values that change from chunk to chunk."""
        self._storages: dict[Hashable, Storage] = {}
        self._counts: dict[str, int] = {}

    def fork(self) -> Cutter:
        other = Cutter(self.batch, self._names, self.tracer)
        other._storages, other._counts = dict(self._storages), dict(self._counts)
        return other

    def cut(
        self, snapshots: Sequence[GraphSnapshot], placed: Placement, wholes: Iterable[View]
    ) -> tuple[list[GraphSnapshot], dict[str, Batch]]:
        """The graphs, and how those that have large arrays are streamed. `placed` is for the graphs as they are."""
        dense = {view._storage: view for view in wholes}

        def hosted(view: View) -> bool:
            return isinstance(placed(view)._storage, Mirror)

        def is_large(view: View) -> bool:
            return hosted(view) and footprint(view) > self.batch

        kept = [d for each in snapshots for d in each._declarations if d.rule not in _EVERY and hosted(d.view)]
        graphs, batches = [], {}
        for snapshot in snapshots:
            tasks, found = snapshot._tasks, None
            if any(is_large(view) for view in _views(tasks)):
                found = split([Work.of(task, self.tracer) for task in tasks], is_large, kept, self.batch)
            streamed = [each.view for each in found.streamed.values()] if found else []
            if found:
                for each in (each for each in found.streamed.values() if each.written):
                    with blame(each.task):
                        require_writeable(placed(each.view), repr(each.name))
                streams = find_streams(found, dense, {key for key, each in found.streamed.items() if hosted(each.view)})
                chunks = self._chunks(snapshot.name, found, streams)
                tasks = *found.before, *(task for chunk in chunks for task in chunk.tasks), *found.after
                sizes = len(found.before), *(len(chunk.tasks) for chunk in chunks), len(found.after)
                batches[snapshot.name] = Batch(found.rows, streams, sizes, chunks, dense)
            tasks = _with_stand_ins(tasks, [view for view in _views(tasks) if is_large(view)] + streamed)
            declarations = [d for d in snapshot._declarations if not _is_moot(d, streamed, kept, is_large(d.view))]
            graphs.append(replace(snapshot, _tasks=tasks, _declarations=tuple(declarations)))
        return graphs, batches

    def _chunks(self, graph: str, found: Split, streams: Sequence[Stream]) -> tuple[Chunk, ...]:
        row_bytes = sum(stream.row_bytes for stream in streams)
        if (count := min(self.batch // row_bytes, found.rows)) > 1:
            half = count // 2
            more = self._staging(graph, found, streams, count) - self._staging(graph, found, streams, half)
            row_bytes += max(-(-more // (count - half)), 0)
        if row_bytes > self.batch:
            parts = sorted((stream for stream in streams if stream.row_bytes), key=lambda stream: -stream.row_bytes)
            raise GraphError(
                f"graph {graph!r}: one row of its streamed arrays takes {row_bytes:,} bytes on the device, but batch "
                f"is {self.batch:,}. Raise the batch, or reshape the arrays to more and shorter rows. The largest "
                f"parts of a row are {'; '.join(f'{s.label}: {format_bytes(s.row_bytes)}' for s in parts[:3])}"
            )
        count = min(self.batch // row_bytes, found.rows)
        count -= count % 16 if count >= 256 else 0  # so that each chunk of a device array is aligned as the first is
        count = min(count, self._counts.setdefault(graph, count))
        full = found.rows - found.rows % count
        sizes = (count, range(0, full, count)), (found.rows - full, range(full, found.rows, count))
        return tuple(self._chunk(graph, found, streams, size, starts) for size, starts in sizes if starts)

    def _staging(self, graph: str, found: Split, streams: Sequence[Stream], count: int) -> int:
        """The most that a library's own temporaries take, for so many rows."""
        most = 0
        for task in self.fork()._chunk(graph, found, streams, count, range(0, 2 * count, count)).tasks:
            if isinstance(task, LibraryTask) and not task.operation.empty:
                with blame(task.name, foreign=task.operation.provider):
                    parts = expanded(registry.find(task.operation.provider), task.operation)
                arrays = (p.args if isinstance(p, Kernel) else tuple(map(p.__getitem__, p.arguments)) for p in parts)
                storages = {leaf._storage for leaf in leaves(tuple(arrays)) if isinstance(leaf, View)}
                storages -= {view._storage for view in task.views()}
                most = max(most, sum(storage.nbytes for storage in storages if isinstance(storage, Scratch)))
        return most

    def _name(self, wanted: str) -> str:
        numbered = (f"{wanted} ({k})" for k in itertools.count(2))
        name = next(name for name in itertools.chain([wanted], numbered) if name not in self._names)
        self._names.add(name)
        return name

    def _chunk(self, graph: str, found: Split, streams: Sequence[Stream], count: int, starts: range) -> Chunk:
        def storage(key: Hashable, new: Storage) -> Storage:
            return self._storages.setdefault((graph, count, starts.step, key), new)

        views: dict[Hashable, View] = {}
        buffers = {}
        for stream in streams:
            root, nbytes = stream.root, stream.row_bytes * count
            name = self._name(f"{'last ' * (starts[0] > 0)}rows of {stream.largest.name}")
            if stream.in_place:
                alignment = math.gcd(root._storage.alignment, Slot.alignment, starts.step * root.strides[0])
                new: Storage = _Window(name=name, skew=root._offset % Slot.alignment, alignment=alignment)
            else:
                new = Inlet(nbytes, name=name) if stream.hosted else Scratch(nbytes)
            buffer = buffers[stream] = storage(identity(root), new)
            for member in stream.members:
                view = member.view
                if isinstance(buffer, Slot):
                    offset, strides = buffer.skew + view._offset - root._offset, view.strides
                else:
                    row = in_a_dense_row(view, root)
                    assert row is not None
                    offset, strides = row._offset, (stream.row_bytes, *row.strides)
                shape = count, *view.shape[1:]
                views[identity(view)] = View(buffer, offset, shape, strides, view.dtype, view.writeable)
        name, number = self._name("first row"), starts[0].to_bytes(8, "little")
        origin = storage(None, Origin(8, name=name, default=starts[0], shape=(), dtype=I64, number=number))
        assert isinstance(origin, Origin)
        rows = Rows(found.rows, count, Number(origin, I64, weak=True), frozenset(buffers.values()))
        tasks = [map_views(task, lambda view: views.get(identity(view), view)) for task in found.during]
        tasks = [replace(task, rows=rows) if isinstance(task, KernelTask) else task for task in tasks]
        return Chunk(count, starts, tuple(tasks), origin.name, buffers)


def _views(tasks: Sequence[Task]) -> list[View]:
    return [view for task in walk(tasks) for view in task.views()]


def _with_stand_ins(tasks: Sequence[Task], unread: Iterable[View]) -> tuple[Task, ...]:
    """A kernel that takes only the shape of such an array must not have it put on the device."""
    stand_ins = {identity(v): View(Storage(), 0, v.shape, (0,) * v.ndim, v.dtype, writeable=False) for v in unread}
    return map_tasks(tasks, lambda task: map_views(task, lambda view: stand_ins.get(identity(view), view)))


def _is_moot(declaration: Declaration, streamed: Sequence[View], kept: Sequence[Declaration], large: bool) -> bool:
    """A copy at every execution is what a host array gets anyway."""
    view = declaration.view
    if declaration.rule not in _EVERY or any(overlaps(view, each.view) for each in kept):
        return False
    return large or any(overlaps(view, other) for other in streamed)
