"""Reads an elementwise function as one expression, and finds in it the parts that libraries can apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.jit import ir, ops
from hybrid.jit.fusion import loops
from hybrid.jit.fusion.loops import Refused
from hybrid.jit.linear import Linear
from hybrid.jit.types import F32, F64, I64, DType, kind

LARGEST = 2000
"""Nodes in an expression, counting a shared one at each use."""
_NOT_ELEMENTWISE = "it is not one elementwise loop with one output"


@dataclass(frozen=True)
class Element:
    """The one that each iteration takes of a buffer."""

    buffer: ir.Buffer
    offset: Linear


@dataclass(frozen=True)
class Pointwise:
    loop: ir.Parallel
    inputs: dict[ir.Var, Element]
    output: Element
    value: ir.Expr

    @staticmethod
    def of(body: ir.Body) -> Pointwise:
        if not body or not isinstance(loop := body[-1], ir.Parallel) or ir.has_effects(body[:-1]):
            raise Refused(_NOT_ELEMENTWISE)
        reader, values = _Reader(), dict[Hashable, ir.Expr]()
        reader.run(body[:-1] + loop.body, values)
        if len(reader.outputs) != 1:
            raise Refused(_NOT_ELEMENTWISE)
        ((key, output),) = reader.outputs.items()
        value = values[key]
        used = dict.fromkeys(ir.variables(value))
        if any(isinstance(var, ir.Uniform) for var in used):
            raise Refused(
                "it uses a Param or the number of a row in a batch, and a library's epilogue takes only constants"
            )
        inputs = {var: element for var, element in reader.inputs.values() if var in used}
        terms = (atom for element in (output, *inputs.values()) for atom in element.offset.terms)
        if len(inputs) < len(used) or any(atom not in loop.indices for atom in terms):
            raise Refused("its values depend on where they stand")
        return Pointwise(loop, inputs, output, value)

    def strides(self, by: Element, shape: Sequence[int], steps: Sequence[int], of: Element) -> tuple[int, ...]:
        """`by` walks an array of this shape, with these strides. Gives the strides with which `of` then walks."""
        given = [loops.Axis(ir.Var("k", I64), ops.index(n), s) for n, s in zip(shape, steps, strict=True) if n > 1]
        own = loops.axes_of(self.loop, by.offset)
        edges = loops.edges(given) | loops.edges(own)
        (wanted, _), (axes, values) = loops.cut(given, edges), loops.cut(own, edges)
        offset = Linear.of(ops.substitute(of.offset.expr(), values))
        found = {(axis.step, axis.extent): offset.terms.get(axis.index, 0) for axis in axes}
        if len(found) < len(axes) or found.keys() != {(axis.step, axis.extent) for axis in wanted}:
            raise Refused("it does not take each element of the result once")
        strides = []
        for extent, step in zip(shape, steps, strict=True):
            parts = sorted((at, k) for (at, _), k in found.items() if 0 < step <= at < step * extent)
            if (extent > 1 and not parts) or any(k * step != parts[0][1] * at for at, k in parts):
                raise Refused(f"its {of.buffer.name!r} does not line up with the result")
            strides.append(parts[0][1] if parts else 0)
        return tuple(strides)


class _Reader:
    """Runs statements on expressions. `values` holds those of the variables, and of the elements stored so far."""

    def __init__(self) -> None:
        self.inputs: dict[Hashable, tuple[ir.Var, Element]] = {}
        self.outputs: dict[Hashable, Element] = {}

    def _old(self, key: Hashable, element: Element) -> ir.Var:
        return self.inputs.setdefault(key, (ir.Var(element.buffer.name, element.buffer.type.dtype), element))[0]

    def run(self, body: ir.Body, values: dict[Any, ir.Expr]) -> None:
        for stmt in body:
            if isinstance(stmt, ir.Assign):
                values[stmt.target] = bounded(ops.substitute(stmt.value, values))
            elif isinstance(stmt, (ir.Load, ir.Store)):
                element = Element(stmt.buffer, Linear.of(ops.substitute(stmt.indices[0], values)))
                key = stmt.buffer, element.offset.key
                if isinstance(stmt, ir.Load):
                    values[stmt.targets[0]] = values.get(key) or self._old(key, element)
                else:
                    values[key], self.outputs[key] = bounded(ops.substitute(stmt.values[0], values)), element
            elif isinstance(stmt, ir.If):
                self._branch(stmt, values)
            else:
                raise Refused(_NOT_ELEMENTWISE)

    def _branch(self, stmt: ir.If, values: dict[Any, ir.Expr]) -> None:
        condition, arms = ops.substitute(stmt.condition, values), (dict(values), dict(values))
        for block, arm in zip(ir.blocks(stmt), arms, strict=True):
            self.run(block, arm)
        for key in arms[0] | arms[1]:
            otherwise = self._old(key, self.outputs[key]) if key in self.outputs else (arms[0] | arms[1])[key]
            values[key] = bounded(ops.select(condition, *(arm.get(key, otherwise) for arm in arms)))


def bounded(expr: ir.Expr) -> ir.Expr:
    if expr.size > LARGEST:
        raise Refused("its function is too long for an epilogue")
    return expr


@dataclass(frozen=True)
class Parts:
    """`function` of `argument`, which stands for `scale * result` plus all the addends."""

    scale: float
    argument: ir.Var
    function: ir.Expr

    @staticmethod
    def of(value: ir.Expr, result: ir.Var, addends: Collection[ir.Var]) -> Parts:
        """The sum is kept in the type in which libraries accumulate, without the result's own rounding."""
        argument = ir.Var("x", F64 if result.dtype == F64 else F32)
        exact = {result.dtype, argument.dtype}
        if isinstance(value, ir.Op) and value.name == "cast":  # the library rounds what it stores
            value = value.args[0] if value.args[0].dtype in exact else value
        whole = _sum(value, exact)
        scales: set[float] = set()

        def visit(expr: ir.Expr) -> ir.Expr:
            terms = dict(_sum(expr, exact) or {})
            scale = terms.pop(result, 0)
            if scale and math.isfinite(scale) and terms == dict.fromkeys(addends, 1):
                if addends or scale == 1 or whole:
                    scales.add(scale)
                    return ops.cast(argument, expr.dtype)
            return ops.rebuild(expr, [visit(arg) for arg in expr.args]) if isinstance(expr, ir.Op) else expr

        function = ops.cast(visit(value), argument.dtype)
        if len(scales) != 1 or any(var is not argument for var in ir.variables(function)):
            raise Refused("a library can add other arrays to its result, before the function, and no more")
        same = ops.cast(ops.cast(argument, result.dtype), argument.dtype)
        return Parts(scales.pop(), argument, argument if function == same else function)

    def activation(self, result: DType) -> str | None:
        """The name of a function that this one equals, at NaN and the infinities too.

        Trying points decides it: with only comparisons and zeros a function is straight on each side of 0, and with
        one transcendental and one quotient it is smooth.
        """
        nodes = set(ir.nodes(self.function))
        calls = [node for node in nodes if isinstance(node, ir.Op) and node.name != "cast"]
        if not {node.dtype for node in nodes if kind(node.dtype) != "b"} <= {result, self.argument.dtype, F64}:
            return None
        zeros = all(node.value == 0 for node in nodes if isinstance(node, ir.Const))
        if zeros and all(call.name in _CHOICES for call in calls):
            names = ["relu"]
        else:
            curved = [call.name for call in calls if not _is_polynomial(call)]
            names = _CURVES.get(tuple(sorted(curved)), [])
        with np.errstate(all="ignore"):
            found = _evaluate(self.function, _POINTS) if names else _POINTS
            return next((name for name in names if _agree(found, _ACTIVATIONS[name](_POINTS))), None)


