"""Adds a plan's work to a graph that another library is capturing, and knows when that graph is gone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from hybrid.devices.base import Action
from hybrid.devices.commands import Item
from hybrid.devices.cuda import conditions
from hybrid.devices.cuda.capture import Capture, set_last_nodes
from hybrid.devices.cuda.conditions import Conditions
from hybrid.devices.cuda.device import CudaDevice, Stream
from hybrid.devices.cuda.driver import check, last_nodes
from hybrid.devices.queue import Loans


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class CudaLoans(Loans):
    """Counts the graphs that hold our work. CUDA reports the end of each from a thread of its own, even at exit,
    where no Python may run. So its callback is the C library's `sem_post`, on memory that is never freed.
    """

    device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._made = 0
        self._kept: list[object] = []

    @functools.cached_property
    def _ended(self) -> ctypes.c_void_p:
        semaphore = ctypes.c_void_p(_libc().malloc(64))
        _libc().sem_init(semaphore, 0, 0)
        return semaphore

    def keep(self, what: object) -> None:
        if self.repaid():
            self._kept.clear()
        self._kept.append(what)

    def retire(self, free: Action) -> None:
        self.device.release(free, self.repaid if self._made else None)

    def add(self, cu: Any, graph: Any) -> None:
        post = cu.CUhostFn(ctypes.cast(_libc().sem_post, ctypes.c_void_p).value)
        no_sync, move = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, cu.CUuserObjectRetain_flags
        token = check(cu.cuUserObjectCreate(self._ended.value, post, 1, no_sync))
        self._made += 1
        check(cu.cuGraphRetainUserObject(graph, token, 1, move.CU_GRAPH_USER_OBJECT_MOVE))

    def repaid(self) -> bool:
        ended = ctypes.c_int()
        _libc().sem_getvalue(self._ended, ctypes.byref(ended))
        return ended.value >= self._made


def embed(items: Sequence[Item], theirs: int, ours: Stream, tests: Conditions | None, loans: CudaLoans) -> None:
    """Our stream never joins their capture, which it could not leave to fill a loop's body."""
    cu = ours.cu
    graph, last = check(cu.cuStreamGetCaptureInfo(theirs))[2], last_nodes(cu, theirs)
    loans.add(cu, graph)
    with contextlib.closing(Capture(ours, tests)) as capture:
        if tests is None:
            node = check(cu.cuGraphAddChildGraphNode(graph, last or None, len(last), capture.record(items)))
        else:  # a nested graph cannot hold conditional nodes, but the body of a branch that is always taken can
            context = tests.device.context
            handle = check(cu.cuGraphConditionalHandleCreate(graph, context, 1, cu.CU_GRAPH_COND_ASSIGN_DEFAULT))
            node, (body,) = conditions.add_node(tests.device, graph, last, handle, "IF", 1)
            capture.record(items, "the outer capture", body)
    set_last_nodes(cu, theirs, [node])
