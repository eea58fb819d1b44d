"""Times ways of running some steps, on scratch data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hybrid.determinism import Untimed
from hybrid.devices.base import Action
from hybrid.devices.commands import Address, Cell, Command, present
from hybrid.devices.queue import Queue
from hybrid.errors import CompileError, FatalError, HybridError, OutOfMemory, blame
from hybrid.jit.program import Program
from hybrid.jit.types import is_integer
from hybrid.optimizer.regions import Regions
from hybrid.options import Options
from hybrid.planning.steps import Call, LibraryCall, Step, by_value
from hybrid.provider import Access, Argument, Context, Session
from hybrid.view import View, byte_range, format_bytes, overlaps

Calls = list[tuple[Step, Call]]
Compiled = tuple[Mapping[Call, Program], Mapping[Call, bytes]]


@dataclass
class Trials:
    """What it makes for one trial is released at its end, and the libraries' handles with `resources`."""

    queue: Queue
    session: Session
    compile: Callable[[Calls], Compiled]
    options: Options
    resources: contextlib.ExitStack
    _contexts: dict[str, Context] = field(default_factory=dict)

    def run(self, ways: Mapping[str, Callable[[], Sequence[Step]]], written: Step) -> dict[str, float | str]:
        """The seconds that each way takes, or why it does not run. `written` is the library task as it stands."""
        assert written._operation
        inputs = [argument for argument in written._operation.arguments.values() if argument.access is not Access.WRITE]
        unknown = (argument.array.dtype for argument in inputs if not argument.constant and argument.typical is None)
        if any(is_integer(dtype) and dtype.itemsize > 1 for dtype in unknown):
            return dict.fromkeys(ways, self._untried("its integers may be indices, so it cannot run on random data"))
        results: dict[str, float | str] = {}
        made: dict[str, Calls] = {}
        for name, steps in ways.items():
            with self._noting(results, name):
                made[name] = [(step, call) for step in steps() for call in step._calls]
        compiled = self._compiled(made, results)
        self.queue.finish()
        with self.queue.device.exclusive():
            for name in compiled:
                with self._noting(results, name), contextlib.ExitStack() as stack:
                    results[name] = self._time(made[name], compiled[name], inputs, stack)
        return {name: results[name] for name in ways}

    def _compiled(self, made: Mapping[str, Calls], results: dict[str, float | str]) -> dict[str, Compiled]:
        """All at once, unless the card cannot run one of them."""
        with contextlib.suppress(CompileError):
            return dict.fromkeys(made, self.compile([each for calls in made.values() for each in calls]))
        compiled = {}
        for name, calls in made.items():
            with self._noting(results, name):
                compiled[name] = self.compile(calls)
        return compiled

    def _untried(self, why: str) -> float | str:
        """A deterministic plan asks only whether a way runs, and its choice must not hang on free memory."""
        return 0.0 if self.options.deterministic else why

    @contextlib.contextmanager
    def _noting(self, results: dict[str, float | str], name: str) -> Iterator[None]:
        try:
            yield
        except FatalError:
            raise
        except HybridError as error:
            why = str(error).partition("\n")[0]
            results[name] = self._untried(why) if isinstance(error, OutOfMemory) else why

    def _time(self, calls: Calls, compiled: Compiled, inputs: Sequence[Argument], stack: contextlib.ExitStack) -> float:
        constants = {argument.array._storage for argument in inputs if argument.constant}
        (programs, binaries), views = compiled, [use.view for _, call in calls for use in call.uses]
        address = self._scratch([view for view in views if view._storage not in constants], stack)
        for argument in inputs:
            if argument.typical is not None and any(overlaps(argument.array, view) for view in views):
                self._fill(argument.array, address(argument.array), argument.typical)
        commands: list[Command] = []
        for step, call in calls:
            at = [use.view._offset if use.view._storage in constants else address(use.view) for use in call.uses]
            if isinstance(call, LibraryCall):
                with blame(step._name, foreign=call.title):
                    commands.append(Command(self._library(call, at, stack), (), step._name, call.title))
            elif call in binaries:
                loaded, unload = self.queue.load(binaries[call])
                stack.callback(unload)
                state = self._zeros(programs[call].state_bytes, stack)
                commands.append(Command(self.queue.kernel(programs[call], loaded, at, state), (), step._name))

        def enqueue() -> None:
            for command in commands:
                command()

        return self.session.time(enqueue) if commands else 0.0

    def _fill(self, view: View, address: Address, value: int) -> None:
        """The gaps between its elements too, which are scratch as well."""
        low, high = byte_range(view)
        values = np.full((high - low) // view.dtype.itemsize, min(value, np.iinfo(view.dtype).max), view.dtype)
        if isinstance(address, int):
            self.queue.device.copy(address + low - view._offset, values.ctypes.data, values.nbytes)

    def _library(self, call: LibraryCall, addresses: Sequence[Address], stack: contextlib.ExitStack) -> Action:
        named = {use.name: present(address) for use, address in zip(call.uses, addresses, strict=True)}
        prepared = self._context(call).prepare(call.operation, named)
        stack.callback(prepared.close)
        memory = self._zeros(prepared.workspace_bytes, stack), self._zeros(prepared.state_bytes, stack)
        prepared.initialize(*memory)
        return functools.partial(prepared.enqueue, *memory)

    def _context(self, call: LibraryCall) -> Context:
        if call.provider.id not in self._contexts:
            provider = Untimed(call.provider) if self.options.deterministic else call.provider
            self._contexts[call.provider.id] = context = self.queue.context(provider)
            self.resources.callback(self.queue.device.release, context.close)
        return self._contexts[call.provider.id]

    def _zeros(self, nbytes: int, stack: contextlib.ExitStack) -> int:
        address = stack.enter_context(self.session.scratch(nbytes))
        if nbytes:
            self.queue.device.zero(address, nbytes)
        return address

    def _scratch(self, views: Sequence[View], stack: contextlib.ExitStack) -> Callable[[View], Address]:
        """Random data, in which the views alias as they really do."""
        arrays = [view for view in views if view.size and not by_value(view)]
        regions = Regions(arrays)
        wholes: dict[Hashable, View] = {}
        for view in arrays:
            _, low, high = region = regions.of(view)
            wholes.setdefault(
                region, View(view._storage, low, (-((low - high) // view.dtype.itemsize),), None, view.dtype)
            )
        limit, nbytes = self.options.memory_limit, sum(view.nbytes for view in wholes.values())
        if limit is not None and nbytes > limit:
            raise OutOfMemory(f"timing it takes {format_bytes(nbytes)}, which is over the memory_limit")
        shifts = {key: stack.enter_context(self.session.scratch(view)) - view._offset for key, view in wholes.items()}

        def address(view: View) -> Address:
            if by_value(view):
                cell = Cell(view.nbytes, is_pointer=False)
                cell.data[:] = np.ones(view.shape, view.dtype).tobytes()
                stack.callback(lambda: cell)  # a launch points into it
                return cell
            return view._offset + shifts[regions.of(view)] if view.size else 0

        return address
