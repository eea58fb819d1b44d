"""Lets the like layers of a network share a kernel's trace, and its generated source."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import io
import pickle
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid.jit import ir
from hybrid.jit.program import Target, Trace, trace
from hybrid.jit.report import Site

_known: contextvars.ContextVar[dict[Hashable, Trace] | None] = contextvars.ContextVar("traces", default=None)
_DEEPEST = 4


class _Unlike(Exception):
    """An argument whose value cannot be compared."""


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """For one build, as the next one reads the kernels' globals again."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def shared_trace(
    function: Callable[..., object],
    args: Sequence[Any],
    parameters: Sequence[ir.Buffer],
    geometry: ir.Geometry | None,
    *,
    checked: bool,
) -> Trace:
    known, key = _known.get(), None
    if known is not None:
        with contextlib.suppress(_Unlike):
            key = _form((function, *args), {each: k for k, each in enumerate(parameters)}), geometry, checked
    if known is None or key is None:
        return trace(function, args, parameters, geometry, checked=checked)
    if key not in known:
        known[key] = trace(function, args, parameters, geometry, checked=checked)
    return known[key]


class _WithoutTasks(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Site, (value.parts, value.span, value.where)) if type(value) is Site else NotImplemented


def fingerprint(traced: Trace, target: Target) -> Hashable:
    """Traces with the same one generate the same program, but for its name.

    A pickle numbers the variables as it meets them. It is never loaded.
    """
    file = io.BytesIO()
    has_checks = traced.checked or target == "cpu"  # and those of a fused kernel name their tasks
    try:
        (pickle.Pickler if has_checks else _WithoutTasks)(file).dump(traced.function)
    except RecursionError:
        return id(traced.function), traced.overlap
    return hashlib.sha256(file.getvalue()).digest(), traced.checked, traced.overlap


def _form(value: Any, positions: dict[ir.Buffer, int], depth: int = 0) -> object:
    if isinstance(value, ir.Buffer):
        return positions[value], value.name, value.type, value.by_value
    if isinstance(value, ir.Number):
        return ir.Number, _form(value.buffer, positions), value.weak
    if isinstance(value, tuple) and depth < _DEEPEST:
        return type(value), tuple(_form(item, positions, depth + 1) for item in value)
    if type(value) in (float, complex) or isinstance(value, np.generic):  # -0.0 equals 0.0, and NaN nothing
        return type(value), np.array(value).tobytes()
    if value is None or type(value) in (bool, int, str, type, types.FunctionType):
        return type(value), value
    raise _Unlike
