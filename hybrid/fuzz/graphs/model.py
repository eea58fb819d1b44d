"""The manual's meaning of a plan, in plain Python: an array is a list of positions, and a transfer is a mask."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

import hybrid as hy
from hybrid.fuzz.graphs.arithmetic import ABSORBING, LIBRARY, Unspecified, rounding
from hybrid.fuzz.graphs.kernels import ELEMENTWISE, IN_PLACE, UPDATES


class Block:
    """One allocation. Row 0 of `values` is the host's copy, and row 1 the device's. `slack` is 0 where exact."""

    def __init__(self, kind: str, size: int, dtype: Any) -> None:
        self.kind, self.values, self.slack = kind, np.zeros((2, size), dtype), np.zeros((2, size))
        self.valid, self.in_flight = np.zeros(size, bool), np.zeros(size, bool)

    def move(self, where: Any, to: int) -> None:
        for plane in (self.values, self.slack):
            plane[to, where] = plane[1 - to, where]


@dataclass(frozen=True, eq=False)
class Elements:
    block: Block
    at: Any
    frozen: bool = False

    def change(self, how: Callable[[Any], Any]) -> Elements:
        return replace(self, at=how(self.at))

    @property
    def T(self) -> Any:
        return self.change(np.transpose)

    def transpose(self, *axes: int) -> Any:
        return self.change(lambda at: at.transpose(axes))

    def reshape(self, *shape: int) -> Any:
        return self.change(lambda at: at.reshape(shape))

    def __getitem__(self, key: Any) -> Any:
        return self.change(lambda at: at[key])

    def same(self, other: Elements) -> bool:
        return self.block is other.block and np.array_equal(self.at, other.at)

    def meets(self, other: Elements) -> bool:
        return self.block is other.block and bool(np.isin(self.at, other.at).any())


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    default: Any
    changes: tuple[Callable[[Any], Any], ...] = ()
    reshaped: bool = False

    @property
    def T(self) -> Parameter:
        return replace(self, changes=(*self.changes, lambda x: x.T))

    def transpose(self, *axes: int) -> Parameter:
        return replace(self, changes=(*self.changes, lambda x: x.transpose(*axes)))

    def reshape(self, *shape: int) -> Parameter:
        return replace(self, changes=(*self.changes, lambda x: x.reshape(*shape)), reshaped=True)

    def __getitem__(self, key: Any) -> Parameter:
        return replace(self, changes=(*self.changes, lambda x: x[key]))


@dataclass(frozen=True)
class Sparse:
    data: Any
    rows: Any
    columns: Any
    shape: tuple[int, int]


@dataclass(frozen=True)
class Work:
    kind: str
    """kernel, library, loop or branch."""
    function: Any
    args: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    bodies: tuple[tuple[Work, ...], ...] = ()
    updates: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.kind))

    def map(self, change: Callable[[Any], Any]) -> Work:
        args = tuple(replace(a, data=change(a.data)) if isinstance(a, Sparse) else change(a) for a in self.args)
        bodies = tuple(tuple(work.map(change) for work in body) for body in self.bodies)
        return replace(self, args=args, keywords={k: change(v) for k, v in self.keywords.items()}, bodies=bodies)

    def sides(self) -> tuple[list[Any], list[Elements]]:
        """Its inputs, numbers included, and its outputs."""
        cut = len(self.args) - (2 if self.name == "split" else self.kind != "branch")
        given = (value for key, value in self.keywords.items() if key not in ("window", "stride", "padding"))
        inputs = [a.data if isinstance(a, Sparse) else a for a in (*self.args[:cut], *given)]
        return [a for a in inputs if not isinstance(a, (str, type(None)))], [
            a for a in self.args[cut:] if a is not None
        ]


class Sequential:
    """Stands for a `hy.TaskGraph`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tasks: list[Work] = []
        self.declared: list[tuple[str, Elements]] = []

    def _add(self, work: Work) -> Self:
        self.tasks.append(work)
        return self

    def task(self, name: str, function: Any, *args: Any) -> Self:
        return self._add(Work("kernel", function, args, updates=function.__name__ in UPDATES))

    def library_task(self, name: str, function: Any, *args: Any, **keywords: Any) -> Self:
        updates = function.__name__ in ("axpy", "scal") or bool(keywords.get("beta", 0) != 0)
        return self._add(Work("library", function, args, keywords, updates=updates))

    def loop_while(self, name: str, flag: Any, body: Self, max_iterations: Any, iterations: Any) -> Self:
        return self._add(Work("loop", None, (flag, max_iterations, iterations), bodies=(tuple(body.tasks),)))

    def branch(self, name: str, flag: Any, *bodies: Self) -> Self:
        return self._add(Work("branch", None, (flag,), bodies=tuple(tuple(body.tasks) for body in bodies)))

    def pin(self, name: str) -> Self:
        return self

    def _declare(self, rule: str, array: Elements) -> Self:
        self.declared += [(rule, array)] * (array.block.kind == "host")
        return self

    def transfer_to_device(self, array: Elements, mode: Any = hy.EVERY_EXECUTION) -> Self:
        return self._declare("up" if mode is hy.EVERY_EXECUTION else "first", array)

    def transfer_to_host(self, array: Elements, mode: Any = hy.EVERY_EXECUTION) -> Self:
        return self._declare("down" if mode is hy.EVERY_EXECUTION else "demand", array)

    def persist_on_device(self, array: Elements) -> Self:
        return self._declare("persist", array)

    def consume_from_device(self, array: Elements) -> Self:
        return self._declare("consume", array)


