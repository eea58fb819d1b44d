"""A plan of one operation, in which the kit controls every byte that the provider is given."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hybrid.devices.base import Action, Device
from hybrid.graph import TaskGraph
from hybrid.plan import ExecutionPlan
from hybrid.planning.steps import expanded
from hybrid.provider import Access, Kernel, Operation, Provider
from hybrid.testing import ledger
from hybrid.testing.guarded import Block, Bytes, Cluster, damaged, lay_out
from hybrid.testing.report import Fault
from hybrid.testing.samples import Values
from hybrid.testing.spy import Call, watched
from hybrid.view import Memory, Scratch, Storage, View, overlaps

ALLOCATION_FIX = "Ask for workspace_bytes or state_bytes, and make the library's one-time allocations in `prepare`"
Steps = Callable[[Provider, Operation], list[Operation | Kernel]]


class Rig:
    def __init__(
        self,
        operation: Operation,
        device: Device,
        *,
        cuda_graph: bool,
        origin: Rig | None = None,
        steps: Steps = expanded,
    ) -> None:
        """With an `origin` in the same plan, this one borrows its constants, and its calls through `rebind`."""
        self.device, self.cuda_graph, self.origin, self.steps = device, cuda_graph, origin, steps
        self.calls: list[Call] = []
        self.stream: int | None = None
        """The session's, once a device has opened one."""
        self.enqueued = False
        self.temporaries: dict[Storage, tuple[str | None, Block]] = {}
        real = {name: a for name, a in operation.arguments.items() if isinstance(a.array._storage, Memory)}
        self.clusters: list[Cluster] = lay_out(real, device)
        if origin is not None:
            pairs = zip(self.clusters, origin.clusters, strict=True)
            self.clusters = [theirs if theirs.constant else ours for ours, theirs in pairs]
        moved = {name: argument for cluster in self.clusters for name, argument in cluster.arguments.items()}
        self.operation = self.guard(replace(operation, arguments={**operation.arguments, **moved}))
        self._workspaces: list[Block] = []
        self._states: list[Block] = []
        self._executions = 0
        self._output = 0
        self._faults: list[Fault] = []

    def graph(self, name: str, task: str, given: Values) -> TaskGraph:
        """The graph to build, while the arguments hold these values."""
        for cluster in self.clusters:
            cluster.load(given, output=0xA5)
        return TaskGraph(name).library_task(task, watched, self.operation, self).pin(task)

    @contextlib.contextmanager
    def built(self, task: str, given: Values) -> Iterator[None]:
        with ExecutionPlan(self.graph("check", task, given), device=self.device, cuda_graph=self.cuda_graph) as plan:
            with self.within(plan.execute):
                yield
        self._raise_noted()

    @contextlib.contextmanager
    def within(self, execute: Action) -> Iterator[None]:
        """Its graph has been built, and `execute` runs it."""
        self._execute = execute
        try:
            self._settle()
            self._initialized = [block.inside.numpy() for block in self._workspaces]
            yield
        finally:
            del self._execute
            self.calls.clear()

    def clear(self) -> None:
        """Zero all that can move, so that a call which still points here gives a wrong answer, and no fault."""
        blocks = [cluster.block for cluster in self.clusters if not cluster.constant]
        for block in (*blocks, *(block for _, block in self.temporaries.values())):
            block.inside.copy_from(0)

    def run(self, given: Values, *, guard: int = 0, output: int = 0, temporary: int = 0, workspace: int = 0) -> Values:
        """Execute once. Each keyword is the byte that fills that kind of memory beforehand."""
        self._output = output
        for cluster in self.clusters:
            cluster.load(given, guard=guard, output=output)
        for _, _, block in self._private():
            block.set_bands(guard)
        for _, block in self.temporaries.values():
            block.inside.copy_from(temporary)
        for block, initialized in zip(self._workspaces, self._initialized, strict=True):
            block.inside.copy_from(workspace or initialized)
        self._execute()
        self._executions += 1
        self._settle()
        return {name: values for cluster in self.clusters for name, values in cluster.results().items()}

    def spoil(self, step: Operation, arrays: Values) -> None:
        """Fill a step's own WRITE arguments just before it, since an earlier step may have left values there."""
        read = [argument.array for argument in step.arguments.values() if argument.access is not Access.WRITE]
        for name, argument in step.arguments.items():
            if self._output and argument.access is Access.WRITE and not any(overlaps(step[name], v) for v in read):
                size = argument.array.dtype.itemsize
                arrays[name].view(f"V{size}")[...] = bytes([self._output]) * size

    def _private(self) -> Iterator[tuple[str, str | None, Block]]:
        yield from ((f"the temporary for {n!r}" if n else "a temporary", n, b) for n, b in self.temporaries.values())
        yield from (("the workspace", None, block) for block in self._workspaces)
        yield from (("the state", None, block) for block in self._states)

    def _raise_noted(self) -> None:
        """A fault is only noted inside the plan, which would take it for the provider's own error."""
        if self._faults:
            raise self._faults.pop(0)

    def _settle(self) -> None:
        self._raise_noted()
        for what, name, block in self._private():
            if where := block.overrun():
                fix = "Ask for as many bytes as the library uses, and check the sizes that it gets"
                raise Fault("bounds", f"memory was written {where} of {what} ({block.nbytes} bytes)", fix, name)

    def temporary(self, view: Any, name: str | None = None) -> Any:
        """A `hy.temp`, in guarded memory. Any other array stays where it is."""
        if not (isinstance(view, View) and isinstance(view._storage, Scratch)):
            return view
        if view._storage not in self.temporaries:
            self.temporaries[view._storage] = name, Block(self.device, view._storage.nbytes)
        return self.temporaries[view._storage][1].array(view, 0)

    def guard(self, operation: Operation) -> Operation:
        arguments = {name: replace(a, array=self.temporary(a.array, name)) for name, a in operation.arguments.items()}
        return replace(operation, arguments=arguments)

    def lend(self, workspace_bytes: int, state_bytes: int) -> tuple[Block, Block]:
        self._workspaces.append(Block(self.device, workspace_bytes))
        self._states.append(Block(self.device, state_bytes))
        return self._workspaces[-1], self._states[-1]

    def _read(self, block: Block) -> Bytes:
        return block.read([lambda: self.stream])

    @contextlib.contextmanager
    def untouched(self, method: str, state: Block | None = None) -> Iterator[None]:
        images = [self._read(cluster.block) for cluster in self.clusters]
        kept = None if state is None else self._read(state)
        yield
        if state is not None and (self._read(state) != kept).any():
            self._faults.append(Fault(method, f"`{method}` wrote to the state", "An earlier call may be using it"))
        for cluster, before in zip(self.clusters, images, strict=True):
            if name := cluster.changed(before, self._read(cluster.block)):
                fix = "Building a plan must change no user data. Warm up and tune on `session.scratch`"
                self._faults.append(Fault("prepare", f"`{method}` wrote to {name!r}", fix, name))

    def enqueue(self, operation: Operation, enqueue: Action) -> None:
        """A direct launch may wait, so there each library call is watched by itself."""
        self.enqueued = True
        if self.cuda_graph:
            return enqueue()
        arguments = operation.arguments.values()
        staged = [
            (name, block, self._read(block))
            for name, argument in operation.arguments.items()
            for _, block in self.temporaries.values()
            if argument.array._storage is block.whole._storage
            and all(a.access is Access.READ for a in arguments if a.array._storage is block.whole._storage)
        ]
        with ledger.opened(self.device) as memory:
            if memory.allocates(enqueue, first_call=not self._executions):
                self._faults.append(Fault("allocation", "`enqueue` allocated memory", ALLOCATION_FIX))
        self._faults += [damaged(name) for name, block, before in staged if (self._read(block) != before).any()]

    def closing(self, close: Action) -> None:
        try:
            close()
        except Exception as error:
            fault = Fault("leak", f"`close` raised {type(error).__name__}: {error}", "Release each handle once")
            fault.__cause__ = error
            self._faults.append(fault)
