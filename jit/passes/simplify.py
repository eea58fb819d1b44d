"""Clean-ups that keep the meaning: jumps into branches, dead code, repeated loads and stores."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from hybrid.jit import ir
from hybrid.jit.linear import Linear

_DEEPEST_UNTANGLED = 200
"""Each exit that becomes a branch nests the rest one deeper. Past this, helpers included, they stay jumps."""


def structure(body: ir.Body) -> ir.Body:
    """Turn `if c: exit; rest` into `if not c: rest`, and drop the blocks that nothing leaves any more."""

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        if not isinstance(stmt, ir.Block):
            return [stmt]
        inner = _untangle(stmt.body, stmt.label, _nesting(stmt.body))
        needed = any(isinstance(s, ir.Exit) and s.label is stmt.label for s in ir.walk(inner))
        return [replace(stmt, body=inner)] if needed else inner

    return ir.transform(body, change)


def _nesting(body: ir.Body) -> int:
    depth = 0
    while body := tuple(inner for stmt in body for block in ir.blocks(stmt) for inner in block):
        depth += 1
    return depth


def _leaves(body: ir.Body) -> bool:
    last = body[-1] if body else None
    return isinstance(last, ir.Exit) or (isinstance(last, ir.If) and _leaves(last.then) and _leaves(last.otherwise))


def _untangle(body: ir.Body, label: ir.Label, depth: int) -> ir.Body:
    for k, stmt in enumerate(body):
        if isinstance(stmt, ir.Exit) and stmt.label is label:
            return body[:k]
        if isinstance(stmt, ir.If) and label in ir.escapes(stmt):
            rest, arms = body[k + 1 :], (stmt.then, stmt.otherwise)
            if not rest or (depth < _DEEPEST_UNTANGLED and any(map(_leaves, arms))):
                then, otherwise = (_untangle(arm if _leaves(arm) else arm + rest, label, depth + 1) for arm in arms)
                return (*body[:k], replace(stmt, then=then, otherwise=otherwise))
    return body


def prune(body: ir.Body) -> ir.Body:
    """Remove the statements whose results nothing needs."""
    sources: dict[ir.Var, list[ir.Stmt]] = defaultdict(list)
    parents: dict[ir.Stmt, list[ir.Stmt]] = defaultdict(list)
    pending: list[ir.Stmt] = []
    for stmt in ir.walk(body):
        for block in ir.blocks(stmt):
            for inner in block:
                parents[inner].append(stmt)
        if isinstance(stmt, (ir.Assign, ir.Load, ir.Reduce, ir.Parallel)):
            for var in stmt.totals if isinstance(stmt, (ir.Reduce, ir.Parallel)) else ir.results(stmt):
                sources[var].append(stmt)
        elif not stmt.BLOCKS:
            pending.append(stmt)
    needed: set[ir.Stmt] = set()
    live: set[ir.Var] = set()
    while pending:
        stmt = pending.pop()
        if stmt not in needed:
            needed.add(stmt)
            pending += parents[stmt]
            for var in ir.variables(*ir.operands(stmt)):
                live.add(var)
                pending += sources.pop(var, ())

    def keep(block: ir.Body) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.If) and isinstance(stmt.condition, ir.Const):
                yield from keep(stmt.then if stmt.condition.value else stmt.otherwise)
            elif stmt in needed:
                if isinstance(stmt, ir.Parallel):
                    stmt = replace(stmt, reductions=tuple(r for r in stmt.reductions if live.intersection(r[1])))
                yield ir.map_blocks(stmt, keep)

    return tuple(keep(body))


def name_repeats(expr: ir.Expr) -> tuple[list[ir.Stmt], ir.Expr]:
    """Assignments, and what is left of `expr`, in which no operation is written out twice."""
    counts = Counter(node for node in ir.nodes(expr) if isinstance(node, ir.Op))
    names: dict[ir.Expr, ir.Var] = {}
    steps: list[ir.Stmt] = []

    def visit(node: ir.Expr, outer: int) -> ir.Expr:
        if node in names or not isinstance(node, ir.Op):
            return names.get(node, node)
        value = replace(node, args=tuple(visit(arg, counts[node]) for arg in node.args))
        if counts[node] <= outer:
            return value
        names[node] = var = ir.Var("part", node.dtype, node.bounds)
        steps.append(ir.Assign(var, value))
        return var

    return steps, visit(expr, 1)


_Known = dict[ir.Buffer, dict[Hashable, tuple[Linear, ir.Expr, bool]]]
"""By array and element: its offset, its value, and whether a barrier has passed since."""


def keep_in_registers(body: ir.Body) -> ir.Body:
    """Reuse what a thread has loaded or stored, so that a row moves once however many loops cross it."""
    changing = ir.reassigned(body)
    return _drop_unread(_drop_overwritten(_reuse(body, {}, changing), changing))


def _drop_unread(body: ir.Body) -> ir.Body:
    """A row in shared memory, all of whose loads have become registers."""
    reads, writes = ir.touched(body)
    unread = {buffer for buffer in writes - reads if buffer.space == "shared"}
    return (
        ir.transform(body, lambda s: [] if isinstance(s, ir.Store) and s.buffer in unread else [s]) if unread else body
    )


def drop_overwritten(body: ir.Body) -> ir.Body:
    return _drop_overwritten(body, ir.reassigned(body))


def _drop_overwritten(body: ir.Body, changing: set[ir.Var]) -> ir.Body:
    """All threads run this code, so where it does not read an array between two stores, none of them does."""
    out: list[ir.Stmt] = []
    later: dict[ir.Buffer, set[Hashable]] = defaultdict(set)
    for stmt in reversed(body):
        if isinstance(stmt, ir.Store) and changing.isdisjoint(ir.variables(*stmt.indices)):
            start = Linear.of(stmt.indices[0])
            keys = {(start + Linear({}, k)).key for k in range(len(stmt.values))}
            if keys <= later[stmt.buffer]:
                continue
            later[stmt.buffer] |= keys
        for buffer in list(later) if ir.escapes(stmt) else ir.touched([stmt])[0]:
            later.pop(buffer, None)
        out.append(ir.map_blocks(stmt, lambda block: _drop_overwritten(block, changing)))
    return tuple(reversed(out))


def _reuse(body: ir.Body, known: _Known, changing: set[ir.Var]) -> ir.Body:
    out: list[ir.Stmt] = []
    for stmt in body:
        if isinstance(stmt, (ir.Load, ir.Store)):
            start = Linear.of(stmt.indices[0])
            values = stmt.targets if isinstance(stmt, ir.Load) else stmt.values
            places = [start + Linear({}, k) for k in range(len(values))]
            keys, held = [place.key for place in places], known.setdefault(stmt.buffer, {})
            if isinstance(stmt, ir.Load) and all(key in held for key in keys):
                out += [
                    ir.Assign(var, held[key][1], span=stmt.span) for var, key in zip(stmt.targets, keys, strict=True)
                ]
                continue
            if isinstance(stmt, ir.Store):
                _forget(held, start, len(values))
            if changing.isdisjoint(ir.variables(*stmt.indices, *values)):
                held.update((key, (at, value, False)) for key, at, value in zip(keys, places, values, strict=True))
        elif stmt.BLOCKS or isinstance(stmt, ir.Atomic):
            for buffer in ir.touched([stmt])[1]:
                known.pop(buffer, None)
            stmt = ir.map_blocks(stmt, lambda block: _reuse(block, _needed(known, block), changing))
        if ir.contains([stmt], ir.Barrier):
            for held in known.values():
                held.update({key: (place, value, True) for key, (place, value, _) in held.items()})
        out.append(stmt)
    return tuple(out)


def _needed(known: _Known, block: ir.Body) -> _Known:
    return {buffer: dict(known[buffer]) for buffer in ir.touched(block)[0] if buffer in known}


def _forget(held: dict[Hashable, tuple[Linear, ir.Expr, bool]], written: Linear, count: int) -> None:
    """A store spares this thread's other elements, but past a barrier they may be another thread's to write."""
    for key, (place, _, old) in list(held.items()):
        if old or place.terms != written.terms or 0 <= place.constant - written.constant < count:
            del held[key]
