"""Runs one step on the CPU, unoptimised and in plain order, on a copy of the device's memory."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.devices.cpu import CpuDevice, CpuQueue
from hybrid.errors import blame
from hybrid.jit import ir
from hybrid.jit.passes import updates
from hybrid.jit.program import Program, generate
from hybrid.planning.steps import Call, KernelCall, LibraryCall, Step
from hybrid.tools import noise
from hybrid.tools.image import Image
from hybrid.view import address_of


class Fault(Exception):
    """A kernel failed one of the CPU's checks."""

    def __init__(self, text: str, task: str) -> None:
        super().__init__(text)
        self.task = task


def _in_plain_order(body: ir.Body) -> ir.Body:
    """One loop for each index, so that one thread that takes the CPU's chunks in turn runs them as Python would."""

    def change(loop: ir.Stmt) -> list[ir.Stmt]:
        if not isinstance(loop, ir.Parallel):
            return [loop]
        inner = loop.body
        for index, length in reversed(list(zip(loop.indices, loop.extents, strict=True))[1:]):
            inner = (ir.Parallel((index,), (length,), inner, span=loop.span),)
        return [replace(loop, indices=loop.indices[:1], extents=loop.extents[:1], body=inner)]

    return ir.transform(body, change)


class Reference:
    """Kernels come from the plan's own traces, so a global that has changed since the build does not show."""

    def __init__(self, resources: contextlib.ExitStack) -> None:
        self._device = CpuDevice()
        self._queue, self._resources = CpuQueue(self._device, resources), resources
        self._loaded: dict[tuple[Call, bool], tuple[Program, ctypes.CDLL | None]] = {}

    def run(self, step: Step, image: Image, seed: int | None = None) -> None:
        """With a seed, its kernels run with that noise."""
        for call in step._calls:
            if isinstance(call, KernelCall):
                with blame(step._name):
                    self._kernel(step, call, image, seed)
            elif isinstance(call, LibraryCall):
                arrays = {use.name: image.array(use.view, use.usage.writes) for use in call.uses}
                with blame(step._name, foreign=call.title), np.errstate(all="ignore"):
                    call.provider.reference(call.operation, arrays)

    def _load(self, call: KernelCall, noisy: bool) -> tuple[Program, ctypes.CDLL | None]:
        if (call, noisy) not in self._loaded:
            function = call.traced.function
            body = function.body if function.geometry else _in_plain_order(updates.resolve(function.body))
            function = replace(function, body=noise.shaken(body, call.options) if noisy else body)
            traced = replace(call.traced, function=function)
            program = generate(traced, "task", "cpu", optimize=False, checked=traced.checked and not noisy)
            source = noise.with_helpers(program.source) if noisy else program.source
            library = None
            if program.entries:
                library, unload = self._queue.load(self._device.compile(source, ()))
                self._resources.callback(unload)
            self._loaded[call, noisy] = program, library
        return self._loaded[call, noisy]

    def _kernel(self, step: Step, call: KernelCall, image: Image, seed: int | None) -> None:
        program, library = self._load(call, seed is not None)
        if library is None:
            return
        if seed is not None:
            library[noise.START](seed)
        (entry,), room = program.entries, np.zeros(program.state_bytes + 256, np.uint8)
        state = room[-address_of(room) % 256 :]
        arrays: Sequence[NDArray[Any]] = [*(image.array(call.uses[k].view) for k in entry.arguments), state]
        library[entry.name]((ctypes.c_void_p * len(arrays))(*map(address_of, arrays)), 1)
        if program.fault is not None and (
            text := program.failure(state[program.fault :][: program.fault_size].tobytes())
        ):
            raise Fault(text, step._name)
