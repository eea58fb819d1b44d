"""The checks, in an order in which a fault shows first under its own name."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from types import MappingProxyType

import numpy as np

from hybrid.devices.base import Device
from hybrid.devices.select import select
from hybrid.errors import GraphError, HybridError
from hybrid.plan import ExecutionPlan
from hybrid.testing import claims, ledger, samples, ways
from hybrid.testing.case import Case
from hybrid.testing.compare import Difference, difference
from hybrid.testing.report import CHECKS, Fault, Misuse, Report
from hybrid.testing.rig import ALLOCATION_FIX, Rig
from hybrid.testing.samples import Values
from hybrid.testing.spy import reason
from hybrid.view import format_bytes

_NAN, _HUGE = 0xFF, 0x7B
"""Bytes that make NaN, and a large number, in every floating dtype."""
_CYCLES = 5
_NEED_ENQUEUE = "reference", "replay", "capture", "allocation", "workspace", "rebind", "loop"


def check_provider(*cases: Case, device: str | Device | None = None) -> Report:
    """Check that operations keep the provider contract, and raise a `ConformanceError` at the first that does not.

    `device` is a plan's. The CPU device runs `reference` in place of `enqueue`, so the report lists the checks that
    need a GPU as skipped. The sample arrays are left as they were.
    """
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise GraphError("check_provider takes one or more cases, as in check_provider(Case(cublas.gemm, a, b, out))")
    chosen = select(device)
    skipped: dict[str, str] = {}
    for case in cases:
        provider = None
        try:
            with _building():
                examination = _Examination(case, chosen)
            provider = examination.operation.provider
            skipped = examination.run() | skipped
        except Fault as fault:
            raise fault.named(provider, repr(case), str(chosen)) from fault.__cause__
    checked = tuple(check for check in CHECKS if check not in skipped)
    return Report(str(chosen), checked, MappingProxyType({c: skipped[c] for c in CHECKS if c in skipped}))


@contextlib.contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except Misuse:
        raise
    except HybridError as error:
        raise Fault("build", reason(error), "Make the case run in a plan first") from error


class _Examination:
    def __init__(self, case: Case, device: Device) -> None:
        self.case, self.device = case, device
        self.graph = case._graph()
        self.operation = samples.operation_of(self.graph)
        self.differ = functools.partial(difference, tolerance=case._tolerance)
        self.skipped: dict[str, str] = {}
        self.memory: list[tuple[str, weakref.ref[object]]] = []

    def run(self) -> dict[str, str]:
        """Gives the checks that could not be made, with why."""
        with _building():
            self.old, self.new = samples.draw(self.case, self.operation)
            results = self._behaviour()
            self._lets_go()
            self._cycles()
            self._claims(results)
        if not self.differ(self.new.expected, self.old.expected):
            self.skipped["new data"] = f"{self.case} gives the same result on new values; use Case.with_fresh"
        if refusal := self.old.refusal or self.new.refusal:
            self.skipped["expand"] = f"`reference` does not take {self.case} before `expand`, and raises {refusal}"
        return self.skipped

    @contextlib.contextmanager
    def _rig(self, *, cuda_graph: bool) -> Iterator[Rig]:
        """It is built on the new values and run first on the old, so that a value read at build shows."""
        rig = Rig(self.operation, self.device, cuda_graph=cuda_graph)
        self.memory += [(next(iter(c.arguments)), weakref.ref(c.block.whole._storage)) for c in rig.clusters]
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(rig.built(self.case._name, self.new.given))
            except HybridError as error:
                if not rig.enqueued:
                    raise
                if "recorded an allocation" in str(error):
                    raise Fault(
                        "allocation", "`enqueue` recorded an allocation in the graph", ALLOCATION_FIX
                    ) from error
                self._direct()  # a plain allocation breaks a capture too, and shows as itself there
                raise Fault(
                    "capture",
                    f"it runs when launched directly, but cannot be captured ({reason(error)})",
                    "`enqueue` must put all its work on `session.stream`, and neither wait nor allocate",
                ) from error
            yield rig

    def _direct(self) -> Values:
        with self._rig(cuda_graph=False) as rig:
            first = rig.run(self.old.given)
            rig.run(self.new.given)
            return first

    def _behaviour(self) -> Values:
        # Capture comes first, so that it meets whatever a library does only on its first call.
        with self._rig(cuda_graph=True) as rig:
            first, second = rig.run(self.old.given), rig.run(self.new.given)
            if not rig.enqueued:
                why = "it takes a GPU" if self.device.uses_host_memory else f"{self.case} makes no library call"
                self.skipped |= dict.fromkeys(_NEED_ENQUEUE, why)
            elif found := self.differ(first, self._direct()):
                fix = "Put all work on `session.stream`. What `enqueue` does on the host is not replayed"
                raise _fault("replay", "a replay and a direct launch differ", found, fix)
            if found := self.differ(rig.run(self.old.given), first):
                fix = "Reset any counter or sum that the call keeps, on the stream, at each call"
                raise _fault("repeat", "two executions on the same values differ", found, fix)
            self._poisoned(rig, first)
            self.loop_safe = self.operation.loop_safe and all(call.operation.loop_safe for call in rig.calls)
        self._answers(first, second)
        return first

    def _claims(self, results: Values) -> None:
        operation = self.operation
        if operation.rows and claims.row_count(operation) < 2:
            self.skipped["rows"] = f"{self.case} has fewer than two rows"
        elif operation.rows:
            claims.check_rows(operation, self.old, self.device, self.differ)
        if "rebind" not in self.skipped:
            claims.check_rebind(self.case._name, operation, self.old, results, self.device, self.differ)
        if "loop" not in self.skipped and self.loop_safe:
            claims.check_loop(self.case._name, operation, self.old, results, self.device, self.differ)
        ways.check_alternatives(self.case._name, operation, self.old, self.device, self.differ)
        ways.check_absorb(self.case._name, operation, self.old, self.device, self.differ)

    def _poisoned(self, rig: Rig, clean: Values) -> None:
        """What the call is not meant to read cannot change its results."""
        for poison in (_NAN, _HUGE):
            if found := self.differ(rig.run(self.old.given, output=poison), clean):
                left = np.frombuffer(found.actual[found.wrong].tobytes(), np.uint8)
                if (left == poison).all() and not any(found.wanted[found.wrong].tobytes()):
                    fix = "Write every element of a WRITE argument, or declare it READ_WRITE"
                    raise Fault("access", f"nothing was written to {found.where}", fix, found.argument)
                fix = "Do not read it, not even to multiply it by zero, or declare it READ_WRITE"
                raise _fault("access", "what a WRITE argument held beforehand changes the result", found, fix)
        if rig.temporaries and (found := self.differ(rig.run(self.old.given, temporary=_NAN), clean)):
            fix = "A hy.temp starts as garbage: write all of it before any step reads it"
            raise _fault("access", "what a temporary held beforehand changes the result", found, fix)
        if rig.enqueued and (found := self.differ(rig.run(self.old.given, workspace=_NAN), clean)):
            fix = "Other tasks overwrite it between calls. Clear it in `enqueue`, or keep the data in state_bytes"
            raise _fault("workspace", "what the workspace held beforehand changes the result", found, fix)
        if found := self.differ(rig.run(self.old.given, guard=_NAN), clean):
            fix = "Check the sizes and strides that the library gets. Stage a layout that it cannot take in `expand`"
            raise _fault("bounds", "memory outside the arguments is read, and changes the result", found, fix)

    def _answers(self, first: Values, second: Values) -> None:
        old, new = self.differ(first, self.old.expected), self.differ(second, self.new.expected)
        if old and not new and self._is_right_on(self.device):
            fix = "`expand`, `prepare` and `initialize` may read only constant arguments. Read the rest in `enqueue`"
            raise _fault("prepare", "what the arguments held when the plan was built changes the result", old, fix)
        if old and not self._is_right_on(select("cpu")):
            fix = (
                "Check how it stages layouts and overlaps. If `reference` is meant only for those steps, have it raise "
                "on the whole operation. If this is only rounding, use Case.with_tolerance"
            )
            raise _fault("expand", "the steps that `expand` gives differ from `reference` on dense arrays", old, fix)
        if old:
            fix = "Check what the library is told. If this is only rounding, use Case.with_tolerance"
            raise _fault("reference", "the result differs from `reference`", old, fix)
        if new:
            fix = (
                "Read values on the device at each call. Keep a copy of an input up to date with Operation.refresh. "
                "If the new values lack a structure that the operation needs, use Case.with_fresh"
            )
            raise _fault("new data", "the second execution, on new values, differs from `reference`", new, fix)

    def _is_right_on(self, device: Device) -> bool:
        """In a plan that is built and run on the same values."""
        rig = Rig(self.operation, device, cuda_graph=True)
        with rig.built(self.case._name, self.old.given):
            return not self.differ(rig.run(self.old.given), self.old.expected)

    def _lets_go(self) -> None:
        if any(memory() for _, memory in self.memory):
            gc.collect()
        for name, memory in self.memory:
            if memory():
                fix = "Key a cache by shapes and strides, and keep no Operation or View in it"
                raise Fault("leak", f"the memory of {name!r} is still referred to after close", fix, name)

    def _cycles(self) -> None:
        """Plans as a program builds them. A library's one-time caches stop growing, and a leak does not."""
        held = [0]
        with ledger.opened(self.device) as memory:
            for _ in range(_CYCLES):
                self._plain()
                if (now := memory.held()) > held[-1]:
                    gc.collect()
                    now = memory.held()
                if now <= held[-1]:
                    return
                held.append(now)
        raise Fault(
            "leak",
            f"each of {_CYCLES} plans left memory behind, the last {format_bytes(held[-1] - held[-2])}",
            "Release what `prepare` made in `Prepared.close`, and what `open` made in `Context.close`",
        )

    def _plain(self) -> None:
        outputs = samples.outputs(self.operation)
        with samples.restoring([*outputs.values()]), ExecutionPlan(self.graph, device=self.device) as plan:
            plan.execute()
            results = {name: samples.read(view) for name, view in outputs.items()}
        if found := self.differ(results, self.old.expected):
            fix = "Check what `expand` and `prepare` assume of layout and alignment, and what plans share"
            check = "expand" if "reference" in self.skipped else "reference"
            raise _fault(check, "on the sample arrays themselves, the result differs from `reference`", found, fix)


def _fault(check: str, problem: str, found: Difference, fix: str) -> Fault:
    return Fault(check, f"{problem} in {found}", fix, found.argument)
