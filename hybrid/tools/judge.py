"""Decides whether a step's results on the device are the CPU's, up to rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybrid.errors import HybridError
from hybrid.jit import ir
from hybrid.optimizer.ways import MOST_IN_A_TAIL
from hybrid.planning.byteset import overlapping
from hybrid.planning.steps import LibraryCall
from hybrid.tools import noise
from hybrid.tools.compare import Comparison, Mismatch, Slack
from hybrid.tools.image import Image
from hybrid.tools.leeway import Argument, Leeway, mixing
from hybrid.tools.reference import Fault, Reference
from hybrid.tools.stretches import Stretch
from hybrid.view import identity

TRIALS = 24
"""The most runs with noise. They stop as soon as every element is accounted for."""
_RACES = "its results depend on the order in which threads reach an atomic"
_SPREADS = "its inputs hold NaN or infinity, which the library spreads in its own way; finite results agree"
_STEP_SPREADS = "a library in its step meets NaN or infinity, and spreads them in its own way; finite results agree"


@dataclass(frozen=True)
class Finding:
    argument: Argument
    mismatch: Mismatch


def _together(parts: Sequence[Leeway]) -> list[Argument]:
    """Each array once, as the last task to write it names it. One that overlaps an output counts as an output."""
    given = sorted((each for part in reversed(parts) for each in part.arguments), key=lambda each: not each.writes)
    found = sorted({identity(each.view): each for each in reversed(given)}.values(), key=lambda each: not each.writes)
    pairs = overlapping([each.view for each in found], [each.writes for each in found])
    changed = {k for pair in pairs for k in pair}
    return [replace(each, writes=each.writes or k in changed) for k, each in enumerate(found)]


class Judge:
    """Its reference is always the tasks as they were written, one after another."""

    def __init__(self, stretch: Stretch, reference: Reference) -> None:
        self.reference = reference
        self.parts = parts = [Leeway(part, reference, optimised=stretch.optimised) for part in stretch.parts]
        found = _together(parts) if parts[1:] else parts[0].arguments
        self.views = [each.view for each in found]
        self.views += [use.view for part in stretch.parts for call in part._calls for use in call.uses]
        """All that the reference needs."""
        self.arguments = [each for each in found if each.view._storage not in stretch.lost]
        written = {call for part in parts for call in part.libraries}
        others = [call for call in stretch.calls if isinstance(call, LibraryCall) and call not in written]
        self.absorbed = set(self._after_another_call(stretch)) if others else set()
        self.opaque = any(part.opaque for part in parts)
        self.slack = parts[0].slack
        if parts[1:]:
            outputs = (view for part in self.absorbed for view in part.outputs)
            self.slack = Slack(
                of_largest=mixing([call.operation for call in others], outputs) if self.absorbed else 0,
                excuse_jumps=any(part.slack.excuse_jumps for part in parts),
                any_non_finite=self.opaque,
            )

    def _after_another_call(self, stretch: Stretch) -> Iterator[Leeway]:
        """The tasks that may have become an epilogue."""
        room = 0
        for part in self.parts:
            if part.opaque:
                room = MOST_IN_A_TAIL * (not part.libraries or part.libraries[0] not in stretch.calls)
            elif room and not any(ir.contains(body, ir.Check) for body in part.bodies):
                room -= 1
                yield part
            else:
                room = 0

    def expected(self, before: Image) -> Image:
        image = before.copy()
        for part in self.parts:
            self.reference.run(part.step, image)
        return image

    def _trials(self, before: Image) -> Iterator[Image]:
        for seed in range(not self.slack.excuse_jumps, TRIALS + 1):
            image, random = before.copy(), np.random.default_rng(seed)
            # Noise may push an index out of range, or make inputs that a library's reference refuses.
            with contextlib.suppress(Fault, *[HybridError] * self.opaque):
                for part in self.parts:
                    if part in self.absorbed:
                        part.round_otherwise(image, random)
                    (part.stray if part.opaque and self.parts[1:] else part.shake)(image, seed, random)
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
        if outputs and any(noise.races_for_places(body) for part in self.parts for body in part.bodies):
            return _RACES
        for image in self._trials(before) if outputs else ():
            for argument, comparison in outputs:
                comparison.allow(image.array(argument.view))
            if not any(comparison for _, comparison in outputs):
                break
        excuse = None
        if self.opaque and any(comparison for _, comparison in outputs) and self._given_non_finite(before):
            excuse = _STEP_SPREADS if self.parts[1:] else _SPREADS
            for _, comparison in outputs:
                comparison.excuse_non_finite()
        return next((Finding(argument, comparison.mismatch()) for argument, comparison in doubts if comparison), excuse)

    def _given_non_finite(self, before: Image) -> bool:
        image = before.copy()
        for part in self.parts:
            if (part.opaque or part in self.absorbed) and part.given_non_finite(image):
                return True
            if part is not self.parts[-1]:
                self.reference.run(part.step, image)
        return False
