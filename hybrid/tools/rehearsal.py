"""The transfers of an execution that must leave no trace: nothing reaches the host, and the device is put back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.devices.commands import Command
from hybrid.devices.queue import Queue
from hybrid.execution import Run, perform
from hybrid.planning.byteset import NOTHING, ByteSet
from hybrid.planning.params import Slot
from hybrid.planning.placement import Inlet, Mirror
from hybrid.planning.transfers import Piece, pieces
from hybrid.tools.compare import bits_differ
from hybrid.tools.image import Bytes, Image, Locate, extent
from hybrid.view import Memory, View, address_of


class Rehearsal:
    def __init__(self, queue: Queue, runs: Sequence[Run], hosts: Mapping[str, NDArray[Any]]) -> None:
        self.queue, self.device, self.runs, self.hosts = queue, queue.device, runs, hosts
        self.mirrors = runs[0].mirrors
        self._valid = dict(self.mirrors.valid)
        self._saved: dict[tuple[int, int], Bytes] = {}
        self._withheld: list[tuple[Mirror, ByteSet, Bytes]] = []
        """What the host would have received by now, each from the first of its bytes to the last."""

    def _read(self, low: int, high: int) -> Bytes:
        data = np.empty(high - low, np.uint8)
        self.device.copy(address_of(data), low, data.size)
        return data

    def _save(self, low: int, high: int) -> None:
        if (low, high) not in self._saved:
            self._saved[low, high] = self._read(low, high)

    def protect(self, views: Iterable[View], locate: Locate) -> None:
        """These are about to be written. A temporary's values do not last, and `upload` has seen to the mirrors."""
        for view in views:
            if view.size and isinstance(view._storage, (Memory, Slot)):
                self._save(*extent(view, locate))

    def protect_state(self, command: Command) -> None:
        """A library may carry something from one call to the next, such as a random generator's place."""
        address, nbytes = command.state
        if nbytes:
            self._save(address, address + nbytes)

    def repair(self, views: Iterable[View], before: Image, after: Image) -> None:
        """A faulty step may have written arrays that it was only to read, and that were not protected."""
        for view in views:
            if bits_differ(before.array(view), after.array(view)).any():
                low, high = extent(view, before.locate)
                self.device.copy(low, address_of(before.array(view)) + low - before.locate(view), high - low)

    def upload(self, run: Run) -> None:
        perform(run.refresh, run.uploading)
        for traffic in run.traffic:
            mirror, base = traffic.mirror, self.mirrors.addresses[traffic.mirror]
            valid = self._valid.get(mirror, NOTHING)
            if self.mirrors.valid.get(mirror) and (traffic.upload or traffic.written):
                self._save(base, base + mirror.nbytes)
            if isinstance(mirror, Inlet):
                moves = [Piece(mirror, 0, self.hosts[mirror.name])] * bool(traffic.upload)
            else:
                moves = pieces(mirror, traffic.upload_once - valid, valid) + pieces(
                    mirror, traffic.upload, traffic.held
                )
            for piece in moves:
                self.mirrors.upload(piece)
            for other, downloaded, data in self._withheld:
                if other is mirror and (newer := downloaded & traffic.upload):
                    low, high = newer.hull.edges.tolist()
                    merged = self._read(base + low, base + high)
                    np.copyto(merged, data[low - downloaded.edges[0] :][: high - low], where=newer.mask())
                    self.device.copy(base + low, address_of(merged), merged.size)
            self._valid[mirror] = valid | traffic.touched

    def download(self, run: Run) -> None:
        for traffic in run.traffic if run is not self.runs[-1] else ():
            if traffic.download:
                span = traffic.download.hull.edges + self.mirrors.addresses[traffic.mirror]
                self._withheld.append((traffic.mirror, traffic.download, self._read(*span.tolist())))

    def undo(self) -> None:
        if not self.device.usable:
            return
        for (low, _), data in reversed(self._saved.items()):  # where ranges overlap, the oldest copy is the true one
            self.device.copy(low, address_of(data), data.size)
        for run in self.runs:
            for _, log in run.logs:
                self.device.zero(log, 8)
