"""The algebra of reductions: which operations reduce, from what, and in which type."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hybrid.jit import ops
from hybrid.jit.ir import Const, Expr
from hybrid.jit.types import F32, DType, is_narrow, kind, limits

REDUCES_AS = {
    "add": "add",
    "subtract": "add",
    "multiply": "multiply",
    "min": "fmin",  # the builtins' answer with NaN depends on the order, so reductions skip NaN
    "max": "fmax",
    **{name: name for name in ("fmin", "fmax", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor")},
}


def accumulator(dtype: DType) -> DType:
    return F32 if is_narrow(dtype) else dtype


def identity(op: str, dtype: DType) -> Const:
    if op == "multiply":
        return ops.constant(1, dtype)
    if kind(dtype) in "fc":
        if op == "add":  # x + -0.0 is x for every x, -0.0 included
            return ops.constant(complex(-0.0, -0.0), dtype)
        return ops.constant({"minimum": math.inf, "maximum": -math.inf}.get(op, math.nan), dtype)
    low, high = limits(dtype)
    values = {"bitwise_and": -1, "fmin": high, "minimum": high, "fmax": low, "maximum": low}
    return ops.constant(values.get(op, 0), dtype)


def combine(op: str, kept: Sequence[Expr], offered: Sequence[Expr]) -> list[Expr]:
    """Merge two partial results. Several values are one tuple, ordered as Python orders tuples."""
    if len(kept) == 1:
        return [ops.apply(op, kept[0], offered[0])]
    better: Expr = ops.FALSE
    for old, new in reversed(list(zip(kept, offered, strict=True))):
        wins = ops.apply("greater" if op == "fmax" else "less", new, old)
        if kind(old.dtype) == "f":
            wins = ops.either(wins, ops.both(ops.apply("isnan", old), ops.negate(ops.apply("isnan", new))))
        better = ops.either(wins, ops.both(ops.equal(new, old), better))
    return [ops.select(better, new, old) for old, new in zip(kept, offered, strict=True)]
