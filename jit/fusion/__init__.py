"""Makes one function of several that run in turn.

Functions are first brought into a flat form, in which each access has one element offset. Two views of the same
memory can then be one buffer, and every question about aliasing is one about offsets.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from hybrid.jit import ir
from hybrid.jit.fusion import inline, loops, values
from hybrid.jit.fusion.loops import Refused
from hybrid.jit.passes import launches, simplify, split

__all__ = ["Fused", "Refused", "fuse"]


@dataclass(frozen=True)
class Fused:
    body: ir.Body
    how: str


def fuse(first: ir.Body, second: ir.Body, dead: Collection[ir.Buffer], fresh: Collection[ir.Buffer]) -> Fused:
    """Both flat bodies, in fewer launches than they take apart, or `Refused`.

    Nothing reads the `dead` buffers afterwards. The `fresh` ones have every element written before any is read.
    """
    apart = launches.count(first) + launches.count(second)
    merged, refusal = loops.merge_all(values.drop_dead(values.forward(first + second), dead), first)
    body = _tidy(merged, dead, fresh)
    if launches.count(body) >= apart or _loses_a_split(first + second, body):
        if (inlined := inline.inline(first, second, dead)) is not None:
            return Fused(_tidy(inlined, dead, fresh), "each value is computed where it is read")
        if launches.count(body) < apart:
            raise Refused("its sums are split over the whole GPU, and one loop would leave most of that idle")
        raise refusal or Refused("its code that runs once has to finish before the loop starts")
    if not (ir.contains(first, ir.Parallel) and ir.contains(second, ir.Parallel)):
        return Fused(body, "the code that runs once shares a launch")
    nested = any(isinstance(stmt, ir.Parallel) and ir.contains(stmt.body, ir.Parallel) for stmt in body)
    return Fused(body, "one loop over rows" if nested else "one loop")


def _tidy(body: ir.Body, dead: Collection[ir.Buffer], fresh: Collection[ir.Buffer]) -> ir.Body:
    body = simplify.prune(values.drop_dead(values.forward(body), dead))
    return loops.postpone_stores(values.contract(body, [buffer for buffer in fresh if buffer in dead]))


def _loses_a_split(before: ir.Body, after: ir.Body) -> bool:
    return any(map(split.applies, before)) and not any(map(split.applies, after))
