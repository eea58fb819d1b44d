"""Outer variables that a parallel loop updates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.jit import ir, ops
from hybrid.jit.errors import CompileError
from hybrid.jit.frontend import typing
from hybrid.jit.frontend.values import Accumulator, Partial, Scalar, Value, is_static, misuse, scalar
from hybrid.jit.reductions import REDUCES_AS, accumulator, combine
from hybrid.jit.types import I64, U64, is_integer, kind, limits, within

if TYPE_CHECKING:
    from hybrid.jit.frontend.translator import Translator


def contribute(t: Translator, target: Accumulator, value: Value) -> None:
    """An assignment to `target`. Its statement is written by `settle`, once the total's type is known."""
    if not isinstance(value, Partial) or value.accumulator is not target:
        raise misuse(target)
    for name, operand in value.steps:
        if target.op not in (None, REDUCES_AS[name]):
            raise CompileError(
                f"{target.name!r} is updated by two different operations in one parallel loop, so its value would "
                "depend on the order of the iterations. Use one variable for each, or a plain `for`"
            )
        target.op = REDUCES_AS[name]
        if isinstance(target.initial, tuple) or isinstance(operand, tuple):
            sizes = {len(side) if isinstance(side, tuple) else 0 for side in (target.initial, operand)}
            if name not in ("min", "max") or len(sizes) > 1 or 0 in sizes:
                raise CompileError("tuples reduce only by the builtin min and max, and must be of one length")
        operand = t.builder.bind(target.name, operand)
        _result(name, _columns(target.initial)[0], _columns(operand)[0])  # a type error belongs to this line
        target.contributions.append((t.builder.reserve(), operand, name, t.builder.span))


def _columns(value: Value) -> list[Scalar]:
    return [scalar(item, "what a parallel loop reduces") for item in (value if isinstance(value, tuple) else [value])]


def _result(name: str, total: Scalar, operand: Scalar) -> Scalar:
    """A stand-in with the type of `total` after one more update."""
    a, b = (Scalar(ir.Var("", side.dtype), side.weak) for side in (total, operand))
    if name in ("min", "max"):
        return typing.extreme(name, a, b)
    return typing.ufunc(name, a, b) if name in ("fmin", "fmax", "minimum", "maximum") else typing.operate(name, a, b)


def settle(target: Accumulator) -> tuple[tuple[ir.Var, ...], Value]:
    """Write the contributions. Gives the loop's totals, and the variable's value after the loop."""
    assert target.op is not None
    types = initial = _columns(target.initial)
    for _, operand, name, _ in target.contributions:
        types = [_result(name, total, item) for total, item in zip(types, _columns(operand), strict=True)]
    working = [total.dtype for total in types]
    for _, operand, name, _ in target.contributions:
        for k, value in enumerate(_columns(operand) if name in ("min", "max") else ()):
            # A Python integer is compared as it is, and only the winner has to fit.
            if value.weak and is_integer(working[k]) and working[k] != U64 and not is_static(value):
                working[k] = working[k] if within(ir.bounds(value.expr), limits(working[k])) else I64
    totals = tuple(ir.Var(target.name, accumulator(dtype)) for dtype in working)

    def widen(values: list[Scalar]) -> tuple[ir.Expr, ...]:
        return tuple(
            ops.cast(typing.convert(value, of.dtype if is_static(value) else dtype), accumulator(dtype))
            for value, of, dtype in zip(values, types, working, strict=True)
        )

    for place, operand, name, span in target.contributions:
        values = widen(_columns(operand))
        if name == "subtract" and kind(values[0].dtype) != "b":
            values = (ops.apply("negative", values[0]),)
        place.append(ir.Reduce(target.op, totals, values, span=span))
    merged = combine(target.op, widen(initial), totals)
    result = tuple(Scalar(ops.cast(expr, of.dtype), of.weak) for expr, of in zip(merged, types, strict=True))
    return totals, result if isinstance(target.initial, tuple) else result[0]
