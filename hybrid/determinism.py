"""`deterministic=True`: the same bits in every plan of some graphs, or a refusal that is the same on every device."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from hybrid import registry
from hybrid.errors import CompileError, ProviderError, blame
from hybrid.graph import GraphSnapshot
from hybrid.jit import ir, stack
from hybrid.jit.passes import nests, simplify, updates
from hybrid.jit.types import kind
from hybrid.planning.steps import KernelCall, LibraryCall, RawCall, Step
from hybrid.provider import Context, Library, Operation, Provider, Session, View
from hybrid.task import LibraryTask, Task, map_tasks

_OR_NOT = "or leave out deterministic=True"
_FLOAT_ATOMIC = re.compile(r"\b(?:atom|red)(?:\.[\w:]+)*\.add(?:\.[\w:]+)*\.b?f\d\d")


def repeatable(operation: Operation) -> Operation:
    """The form of `operation` that its provider vouches for. It may have other constant arguments."""
    found = registry.find(operation.provider).deterministic(operation)
    if not isinstance(found, Operation):
        raise ProviderError(f"`deterministic` must give an Operation, not {type(found).__name__}")
    return found


def apply(snapshots: Sequence[GraphSnapshot]) -> list[GraphSnapshot]:
    def changed(task: Task) -> Task:
        if not isinstance(task, LibraryTask) or task.operation.empty:
            return task
        with blame(task.name, foreign=task.operation.provider):
            return replace(task, operation=repeatable(task.operation))

    return [replace(snapshot, _tasks=map_tasks(snapshot._tasks, changed)) for snapshot in snapshots]


def require(step: Step, *, optimize: bool) -> None:
    """Refuse a step whose results may depend on the order in which threads run."""
    with blame(step._name):
        for call in step._calls:
            if isinstance(call, KernelCall):
                with stack.room(deep=True):
                    for body in _lowerings(call.traced.function, optimize):
                        _refuse_atomics(body)
            elif isinstance(call, LibraryCall) and type(call.provider).deterministic is Provider.deterministic:
                call.provider.deterministic(call.operation)  # another provider's expansion has brought it in
            elif isinstance(call, RawCall) and (found := _FLOAT_ATOMIC.search(call.module.code)):
                raise CompileError(
                    f"{call.task.kernel.name} adds floats atomically ({found[0]}), in an order that varies. Store "
                    f"each block's sum and add them in another task, {_OR_NOT}",
                    call.task.span,
                )


def _lowerings(function: ir.Function, optimize: bool) -> Iterator[ir.Body]:
    """With its checks and without, since they decide which nests collapse, and so which updates become atomics."""
    body = function.body
    if function.geometry:
        yield body
    elif ir.contains(body, ir.Update):
        bare = simplify.prune(ir.transform(ir.essential(body), lambda s: [] if isinstance(s, ir.Check) else [s]))
        yield from (updates.resolve(nests.collapse(each) if optimize else each) for each in (body, bare))


def _refuse_atomics(body: ir.Body) -> None:
    for stmt in body:
        if isinstance(stmt, ir.Parallel):
            _refuse_in_loop(stmt)
        else:
            for block in ir.blocks(stmt):
                _refuse_atomics(block)


def _refuse_in_loop(loop: ir.Parallel) -> None:
    found: dict[ir.Buffer, dict[ir.Stmt, tuple[str, tuple[ir.Expr, ...]]]] = defaultdict(dict)
    used = ir.used(loop.body)
    for stmt in ir.walk(loop.body):
        if isinstance(stmt, ir.Atomic):
            found[stmt.buffer][stmt] = stmt.op, (stmt.operand,)
        elif isinstance(stmt, ir.Addressed) and stmt.instruction.name.startswith("fetch_"):
            found[stmt.buffer][stmt] = stmt.instruction.name.removeprefix("fetch_"), stmt.args
            if any(old in used for old in stmt.targets):
                _refuse(stmt, f"uses the old value of an atomic on {stmt.buffer.name!r}", "Use a scan, or two tasks")
    for buffer, atomics in found.items():
        (first, (op, operands)), name = next(iter(atomics.items())), repr(buffer.name)
        if len(set(atomics.values())) == 1 and all(isinstance(operand, ir.Const) for operand in operands):
            continue  # every order is the same order
        for stmt, (other, operands) in atomics.items():
            inexact = any(kind(dtype) in "fc" for dtype in (buffer.type.dtype, *(each.dtype for each in operands)))
            if other != op:
                _refuse(stmt, f"updates {name} with two kinds of atomic", "Give each kind its own array, or task")
            if op in ("exchange", "cas"):
                _refuse(first, f"leaves in {name} the value of one thread", "Choose with ctx.atomic_min or atomic_max")
            if inexact and op in ("add", "multiply"):
                fix = "Give each element one iteration that gathers its terms, or accumulate integers"
                _refuse(stmt, f"accumulates floats in {name} with atomics", fix)
            if inexact and op in ("minimum", "maximum"):
                _refuse(stmt, f"keeps in {name} the first NaN or zero to arrive", "Use the builtin min or max")


def _refuse(stmt: ir.Stmt, cause: str, fix: str) -> NoReturn:
    raise CompileError(f"this {cause}, so the result depends on the order of the threads. {fix}, {_OR_NOT}", stmt.span)


class Untimed(Provider):
    """Opens a provider with a deterministic session, whichever device lends it."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def libraries(self) -> Iterable[Library]:
        return self._provider.libraries()

    def reference(self, operation: Operation, arrays: Mapping[str, Any]) -> None:
        self._provider.reference(operation, arrays)

    def open(self, session: Session) -> Context:
        return self._provider.open(_Session(session))


class _Session:
    """It times nothing, and has a memory of its own, which no timing has reached."""

    deterministic = True

    def __init__(self, session: Session) -> None:
        self._session, self.device, self.stream = session, session.device, session.stream

    def scratch(self, like: View | int) -> contextlib.AbstractContextManager[int]:
        return self._session.scratch(like)

    def time(self, enqueue: Callable[[], None]) -> float:
        raise ProviderError("a deterministic plan times nothing. Where `session.deterministic`, choose by a fixed rule")

    def recall(self, key: str) -> str | None:
        return self._session.recall(f"deterministic {key}")

    def remember(self, key: str, value: str) -> None:
        self._session.remember(f"deterministic {key}", value)
