"""Gives each host array a place on the device, so that views of one buffer alias there as they do here."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import GraphError
from hybrid.jit.types import U8
from hybrid.planning.byteset import NOTHING, ByteSet
from hybrid.view import HOST, Memory, Storage, View, byte_range, describe, identity, is_aligned, overlaps, wrap

_NOWHERE = Storage()


@dataclass(eq=False)
class Mirror(Storage):
    """The device's copy of some host memory."""

    members: list[View] = field(default_factory=list)
    origin: int | None = None
    """The host address of the first byte. None if the one member is packed: dense here, whatever it is there."""

    def host(self) -> NDArray[Any]:
        """The host's side: bytes, or the array that is packed."""
        if self.origin is not None:
            return wrap(self.origin, (self.nbytes,), None, U8, self.members)
        view = _without_repeats(self.members[0])
        return wrap(
            view._offset, view.shape, view.strides, view.dtype.newbyteorder() if _swapped(view) else view.dtype, view
        )

    def select(self, view: View) -> ByteSet:
        """The bytes of this mirror that hold elements of the host's `view`."""
        if not any(overlaps(view, member) for member in self.members):
            return NOTHING
        if self.origin is not None:
            return ByteSet(ByteSet.of(view).edges - self.origin) & ByteSet.between(0, self.nbytes)
        packed = _without_repeats(self.members[0])
        if identity(view) == identity(packed):
            return ByteSet.between(0, self.nbytes)
        addresses = np.full(1, packed._offset, np.int64)
        for extent, stride in zip(packed.shape, packed.strides, strict=True):
            addresses = (addresses[:, None] + np.arange(extent) * stride).ravel()
        starts = np.flatnonzero(ByteSet.of(view).holds(addresses)) * packed.dtype.itemsize
        return ByteSet.runs(starts, starts + packed.dtype.itemsize)


@dataclass(frozen=True)
class Placement:
    mirrors: list[Mirror]
    _places: dict[Hashable, tuple[Storage, int, tuple[int, ...] | None]]

    def __call__(self, view: View) -> View:
        """`view` as the device addresses it."""
        place = (_NOWHERE, 0, None) if not view.size else self._places.get(identity(view))
        if place is None:
            return view
        storage, offset, strides = place
        return View(storage, offset, view.shape, strides, view.dtype, view.writeable)


def place(views: Iterable[View], *, shares_host_memory: bool) -> Placement:
    """On a device that `shares_host_memory`, its own arrays stay in place, and so do NumPy's views of them."""
    on_host = [view for view in views if view.size and view._storage.space == HOST]
    resident = {
        identity(v) for v in on_host if shares_host_memory and isinstance(v._storage, Memory) and v._storage.device
    }
    placement = Placement([], {})
    for cluster in _clusters({identity(view): view for view in on_host}.values()):
        in_place = [identity(view) in resident for view in cluster]
        if any(in_place) and all(map(_regular, cluster)):
            continue
        for group in _separate(cluster):
            _mirror(group, placement)
    return placement


def _swapped(view: View) -> bool:
    return isinstance(view._storage, Memory) and view._storage.swapped


def _regular(view: View) -> bool:
    return is_aligned(view) and not _swapped(view)


def _without_repeats(view: View) -> View:
    shape = [extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True)]
    return View(view._storage, view._offset, shape, view.strides, view.dtype)


def _span(views: list[View]) -> tuple[int, int]:
    lows, highs = zip(*map(byte_range, views), strict=True)
    return min(lows), max(highs)


def _clusters(views: Iterable[View]) -> Iterator[list[View]]:
    """Groups whose byte ranges chain together."""
    cluster: list[View] = []
    reach = 0
    for view in sorted(views, key=byte_range):
        low, high = byte_range(view)
        if cluster and low >= reach:
            yield cluster
            cluster = []
        cluster.append(view)
        reach = max(reach, high)
    if cluster:
        yield cluster


def _separate(cluster: list[View]) -> list[list[View]]:
    """Split a cluster by what really overlaps, where mirroring its whole range would be wasteful or impossible."""
    low, high = _span(cluster)
    dense = sum(_without_repeats(view).nbytes for view in cluster) * 2 > high - low
    if all(map(_regular, cluster)) and len(cluster) > 1 and (len(cluster) > 16 or (dense and high - low < 1 << 20)):
        return [cluster]
    groups: list[list[View]] = []
    for view in cluster:
        joined = [group for group in groups if any(overlaps(view, other) for other in group)]
        groups = [group for group in groups if not any(group is other for other in joined)]
        groups.append([*(other for group in joined for other in group), view])
    return groups


def _mirror(group: list[View], placement: Placement) -> None:
    low, high = _span(group)
    first = _without_repeats(group[0])
    if len(group) == 1 and (not _regular(first) or first.nbytes < high - low):
        mirror = Mirror(first.nbytes, group)
        dense = View(mirror, 0, first.shape, None, first.dtype).strides
        strides = tuple(step if stride else 0 for step, stride in zip(dense, group[0].strides, strict=True))
        placement._places[identity(group[0])] = mirror, 0, strides
    elif all(map(_regular, group)):
        # The device's copy starts aligned, unless that would misalign the elements of a wider member.
        origin = low if all((view._offset - low) % view.dtype.itemsize == 0 for view in group) else low - low % 16
        mirror = Mirror(high - origin, group, origin)
        placement._places.update({identity(view): (mirror, view._offset - origin, view.strides) for view in group})
    else:
        raise GraphError(
            f"{' and '.join(map(describe, group[:2]))} overlap, and are unaligned or not in native byte order. "
            "Take the views from an aligned copy: np.array(a, a.dtype.newbyteorder('='))"
        )
    placement.mirrors.append(mirror)
