"""Shortens the gaps between a graph's kernels on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hybrid.jit import ir
from hybrid.jit.passes.overlap import Overlap
from hybrid.optimizer.regions import Regions
from hybrid.planning.steps import Call, ControlCall, KernelCall, Step, walk
from hybrid.view import identity, overlaps

MOST_AWAITED_BYTES = 32 << 20
"""A kernel that waits inside loses the read-only cache for the arrays that it waits for. A long one gains nothing."""
FEWEST_CACHED_BYTES = 16 << 20
"""A smaller array stays in the L2 cache whole, in whichever direction it is crossed."""
FEWEST_COLD_BYTES = 64 << 20
"""Weights that come to more do not stay in the L2 cache from one execution to the next."""
MOST_UNROLLED_BYTES = 128 << 20
"""That an iteration moves. Beside more, a pass of a conditional node costs nothing."""
MOST_ITERATIONS, MOST_LAUNCHES = 8, 40
"""In one pass. When the loop ends early in a pass, the rest of its launches start and do nothing."""


def shorten(steps: Sequence[Step], known: dict[tuple[Call, Overlap], Call]) -> list[Step]:
    """For all the steps of one CUDA Graph. `known` keeps a kernel the same from build to build."""
    written = Regions(u.view for step in walk(steps) for call in step._calls for u in call.uses if u.usage.writes)

    def visit(run: Sequence[Step], gated: bool) -> list[Step]:
        calls = [call for step in run for call in step._calls]
        new: dict[Call, Call] = {}
        backwards = False
        weights = {identity(u.view): u.view.nbytes for call in calls for u in call.uses if not written.meet(u.view)}
        overflows = sum(weights.values()) >= FEWEST_COLD_BYTES
        for k, call in enumerate(calls):
            shares = _meets_in_the_cache(call, calls[max(k - 1, 0) : k] + calls[k + 1 : k + 2])
            backwards = shares and not backwards
            if isinstance(call, ControlCall):
                unroll = _unroll(call)
                bodies = tuple(tuple(visit(body, unroll > 1)) for body in call.bodies)
                new[call] = replace(call, bodies=bodies, unroll=unroll)
            elif isinstance(call, KernelCall):
                steady = frozenset(k for k, use in enumerate(call.uses) if not written.meet(use.view))
                awaited = sum(use.view.nbytes for k, use in enumerate(call.uses) if k not in steady)
                cold = steady if overflows and not shares else frozenset()
                overlap = Overlap(steady if awaited <= MOST_AWAITED_BYTES else None, gated, backwards, cold)
                made = replace(call, traced=replace(call.traced, overlap=overlap))
                new[call] = made if gated else known.setdefault((call, overlap), made)
        return [replace(step, _calls=tuple(new.get(call, call) for call in step._calls)) for step in run]

    return visit(steps, gated=False)


def _meets_in_the_cache(call: Call, neighbours: Sequence[Call]) -> bool:
    """Whether it crosses a large array once, as a neighbour does. What one leaves in the cache is the far end."""
    if not isinstance(call, KernelCall) or call.traced.function.geometry:
        return False
    loops = [stmt for stmt in call.traced.function.body if ir.contains([stmt], ir.Parallel)]
    if len(loops) != 1 or not isinstance(loops[0], ir.Parallel) or loops[0].reductions:
        return False
    large = [use.view for use in call.uses if use.view.nbytes >= FEWEST_CACHED_BYTES]
    return any(overlaps(view, use.view) for view in large for other in neighbours for use in other.uses)


def _unroll(control: ControlCall) -> int:
    """Only our own kernels can be told to do nothing."""
    calls = [call for step in control.bodies[0] for call in step._calls]
    if not control.task.loops or not calls or not all(isinstance(call, KernelCall) for call in calls):
        return 1
    if sum(use.view.nbytes for call in calls for use in call.uses) > MOST_UNROLLED_BYTES:
        return 1
    most = control.task.limit if isinstance(control.task.limit, int) else MOST_ITERATIONS
    return max(min(MOST_ITERATIONS, MOST_LAUNCHES // (len(calls) + 1), most), 1)
