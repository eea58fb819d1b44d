"""How far rounding may move one task's results, and the runs with noise that show where that leads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hybrid.jit.types import F32, F64, component, is_narrow, kind
from hybrid.planning.steps import KernelCall, LibraryCall, Step
from hybrid.provider import Operation
from hybrid.tools import noise
from hybrid.tools.compare import Slack
from hybrid.tools.image import Image
from hybrid.tools.reference import Reference
from hybrid.view import View, identity, overlaps

_TF32 = 2.0**-10
_TANH = 2.0**-11
"""Libraries approximate the tanh of a fused GELU, whatever the dtype."""


@dataclass(frozen=True)
class Argument:
    task: str
    name: str
    view: View
    reads: bool
    writes: bool


def arguments(step: Step) -> list[Argument]:
    """A task's arrays as the user gave them, outputs first. Its staging is a provider's affair, and may be spoiled."""
    uses = [use for call in step._calls for use in call.uses]
    if not step._arguments:
        found = [Argument(step._name, use.name, use.view, use.usage.reads, use.usage.writes) for use in uses]
    else:
        found = []
        for name, view in reversed(step._arguments):  # of two names for one array, the output's tends to come last
            # An argument that no call turned out to need may have no memory.
            if usages := [use.usage for use in uses if overlaps(view, use.view)]:
                reads, writes = any(u.reads for u in usages), any(u.writes for u in usages)
                found.append(Argument(step._name, name, view, reads, writes))
    return sorted((argument for argument in found if argument.view.size), key=lambda argument: not argument.writes)


def epsilon(view: View) -> float:
    return float(ml_dtypes.finfo(component(view.dtype)).eps)


def mixing(operations: Sequence[Operation], views: Iterable[View]) -> float:
    """The share of its largest output by which a library may move the others."""
    return _TANH if any(each.options.get("activation") == "gelu_tanh" for each in operations) else 8 * _unit(views)


def _unit(views: Iterable[View]) -> float:
    return float(np.finfo(F64 if all(component(view.dtype) == F64 for view in views) else F32).eps)


def _floats(views: Iterable[View]) -> list[View]:
    return list({identity(view): view for view in views if kind(view.dtype) in "fc" and view.size}.values())


def _reals(values: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    return (values.real, values.imag) if kind(values.dtype) == "c" else (values,)


def _move(part: NDArray[Any], new: NDArray[np.float64]) -> None:
    """Only finite numbers move, and they stay finite."""
    largest = float(ml_dtypes.finfo(part.dtype).max)
    part[...] = np.where(np.isfinite(part) & np.isfinite(new), np.clip(new, -largest, largest), part)


def _jitter(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Between -1 and 1, and never so small that a step of one epsilon would round away."""
    values = random.uniform(-0.5, 0.5, shape)
    return np.asarray(values + np.copysign(0.5, values))


@contextlib.contextmanager
def _restoring(image: Image, views: Iterable[View]) -> Iterator[None]:
    saved = [(array, array.copy()) for array in map(image.array, views)]
    yield
    for array, values in saved:
        array[...] = values


class Leeway:
    """Kernels get noise in their operations. A library's are out of sight, so it gets noise in its inputs."""

    def __init__(self, step: Step, reference: Reference, *, optimised: bool) -> None:
        self.step, self.reference, self.arguments = step, reference, arguments(step)
        self.bodies = [call.traced.function.body for call in step._calls if isinstance(call, KernelCall)]
        self.libraries = [call for call in step._calls if isinstance(call, LibraryCall)]
        self.opaque = bool(self.libraries) or (optimised and step._operation is not None)
        """Its algorithm is a library's, or may be another than as written."""
        self.inputs = _floats(each.view for each in self.arguments if each.reads)
        self.outputs = _floats(each.view for each in self.arguments if each.writes)
        self.noise = 0.0
        self.slack = self._library_slack() if self.opaque else self._kernel_slack()

    def _kernel_slack(self) -> Slack:
        mixes = any(map(noise.uses_tensor_cores, self.bodies))  # one instruction's own terms may cancel
        return Slack(
            of_largest=mixes * 8 * float(np.finfo(F32).eps), excuse_jumps=any(map(noise.iterates, self.bodies))
        )

    def _library_slack(self) -> Slack:
        uses = [use for call in self.libraries for use in call.uses]
        read = _floats(use.view for use in uses if use.usage.reads) if uses else self.inputs
        written = _floats(use.view for use in uses if use.usage.writes) if uses else self.outputs
        fewest = min((view.size for view in written), default=1)
        terms = max((max(view.size // fewest, *view.shape, 1) for view in read), default=1)
        wanted = _unit(read + written) * (64 + 2 * math.sqrt(terms))
        for view in read:
            # Libraries round their partial results to a 16-bit input's dtype, but never to 8 bits.
            if is_narrow(view.dtype):
                wanted = max(wanted, epsilon(view) / 2 if view.dtype.itemsize == 2 else _TF32)
        operations = [call.operation for call in self.libraries]
        if any(operation.options.get("tf32") for operation in operations):
            wanted = max(wanted, _TF32)
        self.noise = max([wanted, *(2 * epsilon(view) for view in self.inputs)])
        return Slack(wanted, mixing(operations, read + written), wanted / self.noise, any_non_finite=True)

    @np.errstate(all="ignore")
    def given_non_finite(self, before: Image) -> bool:
        """An output that is only perhaps read may hold anything, and does not count."""
        certain = [use.view for call in self.step._calls for use in call.uses if use.usage.reads_first]
        views = (view for view in self.inputs if any(overlaps(view, other) for other in certain))
        return not all(np.isfinite(before.array(view)).all() for view in views)

    @np.errstate(all="ignore")
    def shake(self, image: Image, seed: int, random: np.random.Generator) -> None:
        """Run it with noise. What the noise does is to be read with `slack`."""
        for part in (part for view in self.inputs if self.opaque for part in _reals(image.array(view))):
            _move(part, part.astype(np.float64) * random.uniform(1 - self.noise, 1 + self.noise, part.shape))
        self.reference.run(self.step, image, None if self.opaque else seed)

    @np.errstate(all="ignore")
    def stray(self, image: Image, seed: int, random: np.random.Generator) -> None:
        """As `shake`, for a library task that others follow: `slack` goes into its results, and its inputs stay."""
        with _restoring(image, (each.view for each in self.arguments)):
            self.shake(image, seed, random)
            shaken = [image.array(view).copy() for view in self.outputs]
        self.reference.run(self.step, image)
        for view, values in zip(self.outputs, shaken, strict=True):
            sizes = np.abs(image.array(view)).astype(np.float64)
            room = sizes * (self.slack.relative + epsilon(view))
            room += self.slack.of_largest * sizes[np.isfinite(sizes)].max(initial=0)
            for part, noisy in zip(_reals(image.array(view)), _reals(values), strict=True):
                plain = part.astype(np.float64)
                _move(part, plain + self.slack.gain * (noisy.astype(np.float64) - plain))
                _move(part, part.astype(np.float64) + room * _jitter(random, part.shape))

    @np.errstate(all="ignore")
    def round_otherwise(self, image: Image, random: np.random.Generator) -> None:
        """Before an epilogue's task, whose operands the library may add in any order, and without rounding."""
        for view in self.inputs:
            for part in _reals(image.array(view)):
                _move(part, part.astype(np.float64) * (1 + epsilon(view) * _jitter(random, part.shape)))
