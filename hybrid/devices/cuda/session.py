"""What a plan lends a provider on a GPU: its stream, and the means to choose algorithms by timing them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from hybrid import cache
from hybrid.devices.commands import Command
from hybrid.devices.cuda import capture
from hybrid.devices.cuda.device import CudaDevice, Stream
from hybrid.devices.cuda.driver import check
from hybrid.jit.types import kind
from hybrid.view import View, address_of, byte_range


class CudaSession:
    deterministic = False

    def __init__(self, device: CudaDevice, stream: Stream) -> None:
        self.device, self._stream, self.stream = device, stream, int(stream.handle)

    @contextlib.contextmanager
    def scratch(self, like: View | int) -> Iterator[int]:
        low, high = (0, like) if isinstance(like, int) else byte_range(like)
        address, free = self.device.allocate(high - low + 256)
        try:
            start = address + low % 256
            if isinstance(like, View):
                self._fill(start, high - low, like)
            yield start + (0 if isinstance(like, int) else like._offset - low)
        finally:
            self.device.cu.cuStreamSynchronize(self._stream.handle)
            free()

    def _fill(self, address: int, nbytes: int, like: View) -> None:
        """Not zeros, on which a GPU draws less power and so runs faster than it will on real data."""
        values = np.random.default_rng(0).standard_normal(16384)
        sample = (values if kind(like.dtype) in "fc" else np.abs(values * 3)).astype(like.dtype)
        done = min(sample.nbytes, nbytes)
        self.device.copy(address, address_of(sample), done)
        while done < nbytes:
            self.device.copy(address + done, address, min(done, nbytes - done))
            done *= 2

    def time(self, enqueue: Callable[[], None]) -> float:
        once = self._replay(enqueue, 1, 1)
        return self._replay(enqueue, int(min(max(2e-4 / once, 1), 16)), 5 if once < 5e-3 else 1)

    def _replay(self, enqueue: Callable[[], None], calls: int, rounds: int) -> float:
        cu, stream = self.device.cu, self._stream.handle
        with contextlib.ExitStack() as resources:
            executable = capture.executable(self._stream, [Command(enqueue, ())] * calls, resources)
            events = [check(cu.cuEventCreate(0)) for _ in range(rounds + 1)]
            for event in events:
                resources.callback(cu.cuEventDestroy, event)
                check(cu.cuGraphLaunch(executable, stream))
                check(cu.cuEventRecord(event, stream))
            self._stream.wait()
            times = sorted(check(cu.cuEventElapsedTime(a, b)) for a, b in itertools.pairwise(events))
        return float(max(times[rounds // 2], 1e-6) / 1000 / calls)

    def recall(self, key: str) -> str | None:
        stored = cache.get("tuning", (self.device.name, self.device.multiprocessors, key))
        return None if stored is None else stored.decode()

    def remember(self, key: str, value: str) -> None:
        cache.put("tuning", (self.device.name, self.device.multiprocessors, key), value.encode())
