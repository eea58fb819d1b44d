"""A piece of work that Hybrid and its peers each do, and how all of them are checked and timed on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from benchmarks import harness
from benchmarks.harness import Call, Result, Timing, judge, optional, reason, require_close
from benchmarks.peers import Peer

RUNGS = NUMPY, LOOPS, CONTEXT, LIBRARY = "NumPy on the CPU", "Loop-style kernel", "Context kernel", "Library task"


@dataclass(frozen=True)
class Case:
    title: str
    graphs: Mapping[str, hy.TaskGraph]
    """Our sides, which all write `out`: one named "Hybrid", or the rungs of a ladder."""
    out: hy.Array
    expect: Callable[[], NDArray[Any]]
    """What `out[sample]` should be, for the inputs that are on the device now."""
    renew: Call
    """Gives the inputs new values."""
    tolerance: float
    peers: Sequence[Peer]
    sample: slice | tuple[slice, ...] = field(default_factory=lambda: slice(None))
    target: float | None = None
    on_host: Callable[[], Callable[[], NDArray[Any]]] | None = None
    """For a ladder: fetches the inputs, and gives the call that does the work in NumPy."""


Maker = Callable[[], Case]


def spread(length: int, count: int) -> slice:
    """About `count` indices from all over an axis. The step is odd, so they meet every place in a tile."""
    return slice(None, None, max(length // count, 1) | 1)


def library_task(operation: Any, *args: Any, **kwargs: Any) -> hy.TaskGraph:
    """A graph of that one task, which is not to be run in any other way."""
    return hy.TaskGraph("library").library_task("library", operation, *args, **kwargs).pin("library")


def in_numpy(function: Callable[..., NDArray[Any]], *arrays: hy.Array) -> Callable[[], Callable[[], NDArray[Any]]]:
    """For `on_host`. NumPy has no fast arithmetic in 16 bits, so it gets those values in float32."""
    return lambda: functools.partial(
        function, *(np.asarray(x, "f4" if x.dtype.itemsize == 2 else None) for x in arrays)
    )


def graphs_of(makers: Iterable[Maker]) -> Iterator[tuple[str, hy.TaskGraph]]:
    for make in makers:
        case = make()
        yield case.title, case.graphs["Hybrid"]


class Trial:
    """One case on its way to a result. `build` and `run` are apart, as each wants the card to itself."""

    def __init__(self, case: Case) -> None:
        self.case, self._expected = case, case.expect()
        self._plans: dict[str, hy.ExecutionPlan] = {}
        self._failures: dict[str, str] = {}
        self._refusals: dict[str, str] = {}

    @contextlib.contextmanager
    def _ours(self, name: str) -> Iterator[None]:
        """One of our sides that fails makes the run fail, but only after the others have been timed."""
        try:
            yield
        except Exception as error:
            self._failures[name] = reason(error)

    def build(self) -> None:
        for name, graph in self.case.graphs.items():
            with self._ours(name):
                try:
                    self._plans[name] = hy.ExecutionPlan(graph)
                except hy.ProviderError as error:
                    if name != LIBRARY:
                        raise
                    self._refusals[name] = " ".join(str(error).split())

    def _check(self, expected: NDArray[Any]) -> None:
        part = self.case.out[self.case.sample]
        for name, plan in self._plans.items():
            with self._ours(name):
                part.copy_from(np.full((), np.nan, part.dtype))
                plan.execute()
                require_close(part, expected, self.case.tolerance)

    def _peers(self, uncompiled: str | None) -> dict[str, Call]:
        calls = {}
        for peer in self.case.peers:
            with optional(peer.name):
                if peer.compile and uncompiled:
                    raise harness.Missing(uncompiled)
                ready = peer.prepare()
                require_close(ready.answer(self.case.sample), self._expected, self.case.tolerance)
                calls[peer.name] = ready.call
        return calls

    def _time(self, uncompiled: str | None) -> dict[str, Timing]:
        case = self.case
        self._check(self._expected)
        ours = {name: plan.execute for name, plan in self._plans.items() if name not in self._failures}
        rounds = 10 if case.out.device.kind == "cuda" else 2  # on the CPU device, one call can take seconds
        times = harness.time_together({**ours, **self._peers(uncompiled)}, 0.1 if case.on_host else 0.3, rounds)
        if case.on_host:  # after the others, whom its idle threads would disturb
            with optional(NUMPY):
                call = case.on_host()
                require_close(call()[case.sample], self._expected, case.tolerance)
                times = {NUMPY: harness.time_slow(call), **times}
        case.renew()
        self._check(case.expect())
        return {name: timing for name, timing in times.items() if name not in self._failures}

    def run(self, uncompiled: str | None = None) -> Result:
        """`uncompiled` is the reason, if there is one, not to try the peers that compile."""
        with contextlib.ExitStack() as stack:
            for plan in self._plans.values():
                stack.enter_context(plan)
            times = self._time(uncompiled)
        harness.left_out.update(self._refusals)
        case = self.case
        theirs = [peer.name for peer in case.peers if peer.name in times]
        best = min(theirs, key=lambda name: times[name].median, default=None)
        if self._failures:
            figure = "FAILED, " + "; ".join(f"{name}: {why}" for name, why in self._failures.items())
            return Result(case.title, figure, times=times, peer=best, failed=True)
        if case.on_host:
            return Result(case.title, f"the best peer is {best}" if best else "no peer here", times=times, peer=best)
        return judge(case.title, times, case.target)
