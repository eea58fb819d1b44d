"""Deals the iterations of a parallel loop to the members of a team."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from hybrid.jit import ir, ops
from hybrid.jit.passes.vectorize import Lockstep
from hybrid.jit.types import I64

ZERO, ONE = ops.index(0), ops.index(1)


@dataclass(frozen=True)
class Team:
    """The threads that run one stretch of serial code together, each computing the same values.

    A grid is `parts` blocks of `size` threads. Every other team is one part.
    """

    scope: Literal["thread", "warp", "block", "grid"] = "thread"
    lane: ir.Expr = ZERO
    size: int = 1
    part: ir.Expr = ZERO
    parts: ir.Expr = ONE

    @property
    def leader(self) -> ir.Expr:
        return ops.both(ops.equal(self.lane, 0), ops.equal(self.part, 0))


ALONE = Team()


def product(extents: Sequence[ir.Expr]) -> ir.Expr:
    return functools.reduce(ops.multiply, extents, ONE)


def item_count(loop: ir.Parallel, width: int) -> ir.Expr:
    """The number of whole groups of `width` consecutive iterations."""
    return product([*loop.extents[:-1], ops.divide(loop.extents[-1], width)])


def strided(
    name: str, start: ir.Expr, stop: ir.Expr, step: ir.Expr, body: Callable[[ir.Expr], Sequence[ir.Stmt]]
) -> list[ir.Stmt]:
    """A loop, or less where the bounds show that it runs at most once."""
    first, end = ir.bounds(start)[0], ir.bounds(stop)[1]
    if first >= end:
        return []
    if first + ir.bounds(step)[0] >= end:
        inside = ops.less(start, stop)
        return list(body(start)) if inside == ops.TRUE else [ir.If(inside, tuple(body(start)))]
    index = ir.Var(name, I64, (first, end - 1))
    return [ir.For(index, start, stop, step, tuple(body(index)))]


def distribute(loop: ir.Parallel, team: Team, width: int = 1, unroll: int = 1) -> list[ir.Stmt]:
    """Each member takes `width` consecutive iterations at a time, and `unroll` such groups before it waits for any."""
    if width == 1:
        return _deal(loop.indices, loop.extents, loop.body, team, unroll)
    *outer, last = loop.indices
    *rows, columns = loop.extents
    groups, left = ops.divide(columns, width), ops.modulo(columns, width)
    group = ir.Var(last.name, I64, (0, max(ir.bounds(groups)[1] - 1, 0)))
    extra = ir.Var(last.name, I64, (0, width - 1))
    steps = Lockstep(loop.body, last)
    wide = steps.jam([ops.add(ops.multiply(group, width), k) for k in range(width)], consecutive=True)
    out = _deal((*outer, group), (*rows, groups), wide, team, unroll)
    if left != ZERO:
        tail = steps.jam([ops.add(ops.multiply(groups, width), extra)])
        out += _deal((*outer, extra), (*rows, left), tail, team, 1)
    return out


def _deal(
    indices: Sequence[ir.Var], extents: Sequence[ir.Expr], body: ir.Body, team: Team, unroll: int
) -> list[ir.Stmt]:
    count = product(extents)
    if len(indices) == 1 and team.scope != "grid":
        item = indices[0]  # written out in each offset, so that a row's loops are seen to load the same elements
    else:
        item = ir.Var("item", I64, (0, max(ir.bounds(count)[1] - 1, 0)))
        rest: ir.Expr = item
        for index, extent in reversed(list(zip(indices, extents, strict=True))):
            size = ops.apply("max", extent, ONE)
            body = (ir.Assign(index, rest if index is indices[0] else ops.modulo(rest, size)), *body)
            rest = ops.divide(rest, size)
    steps = Lockstep(body, item)
    tile = team.size * unroll
    tiles = ops.divide(count, tile) if unroll > 1 else ZERO

    def whole(number: ir.Expr) -> ir.Body:
        first = ops.add(ops.multiply(number, tile), team.lane)
        return steps.jam([ops.add(first, k * team.size) for k in range(unroll)])

    member = ops.add(ops.multiply(team.part, team.size), team.lane)
    start, stride = ops.add(ops.multiply(tiles, tile), member), ops.multiply(team.parts, team.size)
    return [
        *strided("tile", team.part, tiles, team.parts, whole),
        *strided(item.name, start, count, stride, lambda at: steps.jam([at])),
    ]
