"""Rewrites a plan's steps into faster ones with the same results.

| Pass | What it does |
|---|---|
| `versions` | Gives the values of a reused array a temporary each. |
| `ways` | Puts epilogues into libraries, and chooses among the ways to run each library task. |
| `kernels` | Fuses neighbouring kernels. |
| `gaps` | Overlaps launches, and unrolls loops on the device. |
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.jit import stack
from hybrid.jit.passes.overlap import Overlap
from hybrid.optimizer import gaps, kernels
from hybrid.optimizer.liveness import Liveness
from hybrid.optimizer.timing import Trials
from hybrid.optimizer.versions import Versions
from hybrid.optimizer.ways import Chooser
from hybrid.planning.chunks import Batch
from hybrid.planning.steps import Call, ControlCall, Step
from hybrid.planning.transfers import Graph
from hybrid.provider import Operation
from hybrid.view import Storage

Runs = list[tuple[Step, ...]]


class Optimizer:
    """One plan's."""

    def __init__(self, *, overlaps: bool, frugal: bool, repeatable: Callable[[Operation], Operation] | None) -> None:
        self.overlaps, self.frugal, self.repeatable = overlaps, frugal, repeatable
        self._known: dict[tuple[Call, Overlap], Call] = {}
        self._joins: kernels.Joins = {}

    def fork(self) -> Optimizer:
        """For a later build, which may reuse what the first one made."""
        other = Optimizer(overlaps=self.overlaps, frugal=self.frugal, repeatable=self.repeatable)
        other._known, other._joins = dict(self._known), dict(self._joins)
        return other

    def optimize(
        self, graphs: Sequence[Graph], batches: dict[str, Batch], trials: Trials | None
    ) -> tuple[list[Graph], dict[str, Batch]]:
        chooser = Chooser(trials, self.repeatable, lambda steps: gaps.shorten(steps, {}) if self.overlaps else steps)
        done, cut = [], {}
        for graph in graphs:
            batch = batches.get(graph.name)
            parts = batch.parts(graph.steps) if batch else [graph.steps]
            runs = stack.deeply(functools.partial(self._runs, parts, chooser))
            done.append(replace(graph, steps=tuple(itertools.chain.from_iterable(runs))))
            if batch:
                cut[graph.name] = replace(batch, sizes=tuple(map(len, runs)))
        return done, cut

    def _runs(self, runs: Runs, chooser: Chooser) -> Runs:
        """The parts of one graph, of which all but the first and the last may repeat."""
        versions, given = Versions(frugal=self.frugal), runs
        while True:
            runs = [_each_run(run, lambda steps, _: versions.separate(steps)) for run in given]
            runs = self._fused(runs, chooser)
            if not versions.retreat(itertools.chain.from_iterable(runs)):
                break
        return [tuple(gaps.shorten(run, self._known)) for run in runs] if self.overlaps else runs

    def _fused(self, runs: Runs, chooser: Chooser) -> Runs:
        before = _liveness(runs)
        runs = [_each_run(run, lambda steps, inner: chooser.choose(steps, before, in_body=inner)) for run in runs]
        dead = _liveness(runs).dead
        return [_each_run(run, lambda steps, _: kernels.fuse(steps, dead, self._joins)) for run in runs]


def _liveness(runs: Runs) -> Liveness:
    liveness, live = Liveness(), set[Storage]()
    for k, run in reversed(list(enumerate(runs))):
        liveness.run(run, live, repeats=0 < k < len(runs) - 1)
    return liveness


def _each_run(
    steps: Sequence[Step], change: Callable[[Sequence[Step], bool], Sequence[Step]], in_body: bool = False
) -> tuple[Step, ...]:
    """Apply `change` to the steps, and to those in each body among them."""

    def descended(step: Step) -> Step:
        call = step._calls[0] if step._calls else None
        if not isinstance(call, ControlCall):
            return step
        return replace(step, _calls=(replace(call, bodies=tuple(_each_run(b, change, True) for b in call.bodies)),))

    return tuple(change([descended(step) for step in steps], in_body))
