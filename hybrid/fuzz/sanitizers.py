"""Runs the CPU device's kernels under the undefined-behaviour and address sanitizers."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from typing import Any

from hybrid.devices import cxx
from hybrid.devices.base import Action
from hybrid.devices.cpu import CpuDevice, CpuQueue
from hybrid.errors import DeviceError
from hybrid.loading import Loader
from hybrid.planning import memory

_FLAGS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g1"


def environment() -> dict[str, str]:
    """What a child needs. Python is not built with the address sanitizer, whose library must be loaded first."""
    compiler = cxx.find()

    def library(name: str) -> str:
        asked = subprocess.run([*compiler.command, f"-print-file-name={name}"], capture_output=True, text=True)
        if not os.path.isabs(path := asked.stdout.strip()):
            raise DeviceError(f"--sanitize needs {name}, which {compiler.version} lacks. Install g++, and set CXX=g++")
        return path

    return {
        "CXX": shlex.join([*compiler.command, *_FLAGS]),
        # It looks for the C++ library's `throw` as it starts, and aborts at the first exception if that was not there.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2",
    }


def enter() -> None:
    """In the child. A plan's buffers share one allocation, so the sanitizer is told where each of them ends."""
    del os.environ["LD_PRELOAD"]  # it would only slow the compiler down
    process = ctypes.CDLL(None)
    process.memalign.restype = ctypes.c_void_p
    size, allocate_arena = memory.size, Loader.allocate

    def mark(verb: str, address: int, nbytes: int) -> None:
        process[f"__asan_{verb}_memory_region"](ctypes.c_void_p(address), ctypes.c_size_t(nbytes))

    def allocate(self: CpuDevice, nbytes: int) -> tuple[int, Action]:
        address = process.memalign(ctypes.c_size_t(memory.ALIGNMENT), ctypes.c_size_t(nbytes))
        return address, functools.partial(process.free, ctypes.c_void_p(address))

    def allocate_with_gaps(self: Loader, arena: memory.Arena) -> None:
        allocate_arena(self, arena)
        if not self.commons.shared:
            for storage in arena.offsets:
                mark("poison", self.bases[storage], memory.size(storage))
            for storage in self.bases.keys() & {*arena.offsets, *arena.places}:  # afterwards, as they share memory
                mark("unpoison", self.bases[storage], storage.nbytes)

    def load(self: CpuQueue, binary: bytes) -> tuple[Any, Action]:
        """The file stays while it is loaded, so that a report can give the kernel's line."""
        descriptor, path = tempfile.mkstemp(".so")
        with open(descriptor, "wb") as file:
            file.write(binary)
        library, stack = ctypes.CDLL(path), contextlib.ExitStack()
        stack.callback(os.unlink, path)
        stack.callback(_ctypes.dlclose, library._handle)
        return library, stack.close

    CpuQueue.load = load  # type: ignore[method-assign]
    memory.size = lambda storage: size(storage) + memory.ALIGNMENT
    CpuDevice.allocate = allocate  # type: ignore[method-assign]
    Loader.allocate = allocate_with_gaps  # type: ignore[method-assign]
