"""Checks of what a provider offers the optimiser: other ways to run an operation, and epilogues fused into it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid import registry
from hybrid.devices.base import Device
from hybrid.errors import HybridError, ProviderError, blame
from hybrid.jit.types import F32, F64, kind
from hybrid.planning.steps import expanded
from hybrid.provider import Access, Argument, Epilogue, Kernel, Operation, Provider, ScalarFunction, as_view
from hybrid.testing.claims import Differ
from hybrid.testing.report import Fault
from hybrid.testing.rig import Rig, Steps
from hybrid.testing.samples import Sample, Values
from hybrid.testing.spy import reason

_NAN = 0xFF
_OUT = "the epilogue's out"


def check_alternatives(name: str, operation: Operation, sample: Sample, device: Device, differ: Differ) -> None:
    provider = registry.find(operation.provider)
    if operation.empty or type(provider).alternatives is Provider.alternatives:
        return
    fix = "Offer a way only for the dtypes, layouts, overlaps and options that it takes"
    with _as("alternatives", "`alternatives`", fix), blame(name, foreign=provider.id):
        ways = provider.alternatives(Rig(operation, device, cuda_graph=True).operation)
        if not isinstance(ways, Mapping) or not all(isinstance(way, str) for way in ways):
            raise ProviderError("it must give a dict from names to lists of steps")
    for way in ways:

        def steps(provider: Provider, placed: Operation, way: str = way) -> list[Operation | Kernel]:
            return _expanded(provider.alternatives(placed)[way])

        with _as("alternatives", f"the way {way!r}", fix):
            _compare(name, operation, steps, sample.given, sample.expected, device, differ)


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


def _leaky(x: Any) -> Any:
    return np.maximum(x, x / 8)


@dataclass(frozen=True)
class _Trial:
    title: str
    scale: float = 1.0
    along: tuple[int | None, ...] = ()
    """For each addend, the one axis along which it varies, or None for all."""
    function: Callable[[Any], Any] | None = None
    activation: str | None = None
    in_place: bool = False


_TRIALS = (
    _Trial("a scale and a bias", scale=-0.5, along=(-1,)),
    _Trial("a bias, a residual and relu", along=(1, None), function=_relu, activation="relu"),
    _Trial("a function with no name, in place", function=_leaky, in_place=True),
)


def check_absorb(name: str, operation: Operation, sample: Sample, device: Device, differ: Differ) -> None:
    provider, result = registry.find(operation.provider), sample.expected.get("out")
    if operation.empty or type(provider).absorb is Provider.absorb or result is None or kind(result.dtype) != "f":
        return
    for trial in _TRIALS:
        _check_trial(name, operation, sample, trial, device, differ)


def _check_trial(
    name: str, operation: Operation, sample: Sample, trial: _Trial, device: Device, differ: Differ
) -> None:
    """The epilogue's arrays join the operation's, so that the rig guards them too."""
    result, target = sample.expected["out"], "out" if trial.in_place else _OUT
    order = np.argsort([-abs(stride) for stride in operation["out"].strides], kind="stable").tolist()
    addends = {f"addend {k}": _addend(result, axis, order, k) for k, axis in enumerate(trial.along)}
    added = {key: Argument(as_view(addend)) for key, addend in addends.items()}
    added |= {} if trial.in_place else {_OUT: Argument(as_view(_in_order(result, order)), Access.WRITE)}
    whole = replace(operation, arguments={**operation.arguments, **added}, rows=())
    function = trial.function and ScalarFunction(trial.function, F64 if result.dtype == F64 else F32)

    def offers(provider: Provider, placed: Operation) -> list[Operation]:
        epilogue = Epilogue(placed[target], trial.scale, tuple(placed[k] for k in addends), function, trial.activation)
        own = replace(placed, arguments={key: placed.arguments[key] for key in operation.arguments})
        found = list(provider.absorb(own, epilogue))
        if not all(isinstance(offer, (Operation, str)) for offer in found):
            raise ProviderError("it must give Operations, and strings that say why a way does not fit")
        return [offer for offer in found if isinstance(offer, Operation)]

    fix = "Fusion may skip a rounding, and must change nothing else, NaN included. Refuse with a string where it would"
    with _as("absorb", f"`absorb` of {trial.title}", fix):
        with blame(name, foreign=operation.provider):
            count = len(offers(registry.find(operation.provider), Rig(whole, device, cuda_graph=True).operation))
        with np.errstate(all="ignore"):
            total = trial.scale * result.astype(F64) + sum(addend.astype(F64) for addend in addends.values())
            expected = np.asarray(trial.function(total) if trial.function else total).astype(result.dtype)
        wanted = {key: values for key, values in sample.expected.items() if key != "out"} | {target: expected}
        for k in range(count):

            def steps(provider: Provider, placed: Operation, k: int = k) -> list[Operation | Kernel]:
                return _expanded([offers(provider, placed)[k]])

            _compare(name, whole, steps, {**sample.given, **addends}, wanted, device, differ)


def _in_order(values: NDArray[Any], order: Sequence[int]) -> NDArray[Any]:
    """A dense copy whose axes lie in memory in this order."""
    return values.transpose(order).copy().transpose(np.argsort(order).tolist())


def _addend(result: NDArray[Any], axis: int | None, order: Sequence[int], seed: int) -> NDArray[Any]:
    """It has the result's magnitude, and a NaN if it is whole."""
    kept = range(result.ndim) if axis is None else [min(axis, result.ndim - 1) % max(result.ndim, 1)]
    shape = [extent if k in kept else 1 for k, extent in enumerate(result.shape)]
    size = np.abs(np.nan_to_num(result.astype(F64), posinf=0, neginf=0)).max(initial=0) / 4
    values = np.array(np.random.default_rng(seed).uniform(-size, size, shape))
    values.flat[0] = np.nan if axis is None else values.flat[0]
    return np.broadcast_to(_in_order(values.astype(result.dtype), order), result.shape)


def _expanded(parts: Iterable[Operation | Kernel]) -> list[Operation | Kernel]:
    steps: list[Operation | Kernel] = []
    for part in parts:
        if not isinstance(part, (Operation, Kernel)):
            raise ProviderError(f"a step is an Operation or a Kernel, not {type(part).__name__}")
        steps += [part] if isinstance(part, Kernel) else expanded(registry.find(part.provider), part)
    return steps


def _compare(
    name: str, operation: Operation, steps: Steps, given: Values, wanted: Values, device: Device, differ: Differ
) -> None:
    """What the steps are not meant to read holds NaN."""
    rig = Rig(operation, device, cuda_graph=True, steps=steps)
    with rig.built(name, given):
        results = rig.run(given, guard=_NAN, output=_NAN, temporary=_NAN)
    if found := differ(results, wanted):
        raise Fault("", f"it differs from `reference` in {found}", "", found.argument)


@contextlib.contextmanager
def _as(check: str, what: str, fix: str) -> Iterator[None]:
    """The operation itself has passed by now, so whatever fails is the offer's doing."""
    try:
        yield
    except HybridError as error:
        raise Fault(check, f"{what} fails ({reason(error)})", fix) from error
    except Fault as fault:
        raise Fault(check, f"{what} is wrong: {fault.problem}", fix, fault.argument) from None
