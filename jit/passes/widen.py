"""Wide loads and stores within one iteration of a parallel loop, whose order of arithmetic must not change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from hybrid.jit import ir, ops
from hybrid.jit.linear import Linear
from hybrid.jit.passes.scalars import is_uniform
from hybrid.jit.passes.shapes import MOST_STATEMENTS
from hybrid.jit.passes.vectorize import aligned_width, elements, merge
from hybrid.jit.types import I64


def widen(body: ir.Body) -> ir.Body:
    body = ir.transform(body, lambda stmt: _unroll(stmt) if isinstance(stmt, ir.For) else [stmt])
    return _merge(body, *ir.touched(body), ir.reassigned(body))


def _unroll(loop: ir.For) -> Iterable[ir.Stmt]:
    """A serial loop that walks arrays takes several steps at a time: their loads first, and their stores last."""
    if (loop.start, loop.step) != (ops.index(0), ops.index(1)) or not is_uniform(loop.stop):
        return [loop]
    if ir.contains(loop.body, ir.For, ir.Loop, ir.Intrinsic) or ir.escapes(loop):
        return [loop]
    inside, written = ir.defined(loop.body), ir.touched(loop.body)[1]
    accesses = Counter(stmt.buffer for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Access))
    widths: dict[ir.Stmt, int] = {}
    for stmt in loop.body:
        loads = isinstance(stmt, ir.Load) and len(stmt.targets) == 1 and stmt.buffer not in written
        stores = isinstance(stmt, ir.Store) and len(stmt.values) == 1 and accesses[stmt.buffer] == 1
        if isinstance(stmt, ir.Access) and (loads or stores):
            form = Linear.of(stmt.indices[0])
            rest = form.where(lambda atom: atom is not loop.index)
            if form.terms.get(loop.index) == 1 and not any(
                v in inside or v is loop.index for v in ir.variables(*rest.terms)
            ):
                widths[stmt] = aligned_width(stmt.buffer, rest)
    steps, most = max(widths.values(), default=1), ir.bounds(loop.stop)[1]
    while steps > 1 and (steps > most or steps * sum(1 for _ in ir.walk(loop.body)) > MOST_STATEMENTS):
        steps //= 2
    if steps == 1:
        return [loop]

    groups = ops.divide(loop.stop, steps)
    group = ir.Var(loop.index.name, I64, (0, most // steps - 1))
    positions = [{loop.index: ops.add(ops.multiply(group, steps), k)} for k in range(steps)]
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    copies = [[ops.rename(stmt, position) for stmt in loop.body] for position in positions]
    for at, stmt in enumerate(loop.body):
        width = min(widths.get(stmt, 1), steps)
        for first in range(0, steps, width) if isinstance(stmt, ir.Access) and width > 1 else ():
            wide = copies[first][at]
            assert isinstance(wide, ir.Access)
            held = tuple(ir.Var(wide.buffer.name, wide.buffer.type.dtype) for _ in range(width))
            for copy, var in zip(copies[first:], held, strict=False):
                narrow = copy[at]
                ends = (narrow.targets[0], var) if isinstance(narrow, ir.Load) else (var, list(ir.operands(narrow))[-1])
                copy[at] = ir.Assign(*ends, span=stmt.span)
            if isinstance(wide, ir.Load):
                before.append(replace(wide, targets=held))
            else:
                after.append(ir.Store(wide.buffer, wide.indices, held, span=wide.span))
    unrolled = (*before, *(stmt for copy in copies for stmt in copy), *after)
    main = replace(loop, index=group, stop=groups, body=unrolled)
    tail = replace(loop, start=ops.multiply(groups, steps))
    return [main] if ops.modulo(loop.stop, steps) == ops.index(0) else [main, tail]


def _merge(body: ir.Body, reads: set[ir.Buffer], writes: set[ir.Buffer], changing: set[ir.Var]) -> ir.Body:
    """Neighbours, as in `r, g, b, a = pixels[i]`, move at once if their array is only read or only written."""
    neighbours: dict[Hashable, dict[int, ir.Load | ir.Store]] = defaultdict(dict)
    stretches: Counter[ir.Buffer | None] = Counter()
    previous: dict[ir.Buffer, Hashable] = {}
    for stmt in body:
        # Nothing moves across an exit or a barrier, and no store across another that might hit its element.
        stretches[None] += bool(ir.escapes(stmt)) or ir.contains([stmt], ir.Barrier)
        if not isinstance(stmt, (ir.Load, ir.Store)) or len(elements(stmt)) > 1:
            stretches.update(ir.touched([stmt])[1])
            continue
        form = Linear.of(stmt.indices[0])
        base = frozenset(form.terms.items())
        if isinstance(stmt, ir.Store):
            again = form.constant in neighbours[stretches[None], stretches[stmt.buffer], stmt.buffer, base]
            stretches[stmt.buffer] += again or previous.get(stmt.buffer) != base
            previous[stmt.buffer] = base
        steady = changing.isdisjoint(ir.variables(*stmt.indices, *elements(stmt)))
        if steady and not (stmt.buffer in reads and stmt.buffer in writes):
            neighbours[stretches[None], stretches[stmt.buffer], stmt.buffer, base].setdefault(form.constant, stmt)
        else:
            stretches[stmt.buffer] += isinstance(stmt, ir.Store)
    order = {stmt: position for position, stmt in enumerate(body)}
    changes: dict[ir.Stmt, list[ir.Stmt]] = {}
    for group in neighbours.values():
        for start, first in sorted(group.items()):
            width = 1 if first in changes else aligned_width(first.buffer, Linear.of(first.indices[0]))
            while any(start + k not in group for k in range(width)):
                width //= 2
            if width > 1:
                parts = [group[start + k] for k in range(width)]
                changes |= {part: [] for part in parts}
                place = (min if isinstance(first, ir.Load) else max)(parts, key=order.__getitem__)
                changes[place] = [merge(parts)]
    return tuple(
        new
        for stmt in body
        for new in changes.get(stmt, [ir.map_blocks(stmt, lambda block: _merge(block, reads, writes, changing))])
    )
