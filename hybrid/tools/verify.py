"""`plan.verify()`: runs a plan's own commands a step at a time, beside the CPU, and then undoes what they did."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from numpy.typing import NDArray

from hybrid.build import Built
from hybrid.devices.commands import Command, Control, Item, present
from hybrid.devices.queue import Queue
from hybrid.errors import FatalError, blame, locate
from hybrid.planning.steps import ControlCall, RawCall, Step, walk
from hybrid.tools.judge import Finding, Judge
from hybrid.tools.reference import Fault, Image, Reference
from hybrid.tools.rehearsal import Rehearsal
from hybrid.tools.verification import Verification
from hybrid.view import View

_RAW = "the CPU cannot run a hy.CudaKernel"
_KERNEL = (
    "Check that no iteration of a hy.parallel loop uses what another writes.\n"
    "If none does, build the plan with optimize=False, and report the kernel to Hybrid."
)
_CONTEXT = "Check the kernel for a missing barrier, or for threads that write one element. checked=True finds some."
_LIBRARY = "The library and its provider's NumPy reference disagree. Report the call to the provider's authors."
_SPOILED = "The task should only read this array."


class _Stop(Exception):
    def __init__(self, **details: Any) -> None:
        self.details = details


class _Verifier:
    def __init__(self, built: Built, queue: Queue, rehearsal: Rehearsal, reference: Reference) -> None:
        self.built, self.queue, self.rehearsal, self.reference = built, queue, rehearsal, reference
        self.outcomes: dict[Step, str | None] = {}
        """For each step that has run, why it could not be judged, if ever it could not."""
        self.passes: dict[ControlCall, int] = {}

    def _locate(self, view: View) -> int:
        return present(self.built.address(view))

    def items(self, steps: Sequence[Step], loops: tuple[ControlCall, ...] = ()) -> Iterator[Item]:
        for step in steps:
            for call in step._calls:
                if isinstance(call, ControlCall):
                    control = self.built.commands[call]
                    assert isinstance(control, Control)
                    begin = Command(functools.partial(self._begin_pass, call), ())
                    inside = (*loops, call) if control.loops else loops
                    yield Command(functools.partial(self._enter, call), ())
                    yield replace(control, bodies=tuple((begin, *self.items(body, inside)) for body in call.bodies))
                    break
            else:
                yield Command(functools.partial(self._step, step, loops), ())

    def _enter(self, call: ControlCall) -> None:
        self.passes[call] = 0
        self.rehearsal.protect((use.view for use in call.uses if use.usage.writes), self._locate)

    def _begin_pass(self, call: ControlCall) -> None:
        self.passes[call] += 1

    def _run(self, step: Step) -> None:
        self.rehearsal.protect((u.view for call in step._calls for u in call.uses if u.usage.writes), self._locate)
        for command in map(self.built.commands.get, step._calls):
            if isinstance(command, Command):
                if command.movable:  # a recording may have reused an earlier capture for these addresses
                    command.movable.move()
                self.rehearsal.protect_state(command)
                command()
        with blame(step._name):
            self.queue.wait()

    def _step(self, step: Step, loops: tuple[ControlCall, ...]) -> None:
        if any(isinstance(call, RawCall) for call in step._calls):
            self._run(step)
            self.outcomes[step] = _RAW
            return
        stop = functools.partial(_Stop, task=step._name, passes=tuple((c.task.name, self.passes[c]) for c in loops))
        judge, device = Judge(step, self.reference, self.built.arena.timeline.inner), self.queue.device
        given = [argument.view for argument in judge.arguments]
        before = Image([*given, *(use.view for call in step._calls for use in call.uses)], self._locate).fetch(device)
        expected = before.copy()
        try:
            self.reference.run(step, expected)
        except Fault as fault:
            self.outcomes.pop(step, None)
            raise stop(fault=str(fault)) from None
        self._run(step)
        actual = Image(given, self._locate).fetch(device)
        verdict = judge.verdict(before, expected, actual)
        if isinstance(verdict, Finding):
            argument = verdict.argument
            self.rehearsal.repair((each.view for each in judge.arguments if not each.writes), before, actual)
            self.outcomes.pop(step, None)
            advice = _LIBRARY if step._arguments else _CONTEXT if judge.has_grid else _KERNEL
            advice = advice if argument.writes else _SPOILED
            raise stop(argument=argument.name, _size=argument.view.size, _advice=advice, **asdict(verdict.mismatch))
        self.outcomes[step] = self.outcomes.get(step) or verdict

    def report(self, **details: Any) -> Verification:
        outcomes = [(task, why) for step, why in self.outcomes.items() if not step._implicit for task in step.tasks]
        missed = (
            step
            for run in self.built.runs
            for step in walk(run.graph.steps)
            if step not in self.outcomes and not any(isinstance(call, ControlCall) for call in step._calls)
        )
        return Verification(
            checked=tuple(task for task, why in outcomes if not why),
            unchecked=tuple(task for task, why in outcomes if why),
            _reasons=tuple(why for _, why in outcomes if why),
            _skipped=() if details else tuple(task for step in missed for task in step.tasks),
            **details,
        )


def verify(built: Built, queue: Queue, hosts: Mapping[str, NDArray[Any]]) -> Verification:
    """The Params are set, `hosts` has their arrays that lie on the host, and the device is idle."""
    with contextlib.ExitStack() as resources:
        rehearsal = Rehearsal(queue, built.runs, hosts)
        resources.callback(rehearsal.undo)
        verifier = _Verifier(built, queue, rehearsal, Reference(resources))
        for run in built.runs:
            try:
                rehearsal.upload(run)
                queue.direct(list(verifier.items(run.graph.steps))).execute()
            except _Stop as stop:
                return verifier.report(graph=run.graph.name, **stop.details)
            except FatalError as error:
                raise locate(error, run.graph.title) from None
            rehearsal.download(run)
        return verifier.report()
