"""Computes a temporary's elements where they are read, for a reader that pads, reverses, gathers or tiles."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from hybrid.jit import ir, ops
from hybrid.jit.fusion import dependence, loops, values
from hybrid.jit.linear import Linear

MOST_REPEATS = 4
"""Reads for each element written. Padding counts as reads, though a guard skips it."""


def inline(first: ir.Body, second: ir.Body, dead: Collection[ir.Buffer]) -> ir.Body | None:
    """`second` alone, if `first` is one plain loop that fills one dead buffer, which `second` reads in one place."""
    if not first or not isinstance(loop := first[-1], ir.Parallel) or ir.contains(first[:-1], ir.Parallel):
        return None
    reads, writes = ir.touched(first)
    plain = all(isinstance(stmt, (ir.Assign, ir.Load, ir.Store, ir.If)) for stmt in ir.walk(first[:-1] + loop.body))
    if not plain or ir.has_effects(first[:-1]) or len(writes) != 1 or (reads | writes) & ir.touched(second)[1]:
        return None
    (buffer,) = writes
    offset, *others = (touch.offset for touch in dependence.touches(loop.body)[buffer])
    axes = sorted(loops.axes_of(loop, offset), key=lambda axis: axis.step)
    trips = list(_loads(second, buffer, 1))
    if buffer not in dead or any(other.key != offset.key for other in others) or not _fills(buffer, offset, axes):
        return None
    if len(trips) != 1 or trips[0] > MOST_REPEATS * buffer.type.size:
        return None
    result = ir.Var(buffer.name, buffer.type.dtype)
    *compute, last = values.forward((*loop.body, ir.Load(buffer, (offset.expr(),), (result,))))
    if not isinstance(last, ir.Assign):  # some iterations store nothing
        return None
    pure = values.drop_dead((*compute, last), [buffer])
    if ir.has_effects(pure):
        return None

    def change(stmt: ir.Stmt) -> list[ir.Stmt]:
        if not isinstance(stmt, ir.Load) or stmt.buffer is not buffer:
            return [stmt]
        at = dict.fromkeys(loop.indices, ops.index(0)) | _unravel(Linear.of(stmt.indices[0]), axes)
        return [*(ops.rename(each, at) for each in pure), ir.Assign(stmt.targets[0], result, span=stmt.span)]

    return (*first[:-1], *ir.transform(second, change))


def _fills(buffer: ir.Buffer, offset: Linear, axes: list[loops.Axis]) -> bool:
    """Whether the iterations take each element of a buffer with no gaps once."""
    reach = 1
    for axis in axes:
        if axis.step != reach or not isinstance(axis.extent, ir.Const):
            return False
        reach *= axis.extent.value
    return offset.constant == 0 and len(offset.terms) == len(axes) and reach == buffer.type.size


def _loads(body: ir.Body, buffer: ir.Buffer, trips: float) -> Iterator[float]:
    """How often, at most, each load of `buffer` runs."""
    for stmt in body:
        if isinstance(stmt, ir.Load) and stmt.buffer is buffer:
            yield trips
        extents = stmt.extents if isinstance(stmt, ir.Parallel) else (stmt.stop,) if isinstance(stmt, ir.For) else ()
        times = math.inf if isinstance(stmt, ir.Loop) else math.prod(max(ir.bounds(e)[1], 1) for e in extents)
        for block in ir.blocks(stmt):
            yield from _loads(block, buffer, trips * times)


def _unravel(offset: Linear, axes: list[loops.Axis]) -> dict[ir.Var, ir.Expr]:
    """The iteration that stores at `offset`. It divides only where the offset's terms do not part by themselves."""
    found: dict[ir.Var, ir.Expr] = {}
    for axis in axes[:-1]:
        count = ir.bounds(axis.extent)[1]
        low = Linear({atom: k for atom, k in offset.terms.items() if k % count}, offset.constant % count)
        if 0 <= low.bounds[0] and low.bounds[1] < count:
            high = offset + low.scaled(-1)
            found[axis.index] = low.expr()
            offset = Linear({atom: k // count for atom, k in high.terms.items()}, high.constant // count)
        else:
            found[axis.index] = ops.modulo(offset.expr(), count)
            offset = Linear.of(ops.divide(offset.expr(), count))
    return found | {axis.index: offset.expr() for axis in axes[-1:]}
