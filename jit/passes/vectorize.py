"""Runs several independent iterations in one thread, interleaved, with wide loads and stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hybrid.jit import ir, ops
from hybrid.jit.linear import Linear

WIDEST = 16
"""Bytes in the widest load."""


def aligned_width(buffer: ir.Buffer, offset: Linear) -> int:
    """How many elements one aligned instruction can carry, starting at `offset`."""
    return math.gcd(offset.divisor, max(min(WIDEST, buffer.type.alignment) // buffer.type.dtype.itemsize, 1))


class Lockstep:
    """Which parts of a loop body differ between iterations.

    Control flow that is the same for all of them is entered once, together. The rest is repeated.
    """

    def __init__(self, body: ir.Body, index: ir.Var) -> None:
        self.body, self.index = body, index
        self.private = ir.defined(body)
        self.varying: set[ir.Var] = {index}
        self._split: set[ir.Label] = set()
        before = None
        while before != (len(self.varying), len(self._split)):
            before = len(self.varying), len(self._split)
            self._mark(body, apart=False)

    def _varies(self, *exprs: ir.Expr) -> bool:
        return not self.varying.isdisjoint(ir.variables(*exprs))

    def _diverges(self, stmt: ir.Stmt) -> bool:
        return stmt.label in self._split if isinstance(stmt, ir.Block) else self._varies(*ir.operands(stmt))

    def _mark(self, body: ir.Body, apart: bool) -> None:
        for stmt in body:
            differs = apart or self._diverges(stmt)
            if differs:
                self.varying.update(ir.results(stmt))
            if isinstance(stmt, ir.Reduce):
                self.varying.update(total for total in stmt.totals if total in self.private)
            if isinstance(stmt, ir.Exit) and apart:
                self._split.add(stmt.label)
            for block in ir.blocks(stmt):
                self._mark(block, differs)

    def _together(self, body: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in body:
            yield stmt
            for block in () if self._diverges(stmt) else ir.blocks(stmt):
                yield from self._together(block)

    def width(self, access: ir.Stmt) -> int:
        """How many iterations' elements one aligned instruction can carry."""
        if not isinstance(access, (ir.Load, ir.Store)) or len(elements(access)) > 1:
            return 1
        form = Linear.of(access.indices[0])
        rest = form.where(lambda atom: atom is not self.index)
        if form.terms.get(self.index) != 1 or self._varies(*rest.terms):
            return 1
        return aligned_width(access.buffer, rest)

    def best_width(self) -> int:
        """How many consecutive iterations a thread should take."""
        wide = [stmt for stmt in self._together(self.body) if isinstance(stmt, ir.Access) and self.width(stmt) > 1]
        walking = [
            stmt
            for stmt in ir.walk(self.body)
            if isinstance(stmt, ir.Access) and abs(Linear.of(stmt.indices[0]).terms.get(self.index, 0)) == 1
        ]
        # An access that stays narrow would be spread over the warp, and so cost more than it does now.
        if not wide or 2 * len(wide) < len(walking):
            return 1
        largest = max(stmt.buffer.type.dtype.itemsize for stmt in walking)
        return min(max(map(self.width, wide)), 2 * WIDEST // largest)

    def jam(self, values: Sequence[ir.Expr], *, consecutive: bool = False) -> ir.Body:
        """The body for each of `values`. If they are `consecutive`, the first is a multiple of their number."""
        common = {var: var.fresh() for var in self.private if var not in self.varying}
        copies: list[dict[ir.Var, ir.Expr]] = [
            {**common, **{var: var.fresh() for var in self.private if var in self.varying}, self.index: value}
            for value in values
        ]

        def emit(body: ir.Body) -> Iterator[ir.Stmt]:
            for stmt in body:
                if stmt.BLOCKS and not self._diverges(stmt):
                    each = [ops.rename(stmt, copy, nested=False) for copy in copies]
                    yield ir.map_blocks(_with_all_totals(each), emit)
                elif isinstance(stmt, ir.Exit) or (
                    isinstance(stmt, (ir.Assign, ir.Load)) and self.varying.isdisjoint(ir.results(stmt))
                ):
                    yield ops.rename(stmt, copies[0])
                else:
                    each = [ops.rename(stmt, copy) for copy in copies]
                    width = min(self.width(stmt), len(each)) if consecutive else 1
                    yield from each if width == 1 else (merge(each[k : k + width]) for k in range(0, len(each), width))

        return tuple(emit(self.body))


def _with_all_totals(copies: Sequence[ir.Stmt]) -> ir.Stmt:
    reductions = tuple(each for copy in copies if isinstance(copy, ir.Parallel) for each in copy.reductions)
    return replace(copies[0], reductions=reductions) if isinstance(copies[0], ir.Parallel) else copies[0]


def elements(access: ir.Load | ir.Store) -> tuple[ir.Expr, ...]:
    return access.targets if isinstance(access, ir.Load) else access.values


def merge(parts: Sequence[ir.Stmt]) -> ir.Stmt:
    """One access for several of consecutive elements."""
    first = parts[0]
    assert isinstance(first, ir.Access)
    if isinstance(first, ir.Load):
        return ir.Load(
            first.buffer, first.indices, tuple(v for part in parts for v in ir.results(part)), span=first.span
        )
    values = tuple(part.values[0] for part in parts if isinstance(part, ir.Store))
    return ir.Store(first.buffer, first.indices, values, span=first.span)
