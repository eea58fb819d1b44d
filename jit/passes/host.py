"""Lowers a function for the CPU: outermost parallel loops go to worker threads, and checks stay."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from hybrid.jit import ir, ops
from hybrid.jit.passes import guards, state, updates
from hybrid.jit.passes.distribute import ONE, ZERO
from hybrid.jit.types import C64, C128, F32, F64, I64

CHUNKS = 64
"""Fixed, so that a reduction's result does not depend on the number of cores."""
WORTH_A_THREAD = 1 << 16
"""Statements run. Starting a thread takes about as long."""


def lower(body: ir.Body, memory: state.State, checked: bool) -> list[ir.Launch]:
    lowering = _Lowering(memory)
    lowered = lowering.guarded(lowering.serial(_widen_sums(body), None))
    if checked and memory.fault:
        lowered = guards.poll(lowered, memory, lowering.stop)
    return [ir.Launch(state.finish(lowered, memory, lowering.homes))] if body else []


def _widen_sums(body: ir.Body) -> ir.Body:
    """A CPU thread adds up far more terms than a GPU thread, so float32 would be less accurate here."""

    def change(loop: ir.Stmt) -> Iterable[ir.Stmt]:
        if not isinstance(loop, ir.Parallel):
            return [loop]
        wide = {
            totals[0]: ir.Var(totals[0].name, F64 if totals[0].dtype == F32 else C128)
            for op, totals in loop.reductions
            if op == "add" and totals[0].dtype in (F32, C64)
        }

        def widen(stmt: ir.Stmt) -> Iterable[ir.Stmt]:
            if isinstance(stmt, ir.Reduce) and stmt.totals[0] in wide:
                return [replace(stmt, values=(ops.cast(stmt.values[0], wide[stmt.totals[0]].dtype),))]
            return [stmt]

        widened = ops.rename(replace(loop, body=ir.transform(loop.body, widen)), wide)
        return [widened, *(ir.Assign(total, ops.cast(var, total.dtype)) for total, var in wide.items())]

    return ir.transform(body, change)


def cost(body: ir.Body) -> int:
    """Roughly how many statements run."""
    total = 0
    for stmt in body:
        extents = stmt.extents if isinstance(stmt, ir.Parallel) else (stmt.stop,) if isinstance(stmt, ir.For) else ()
        trips = math.prod(e.value if isinstance(e, ir.Const) else min(ir.bounds(e)[1], 1 << 16) for e in extents)
        total += 1 + (32 if isinstance(stmt, ir.Loop) else trips) * sum(map(cost, ir.blocks(stmt)))
    return total


class _Lowering:
    def __init__(self, memory: state.State) -> None:
        self.memory = memory
        self.homes: dict[ir.Buffer, state.Home] = {}
        self.stop = ir.Label()

    def guarded(self, body: Iterable[ir.Stmt]) -> ir.Body:
        return (ir.Block(self.stop, tuple(body)),)

    def serial(self, body: ir.Body, chunk: ir.Var | None) -> Iterator[ir.Stmt]:
        """`chunk` is the worker's number, if a worker runs this."""
        for stmt in body:
            if isinstance(stmt, ir.Allocate):
                count, copies = state.padded(stmt.buffer), ir.bounds(chunk or ZERO)[1] + 1
                buffer = self.memory.reserve(stmt.buffer.name, stmt.buffer.type.dtype, count * copies)
                self.homes[stmt.buffer] = state.Home(buffer, ops.multiply(chunk or ZERO, count), shared=chunk is None)
            elif isinstance(stmt, ir.Check):
                yield self.memory.checked(stmt, self.stop)
            elif isinstance(stmt, ir.Atomic) and chunk is None:
                yield from updates.unshared(stmt)
            elif not isinstance(stmt, ir.Parallel):
                yield ir.map_blocks(stmt, lambda block: self.serial(block, chunk))
            elif chunk is None and (count := self._chunks(stmt)) > 1:
                yield from self._workers(stmt, count)
            else:
                yield from state.in_order(replace(stmt, body=tuple(self.serial(stmt.body, chunk))))

    def _chunks(self, loop: ir.Parallel) -> int:
        inside = ir.defined([loop])
        if any(isinstance(stmt, ir.Reduce) and stmt.totals[0] not in inside for stmt in ir.walk(loop.body)):
            return 1  # workers would race on the totals of a loop further out
        local = sum(stmt.buffer.type.nbytes for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Allocate))
        longest = max(ir.bounds(extent)[1] for extent in loop.extents)
        return min(CHUNKS, longest, cost(ir.essential((loop,))) // WORTH_A_THREAD, state.SPILL_BUDGET // max(local, 1))

    def _workers(self, loop: ir.Parallel, count: int) -> Iterator[ir.Stmt]:
        chunk = ir.Var("chunk", I64, (0, count - 1))
        own = ops.rename(loop, {total: total.fresh() for total in loop.totals})
        assert isinstance(own, ir.Parallel)
        index, extent = next((i, e) for i, e in zip(own.indices, own.extents, strict=True) if ir.bounds(e)[1] >= count)
        start, stop = (ops.divide(ops.multiply(extent, at), count) for at in (chunk, ops.add(chunk, 1)))
        slots = [self.memory.reserve(total.name, total.dtype, count) for total in loop.totals]
        body = [
            *state.in_order(replace(own, body=tuple(self.serial(own.body, chunk))), {index: (start, stop)}),
            *state.scatter(own, dict(zip(own.totals, slots, strict=True)), chunk),
        ]
        yield ir.Workers(chunk, count, self.guarded(body), span=loop.span)
        if self.memory.fault:
            failed = ir.Var("failed", I64)
            yield ir.Load(self.memory.fault, (ZERO,), (failed,))
            yield ir.If(ops.negate(ops.equal(failed, 0)), (ir.Exit(self.stop),))
        yield from state.reset(loop)
        part = chunk.fresh()
        gather = state.gather(loop, dict(zip(loop.totals, slots, strict=True)), part)
        yield ir.For(part, ZERO, ops.index(count), ONE, tuple(gather))
