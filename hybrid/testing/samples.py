"""A case's values, old and new, and the reference's answers for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid.provider
from hybrid import foreign, registry
from hybrid.array import Array
from hybrid.devices.base import Device
from hybrid.errors import HybridError, blame
from hybrid.graph import TaskGraph
from hybrid.jit.types import kind
from hybrid.plan import ExecutionPlan
from hybrid.provider import Access, Operation
from hybrid.task import LibraryTask, leaves
from hybrid.testing.case import Case
from hybrid.testing.report import Fault, Misuse
from hybrid.view import Memory, View, describe, overlaps, repeats_elements, wrap

Values = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Sample:
    given: Values
    """Each argument before the call."""
    expected: Values
    """Each written argument after it."""
    refusal: str | None
    """What `reference` raised on the operation as it was made, if the answer had to come through `expand`."""


def operation_of(graph: TaskGraph) -> Operation:
    (task,) = graph.snapshot()._tasks
    assert isinstance(task, LibraryTask)
    return task.operation


def _elements(view: View) -> Array | NDArray[Any]:
    storage = view._storage
    assert isinstance(storage, Memory)
    if storage.device is not None:
        return Array(storage, view._offset, view.shape, view.strides, view.dtype)
    return wrap(
        view._offset, view.shape, view.strides, view.dtype.newbyteorder() if storage.swapped else view.dtype, view
    )


def read(view: View) -> NDArray[Any]:
    if not isinstance(view._storage, Memory):
        return np.zeros(view.shape, view.dtype)
    return np.array(_elements(view), view.dtype, order="C")


def _write(view: View, values: NDArray[Any]) -> None:
    target = _elements(view)
    if isinstance(target, Array):
        target.copy_from(values)
    else:
        target[...] = values


def _changeable(view: View) -> bool:
    return isinstance(view._storage, Memory) and view.writeable and not repeats_elements(view)


@contextlib.contextmanager
def restoring(views: list[View]) -> Iterator[None]:
    saved = [(view, read(view)) for view in views if _changeable(view)]
    try:
        yield
    finally:
        for view, values in saved:
            _write(view, values)


def outputs(operation: Operation) -> dict[str, View]:
    return {
        name: argument.array
        for name, argument in operation.arguments.items()
        if argument.access is not Access.READ and isinstance(argument.array._storage, Memory)
    }


def draw(case: Case, operation: Operation) -> tuple[Sample, Sample]:
    """The case's own values, and new ones. The new ones pass through the user's arrays, as a program's would."""
    _require_values(case, operation)
    held = _held(case)
    known = [*held, *(argument.array for argument in operation.arguments.values())]
    for view, _ in case._draws:
        if view.size and not any(overlaps(view, other) for other in known):
            raise Misuse(f"with_fresh was given an array, {describe(view)}, that {case} does not use. Pass its own")
    first = _sample(_given(operation), operation)
    rng = np.random.default_rng(0)
    with restoring([*held, *(view for view, _ in case._draws)]):
        for view in held:
            # Scaling keeps signs, zeros and magnitudes. Integers may be indices, which a guess could put out of range.
            if kind(view.dtype) in "fc" and _changeable(view):
                with np.errstate(all="ignore"):
                    _write(view, np.asarray(read(view) * rng.uniform(0.5, 0.9, view.shape)).astype(view.dtype))
        for view, fresh in case._draws:
            values = np.asarray(fresh(rng))
            if values.shape != view.shape:
                raise Misuse(
                    f"with_fresh's function gave the shape {values.shape} for {describe(view)}. Give the array's own"
                )
            _write(view, values.astype(view.dtype))
        try:
            # An operation that copied its input when it was made shows against one that is made now.
            return first, _sample(_given(operation), operation_of(case._graph()))
        except HybridError as error:
            raise Misuse(
                f"{case} runs on its own values, but not on new ones ({error}). "
                "Give new values that it can take with Case.with_fresh"
            ) from error


def _require_values(case: Case, operation: Operation) -> None:
    arguments = operation.arguments
    if all(argument.access is Access.READ for argument in arguments.values()):
        fix = "Declare each output, as in Argument(out, Access.WRITE)"
        raise Fault("access", "every argument is declared READ, so the operation has no result", fix)
    fix = "Pass a NumPy array in place of a hy.temp"
    if not outputs(operation):
        raise Misuse(f"{case} writes no array that can be read back. {fix}")
    for name, argument in arguments.items():
        if argument.access in (Access.READ, Access.READ_WRITE) and not isinstance(argument.array._storage, Memory):
            raise Misuse(f"{case} reads {name!r}, which has no values. {fix}")


def _held(case: Case) -> list[View]:
    """The arrays among the case's arguments, and the values of its sparse matrices."""
    given = [*case._args, *case._kwargs.values()]
    flat = leaves(tuple(tuple(value) if isinstance(value, list) else value for value in given))
    found = [getattr(value, "data", None) if isinstance(getattr(value, "format", 0), str) else value for value in flat]
    return [foreign.as_view(value) for value in found if foreign.is_array(value) and getattr(value, "dtype", 0) != "O"]


def _given(operation: Operation) -> Values:
    if operation.refresh:
        with blame(operation.function, foreign=operation.provider):
            operation.refresh()
    return {name: read(argument.array) for name, argument in operation.arguments.items()}


def _sample(given: Values, operation: Operation) -> Sample:
    """The answer comes from dense arrays that share nothing, so that layout and overlap play no part in it."""
    values = _given(operation)
    access = {name: argument.access for name, argument in operation.arguments.items()}
    provider = registry.find(operation.provider)

    def dense() -> Values:
        return {name: np.zeros_like(v) if access[name] is Access.WRITE else v.copy() for name, v in values.items()}

    arrays, refusal = dense(), None
    try:
        with np.errstate(all="ignore"):
            provider.reference(operation, arrays)
    except Exception as error:  # it need take only what `expand` gives
        arrays, refusal = dense(), f"{type(error).__name__}: {error}"
        run_on("cpu", operation, arrays)
    for name in values:
        if access[name] is Access.READ and arrays[name].tobytes() != values[name].tobytes():
            fix = "Work on a copy of it, or declare it READ_WRITE"
            raise Fault("inputs", f"`reference` changed {name!r}, which is declared READ", fix, name)
    return Sample(given, {name: arrays[name] for name in outputs(operation)}, refusal)


def run_on(device: str | Device, original: Operation, arrays: Values) -> None:
    """Run the operation with these arrays in place of its own."""
    arguments = {name: replace(a, array=foreign.as_view(arrays[name])) for name, a in original.arguments.items()}
    moved = hybrid.provider.operation(lambda: replace(original, arguments=arguments, refresh=None))
    graph = TaskGraph("check").library_task(original.function, moved).pin(original.function)
    with ExecutionPlan(graph, device=device) as plan:
        plan.execute()
