"""Decides whether a step's results on the device are the CPU's, up to rounding."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from hybrid.errors import HybridError
from hybrid.jit.types import F32, F64, component, is_narrow, kind
from hybrid.planning.steps import KernelCall, LibraryCall, Step
from hybrid.tools import noise
from hybrid.tools.compare import Comparison, Mismatch, Slack
from hybrid.tools.reference import Fault, Image, Reference
from hybrid.view import View, identity, overlaps

TRIALS = 24
"""The most runs with noise. They stop as soon as every element is accounted for."""
_TF32 = 2.0**-10
_TANH = 2.0**-11
"""Libraries approximate the tanh of a fused GELU, whatever the dtype."""
_RACES = "its results depend on the order in which threads reach an atomic"
_SPREADS = "its inputs hold NaN or infinity, which the library spreads in its own way; finite results agree"


@dataclass(frozen=True)
class Argument:
    name: str
    view: View
    reads: bool
    writes: bool


@dataclass(frozen=True)
class Finding:
    argument: Argument
    mismatch: Mismatch


def arguments(step: Step) -> list[Argument]:
    """The user's arrays, outputs first. A provider's staging is its own affair, and libraries may spoil it."""
    uses = [use for call in step._calls for use in call.uses]
    if not step._arguments:
        found = [Argument(use.name, use.view, use.usage.reads, use.usage.writes) for use in uses]
    else:
        found = []
        for name, view in reversed(step._arguments):  # of two names for one array, the output's tends to come last
            # An argument that no call turned out to need may have no memory.
            if usages := [use.usage for use in uses if overlaps(view, use.view)]:
                found.append(Argument(name, view, any(u.reads for u in usages), any(u.writes for u in usages)))
    return sorted((argument for argument in found if argument.view.size), key=lambda argument: not argument.writes)


def _epsilon(view: View) -> float:
    return float(ml_dtypes.finfo(component(view.dtype)).eps)


class Judge:
    """Kernels get noise in their operations. A library's are out of sight, so it gets noise in its inputs."""

    def __init__(self, step: Step, reference: Reference, inner: Container[object] = ()) -> None:
        self.step, self.reference = step, reference
        self.arguments = [each for each in arguments(step) if each.view._storage not in inner]  # gone by its end
        self.bodies = [call.traced.function.body for call in step._calls if isinstance(call, KernelCall)]
        self.has_grid = any(call.traced.function.geometry for call in step._calls if isinstance(call, KernelCall))
        self.libraries = [call for call in step._calls if isinstance(call, LibraryCall)]
        floats = (a.view for a in self.arguments if a.reads and kind(a.view.dtype) in "fc")
        self.inputs = list({identity(view): view for view in floats}.values())
        self.noise = 0.0
        self.slack = self._library_slack() if self.libraries else self._kernel_slack()

    def _kernel_slack(self) -> Slack:
        mixes = any(map(noise.uses_tensor_cores, self.bodies))  # one instruction's own terms may cancel
        return Slack(
            of_largest=mixes * 8 * float(np.finfo(F32).eps), excuse_jumps=any(map(noise.iterates, self.bodies))
        )

    def _library_slack(self) -> Slack:
        uses = [use for call in self.libraries for use in call.uses if kind(use.view.dtype) in "fc" and use.view.size]
        read = [use.view for use in uses if use.usage.reads]
        written = min((use.view.size for use in uses if use.usage.writes), default=1)
        unit = float(np.finfo(F64 if all(component(use.view.dtype) == F64 for use in uses) else F32).eps)
        terms = max((max(view.size // written, *view.shape, 1) for view in read), default=1)
        summing = wanted = unit * (64 + 2 * math.sqrt(terms))
        for view in read:
            # Libraries round their partial results to a 16-bit input's dtype, but never to 8 bits.
            if is_narrow(view.dtype):
                wanted = max(wanted, _epsilon(view) / 2 if view.dtype.itemsize == 2 else _TF32)
        if any(call.operation.options.get("tf32") for call in self.libraries):
            wanted = max(wanted, _TF32)
        self.noise = max([wanted, *(2 * _epsilon(view) for view in self.inputs)])
        rough = any(call.operation.options.get("activation") == "gelu_tanh" for call in self.libraries)
        return Slack(max(summing, wanted), _TANH if rough else 8 * unit, wanted / self.noise, any_non_finite=True)

    def _trials(self, before: Image) -> Iterator[Image]:
        counts_passes = not self.libraries and self.slack.excuse_jumps
        for seed in range(not counts_passes, TRIALS + 1):
            image = before.copy()
            image.disturb(self.inputs if self.libraries else (), self.noise, seed)
            # Noise may push an index out of range, or make inputs that a library's reference refuses.
            with contextlib.suppress(Fault, *[HybridError] * bool(self.libraries)):
                self.reference.run(self.step, image, None if self.libraries else seed)
                yield image

    def verdict(self, before: Image, expected: Image, actual: Image) -> Finding | str | None:
        """What differs, or why the step cannot be judged, or None if it agrees."""
        doubts = [
            (a, comparison)
            for a in self.arguments
            if (
                comparison := Comparison(actual.array(a.view), expected.array(a.view), self.slack if a.writes else None)
            )
        ]
        outputs = [(argument, comparison) for argument, comparison in doubts if argument.writes]
        if outputs and any(map(noise.races_for_places, self.bodies)):
            return _RACES
        for image in self._trials(before) if outputs else ():
            for argument, comparison in outputs:
                comparison.allow(image.array(argument.view))
            if not any(comparison for _, comparison in outputs):
                break
        excuse = None
        if self.libraries and any(comparison for _, comparison in outputs) and self._given_non_finite(before):
            excuse = _SPREADS
            for _, comparison in outputs:
                comparison.excuse_non_finite()
        return next((Finding(argument, comparison.mismatch()) for argument, comparison in doubts if comparison), excuse)

    @np.errstate(all="ignore")
    def _given_non_finite(self, before: Image) -> bool:
        """An output that is only perhaps read may hold anything, and does not count."""
        certain = [use.view for call in self.step._calls for use in call.uses if use.usage.reads_first]
        views = (view for view in self.inputs if any(overlaps(view, other) for other in certain))
        return not all(np.isfinite(before.array(view)).all() for view in views)
