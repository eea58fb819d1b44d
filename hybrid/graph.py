"""The graph builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hybrid import control, foreign
from hybrid.errors import GraphError, blame
from hybrid.grid import Grid
from hybrid.limits import Size
from hybrid.param import Param
from hybrid.provider import Access, Operation
from hybrid.raw import CudaKernel
from hybrid.task import (
    ControlTask,
    Declaration,
    KernelTask,
    LibraryTask,
    Mode,
    RawTask,
    Rule,
    Task,
    is_operation,
    map_tasks,
    size,
    unwrapped,
)
from hybrid.view import Memory, describe, require_writeable


@dataclass(frozen=True)
class GraphSnapshot:
    """A graph as it stood when `TaskGraph.snapshot` was called."""

    name: str
    _tasks: tuple[Task, ...] = field(repr=False)
    _declarations: tuple[Declaration, ...] = field(repr=False)
    _size: Size = field(repr=False)

    def snapshot(self) -> Self:
        return self


class TaskGraph:
    """Tasks in order. It means what calling them one after another in Python means.

    Each method returns the graph, for chaining. One that raises leaves the graph as it was.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise GraphError(f"a graph's name is a string, not {type(name).__name__}")
        self._name = name
        self._tasks: dict[str, Task] = {}
        self._declarations: dict[int, Declaration] = {}
        """By identity, as a body that is used twice brings its own twice."""
        self._size = Size()

    @property
    def name(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"TaskGraph({self._name!r}, tasks={list(self._tasks)})"

    def __copy__(self) -> TaskGraph:
        """A graph to extend separately, over the same arrays."""
        graph = TaskGraph(self._name)
        graph._tasks, graph._declarations, graph._size = dict(self._tasks), dict(self._declarations), self._size
        return graph

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise GraphError(f"a task's first argument is its name, a string, not {type(name).__name__}")
        if name in self._tasks:
            raise GraphError(f"graph {self._name!r} already has a task named {name!r}. Give each task its own name")

    def _add(self, task: Task, *bodies: GraphSnapshot) -> Self:
        self._size = Size.of([self._size, size(task), *(body._size for body in bodies)])
        self._tasks[task.name] = task
        for body in bodies:
            self._declarations |= {id(declaration): declaration for declaration in body._declarations}
        return self

    def task(
        self,
        name: str,
        fn: Callable[..., object] | CudaKernel,
        /,
        *args: Any,
        grid: Grid | None = None,
        options: Iterable[str] = (),
    ) -> Self:
        """Add a Python function or a `hy.CudaKernel`, to be compiled when a plan is built. `options` are NVRTC flags.

        With a `grid` a function is the program of one thread, and its first parameter is a `hy.KernelContext`.
        A `hy.CudaKernel` always needs one.
        """
        self._check_name(name)
        with blame(name):
            if isinstance(fn, CudaKernel):
                return self._add(RawTask.of(name, fn, args, options, grid))
            return self._add(KernelTask.of(name, fn, args, options, grid))

    def library_task(self, name: str, op: Callable[..., Operation], /, *args: Any, **kwargs: Any) -> Self:
        """Add a provider's operation, such as `cublas.gemm`. Its shapes and dtypes are checked now."""
        self._check_name(name)
        what = getattr(unwrapped(op), "__name__", type(op).__name__)
        wrong = GraphError(
            f"{what} is not a provider's operation (see hy.provider.operation). Add a Python function with .task"
        )
        with blame(name, foreign=what):
            # A kernel handed over by mistake would run here, on the user's data.
            if not is_operation(op):
                raise wrong
            try:
                inspect.signature(op).bind(*args, **kwargs)
            except TypeError as error:
                raise GraphError(f"cannot call {what} like this: {error}") from None
            operation = op(*args, **kwargs)
            if not isinstance(operation, Operation):
                raise wrong
            for key, argument in operation.arguments.items():
                if argument.access is not Access.READ:
                    require_writeable(argument.array, repr(key))
            return self._add(LibraryTask(name, operation))

    def pin(self, *names: str) -> Self:
        """Run these tasks as they are written: each in a step of its own, and a library task in its own library."""
        pinned = {}
        for name in names:
            if not isinstance(name, str) or name not in self._tasks:
                raise GraphError(
                    f"graph {self._name!r} has no task named {name!r} to pin. Add the task first; one in the body of "
                    "a loop or a branch is pinned in the body's graph"
                )
            pinned[name] = _pinned(self._tasks[name])
        self._tasks |= pinned
        return self

    def loop_while(
        self,
        name: str,
        flag: Any,
        body: TaskGraph | GraphSnapshot,
        max_iterations: int | Param | None = None,
        iterations: Any = None,
    ) -> Self:
        """Run the graph `body` while the one-element array `flag` is not zero, testing it first.

        Reaching `max_iterations` is no error. The one-element integer array `iterations` receives the count.
        """
        self._check_name(name)
        with blame(name):
            return self._control(control.loop(name, flag, max_iterations, iterations), body)

    def branch(
        self, name: str, flag: Any, then: TaskGraph | GraphSnapshot, otherwise: TaskGraph | GraphSnapshot | None = None
    ) -> Self:
        """Run the graph `then` if the one-element array `flag` is not zero, and else the graph `otherwise`."""
        self._check_name(name)
        with blame(name):
            return self._control(control.branch(name, flag), then, *[otherwise] * (otherwise is not None))

    def _control(self, task: ControlTask, *bodies: Any) -> Self:
        for body in bodies:
            if not isinstance(body, (TaskGraph, GraphSnapshot)):
                raise GraphError(f"a body is a hy.TaskGraph, not {type(body).__name__}. Put its tasks in one")
        snapshots = [body.snapshot() for body in bodies]
        return self._add(control.around(task, [snapshot._tasks for snapshot in snapshots]), *snapshots)

    def transfer_to_device(self, *arrays: Any, mode: Mode = Mode.EVERY_EXECUTION) -> Self:
        """Upload at every execution, or with `hy.FIRST_EXECUTION` only once."""
        rules = {Mode.EVERY_EXECUTION: Rule.UPLOAD_EVERY, Mode.FIRST_EXECUTION: Rule.UPLOAD_FIRST}
        return self._declare(_rule("transfer_to_device", rules, mode), arrays)

    def transfer_to_host(self, *arrays: Any, mode: Mode = Mode.EVERY_EXECUTION) -> Self:
        """Download at every execution, or with `hy.ON_DEMAND` only in `plan.transfer_to_host`."""
        rules = {Mode.EVERY_EXECUTION: Rule.DOWNLOAD_EVERY, Mode.ON_DEMAND: Rule.DOWNLOAD_ON_DEMAND}
        return self._declare(_rule("transfer_to_host", rules, mode), arrays)

    def persist_on_device(self, *arrays: Any) -> Self:
        """Upload at most once, keep on the device between executions and graphs, and download on demand."""
        return self._declare(Rule.PERSIST, arrays)

    def consume_from_device(self, *arrays: Any) -> Self:
        """Use what an earlier graph of the same plan left on the device."""
        return self._declare(Rule.CONSUME, arrays)

    def _declare(self, rule: Rule, arrays: Iterable[Any]) -> Self:
        views = [foreign.as_view(_values(array, rule)) for array in arrays]
        for view in views:
            where = f"graph {self._name!r}: {rule.value} of {describe(view)}"
            if isinstance(view, Param):
                if rule not in (Rule.UPLOAD_EVERY, Rule.DOWNLOAD_EVERY):
                    raise GraphError(
                        f"{where}: the Param {view.name!r} may be another array at each execution, so the device "
                        "cannot keep it. Give it a device array, or use the NumPy array without a Param"
                    )
            elif not isinstance(view._storage, Memory):
                raise GraphError(
                    f"{where}: a temporary lives for one execution, on the device. Use a NumPy array or a hy.Array"
                )
            if rule in (Rule.DOWNLOAD_EVERY, Rule.DOWNLOAD_ON_DEMAND):
                require_writeable(view, f"{where}: it")
        declarations = [Declaration(rule, view) for view in views if not isinstance(view, Param)]
        self._declarations |= {id(declaration): declaration for declaration in declarations}
        return self

    def snapshot(self) -> GraphSnapshot:
        """An immutable copy. It shares the arrays, and does not see tasks that are added later."""
        return GraphSnapshot(self._name, tuple(self._tasks.values()), tuple(self._declarations.values()), self._size)


def _pinned(task: Task) -> Task:
    """A loop or a branch stands for all the tasks in it. Raw CUDA always runs as it is written."""

    def change(each: Task) -> Task:
        return replace(each, pinned=True) if isinstance(each, (KernelTask, LibraryTask)) else each

    return map_tasks([task], change)[0]


def _values(array: Any, rule: Rule) -> Any:
    """A sparse matrix stands for its values. Its structure goes to the device once in any case."""
    form = None if foreign.is_array(array) else getattr(array, "format", None)
    if not isinstance(form, str):
        return array
    if form in ("lil", "dok"):
        raise GraphError(f"{rule.value}: a {form.upper()} matrix has no array of values. Convert it with .tocsr()")
    return getattr(array, "data", array)


def _rule(method: str, rules: dict[Mode, Rule], mode: Mode) -> Rule:
    if not isinstance(mode, Mode) or mode not in rules:
        raise GraphError(f"the mode of {method} is {' or '.join(map(repr, rules))}, not {mode!r}")
    return rules[mode]
