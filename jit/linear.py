"""Index expressions as sums of terms, for reasoning about overlap, coverage and alignment."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from hybrid.jit import ops
from hybrid.jit.ir import Const, Expr, Op, bounds
from hybrid.jit.types import I64, Bounds


@dataclass(frozen=True)
class Linear:
    """`constant + sum(coefficient * atom)`. An atom is any expression that does not split further."""

    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr) -> Linear:
        if isinstance(expr, Const):
            return Linear({}, expr.value)
        if isinstance(expr, Op) and expr.dtype == I64 and expr.bounds is not None:
            if expr.name == "negative":
                return Linear.of(expr.args[0]).scaled(-1)
            if expr.name in ("add", "subtract", "multiply"):
                a, b = map(Linear.of, expr.args)
                if expr.name != "multiply":
                    return a + b.scaled(1 if expr.name == "add" else -1)
                if not (a.terms and b.terms):
                    return a.scaled(b.constant) if a.terms else b.scaled(a.constant)
        return Linear({expr: 1})

    @staticmethod
    def sum(forms: Iterable[Linear]) -> Linear:
        return functools.reduce(Linear.__add__, forms, Linear({}))

    def __add__(self, other: Linear) -> Linear:
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in self.terms | other.terms}
        return Linear({atom: k for atom, k in terms.items() if k}, self.constant + other.constant)

    def scaled(self, factor: int) -> Linear:
        return Linear({atom: k * factor for atom, k in self.terms.items() if factor}, self.constant * factor)

    def where(self, keep: Callable[[Expr], bool]) -> Linear:
        """The constant, and the terms whose atoms pass `keep`."""
        return Linear({atom: k for atom, k in self.terms.items() if keep(atom)}, self.constant)

    @property
    def bounds(self) -> Bounds:
        ends = [sorted(k * end for end in bounds(atom)) for atom, k in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @property
    def divisor(self) -> int:
        """The largest number that always divides this, or 0 if it is always 0."""
        return math.gcd(self.constant, *self.terms.values())

    @property
    def key(self) -> Hashable:
        return frozenset(self.terms.items()), self.constant

    def expr(self) -> Expr:
        total = ops.index(0)
        for atom, k in self.terms.items():
            total = ops.add(total, ops.multiply(atom, ops.constant(k, I64)))
        return ops.add(total, ops.constant(self.constant, I64))
