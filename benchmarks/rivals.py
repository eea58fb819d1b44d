"""Times a context kernel beside the same algorithm in CUDA C and in numba-cuda, which is optional.

Both peers have the sizes compiled in, as Hybrid has. numba-cuda's language has no vector load, so its kernels use
the scalar accesses that coalesce best, with unsigned indices, which need no test for a negative one.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from benchmarks.harness import Call, Missing, Result, Timing, judge, left_out, optional, require_close, time_together
from benchmarks.peers import NO_GPU

PERIOD = 1_000_003
"""Large inputs repeat so many random values, as drawing a gigabyte is slow. It is prime, so tiles differ."""


@dataclass(frozen=True)
class Contest:
    """Every kernel takes an input and an output, which is zero when the result is checked."""

    case: str
    grid: hy.Grid
    python: Callable[..., None]
    cuda: str
    """The source of `kernel`."""
    numba: Callable[[Any], Callable[..., None]]
    """Given the module `numba.cuda`, gives the function to compile. Its arrays are flattened."""
    draw: Callable[[], NDArray[Any]]
    """Gives a new input."""
    zeros: NDArray[Any]
    expect: Callable[[NDArray[Any]], tuple[Any, NDArray[Any]]]
    """For an input, an index into the output and what belongs there."""
    tolerance: float
    fast_math: bool = False
    numba_dtype: type | None = None
    """What numba-cuda sees the input as, where that gives it wider loads."""

    @property
    def options(self) -> list[str]:
        return ["--use_fast_math"] * self.fast_math


def constants(**values: float) -> str:
    return "".join(f"#define {name} {value!r}{'f' * isinstance(value, float)}\n" for name, value in values.items())


def _load_numba() -> Any:
    # numba-cuda 0.30 names this alias of `vstack` as it starts, and NumPy 2.5 has dropped it. No kernel here calls it.
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
    try:
        cuda = importlib.import_module("numba.cuda")
        importlib.import_module("numba.cuda.libdevice")
    except ImportError as error:
        raise Missing(f"it cannot be imported ({error})") from None
    if not cuda.is_available():
        raise Missing("it finds no GPU")
    return cuda


def _checked(result: Sequence[Any]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"the CUDA driver gave {result[0]!r}")
    return result[-1]


def _numba(contest: Contest, cuda: Any, values: NDArray[Any], verify: Callable[[Any], None]) -> dict[str, Call]:
    """A plain launch, and one that is replayed in a CUDA graph."""
    driver = importlib.import_module("cuda.bindings.driver")
    x = cuda.to_device(values.ravel().view(contest.numba_dtype or values.dtype))
    out = cuda.to_device(contest.zeros.ravel())
    stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    kernel = cuda.jit(fastmath=contest.fast_math)(contest.numba(cuda)).specialize(x, out)
    configured = kernel[contest.grid.groups, contest.grid.group_size, cuda.external_stream(int(stream))]
    launch, wait = functools.partial(configured, x, out), functools.partial(driver.cuStreamSynchronize, stream)

    def tried(call: Call) -> Call:
        out.copy_to_device(contest.zeros.ravel())
        cuda.synchronize()
        call()
        _checked(wait())
        verify(out.copy_to_host().reshape(contest.zeros.shape))
        return lambda: (call(), wait(), launch)  # a graph does not own its kernel or its arrays, but `launch` does

    calls = {"numba-cuda": tried(launch)}
    with optional("numba-cuda in a CUDA graph"):
        _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launch()
        finally:
            graph = _checked(driver.cuStreamEndCapture(stream))
        replay = functools.partial(driver.cuGraphLaunch, _checked(driver.cuGraphInstantiate(graph, 0)), stream)
        calls["numba-cuda in a CUDA graph"] = tried(replay)
    return calls


def run(contest: Contest) -> Iterator[Result]:
    """A result for each peer. Every side's answer is checked before the timing, and ours again on new input."""
    values = contest.draw()
    x, out, (where, expected) = hy.asarray(values), hy.asarray(contest.zeros), contest.expect(values)

    def verify(result: NDArray[Any]) -> None:
        require_close(result[where], expected, contest.tolerance)

    def check(call: Call) -> None:
        out.copy_from(contest.zeros)
        call()
        verify(out.numpy())

    on_gpu = x.device.kind == "cuda"
    kernels: dict[str, Any] = {"Hybrid": contest.python}
    if on_gpu:
        kernels["CUDA C"] = hy.CudaKernel(contest.cuda, "kernel")
    with contextlib.ExitStack() as stack:
        calls: dict[str, Call] = {}
        for name, kernel in kernels.items():
            graph = hy.TaskGraph(name).task("kernel", kernel, x, out, grid=contest.grid, options=contest.options)
            calls[name] = stack.enter_context(hy.ExecutionPlan(graph)).execute
            check(calls[name])
        if on_gpu:
            with optional("numba-cuda"):
                calls |= _numba(contest, _load_numba(), values, verify)
        else:
            left_out.update(dict.fromkeys(("CUDA C", "numba-cuda"), NO_GPU))
        times = time_together(calls)
        x.copy_from(values := contest.draw())
        where, expected = contest.expect(values)
        check(calls["Hybrid"])
    yield _judge(contest.case, "CUDA C", 0.97, times)
    yield _judge(contest.case, "numba-cuda", 1.0, times)


def _judge(case: str, peer: str, target: float, times: Mapping[str, Timing]) -> Result:
    theirs = {name: timing for name, timing in times.items() if name.startswith(peer)}
    return judge(f"{case}, against {peer}", {"Hybrid": times["Hybrid"], **theirs}, target)