class Masks(dict[tuple[str, Block], Any]):
    """Named sets of each block's elements, empty at first."""

    def __missing__(self, key: tuple[str, Block]) -> Any:
        return self.setdefault(key, np.zeros_like(key[1].valid))


def _may_be_idle(work: Work, reads: list[Elements], outputs: list[Elements]) -> bool:
    """Reads and writes are inferred, and so leave out those that provably have no effect."""
    choices = "copy", "head", "masked", "relu", "rectify", "maximum", "scale", "number"
    itself = work.name in choices and reads[0].same(outputs[0])
    integers = outputs and outputs[0].block.values.dtype.kind in "iu"
    ignored = (work.name in ("affine", "scale") and integers) or work.name == "leading"
    ignored = (ignored and work.args[1] == 0) or (work.name == "shift" and outputs[0].at.shape[1] == 1)
    ignored = ignored or (work.name == "clamp" and outputs[0].block.values.dtype.kind == "u")
    alpha = work.args[0] if work.name in ("axpy", "scal") else work.keywords.get("alpha")
    neutral = not isinstance(alpha, Elements) and alpha == int(work.name == "scal")
    return itself or ignored or neutral or not all(x.at.size for x in (*reads, *outputs))


def _refuse_clashes(work: Work, reads: list[Elements], outputs: list[Elements], idle: bool) -> None:
    for out in outputs:
        if out.frozen:
            raise Unspecified("it may not be written") if idle else hy.GraphError("a read-only array is written")
        for other in (*reads, *outputs) if work.kind != "library" else ():
            if other is not out and out.meets(other) and not (out.same(other) and work.name in IN_PLACE):
                if out.same(other) or work.kind != "kernel" or idle:
                    raise Unspecified("a race")
                raise hy.GraphError("a written argument shares elements with another")


def _survey(tasks: Sequence[Work], sets: Masks, certain: Masks, nested: bool) -> None:
    """Finds what the tasks need and write. `certain` is what has been overwritten whenever this point is reached."""
    for work in tasks:
        inputs, outputs = work.sides()
        reads = [x for x in inputs if isinstance(x, Elements)]
        _refuse_clashes(work, reads, outputs, idle := _may_be_idle(work, reads, outputs))
        for x in (*reads, *outputs) if idle else ():
            sets["perhaps", x.block][x.at] = True
        for x in (*reads, *outputs * work.updates):
            if x.block.kind == "temp" and not certain["set", x.block][x.at].all():
                surely = work.name in ELEMENTWISE and work.name != "masked" and not (nested or idle)
                if surely and not sets["written", x.block][x.at].any():
                    raise hy.GraphError("a temporary is read before it is written")
                raise Unspecified("a temporary may be read before it is written")
            sets["needed", x.block][x.at] |= ~sets["overwritten", x.block][x.at]
        for body in work.bodies:
            _survey(body, sets, Masks({key: mask.copy() for key, mask in certain.items()}), True)
        for out in outputs:
            if nested:
                sets["needed", out.block][out.at] |= ~sets["overwritten", out.block][out.at]
            else:
                sets["overwritten", out.block][out.at] = True
            sets["written", out.block][out.at] = certain["set", out.block][out.at] = True


