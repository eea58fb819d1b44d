"""Which statements, and which iterations of two loops, may change places."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from hybrid.jit import ir
from hybrid.jit.linear import Linear


class Touch(NamedTuple):
    offset: Linear
    writes: bool


def touches(body: ir.Body) -> dict[ir.Buffer, list[Touch]]:
    found: dict[ir.Buffer, dict[Hashable, Touch]] = defaultdict(dict)
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Access):
            offset = Linear.of(stmt.indices[0])
            found[stmt.buffer][offset.key, stmt.writes] = Touch(offset, stmt.writes)
    return {buffer: list(each.values()) for buffer, each in found.items()}


def conflicts(first: ir.Body, second: ir.Body) -> Iterator[tuple[ir.Buffer, Touch, Touch]]:
    """The pairs of accesses to one buffer, of which at least one writes."""
    later = touches(second)
    for buffer, earlier in touches(first).items():
        for a, b in itertools.product(earlier, later.get(buffer, ())):
            if a.writes or b.writes:
                yield buffer, a, b


def commute(first: ir.Body, second: ir.Body) -> bool:
    (reads, writes), (later_reads, later_writes) = ir.touched(first), ir.touched(second)
    if writes & (later_reads | later_writes) or reads & later_writes:
        return False
    assigned, later_assigned = ir.defined(first).keys(), ir.defined(second).keys()
    return assigned.isdisjoint(ir.used(second).keys() | later_assigned) and later_assigned.isdisjoint(ir.used(first))


def crossing(first: ir.Body, second: ir.Body, indices: Collection[ir.Var]) -> tuple[ir.Buffer, Touch, Touch] | None:
    """A conflict between these bodies of a loop over `indices` that may span two different iterations."""
    inside = {*indices, *ir.defined(first), *ir.defined(second)}
    return next((c for c in conflicts(first, second) if not confined(c[1].offset, c[2].offset, indices, inside)), None)


class _Term(NamedTuple):
    """One term of the difference between two offsets."""

    step: int
    low: int
    high: int
    of: ir.Var | None = None
    """Set if it is `step` times the difference between the two iterations' values of this index."""


def confined(a: Linear, b: Linear, indices: Collection[ir.Var], inside: Collection[ir.Var]) -> bool:
    """Whether the offsets are equal only where all `indices` are, on both sides."""

    def steady(atom: ir.Expr) -> bool:
        return not any(var in inside for var in ir.variables(atom))

    moving = [index for index in indices if ir.bounds(index)[1] > 0]
    paired = [index for index in moving if a.terms.get(index, 0) == b.terms.get(index) is not None]
    outer = a.where(steady) + b.where(steady).scaled(-1)
    loose = list(outer.terms.items())
    for form in (a, b.scaled(-1)):
        loose += [(atom, k) for atom, k in form.terms.items() if not steady(atom) and atom not in paired]
    terms = [_Term(abs(k), *Linear({atom: k}).bounds) for atom, k in loose]
    for index in paired:
        step = abs(a.terms[index])
        terms.append(_Term(step, -step * ir.bounds(index)[1], step * ir.bounds(index)[1], index))
    equal = _zeros(sorted(terms, key=lambda term: (term.step, term.of is not None)), outer.constant)
    return equal is None or len(equal) == len(moving)


def _zeros(terms: Sequence[_Term], constant: int) -> list[ir.Var] | None:
    """The indices whose terms must be zero for the sum to be, or None if it never is. Steps ascend.

    Where the first terms cannot reach a multiple of what divides all the others, each part is zero by itself.
    """
    if not constant + sum(term.low for term in terms) <= 0 <= constant + sum(term.high for term in terms):
        return None
    found: list[ir.Var] = []
    group: list[_Term] = []
    low = high = constant
    for k in range(len(terms) + 1):
        rest = math.gcd(*(term.step for term in terms[k:]))
        if not rest or (-rest < low and high < rest):
            if not low <= 0 <= high:
                return None
            for term in reversed(group):
                low, high = low - term.low, high - term.high
                if term.of is None or term.step <= max(-low, high):
                    break
                found.append(term.of)
            group, low, high = [], 0, 0
        for term in terms[k : k + 1]:
            group.append(term)
            low, high = low + term.low, high + term.high
    return found
