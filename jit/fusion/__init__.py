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
from hybrid.jit.passes import launches, simplify, split, tiles

__all__ = ["Fused", "Refused", "fuse"]

_SMALL = 64 << 10


@dataclass(frozen=True)
class Fused:
    body: ir.Body
    how: str


def fuse(first: ir.Body, second: ir.Body, dead: Collection[ir.Buffer], fresh: Collection[ir.Buffer]) -> Fused:
    """Both flat bodies, in fewer launches than they take apart, or `Refused`.

    Nothing reads the `dead` buffers afterwards. The `fresh` ones have every element written before any is read.
    """
    if not first or not second:
        return Fused(first + second, "one of them has nothing to do")
    apart = launches.count(first) + launches.count(second)
    merged, refusal = loops.merge_all(values.drop_dead(values.forward(first + second), dead), first)
    body = _tidy(merged, dead, fresh)
    if launches.count(body) >= apart or _loses_a_split(first + second, body):
        if (inlined := inline.inline(first, second, dead)) is not None:
            return Fused(_tidy(inlined, dead, fresh), "each value is computed where it is read")
        if launches.count(body) < apart:
            raise Refused("its sums are split over the whole GPU, and one loop would leave most of that idle")
        raise refusal or Refused("its code that runs once has to finish before the loop starts")
    if _tall_totals(body) > _tall_totals(first + second):
        raise Refused("a total over so many rows would slow their product by more than a launch takes")
    if _passing(body, dead) > max(_passing(first, dead), _passing(second, dead), 1):
        raise Refused("more large temporaries would have to be in memory at once")
    if not (ir.contains(first, ir.Parallel) and ir.contains(second, ir.Parallel)):
        return Fused(body, "the code that runs once shares a launch")
    nested = any(isinstance(stmt, ir.Parallel) and ir.contains(stmt.body, ir.Parallel) for stmt in body)
    return Fused(body, "one loop over rows" if nested else "one loop")


def _tidy(body: ir.Body, dead: Collection[ir.Buffer], fresh: Collection[ir.Buffer]) -> ir.Body:
    body = simplify.prune(values.drop_dead(values.forward(body), dead))
    body = values.round_reloaded(body)
    return loops.postpone_stores(values.contract(body, [buffer for buffer in fresh if buffer in dead]))


def _passing(body: ir.Body, dead: Collection[ir.Buffer]) -> int:
    """How many large buffers only carry values within it, and do so through memory."""
    return sum(buffer in dead and buffer.type.nbytes > _SMALL for buffer in set.intersection(*ir.touched(body)))


def _tall_totals(body: ir.Body) -> int:
    return sum(tiles.is_tall(stmt) for stmt in body if isinstance(stmt, ir.Parallel) and stmt.reductions)


def _loses_a_split(before: ir.Body, after: ir.Body) -> bool:
    return any(map(split.applies, before)) and not any(map(split.applies, after))
