"""Execution plans."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from hybrid import foreign
from hybrid.array import Array
from hybrid.build import Built, build
from hybrid.devices.base import Device
from hybrid.devices.select import select
from hybrid.errors import GraphError, host_memory
from hybrid.execution import Run
from hybrid.explain import explain
from hybrid.graph import GraphSnapshot, TaskGraph
from hybrid.planning.steps import Step
from hybrid.ranges import Range
from hybrid.view import require_writeable

_plans: weakref.WeakSet[ExecutionPlan] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at the fork does not exist in the child."""
    for plan in _plans:
        plan._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


class ExecutionPlan:
    """Graphs, compiled and captured for one device. Building one changes no user data.

    `device` is "cuda", "cuda:1" or "cpu"; None reads HYBRID_DEVICE, and otherwise takes CUDA if it
    is present. `cuda_graph=False` launches the same steps one by one. `optimize=False` turns off
    every optimisation.
    """

    def __init__(
        self,
        *graphs: TaskGraph | GraphSnapshot,
        device: str | Device | None = None,
        cuda_graph: bool = True,
        optimize: bool = True,
    ) -> None:
        if not graphs or not all(isinstance(graph, (TaskGraph, GraphSnapshot)) for graph in graphs):
            raise GraphError("a plan takes one or more task graphs, as in hy.ExecutionPlan(graph, device='cuda')")
        snapshots = [graph.snapshot() for graph in graphs]
        self._names = [snapshot.name for snapshot in snapshots]
        if len(set(self._names)) < len(graphs):
            name = next(name for name in self._names if self._names.count(name) > 1)
            raise GraphError(f"two graphs of this plan are named {name!r}. Give each its own name")
        self._device = select(device)
        self._lock = threading.RLock()
        _plans.add(self)
        self._range = Range(f"plan {', '.join(self._names)}")
        resources = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._device.release, resources.close)
        self._release.atexit = False  # the process's end frees everything, and CUDA may be gone by then
        try:
            with Range(f"build {', '.join(self._names)}"), host_memory("building the plan"):
                built = build(snapshots, self._device, resources, cuda_graph=cuda_graph, optimize=optimize)
        except BaseException:
            self._release()
            raise
        self._built: Built | None = built
        self._check_addresses = foreign.pinned_addresses(built.given)
        self._exports = -1
        self._streams: Sequence[Any] = ()

    def _open(self) -> Built:
        if self._built is None:
            raise GraphError(f"the plan of {', '.join(map(repr, self._names))} is closed. Build a new plan")
        return self._built

    def execute(self) -> None:
        """Run every graph, in order, and wait."""
        self._execute(None, self._range)

    def _execute(self, which: int | None, named: Range) -> None:
        self._device.check_process()
        with self._lock:
            built = self._built or self._open()
            if self._exports != Array._exports:
                self._exports, self._streams = Array._exports, foreign.streams(built.borrowed, self._device)
            named.push(named.attributes)  # a `with` would add two Python calls to every execution
            try:
                if self._check_addresses:
                    self._check_addresses()
                if self._streams:
                    built.queue.follow(self._streams)
                runs: Sequence[Run] = built.runs if which is None else (built.runs[which],)
                for run in runs:
                    run.execute()
            finally:
                named.pop()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> GraphHandle:
        """One graph of the plan, to execute alone."""
        self._open()
        if name not in self._names:
            raise GraphError(
                f"this plan has no graph named {name!r}. Its graphs are {', '.join(map(repr, self._names))}"
            )
        return GraphHandle(self, self._names.index(name), Range(f"plan {name}"))

    def transfer_to_host(self, *arrays: Any) -> None:
        """Copy the device's values into NumPy arrays that the plan uses, or into slices of them."""
        self._device.check_process()
        with self._lock, Range("transfer_to_host"), host_memory("downloading"):
            mirrors = self._open().mirrors
            views = [foreign.as_view(array) for array in arrays]
            for view in views:
                require_writeable(view, "an array given to transfer_to_host")
            for piece in [piece for view in views for piece in mirrors.find(view)]:
                mirrors.download(piece)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def steps(self) -> tuple[Step, ...]:
        """The compute steps of all the graphs, in order."""
        return tuple(step for run in self._open().runs for step in run.graph.steps)

    @property
    def memory_bytes(self) -> int:
        """The device memory that the plan allocated for its arrays, temporaries and workspaces."""
        built = self._open()
        return built.arena.nbytes + built.private_bytes

    def explain(self) -> str:
        """The plan's copies, steps and memory, and the lines that promote to float64."""
        return explain(self._open(), self._device)

    def close(self) -> None:
        """Release everything. Closing again does nothing; any other use is an error."""
        with self._lock:
            self._built, self._check_addresses, self._streams = None, None, ()
            self._release()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise GraphError("a plan owns device memory, so it cannot be copied or pickled. Build another from its graphs")

    def __repr__(self) -> str:
        return (
            f"<ExecutionPlan of {', '.join(map(repr, self._names))} on {self._device}{', closed' * (not self._built)}>"
        )


@dataclass(frozen=True)
class GraphHandle:
    """What `plan["name"]` gives."""

    _plan: ExecutionPlan
    _index: int
    _range: Range

    def execute(self) -> None:
        """Run this graph alone, and wait."""
        self._plan._execute(self._index, self._range)
