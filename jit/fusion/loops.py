"""Merges adjacent parallel loops.

Their axes are matched by the steps that they take through an array that both use. Those that match make the new loop,
and each loop's other axes become a loop inside it. So an elementwise loop joins a loop over rows, a row at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hybrid.jit import ir, ops
from hybrid.jit.fusion import dependence
from hybrid.jit.linear import Linear
from hybrid.jit.passes import host, shapes
from hybrid.jit.types import I64

MANY_ROWS = 256
"""Enough teams to fill a GPU."""
MOST_ROW_WORK = 1 << 16
"""Statements that one team runs in about the time of a launch."""
MOST_REPEATED = 128
"""Statements that every member of a team may repeat, where one thread ran them before."""
_MOST_LINKS = 4


class Refused(Exception):
    """The text says why, of the second function."""


@dataclass(frozen=True)
class Axis:
    index: ir.Var
    extent: ir.Expr
    step: int
    """In the array by which loops are matched."""


def cut(axes: Sequence[Axis], steps: Collection[int]) -> tuple[list[Axis], dict[ir.Var, ir.Expr]]:
    """Split axes so that one starts at each of `steps`, where that divides. Also gives the old indices' values."""
    found: list[Axis] = []
    values: dict[ir.Var, ir.Expr] = {}
    for axis in axes:
        parts, step, left = [], abs(axis.step), axis.extent.value if isinstance(axis.extent, ir.Const) else 1
        for at in sorted(steps) if step else ():
            if step < at < step * left and at % step == 0 and left % (at // step) == 0:
                parts.append((step, at // step))
                step, left = at, left // (at // step)
        if not parts:
            found.append(axis)
            continue
        pieces = [
            Axis(ir.Var(axis.index.name, I64, (0, count - 1)), ops.index(count), size if axis.step > 0 else -size)
            for size, count in reversed([*parts, (step, left)])
        ]
        found += pieces
        values[axis.index] = Linear({piece.index: piece.step // axis.step for piece in pieces}).expr()
    return found, values


def edges(axes: Sequence[Axis]) -> set[int]:
    """The steps at which these axes start and end."""
    return {abs(axis.step) * factor for axis in axes for factor in (1, ir.bounds(axis.extent)[1])}


def axes_of(loop: ir.Parallel, offset: Linear) -> list[Axis]:
    """Without those of one iteration."""
    pairs = zip(loop.indices, loop.extents, strict=True)
    return [Axis(index, extent, offset.terms.get(index, 0)) for index, extent in pairs if extent != ops.index(1)]


def merge_all(body: ir.Body, first: ir.Body) -> tuple[ir.Body, Refused | None]:
    """Merge what can be. `body` starts with the loops of `first`; also gives why the next one stayed apart."""
    out: list[ir.Stmt] = []
    refusal, seen, own = None, 0, sum(map(_has_loop, first))
    for stmt in body:
        if not _has_loop(stmt):
            out.append(stmt)
            continue
        try:
            out = _append(out, stmt, outermost=True)
        except Refused as refused:
            out.append(stmt)
            refusal = refused if seen == own else refusal
        seen += 1
    return tuple(out), refusal


def _has_loop(stmt: ir.Stmt) -> bool:
    return ir.contains([stmt], ir.Parallel)


def _append(body: Sequence[ir.Stmt], second: ir.Stmt, *, outermost: bool) -> list[ir.Stmt]:
    """`body` and then `second`, which is merged with the last loop in it."""
    at = next((k for k in reversed(range(len(body))) if _has_loop(body[k])), None)
    if at is None:
        return [*body, second]
    first = body[at]
    if not isinstance(first, ir.Parallel) or not isinstance(second, ir.Parallel):
        raise Refused("one of the two has a parallel loop inside a branch or a serial loop, or after a return")
    early, late = _part(body[at + 1 :], second)
    if not dependence.commute((first,), early) or not ir.used([second]).keys().isdisjoint(first.totals):
        waits = "the total of" if first.reductions else "code that runs once, after"
        raise Refused(f"it needs {waits} the whole loop before it")
    return [*body[:at], *early, _merge(first, second, outermost), *late]


def _part(serial: Sequence[ir.Stmt], loop: ir.Parallel) -> tuple[ir.Body, ir.Body]:
    """The statements that must come before `loop`, and those that can wait until after it."""
    early: ir.Body = ()
    late: ir.Body = ()
    for stmt in reversed(serial):
        if ir.contains([stmt], ir.Check, ir.Allocate) or not dependence.commute((stmt,), (*early, loop)):
            early = (stmt, *early)
        else:
            late = (stmt, *late)
    return early, late


def postpone_stores(body: ir.Body) -> ir.Body:
    """Code that stores before the first loop takes a launch of its own. After the loop, it does not."""
    at = next((k for k, stmt in enumerate(body) if _has_loop(stmt)), 0)
    if not ir.has_effects(body[:at]) or not isinstance(loop := body[at], ir.Parallel):
        return body
    early, late = _part(body[:at], loop)
    return body if ir.has_effects(early) else (*early, loop, *late, *body[at + 1 :])


def _merge(first: ir.Parallel, second: ir.Parallel, outermost: bool) -> ir.Parallel:
    refusals = []
    for link in _links(first, second):
        try:
            return _merge_by(first, second, *link, outermost)
        except Refused as refused:
            refusals.append(refused)
    raise refusals[0]


def _links(first: ir.Parallel, second: ir.Parallel) -> Iterator[tuple[Linear, Linear]]:
    """Pairs of offsets to match axes by. The last pair counts the iterations."""
    for _, a, b in itertools.islice(dependence.conflicts(first.body, second.body), _MOST_LINKS):
        yield a.offset, b.offset
    yield _position(first), _position(second)


def _position(loop: ir.Parallel) -> Linear:
    counts = [max(ir.bounds(extent)[1], 1) for extent in loop.extents]
    return Linear({index: math.prod(counts[k + 1 :]) for k, index in enumerate(loop.indices)})


def _merge_by(first: ir.Parallel, second: ir.Parallel, a: Linear, b: Linear, outermost: bool) -> ir.Parallel:
    given = axes_of(first, a), axes_of(second, b)
    (ours, our_values), (theirs, their_values) = (cut(axes, edges(given[0]) | edges(given[1])) for axes in given)
    common, same = [], {}
    for axis in ours:
        twin = next((t for t in theirs if axis.step and (t.step, t.extent) == (axis.step, axis.extent)), None)
        if twin and twin.index not in same:
            common.append(axis)
            same[twin.index] = axis.index
    their_values = {index: ops.substitute(value, same) for index, value in their_values.items()} | same
    sides = (
        _Side(first, our_values, ours, [axis for axis in ours if axis not in common]),
        _Side(second, their_values, theirs, [axis for axis in theirs if axis.index not in same]),
    )
    before, after = (side.body() for side in sides)
    if not common and any(side.rest for side in sides) and not any(side.is_one_row for side in sides):
        raise Refused(_crossed(next(dependence.conflicts(first.body, second.body), None), first, second))
    if found := dependence.crossing(before, after, [axis.index for axis in common]):
        raise Refused(_crossed(found, first, second))
    _require_a_gain(sides, math.prod(ir.bounds(axis.extent)[1] for axis in common), outermost)
    body = list(before)
    for k, stmt in enumerate(after):
        if _has_loop(stmt):
            try:
                body = [*_append(body, stmt, outermost=False), *after[k + 1 :]]
            except Refused:
                if any(side.scatters for side in sides):
                    raise Refused("the two loops cross the array in different directions") from None
                body += after[k:]
            break
        body.append(stmt)
    axes = common or [Axis(ir.Var("row", I64, (0, 0)), ops.index(1), 0)]
    indices, extents = tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes)
    return ir.Parallel(indices, extents, tuple(body), first.reductions + second.reductions, span=first.span)


def _crossed(
    conflict: tuple[ir.Buffer, dependence.Touch, dependence.Touch] | None, first: ir.Parallel, second: ir.Parallel
) -> str:
    extents = (extent for loop in (first, second) for extent in loop.extents)
    if any(not isinstance(var, ir.Uniform) for var in ir.variables(*extents)):
        return "a loop's extent is read from an array, so its iterations cannot be matched with the other's"
    if conflict is None:
        counts = (" x ".join(_extent(extent) for extent in loop.extents) for loop in (first, second))
        return "the loops have different extents, {} and {}".format(*counts)
    buffer, a, b = conflict
    does, did = ("writes" if touch.writes else "reads" for touch in (b, a))
    return f"it {does} elements of {buffer.name!r} that other iterations may have to {did.removesuffix('s')} first"


def _extent(extent: ir.Expr) -> str:
    return f"{extent.value:,}" if isinstance(extent, ir.Const) else "a run-time number"


@dataclass(frozen=True)
class _Side:
    loop: ir.Parallel
    values: dict[ir.Var, ir.Expr]
    axes: list[Axis]
    rest: list[Axis]
    """The axes that the other loop lacks."""

    @property
    def is_nested(self) -> bool:
        return ir.contains(self.loop.body, ir.Parallel)

    @property
    def is_one_row(self) -> bool:
        return not self.axes and self.is_nested

    @property
    def scatters(self) -> bool:
        """Whether a large loop's neighbouring threads would no longer take neighbouring elements."""
        return bool(self.rest) and self.axes[-1] not in self.rest and host.cost((self.loop,)) > 4 * MOST_ROW_WORK

    def inner(self, body: ir.Body) -> ir.Parallel:
        indices, extents = zip(*((axis.index, axis.extent) for axis in self.rest), strict=True)
        return ir.Parallel(indices, extents, body, span=self.loop.span)

    def body(self) -> ir.Body:
        pairs = zip(self.loop.indices, self.loop.extents, strict=True)
        values = {index: ops.index(0) for index, extent in pairs if extent == ops.index(1)} | self.values
        body = tuple(ops.rename(stmt, values) for stmt in self.loop.body) if values else self.loop.body
        return (self.inner(body),) if self.rest else body


def _require_a_gain(sides: Sequence[_Side], rows: int, outermost: bool) -> None:
    """Merging must not take threads away from either loop."""
    by_teams = any(side.rest or side.is_nested for side in sides)
    for side in sides:
        if side.rest and (side.is_nested or not outermost):
            raise Refused("the loops share out their rows in different ways")
        if side.rest and rows < MANY_ROWS and host.cost((side.inner(side.loop.body),)) > MOST_ROW_WORK:
            raise Refused(f"a loop over only {rows:,} long row{'s' * (rows != 1)} would leave most of a GPU idle")
        repeats = by_teams and not side.rest and not side.is_nested
        if repeats and rows * shapes.WARP > shapes.FULL and host.cost(side.loop.body) > MOST_REPEATED:
            raise Refused("one loop gives each row a thread, and the other a team of them")
