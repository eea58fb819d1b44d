"""Splits a reduction in two stages where a team for each row would waste the GPU.

That is when the rows are few and long, or when they are really columns, so that neighbouring
rows and not neighbouring elements lie side by side in memory.
"""

from __future__ import annotations

from dataclasses import replace

from hybrid.jit import ir, ops
from hybrid.jit.passes import nests, shapes, state
from hybrid.jit.passes.distribute import ZERO, product
from hybrid.jit.types import I64, ArrayType


def split(body: ir.Body) -> ir.Body:
    return tuple(new for stmt in body for new in (_split(stmt) if isinstance(stmt, ir.Parallel) else None) or [stmt])


def applies(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Parallel) and _split(stmt) is not None


def _split(rows: ir.Parallel) -> list[ir.Stmt] | None:
    loops = [k for k, stmt in enumerate(rows.body) if ir.contains([stmt], ir.Parallel)]
    if len(loops) != 1:
        return None
    prefix, inner, suffix = rows.body[: loops[0]], rows.body[loops[0]], rows.body[loops[0] + 1 :]
    if (
        not isinstance(inner, ir.Parallel)
        or not inner.reductions
        or not all(isinstance(stmt, (ir.Assign, ir.Load)) or nests.only_checks(stmt) for stmt in prefix)
        or not all(isinstance(extent, ir.Const) for extent in rows.extents + inner.extents)
        or ir.contains(inner.body, ir.Store, ir.Atomic, ir.Print, ir.Parallel, ir.Allocate)
        or any(isinstance(s, ir.Reduce) and s.totals[0] not in inner.totals for s in ir.walk(inner.body))
    ):
        return None
    count, length = (ir.bounds(product(loop.extents))[0] for loop in (rows, inner))
    accesses = nests.offsets(inner.body)
    columns = 2 * nests.scatter(rows.indices[-1], accesses) < nests.scatter(inner.indices[-1], accesses) and any(
        form.terms.get(rows.indices[-1]) == 1 and inner.indices[-1] in form.terms for _, form in accesses
    )
    # Partial results are at most a sixteenth of the data.
    chunks = min(4 * shapes.FULL // count, length // 16) if columns else min(1024 // count, length // 8192)
    extent = ir.bounds(inner.extents[0])[0]
    if count * length < shapes.FULL or (not columns and min(chunks, extent) < 8):
        return None
    step = shapes.ceil_div(extent, max(min(chunks, extent), 1))
    step = shapes.ceil_div(step, 16) * 16 if len(inner.indices) == 1 else step  # each chunk stays aligned
    chunks = shapes.ceil_div(extent, step)
    if chunks == 1:
        return [replace(rows, body=(*prefix, *state.in_order(inner), *suffix))]

    row = ZERO
    for index, size in zip(rows.indices, rows.extents, strict=True):
        row = ops.add(ops.multiply(row, size), index)
    chunk, again, offset = (
        ir.Var(name, I64, (0, n - 1)) for name, n in (("chunk", chunks), ("chunk", chunks), ("k", step))
    )
    slots = {t: ir.Buffer(t.name, ArrayType.dense(t.dtype, (chunks * count,)), "local") for t in inner.totals}
    start = ops.multiply(chunk, step)
    part = replace(
        inner,
        indices=(offset, *inner.indices[1:]),
        extents=(ops.apply("min", ops.index(step), ops.subtract(extent, start)), *inner.extents[1:]),
        body=tuple(ops.rename(stmt, {inner.indices[0]: ops.add(start, offset)}) for stmt in inner.body),
    )
    saving = state.scatter(inner, slots, ops.add(ops.multiply(chunk, count), row))
    first = ir.Parallel(
        (chunk, *rows.indices),
        (ops.index(chunks), *rows.extents),
        (*prefix, *(state.in_order(part) if columns else [part]), *saving),
        span=rows.span,
    )
    merging = state.gather(inner, slots, ops.add(ops.multiply(again, count), row))
    merge = replace(inner, indices=(again,), extents=(ops.index(chunks),), body=tuple(merging))
    return [
        *(ir.Allocate(slot) for slot in slots.values()),
        ops.rename(first, {var: var.fresh() for var in ir.defined([first])}),
        replace(rows, body=(*prefix, merge, *suffix)),
    ]