def _route(block: Block, graphs: Sequence[Masks]) -> Any:
    """Adds each graph's uploads and downloads of a host array. Gives the elements that the device keeps."""

    def anywhere(*names: str) -> Any:
        return np.any([sets[name, block] for sets in graphs for name in names], axis=0)

    once, held = anywhere("first", "persist"), anywhere("first", "persist", "demand", "consume")
    there = newer = np.zeros_like(once)
    if (held & anywhere("perhaps")).any():
        raise Unspecified("a task may or may not use an array that the device keeps")
    for sets in graphs:
        up, first, down, demand, persist, consume = rules = [
            sets[rule, block] for rule in ("up", "first", "down", "demand", "persist", "consume")
        ]
        if (up & once | consume & (up | first | ~there) | down & (demand | persist)).any():
            raise hy.GraphError("the declarations conflict")
        written, named = sets["written", block], np.any(rules, axis=0)
        needed = sets["needed", block] | named & ~sets["overwritten", block]
        sets["taken", block] = taken = consume | needed & newer & ~once & ~up
        sets["upload", block], sets["once", block] = needed & ~once & ~taken | up, needed & once
        sets["download", block] = download = written & ~anywhere("persist") & ~demand | down
        sets["touched", block] = touched = needed | written | named
        there, newer = there | touched, (newer | written) & ~download
    return held


def _absorbs(tasks: Sequence[Work]) -> bool:
    return any(work.name in ABSORBING or any(map(_absorbs, work.bodies)) for work in tasks)


