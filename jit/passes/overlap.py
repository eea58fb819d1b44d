"""Lets a GPU launch start before the one before it has ended: programmatic dependent launch.

A launch lets the next one start at once. That one works out its addresses, loads what no other launch writes, and
only then waits for all that came before it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from hybrid.jit import ir, ops
from hybrid.jit.types import I64, ArrayType

MOST_EARLY_BYTES = 256
"""That a thread holds in registers while it waits."""
_REGISTER_FILE = 256 << 10
_COORDINATES = "thread", "block", "block_from_end", "blocks"
_WAIT = "wait_for_earlier"


@dataclass(frozen=True)
class Overlap:
    """How a function's launches meet their neighbours."""

    steady: frozenset[int] | None
    """The positions of the parameters that no neighbour writes. With None, it starts only when they have ended."""
    gated: bool = False
    """It takes one more parameter, an int64, and does nothing if that is not zero."""
    backwards: bool = False
    """Blocks start from the far end, which is where the launch before has left the cache."""


def gate() -> ir.Buffer:
    return ir.Buffer("stopped", ArrayType.dense(I64, (1,)))


def apply(launch: ir.Launch, overlap: Overlap, parameters: Sequence[ir.Buffer]) -> ir.Launch:
    """The launch is lowered, and any gate is the last of `parameters`."""
    body = launch.body
    if overlap.backwards:
        body = tuple(ir.Intrinsic("block_from_end", tuple(ir.results(s))) if _is(s, "block") else s for s in body)
    done = ir.Label()
    if len(body) == 1 and isinstance(body[0], ir.Block):  # leaving it stays a `return`
        done, body = body[0].label, body[0].body
    after: ir.Body = ()
    if overlap.gated:
        stopped = ir.Var("stopped", I64)
        leave = ir.If(ops.negate(ops.equal(stopped, 0)), (ir.Exit(done),))
        after = ir.Load(parameters[-1], (ops.index(0),), (stopped,)), leave
    waits = overlap.steady is not None and not launch.resident
    if waits:
        steady = {parameters[k] for k in overlap.steady or ()}
        budget = min(MOST_EARLY_BYTES, _REGISTER_FILE // launch.threads // 2)
        body = _wait_late(body, steady, ir.reassigned(body), after, budget)
    else:
        body = after + body
    body = body if launch.resident else (ir.Intrinsic("start_next"), *body)
    if any(done in ir.escapes(stmt) for stmt in body):
        body = (ir.Block(done, body),)
    return replace(launch, body=body, steady=frozenset(steady) if waits else None)


def _is(stmt: ir.Stmt, *names: str) -> bool:
    return isinstance(stmt, ir.Intrinsic) and stmt.name in names


def _wait_late(
    body: ir.Body, steady: Collection[ir.Buffer], changing: set[ir.Var], after: ir.Body, budget: int
) -> ir.Body:
    """Every thread waits, or the launch could end before the one before it, and so release the next too soon."""
    early: list[ir.Stmt] = []
    late: list[ir.Stmt] = []
    unknown = set(changing)
    for k, stmt in enumerate(body):
        ready = unknown.isdisjoint(ir.variables(*ir.operands(stmt))) and unknown.isdisjoint(ir.results(stmt))
        size = sum(var.dtype.itemsize for var in stmt.targets) if isinstance(stmt, ir.Load) else 0
        loads = isinstance(stmt, ir.Load) and stmt.buffer in steady and size <= budget
        if ready and (loads or isinstance(stmt, ir.Assign) or _is(stmt, *_COORDINATES)):
            early.append(stmt)
            budget -= size
            continue
        guards = isinstance(stmt, ir.If) and not ir.touched(stmt.then)[0].isdisjoint(steady)
        if ready and guards and all(isinstance(each, ir.Assign) for each in late):
            each_arm = functools.partial(_wait_late, steady=steady, changing=unknown, after=after, budget=budget)
            return (*early, *late, ir.map_blocks(stmt, each_arm), *body[k + 1 :])
        late.append(stmt)
        unknown.update(ir.defined([stmt]))
        if ir.escapes(stmt):
            late += body[k + 1 :]
            break
    return (*early, ir.Intrinsic(_WAIT), *after, *late)
