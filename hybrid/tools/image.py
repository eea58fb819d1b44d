"""Copies of a device's memory on the host, for the CPU to run steps on."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.devices.base import Device
from hybrid.view import Scratch, Storage, View, address_of, byte_range, wrap

Locate = Callable[[View], int]
"""The device's address of a view's first element, or 0 if the optimiser has left it none."""
Bytes = NDArray[np.uint8]


def extent(view: View, locate: Locate) -> tuple[int, int]:
    low, high = byte_range(view)
    return locate(view) + low - view._offset, locate(view) + high - view._offset


class Image:
    """Views alias in it, and are aligned, as in the graph. So each temporary has memory of its own."""

    def __init__(self, views: Iterable[View], locate: Locate) -> None:
        self.views, self.locate = [view for view in views if view.size], locate
        ranges: dict[Storage | None, set[tuple[int, int]]] = defaultdict(set)
        self._origins: dict[Storage | None, int] = {}
        for view in self.views:
            (space, position), (low, high) = self._place(view), byte_range(view)
            ranges[space].add((position + low - view._offset, position + high - view._offset))
            if address := locate(view):
                self._origins[space] = address - position
        self._starts: dict[Storage | None, list[int]] = {}
        self.blocks: dict[tuple[Storage | None, int], Bytes] = {}
        for space, each in ranges.items():
            spans: list[list[int]] = []
            for low, high in sorted(each):
                if spans and low < spans[-1][1]:
                    spans[-1][1] = max(spans[-1][1], high)
                else:
                    spans.append([low, high])
            self._starts[space] = [low for low, _ in spans]
            for low, high in spans:
                room = np.zeros(high - low + 256, np.uint8)
                self.blocks[space, low] = room[(low - address_of(room)) % 256 :][: high - low]

    def _place(self, view: View) -> tuple[Storage | None, int]:
        address = 0 if isinstance(view._storage, Scratch) else self.locate(view)
        return (None, address) if address else (view._storage, view._offset)

    def _find(self, space: Storage | None, position: int) -> tuple[Bytes, int]:
        start = self._starts[space][bisect.bisect_right(self._starts[space], position) - 1]
        return self.blocks[space, start], position - start

    def find(self, view: View) -> tuple[Bytes, int]:
        """The block of a view that is not empty, and the offset of its first element."""
        return self._find(*self._place(view))

    def fetch(self, device: Device) -> Image:
        for (space, start), block in self.blocks.items():
            if space in self._origins:
                device.copy(address_of(block), self._origins[space] + start, block.size)
        return self

    def copy(self, views: Iterable[View] | None = None) -> Image:
        """Of all its views, or of some."""
        twin = Image(self.views if views is None else views, self.locate)
        for place, target in twin.blocks.items():
            block, offset = self._find(*place)
            target[:] = block[offset:][: target.size]
        return twin

    def paste(self, part: Image) -> None:
        """Take back what `copy` gave."""
        for place, source in part.blocks.items():
            block, offset = self._find(*place)
            block[offset:][: source.size] = source

    def array(self, view: View, writeable: bool = True) -> NDArray[Any]:
        if not view.size:
            return np.empty(view.shape, view.dtype)
        block, offset = self.find(view)
        return wrap(address_of(block) + offset, view.shape, view.strides, view.dtype, block, writeable)
