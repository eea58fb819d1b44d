"""What a graph is made of: tasks, and declarations about transfers."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hybrid import foreign, limits
from hybrid.errors import GraphError, users_line
from hybrid.grid import Grid, checked
from hybrid.jit.errors import Span
from hybrid.provider import Operation
from hybrid.raw import CudaKernel, checked_options
from hybrid.view import Storage, View

UNLIMITED = 2**63 - 1


class Mode(enum.Enum):
    FIRST_EXECUTION = "first execution"
    EVERY_EXECUTION = "every execution"
    ON_DEMAND = "on demand"

    def __repr__(self) -> str:
        return f"hy.{self.name}"


class Rule(enum.Enum):
    """The values are how a user writes them."""

    UPLOAD_FIRST = "transfer_to_device(mode=hy.FIRST_EXECUTION)"
    UPLOAD_EVERY = "transfer_to_device(mode=hy.EVERY_EXECUTION)"
    DOWNLOAD_EVERY = "transfer_to_host(mode=hy.EVERY_EXECUTION)"
    DOWNLOAD_ON_DEMAND = "transfer_to_host(mode=hy.ON_DEMAND)"
    PERSIST = "persist_on_device"
    CONSUME = "consume_from_device"


@dataclass(frozen=True)
class Declaration:
    rule: Rule
    view: View


@dataclass(frozen=True)
class Rows:
    """The `count` rows, of `total`, that a streamed kernel's views of `buffers` hold. The scalar `first` says which."""

    total: int
    count: int
    first: View
    buffers: frozenset[Storage]


@dataclass(frozen=True)
class KernelTask:
    name: str
    function: Callable[..., object]
    args: tuple[Any, ...]
    """Arrays are views here, in tuples too."""
    options: tuple[str, ...] = ()
    grid: Grid | None = None
    implicit: bool = False
    """The plan added it for a Param."""
    rows: Rows | None = None
    pinned: bool = False

    @staticmethod
    def of(
        name: str,
        function: Callable[..., object],
        args: Iterable[Any],
        options: Iterable[str] = (),
        grid: Grid | None = None,
    ) -> KernelTask:
        if not callable(function):
            raise GraphError(
                f"expected a Python function, but got {type(function).__name__}. Pass it without calling it"
            )
        if is_operation(function):
            raise GraphError(f"{unwrapped(function).__name__} is a provider's operation. Add it with .library_task")
        flags = checked_options(options)
        return KernelTask(name, function, _as_views(args), flags, None if grid is None else checked(grid))

    def views(self) -> Iterator[View]:
        return (leaf for leaf in leaves(self.args) if isinstance(leaf, View))


@dataclass(frozen=True)
class RawTask:
    name: str
    kernel: CudaKernel
    args: tuple[Any, ...]
    options: tuple[str, ...]
    grid: Grid
    span: Span | None
    """Where it joined the graph."""

    @staticmethod
    def of(name: str, kernel: CudaKernel, args: Iterable[Any], options: Iterable[str], grid: Grid | None) -> RawTask:
        if grid is None:
            raise GraphError("a hy.CudaKernel needs the shape of its launch: grid=hy.Grid(groups=..., group_size=...)")
        return RawTask(name, kernel, _as_views(args), checked_options(options), checked(grid), users_line())

    def views(self) -> Iterator[View]:
        return (leaf for leaf in leaves(self.args) if isinstance(leaf, View))


@dataclass(frozen=True)
class LibraryTask:
    name: str
    operation: Operation
    pinned: bool = False

    def views(self) -> Iterator[View]:
        return (argument.array for argument in self.operation.arguments.values())


@dataclass(frozen=True)
class ControlTask:
    """A loop over one body, or a branch between one or two."""

    name: str
    flag: View
    bodies: tuple[tuple[Task, ...], ...]
    loops: bool
    limit: int | View = UNLIMITED
    iterations: View | None = None
    depth: int = 1
    """How deep loops and branches nest in it, counting itself."""

    def views(self) -> Iterator[View]:
        """Its own, without those of its bodies."""
        return (view for view in (self.flag, self.limit, self.iterations) if isinstance(view, View))


Task = KernelTask | RawTask | LibraryTask | ControlTask


def _as_views(args: Iterable[Any]) -> Any:
    limits.count_arguments(args := tuple(args))
    return map_arrays(args, foreign.as_view)


def size(task: Task) -> limits.Size:
    """Without its bodies."""
    given = task.args if isinstance(task, (KernelTask, RawTask)) else tuple(task.views())
    return limits.Size(1, limits.count_arguments(given))


def walk(tasks: Iterable[Task]) -> Iterator[Task]:
    """Every task, those in bodies too."""
    for task in tasks:
        yield task
        for body in task.bodies if isinstance(task, ControlTask) else ():
            yield from walk(body)


def map_tasks(tasks: Iterable[Task], change: Callable[[Task], Task]) -> tuple[Task, ...]:
    """Replace every task with `change(task)`, innermost first."""
    return tuple(
        change(replace(t, bodies=tuple(map_tasks(b, change) for b in t.bodies)) if isinstance(t, ControlTask) else t)
        for t in tasks
    )


def map_views(task: Task, change: Callable[[View], View]) -> Task:
    """`task` with its own views changed."""
    if isinstance(task, LibraryTask):
        arguments = {name: replace(a, array=change(a.array)) for name, a in task.operation.arguments.items()}
        return replace(task, operation=replace(task.operation, arguments=arguments))
    if isinstance(task, ControlTask):
        flag, limit, iterations = map_arrays((task.flag, task.limit, task.iterations), change)
        return replace(task, flag=flag, limit=limit, iterations=iterations)
    return replace(task, args=map_arrays(task.args, change))


def unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def is_operation(function: Any) -> bool:
    return bool(getattr(unwrapped(function), "_is_operation", False))


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with its arrays changed. Lists become tuples, so that a later edit cannot reach the graph."""
    result: list[Any] = []
    unfinished: list[tuple[Any, Iterator[Any], list[Any]]] = [(tuple, iter([value]), result)]
    while True:
        kind, rest, done = unfinished[-1]
        for item in rest:
            if isinstance(item, (tuple, list)):
                unfinished.append((type(item) if hasattr(item, "_fields") else tuple, iter(item), []))
                break
            done.append(change(item) if type(item) not in (int, float) and foreign.is_array(item) else item)
        else:
            if done is result:
                return result[0]
            unfinished.pop()
            unfinished[-1][2].append(tuple.__new__(kind, done))


def leaves(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), tuple):
            pending += item[::-1]
        else:
            yield item
