"""Checks a plan's answer, and times it beside its peers."""

from __future__ import annotations

import contextlib
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import hybrid as hy

Call = Callable[[], object]
rng = np.random.default_rng(0)
left_out: dict[str, str] = {}
"""The sides that could not run since the last result was reported, each with the reason."""


class Missing(Exception):
    """A side needs a GPU or a package that is not here."""


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call and its wait."""

    median: float
    low: float
    high: float
    """The 10th and the 90th percentile."""


@dataclass(frozen=True)
class Result:
    case: str
    figure: str
    """The measurement, in words."""
    target: str = ""
    met: bool | None = None
    times: Mapping[str, Timing] = field(default_factory=dict)
    peer: str | None = None
    """The fastest of the peers in `times`."""
    ratio: float | None = None
    """That peer's time over Hybrid's."""
    failed: bool = False


def reason(error: Exception) -> str:
    """One line for the report. An error that was not foreseen also goes to the terminal in full."""
    if isinstance(error, Missing):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


@contextlib.contextmanager
def optional(name: str) -> Iterator[None]:
    """A peer that fails in here is left out, and the rest goes on."""
    try:
        yield
    except Exception as error:
        left_out[name] = reason(error)


def empty_caches(folder: Path) -> dict[str, str]:
    """The environment in which a new process keeps all that it compiles under `folder`."""
    names = "HYBRID_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
    return {name: str(folder / name) for name in names}


def random(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32, scale: float = 1.0) -> NDArray[Any]:
    """Uniform, with mean 0 and standard deviation `scale`."""
    if np.dtype(dtype).kind == "c":
        pairs = random((*np.atleast_1d(shape), 2), np.float32, scale * 0.5**0.5)
        return pairs.view(np.complex64)[..., 0].astype(dtype, copy=False)
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= scale * 12**0.5
    return values.astype(dtype, copy=False)


def refill(array: hy.Array, scale: float = 1.0) -> NDArray[Any]:
    """Give `array` new random values, and return them in double precision."""
    values = random(array.shape, array.dtype, scale)
    array.copy_from(values)
    return double(values)


def double(array: Any) -> NDArray[Any]:
    """A copy on the host, in double precision."""
    values = np.asarray(array)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def require_close(actual: Any, expected: NDArray[Any], tolerance: float) -> None:
    error = np.linalg.norm(double(actual) - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"wrong result: the relative error is {error:.3g}, and at most {tolerance:g} is allowed")


def _timing(samples: list[float]) -> Timing:
    cuts = statistics.quantiles(samples, n=10, method="inclusive")
    return Timing(cuts[4], cuts[0], cuts[8])


def time_together(calls: Mapping[str, Call], seconds: float = 0.3, rounds: int = 10) -> dict[str, Timing]:
    """The sides take turns, so that a card that warms up or slows down treats them alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds + 1):
        for name, call in calls.items():
            call()
            end = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                call()
                stop = time.perf_counter()
                samples[name] += [(stop - start) * 1e6] * bool(turn)  # the first turn is the warm-up
                if stop > end:
                    break
    return {name: _timing(values) for name, values in samples.items()}


def time_slow(call: Call, seconds: float = 0.3) -> Timing:
    """For a call that is warm already, and may take most of a second."""
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < seconds * 1e6:
        start = time.perf_counter()
        call()
        samples.append((time.perf_counter() - start) * 1e6)
    return _timing(samples)


def race(case: str, ours: Call, check: Call, peers: Mapping[str, Call], target: float) -> Result:
    """Our time against the fastest of `peers`. `check` runs on new inputs, before the timing and after it."""
    check()
    times = time_together({"Hybrid": ours, **peers})
    check()
    return judge(case, times, target)


def judge(case: str, times: Mapping[str, Timing], target: float | None) -> Result:
    """Every side but "Hybrid" is a peer."""
    wanted, peers = "" if target is None else f"{target:g}", [name for name in times if name != "Hybrid"]
    if not peers:
        return Result(case, "no peer here", wanted, times=times)
    best = min(peers, key=lambda name: times[name].median)
    ratio = times[best].median / times["Hybrid"].median
    return Result(
        case, f"{ratio:.2f} of {best}", wanted, None if target is None else ratio >= target, times, best, ratio
    )