def _sum(expr: ir.Expr, exact: Collection[DType]) -> dict[ir.Var, float] | None:
    """`expr` as a sum of variables, each of which appears once, times constants."""
    if isinstance(expr, ir.Var):
        return {expr: 1} if kind(expr.dtype) == "f" else None
    if not isinstance(expr, ir.Op) or expr.dtype not in exact:
        return None
    if expr.name == "cast":
        inner = expr.args[0]
        holds = expr.dtype.itemsize > inner.dtype.itemsize or inner.dtype in exact
        return _sum(inner, exact) if holds else None
    constants = [arg.value for arg in expr.args if isinstance(arg, ir.Const)]
    if expr.name not in ("add", "multiply") or len(constants) != (expr.name == "multiply"):
        return None
    parts = [_sum(arg, exact) or {} for arg in expr.args if not isinstance(arg, ir.Const)]
    terms = {var: k * math.prod(constants) for part in parts for var, k in part.items()}
    return terms if all(parts) and len(terms) == sum(map(len, parts)) else None


_erf = np.vectorize(math.erf)
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "gelu": lambda x: x * 0.5 * (1 + _erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
_CHOICES = {"select", "max", "maximum", "fmax", "isnan", "invert", "bitwise_or", "bitwise_and", *ops.COMPARISONS}
_CURVES: dict[tuple[str, ...], list[str]] = {
    ("erf",): ["gelu"],
    ("tanh",): ["gelu_tanh", "tanh"],
    ("divide", "exp"): ["silu", "sigmoid"],
}
_SIZES = np.concatenate([np.geomspace(1e-4, 6e4, 41), np.linspace(0.1, 8, 80), [np.inf]])
_POINTS = np.concatenate([_SIZES, -_SIZES, [0, np.nan]])


def _is_polynomial(call: ir.Op) -> bool:
    last = call.args[-1]
    if call.name in ("divide", "power"):
        return isinstance(last, ir.Const) and (call.name == "divide" or last.value in (2, 3))
    return call.name in ("add", "subtract", "multiply", "negative")


def _evaluate(expr: ir.Expr, x: Any) -> Any:
    """In float64, with no rounding on the way."""
    if not isinstance(expr, ir.Op):
        return np.full(x.shape, expr.value) if isinstance(expr, ir.Const) else x
    args = [_evaluate(arg, x) for arg in expr.args]
    special: dict[str, Callable[..., Any]] = {
        "cast": lambda a: a.astype(np.float64),
        "select": np.where,
        "max": lambda a, b: np.where(b > a, b, a),
        "erf": _erf,
        "power": np.power,
    }
    return (special.get(expr.name) or ops.TABLE[expr.name].evaluate)(*args)


def _agree(found: Any, wanted: Any) -> bool:
    close = np.abs(found - wanted) <= 1e-6 * np.maximum(np.abs(wanted), np.minimum(np.abs(_POINTS), 1))
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return bool(np.where(np.isfinite(wanted), close, same).all())