class Interpreter:
    """Stands for a plan. Given `noise`, it moves each inexact result about by the size of its rounding."""

    def __init__(self, graphs: Sequence[Sequential], noise: Callable[[int], Any] | None) -> None:
        self.graphs, self.noise = graphs, noise
        self.held = self._bind({})[2]
        self.absorbs = any(_absorbs(graph.tasks) for graph in graphs)

    def _bind(self, given: Mapping[str, Any]) -> tuple[list[list[Work]], list[Masks], dict[Block, Any]]:
        wholes: dict[str, Elements] = {}
        reshaped, fixed = set(), {x.block for graph in self.graphs for _, x in graph.declared}
        unused = set(given)

        def resolve(x: Any) -> Any:
            if not isinstance(x, Parameter):
                fixed.update([x.block] if isinstance(x, Elements) else [])
                return replace(x) if isinstance(x, Elements) else x
            unused.discard(x.name)
            if not isinstance(whole := given.get(x.name, x.default), Elements):
                return whole
            wholes[x.name] = whole
            reshaped.update([x.name] * x.reshaped)
            return functools.reduce(lambda view, change: change(view), x.changes, replace(whole))

        tasks = [[work.map(resolve) for work in graph.tasks] for graph in self.graphs]
        if unused:
            raise hy.GraphError("no such Param")
        users = collections.Counter([*fixed, *(whole.block for whole in wholes.values())])
        if any(users[wholes[name].block] > 1 and not wholes[name].at.flags.c_contiguous for name in reshaped):
            raise Unspecified("an array that must be copied to be reshaped may overlap another")
        surveys = [Masks() for _ in tasks]
        for graph, works, sets in zip(self.graphs, tasks, surveys, strict=True):
            _survey(works, sets, Masks(), False)
            for rule, x in graph.declared:
                sets[rule, x.block][x.at] = True
            for whole in wholes.values():
                if sets["written", whole.block][whole.at].any():
                    sets["busy", whole.block][whole.at] = True
        hosts = dict.fromkeys(block for sets in surveys for _, block in sets if block.kind == "host")
        held = {block: _route(block, surveys) for block in hosts}
        if any(held[whole.block].any() for whole in wholes.values() if whole.block in held):
            raise Unspecified("a Param is given an array that the device keeps")
        return tasks, surveys, held

    def execute(self, only: str | None = None, /, **given: Any) -> None:
        tasks, surveys, hosts = self._bind(given)
        for graph, works, sets in zip(self.graphs, tasks, surveys, strict=True):
            if only not in (None, graph.name):
                continue
            if any((sets["taken", block] & ~block.valid).any() for block in hosts):
                raise hy.GraphError("the graph that leaves the array on the device has not run")
            for block in hosts:
                block.move(sets["upload", block] | sets["once", block] & ~block.valid, to=1)
            self._run(works)
            for block in hosts:
                block.move(sets["download", block], to=0)
                block.valid |= sets["touched", block]
                block.in_flight |= sets["download", block] | sets["busy", block]

    launch = execute

    def __getitem__(self, name: str) -> Any:
        run = functools.partial(self.execute, name)
        return types.SimpleNamespace(execute=run, launch=run)

    def transfer_to_host(self, x: Elements) -> None:
        if not (x.block in self.held and self.held[x.block][x.at].all() and x.block.valid[x.at].any()):
            raise Unspecified("the device need not hold these elements")
        x.block.move(x.at[x.block.valid[x.at]], to=0)

    def close(self) -> None:
        """It holds nothing."""

    def _run(self, tasks: Sequence[Work]) -> None:
        for work in tasks:
            if not work.bodies:
                self._compute(work)
            elif work.kind == "branch":
                for body in work.bodies[not _value(work.args[0]).item() :][:1]:
                    self._run(body)
            else:
                (flag, most, iterations), count = work.args, 0
                while _value(flag).item() and (most is None or count < most):
                    self._run(work.bodies[0])
                    if (count := count + 1) > 20:
                        raise Unspecified("the loop may never end")
                if iterations is not None:
                    iterations.block.values[1, iterations.at] = count

    def _compute(self, work: Work) -> None:
        inputs, outputs = work.sides()
        if not outputs[0].at.size:
            return
        old = outputs * work.updates
        exact = not any(x.block.slack[1, x.at].any() for x in (*inputs, *old) if isinstance(x, Elements))
        values = [*map(_value, inputs)], [*map(_value, old)], _value(outputs[0])
        if work.name == "matmul" and "activation" in work.keywords and not all(np.isfinite(x).all() for x in values[0]):
            raise Unspecified("the relu that a user asks cuBLASLt for may turn NaN into zero")
        slack = rounding(work.name, *values, exact, self.absorbs)
        arrays: list[tuple[Elements, Any]] = []

        def argument(x: Any) -> Any:
            if isinstance(x, Sparse):
                dense = np.zeros(x.shape, (data := argument(x.data)).dtype)
                np.add.at(dense, (x.rows, x.columns), data)
                return dense
            if not isinstance(x, Elements):
                return x
            if not any(x.same(other) for other, _ in arrays):
                value = _value(x)  # an inexact task is judged against float64
                arrays.append(
                    (x, value.astype(np.result_type(value, float)) if slack and value.dtype.kind in "fc" else value)
                )
            return next(value for other, value in arrays if x.same(other))

        args, keywords = [*map(argument, work.args)], {key: argument(x) for key, x in work.keywords.items()}
        with np.errstate(all="ignore"):
            if work.kind == "kernel":
                work.function(*args)
            else:
                args[-1][...] = LIBRARY[work.name](*args, **keywords)
        for out in outputs:
            value, error = argument(out), slack
            if slack:  # a sum of terms of one sign is far larger than any, and so is its last bit
                error = slack + float(np.finfo(_value(out).dtype).eps) * np.abs(
                    np.nan_to_num(value, posinf=0, neginf=0)
                )
            if slack and self.noise:
                shake = self.noise(2 * value.size)
                shake = shake.view(complex) if value.dtype.kind == "c" else shake[::2]
                value = value + error * shake.reshape(value.shape)
            out.block.values[1, out.at], out.block.slack[1, out.at] = value, error


def _value(x: Any) -> Any:
    return x.block.values[1, x.at] if isinstance(x, Elements) else np.asarray(x)
