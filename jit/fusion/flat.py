"""The flat form of a loop-style function, which `generate` takes as it takes a trace."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from hybrid.jit import ir, ops
from hybrid.jit.passes import nests, scalars, updates
from hybrid.jit.types import I64


def flat(function: ir.Function, task: str) -> ir.Function:
    """Its failed checks name `task`. Updates are resolved here, while each axis still has its own index."""
    body = nests.collapse(scalars.bound_extents(_own_copy(ir.essential(function.body))))
    body = nests.arrange(nests.flatten(_spell_out_indices(updates.resolve(body))))
    buffers = (*function.parameters, *(stmt.buffer for stmt in ir.walk(body) if isinstance(stmt, ir.Allocate)))
    flats = {old: replace(old, type=replace(old.type, shape=(old.type.size,), strides=(1,))) for old in buffers}
    body = retarget(body, {old: (new, 0) for old, new in flats.items()})
    body = ir.transform(body, lambda s: [replace(s, site=replace(s.site, task=task)) if isinstance(s, ir.Check) else s])
    return ir.Function(tuple(flats[old] for old in function.parameters), body)


def _own_copy(body: ir.Body) -> ir.Body:
    """Like tasks share a trace, and may be fused with each other."""
    variables: dict[ir.Var, ir.Expr] = {var: var.fresh() for var in ir.defined(body)}
    labels = {stmt.label: ir.Label() for stmt in ir.walk(body) if isinstance(stmt, ir.Block)}

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        stmt = ops.rename(stmt, variables, nested=False)
        return [replace(stmt, label=labels[stmt.label]) if isinstance(stmt, (ir.Block, ir.Exit)) else stmt]

    return ir.transform(body, change)


def _spell_out_indices(body: ir.Body) -> ir.Body:
    """Replace the variables that only name some arithmetic on loop indices, so that offsets show their terms."""
    changing = ir.reassigned(body)
    indices = {var for stmt in ir.walk(body) if isinstance(stmt, (ir.Parallel, ir.For)) for var in _indices(stmt)}
    names: dict[ir.Var, ir.Expr] = {}
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Assign) and stmt.target.dtype == I64 and stmt.target not in changing:
            value = ops.substitute(stmt.value, names)
            steady = all(var in indices or isinstance(var, ir.Uniform) for var in ir.variables(value))
            if steady and value.size <= 32 and ir.bounds(value) == ir.bounds(stmt.target):
                names[stmt.target] = value
    if not names:
        return body
    kept = ir.transform(body, lambda stmt: [] if isinstance(stmt, ir.Assign) and stmt.target in names else [stmt])
    return tuple(ops.rename(stmt, names) for stmt in kept)


def _indices(loop: ir.Parallel | ir.For) -> tuple[ir.Var, ...]:
    return loop.indices if isinstance(loop, ir.Parallel) else (loop.index,)


def retarget(body: ir.Body, places: Mapping[ir.Buffer, tuple[ir.Buffer, int]]) -> ir.Body:
    """Move each of these buffers into another, so many elements in. A run-time scalar becomes one variable."""

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        if not isinstance(stmt, (ir.Access, ir.Allocate)) or stmt.buffer not in places:
            return [stmt]
        buffer, start = places[stmt.buffer]
        if isinstance(stmt, ir.Allocate):
            return [replace(stmt, buffer=buffer)]
        return [replace(stmt, buffer=buffer, indices=(ops.add(stmt.indices[0], start),))]

    body = ir.transform(body, change)
    made: dict[Hashable, ir.Var] = {}
    uniforms: dict[ir.Var, ir.Expr] = {}
    for var in ir.used(body):
        if isinstance(var, ir.Uniform):
            buffer = places.get(var.buffer, (var.buffer, 0))[0]
            uniforms[var] = made.setdefault((buffer, var.dtype, var.bounds), replace(var, buffer=buffer))
    return tuple(ops.rename(stmt, uniforms) for stmt in body) if uniforms else body
