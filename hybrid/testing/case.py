"""One call of an operation, on sample arrays."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hybrid import foreign
from hybrid.errors import GraphError
from hybrid.graph import TaskGraph
from hybrid.task import is_operation, unwrapped
from hybrid.view import Memory, View, describe, require_writeable

Draw = Callable[[np.random.Generator], ArrayLike]


class Case:
    """An operation with sample arguments, as `TaskGraph.library_task` takes them. Its methods give changed copies."""

    def __init__(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not is_operation(op):
            raise GraphError(
                "a case starts with a provider's operation (see hy.provider.operation), uncalled, "
                f"as in Case(cublas.gemm, a, b, out). This is a {type(op).__name__}"
            )
        self._op, self._args, self._kwargs = op, args, kwargs
        self._draws: tuple[tuple[View, Draw], ...] = ()
        self._tolerance: float | None = None

    def with_fresh(self, array: Any, draw: Draw) -> Case:
        """Take the new values of `array`, which is an argument or a sparse matrix's `.data`, from `draw(rng)`."""
        view = foreign.as_view(array)
        if not isinstance(view._storage, Memory) or not callable(draw):
            raise GraphError("with_fresh takes a sample array, and a function from a NumPy Generator to its new values")
        require_writeable(view, "the array given to with_fresh")
        case = copy.copy(self)
        case._draws += ((view, draw),)
        return case

    def with_tolerance(self, tolerance: float) -> Case:
        """Let floating results differ by this fraction of their largest magnitude."""
        if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
            raise GraphError(f"a tolerance is a number that is zero or more, such as 1e-3, not {tolerance!r}")
        case = copy.copy(self)
        case._tolerance = float(tolerance)
        return case

    @property
    def _name(self) -> str:
        return str(getattr(unwrapped(self._op), "__name__", "operation"))

    def _graph(self) -> TaskGraph:
        return TaskGraph("check").library_task(self._name, self._op, *self._args, **self._kwargs).pin(self._name)

    def __repr__(self) -> str:
        keywords = (f"{name}={_brief(value)}" for name, value in self._kwargs.items())
        return f"{self._name}({', '.join([*map(_brief, self._args), *keywords])})"


def _brief(value: Any) -> str:
    if isinstance(value, (np.ndarray, View)):
        return describe(value)  # type: ignore[arg-type]
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_brief, value))})"
    if value is None or isinstance(value, (str, numbers.Number)):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))
