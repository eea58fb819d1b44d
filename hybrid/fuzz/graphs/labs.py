"""A scenario runs in two labs, one with real plans and one with the model. Every array is compared after every step."""

from __future__ import annotations

import contextlib
import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

import hybrid as hy
from hybrid.devices.commands import Concurrent
from hybrid.devices.select import select
from hybrid.fuzz.graphs.arithmetic import Unspecified
from hybrid.fuzz.graphs.model import Block, Elements, Interpreter, Parameter, Sequential, Sparse
from hybrid.optimizer import gaps, ways

MARGIN = 16
"""An inexact value may be this many times further out than rounding moved it in the model."""

Scenario = Callable[[Any], Iterator[None]]
"""It pauses after each step."""


def numbers(shape: Sequence[int], dtype: Any, seed: int) -> Any:
    """Integers from -3 to 5, the same on any NumPy. One float array in five has sevenths instead.

    From seed 1,000, a few elements are NaN or infinite.
    """
    kind = np.dtype(dtype).kind
    drawn = np.random.RandomState(seed).randint(-3, 6, (2, *shape), np.int64)
    values = drawn[0] + 1j * drawn[1] if kind == "c" else drawn[0]
    array = (values / 7 if kind in "fc" and seed % 5 == 4 else values).astype(dtype)
    if seed >= 1000 and kind == "f" and array.size:
        places = np.random.RandomState(seed).randint(0, array.size, 3, np.int64)
        array.flat[places] = np.inf, -np.inf, np.nan
    return array


def pattern(shape: tuple[int, int], count: int, seed: int) -> tuple[Any, Any]:
    """The rows, in order, and the columns of a sparse matrix's entries."""
    return np.divmod(np.sort(np.random.RandomState(seed).permutation(math.prod(shape))[:count]), shape[1])


@dataclass(frozen=True)
class Look:
    step: str
    refusal: str | None
    arrays: dict[str, Any]
    slack: dict[str, Any]


class Lab:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.looks: list[Look] = []
        self.plan: Any = None

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[list[Any]]:
        """Gives a list for launches, which are waited for at the end."""
        launches: list[Any] = []
        refusal = None
        try:
            yield launches
        except hy.GraphError as error:
            refusal = str(error)
        for launch in filter(None, launches):
            launch.wait()
        self.looks.append(Look(title, refusal, *self.look()))

    def look(self) -> tuple[dict[str, Any], dict[str, Any]]:
        raise NotImplementedError

    def close(self) -> None:
        if self.plan is not None:
            self.plan.close()


