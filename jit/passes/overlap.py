"""Lets a GPU launch start before the one before it has ended: programmatic dependent launch.

A launch lets the next one start at once. That one works out its addresses, loads what no other launch writes, and
only then waits for all that came before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybrid.jit import ir, ops
from hybrid.jit.types import I64, ArrayType

MOST_EARLY_BYTES = 256
"""That a thread holds in registers while it waits."""
_REGISTER_FILE = 256 << 10
_COORDINATES = "thread", "block", "block_from_end", "blocks"


@dataclass(frozen=True)
class Overlap:
    """How a function's launches meet their neighbours."""

    steady: frozenset[int] | None
    """The positions of the parameters that no neighbour writes. With None, it starts only when they have ended."""
    gated: bool = False
    """It takes one more parameter, an int64, and does nothing if that is not zero."""
    backwards: bool = False
    """Blocks start from the far end, which is where the launch before has left the cache."""
    cold: frozenset[int] = frozenset()
    """The positions of parameters that nothing writes, and that will not stay in the cache until their next use."""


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
    asking: ir.Body = ()
    leaving: ir.Body = ()
    if overlap.gated:
        stopped = ir.Var("stopped", I64)
        asking = (ir.Load(parameters[-1], (ops.index(0),), (stopped,)),)
        leaving = (ir.If(ops.negate(ops.equal(stopped, 0)), (ir.Exit(done),)),)
    waits = overlap.steady is not None and not launch.resident
    if waits:
        steady, changing = {parameters[k] for k in overlap.steady or ()}, ir.reassigned(body)
        budget = min(MOST_EARLY_BYTES, _REGISTER_FILE // launch.threads // 2)
        before = _Hoisting(set(steady), set(changing), budget, chains=True)
        early, late = before.part(body)
        steady -= ir.touched(early)[0]
        # Without restrict the compiler cannot start loads together. Their addresses hold even if the gate is shut.
        left = before.budget if launch.once else before.budget // 2
        first, late = _Hoisting(set(parameters) - steady, changing, left, chains=False).part(late)
        # Every thread waits, or the launch could end before the one before it, and so release the next too soon.
        body = (*early, ir.Intrinsic("wait_for_earlier"), *asking, *first, *leaving, *late)
    else:
        body = (*asking, *leaving, *body)
    body = body if launch.resident else (ir.Intrinsic("start_next"), *body)
    if any(done in ir.escapes(stmt) for stmt in body):
        body = (ir.Block(done, body),)
    cold = launch.once.intersection(parameters[k] for k in overlap.cold)
    return replace(launch, body=body, steady=frozenset(steady) if waits else None, cold=cold)


def _is(stmt: ir.Stmt, *names: str) -> bool:
    return isinstance(stmt, ir.Intrinsic) and stmt.name in names


def _shows_writes(stmt: ir.Stmt) -> bool:
    """Whether it may bring others' writes that no earlier statement accounts for. A team's barrier does not."""
    return isinstance(stmt, (ir.Barrier, ir.Primitive, ir.Addressed)) and not _is(stmt, "sync_block", "sync_warp")


@dataclass
class _Hoisting:
    """Moves loads to the start of a launch."""

    allowed: set[ir.Buffer]
    unknown: set[ir.Var]
    """The variables that have no value there yet, or another one."""
    budget: int
    chains: bool
    """Whether an address may come from one of these loads."""

    def part(self, body: ir.Body) -> tuple[ir.Body, ir.Body]:
        """What can run first, and the rest. A guard may be tested in both."""
        early: list[ir.Stmt] = []
        late: list[ir.Stmt] = []
        for k, stmt in enumerate(body):
            ready = self.unknown.isdisjoint([*ir.variables(*ir.operands(stmt)), *ir.results(stmt)])
            size = sum(var.dtype.itemsize for var in stmt.targets) if isinstance(stmt, ir.Load) else 0
            loads = isinstance(stmt, ir.Load) and stmt.buffer in self.allowed and size <= self.budget
            if ready and (loads or isinstance(stmt, ir.Assign) or _is(stmt, *_COORDINATES)):
                early.append(stmt)
                self.budget -= size
                self.unknown.update(ir.results(stmt) if loads and not self.chains else ())
                continue
            if ready and isinstance(stmt, ir.If) and not ir.touched(stmt.then)[0].isdisjoint(self.allowed):
                before, rest = self.part(stmt.then)
                early += [replace(stmt, then=before, otherwise=())] if before else []
                stmt = replace(stmt, then=rest)
            late.append(stmt)
            self.unknown.update(ir.defined([stmt]))
            self.allowed -= ir.touched([stmt])[1]
            if not self.chains and any(map(_shows_writes, ir.walk([stmt]))):
                self.allowed.clear()
            if ir.escapes(stmt):
                late += body[k + 1 :]
                self.unknown.update(ir.defined(body[k + 1 :]))
                break
        return tuple(early), tuple(late)
