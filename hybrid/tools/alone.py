"""Runs one task as it was written, on the plan's device, on scratch memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from hybrid.build import compile_calls
from hybrid.determinism import Untimed
from hybrid.devices.base import Action
from hybrid.devices.commands import Address, Cell, present
from hybrid.devices.queue import Queue
from hybrid.errors import blame
from hybrid.options import Options
from hybrid.planning.steps import LibraryCall, Step, by_value
from hybrid.tools.image import Image
from hybrid.view import View, address_of


def run_alone(step: Step, before: Image, queue: Queue, options: Options) -> Image:
    """What its calls, which are kernels and library calls, make of `before`."""
    programs, binaries = compile_calls([(step, call) for call in step._calls], queue.device, options)
    device, image, resources = queue.device, before.copy(), contextlib.ExitStack()
    bench = _Bench(image, queue, resources)
    try:
        with device.exclusive(), blame(step._name):
            bench.upload()
            for call in step._calls:
                addresses = [bench.address(use.view) for use in call.uses]
                if isinstance(call, LibraryCall):
                    with blame(step._name, foreign=call.title):
                        bench.library(call, addresses, options)()
                elif call in binaries:
                    loaded, unload = queue.load(binaries[call])
                    resources.callback(unload)
                    queue.kernel(programs[call], loaded, addresses, bench.zeros(programs[call].state_bytes))()
                queue.wait()
            bench.download()
    finally:
        device.release(resources.close)
    return image


class _Bench:
    """An image's twin on the device."""

    def __init__(self, image: Image, queue: Queue, resources: contextlib.ExitStack) -> None:
        self.image, self.queue, self.device, self.resources = image, queue, queue.device, resources
        self.twins: dict[int, int] = {}

    def zeros(self, nbytes: int) -> int:
        if not nbytes:
            return 0
        address, free = self.device.allocate(nbytes)
        self.resources.callback(free)
        self.device.zero(address, nbytes)
        return address

    def upload(self) -> None:
        for block in self.image.blocks.values():
            twin = self.twins[address_of(block)] = self.zeros(block.size + 256) + address_of(block) % 256
            self.device.copy(twin, address_of(block), block.size)

    def download(self) -> None:
        for block in self.image.blocks.values():
            self.device.copy(address_of(block), self.twins[address_of(block)], block.size)

    def address(self, view: View) -> Address:
        if by_value(view):
            cell = Cell(view.nbytes, is_pointer=False)
            cell.data[:] = self.image.array(view).tobytes()
            return cell
        if not view.size:
            return 0
        block, offset = self.image.find(view)
        return self.twins[address_of(block)] + offset

    def library(self, call: LibraryCall, addresses: Sequence[Address], options: Options) -> Action:
        context = self.queue.context(Untimed(call.provider) if options.deterministic else call.provider)
        self.resources.callback(context.close)
        named = {use.name: present(address) for use, address in zip(call.uses, addresses, strict=True)}
        prepared = context.prepare(call.operation, named)
        self.resources.callback(prepared.close)
        memory = self.zeros(prepared.workspace_bytes), self.zeros(prepared.state_bytes)
        prepared.initialize(*memory)
        return functools.partial(prepared.enqueue, *memory)