class Real(Lab):
    graph, param, temp, broadcast = hy.TaskGraph, hy.Param, staticmethod(hy.temp), staticmethod(np.broadcast_to)

    def __init__(self, way: int | None = None, **options: Any) -> None:
        """`way` is a seed that chooses how library tasks run, in place of the clock."""
        super().__init__()
        self.way, self.options = way, options
        self.declined = False
        """The plan could not go on, for a reason that is no fault."""
        self._on_gpu, self._untried = not select(options["device"]).uses_host_memory, False

    def _pick(self, names: Sequence[str]) -> str:
        """A CUTLASS kernel takes seconds to compile for a GPU, so there it seldom has its turn."""
        number = zlib.crc32(repr((self.way, names)).encode())
        names = [name for name in names if not (self._on_gpu and (self.way or 0) % 4 and "cutlass" in name)]
        names += [name for name in names if name != ways.AS_WRITTEN for _ in range(7 if "epilogue" in name else 2)]
        chosen = names[number % len(names)]
        self._untried |= self._on_gpu and ("epilogue" in chosen or chosen == "cuBLASLt")
        return chosen

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[list[Any]]:
        """Any step may build, for a Param's new layout. Calls that may run side by side take a random order."""
        self._untried = False
        with contextlib.ExitStack() as hooks:
            hooks.callback(ways.forced.reset, ways.forced.set(None if self.way is None else self._pick))
            hooks.enter_context(mock.patch.object(Concurrent, "_shuffle", random.Random(len(self.looks))))
            if self.way and self.way % 2:  # or else no array here is large enough for a kernel to run backwards
                hooks.enter_context(mock.patch.object(gaps, "FEWEST_CACHED_BYTES", 1024))
            try:
                with super().step(title) as launches:
                    yield launches
            except hy.ProviderError:
                if not self._untried:
                    raise
                self.declined = True  # a library may have no algorithm for a way, which timing would have ruled out
                return
        if "batch" in self.options and self.looks[-1].refusal:  # the model does not know what can be streamed
            self.declined = True
            self.looks.pop()

    def array(self, name: str, kind: str, shape: Sequence[int], dtype: Any, seed: int) -> Any:
        array = numbers(shape, dtype, seed)
        if kind == "device":
            array = hy.asarray(array, device=self.options["device"])
        elif kind == "swapped":
            array = array.astype(array.dtype.newbyteorder())
        elif kind == "unaligned":
            array = np.frombuffer(bytearray(b"\0" + array.tobytes()), dtype, offset=1).reshape(shape)
        return self.arrays.setdefault(name, array)

    def sparse(self, make: Any, data: Any, count: int, shape: tuple[int, int], seed: int) -> Any:
        rows, columns = pattern(shape, count, seed)
        return make(data, columns, np.searchsorted(rows, np.arange(shape[0] + 1)), shape)

    def build(self, *graphs: Any) -> None:
        self.plan = hy.ExecutionPlan(*graphs, **self.options)

    def edit(self, array: Any, seed: int) -> None:
        if isinstance(array, hy.Array):
            array.copy_from(numbers(array.shape, array.dtype, seed))
        else:
            array[...] = numbers(array.shape, array.dtype, seed)

    def look(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {name: np.asarray(array).copy() for name, array in self.arrays.items()}, {}


class Plain(Lab):
    graph, param = Sequential, Parameter

    def __init__(self, noise: int = 0) -> None:
        """`noise` is a seed. Its negative gives the opposite errors, which a `max` cannot hide as well."""
        super().__init__()
        draw = np.random.RandomState(abs(noise)).uniform
        self.noise = (lambda count: np.sign(noise) * draw(-2, 2, count)) if noise else None

    def temp(self, shape: Sequence[int], dtype: Any, kind: str = "temp") -> Elements:
        size = math.prod(shape)
        return Elements(Block(kind, size, dtype), np.arange(size).reshape(shape))

    def array(self, name: str, kind: str, shape: Sequence[int], dtype: Any, seed: int) -> Any:
        self.arrays[name] = array = self.temp(shape, dtype, "device" if kind == "device" else "host")
        self.edit(array, seed)
        return array

    def broadcast(self, array: Elements, shape: Sequence[int]) -> Elements:
        return Elements(array.block, np.broadcast_to(array.at, shape), frozen=True)

    def sparse(self, make: Any, data: Any, count: int, shape: tuple[int, int], seed: int) -> Sparse:
        return Sparse(data, *pattern(shape, count, seed), shape)

    def build(self, *graphs: Any) -> None:
        self.plan = Interpreter(graphs, self.noise)

    def edit(self, array: Elements, seed: int) -> None:
        block, side = array.block, int(array.block.kind == "device")
        if block.in_flight[array.at].any():
            raise Unspecified("the host writes to an output of a launch that it has not waited for")
        block.values[side, array.at] = numbers(array.at.shape, block.values.dtype, seed)
        block.slack[side, array.at] = 0

    def look(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values, slack = {}, {}
        for name, array in self.arrays.items():
            block, side = array.block, int(array.block.kind == "device")
            values[name], slack[name] = block.values[side, array.at], block.slack[side, array.at]
            block.in_flight[:] = False
        return values, slack


def _model(scenario: Scenario, noise: int) -> list[Look]:
    lab = Plain(noise)
    with contextlib.suppress(Unspecified):
        list(scenario(lab))
    return lab.looks


def expect(scenario: Scenario) -> list[Look]:
    """The steps that the manual specifies, with the tolerance of each element as its `slack`."""
    looks = _model(scenario, 0)
    if not any(slack.any() for look in looks for slack in look.slack.values()):
        return looks
    runs = list(zip(looks, *(_model(scenario, noise) for noise in (1, -1, 2)), strict=False))
    for look, *others in runs:
        for name, slack in look.slack.items():
            if slack.any():
                with np.errstate(all="ignore"):
                    moves = [np.abs(other.arrays[name] - look.arrays[name].astype(complex)) for other in others]
                moved = np.max(moves, initial=0, where=np.isfinite(moves))
                slack[...] = np.where(slack > 0, MARGIN * (slack + moved), 0)
    return [look for look, *_ in runs]


def difference(expected: Sequence[Look], found: Sequence[Look]) -> tuple[str, str] | None:
    """The first, as what it is about and a description."""
    for want, got in zip(expected, found, strict=False):
        if (want.refusal is None) != (got.refusal is None):
            if got.refusal is None:
                return "accepted", f"{want.step} must be refused: {want.refusal}"
            return "refused", f"{want.step} must not be refused: {got.refusal}"
        for name, values in want.arrays.items():
            actual = got.arrays[name]
            with np.errstate(all="ignore"):
                wrong = (actual != values) & ~(np.abs(actual.astype(complex) - values) < want.slack[name])
                wrong &= ~(np.isnan(actual) & np.isnan(values))
            if wrong.any():
                places = [tuple(map(int, place)) for place in np.argwhere(wrong)[:8]]
                lines = [
                    f"  {[*p]}: {actual[p]}, but plain Python gives {values[p]} ± {want.slack[name][p]:.2g}"
                    for p in places
                ]
                heading = f"after {want.step}, {name} differs in {wrong.sum()} of {wrong.size} elements"
                return "lost" if want.refusal else "mismatch", "\n".join([heading, *lines])
    return None


def proceed(lab: Real, run: Iterator[None], steps: int) -> None:
    """Runs a scenario until it has taken this many steps, the building of its plan being the first."""
    while len(lab.looks) < steps and not lab.declined and next(run, "ended") is None:
        pass
