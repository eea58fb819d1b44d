"""Fourier transforms as library tasks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, require_close
from hybrid.providers import cufft

SAMPLES = 16


def _case(function: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Result:
    lengths = [shape[axis] for axis in axes]
    half = tuple(extent // 2 + 1 if axis == axes[-1] else extent for axis, extent in enumerate(shape))
    signal, spectrum = ((shape, "f4"), (half, "c8")) if "r" in function else ((shape, "c8"), (shape, "c8"))
    given, result = (spectrum, signal) if function.startswith("i") else (signal, spectrum)
    # The peers store a result with its transformed axes fastest, so ours is stored that way too.
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    out = hy.empty([result[0][axis] for axis in order], result[1]).transpose(np.argsort(order).tolist())
    x = hy.asarray(random(*given))

    def peer(library: Any, x: Any) -> Any:
        return getattr(library.fft, f"{function}n")(x, lengths, axes)

    # Transforms in a batch are independent, so a sample of them is checked.
    sample = tuple(slice(None, None, 1 if axis in axes else -(-n // SAMPLES)) for axis, n in enumerate(shape))
    theirs = peers.pytorch(peer, x) | peers.cupy(peer, x)
    graph = hy.TaskGraph("fft").library_task("fft", getattr(cufft, function), x, out, axes=axes)
    with hy.ExecutionPlan(graph.pin("fft")) as plan:

        def check() -> None:
            values = random(*given)
            x.copy_from(values)
            plan.execute()
            require_close(out.numpy()[sample], peer(np, values[sample] * np.float64(1)), 2e-6)

        title = f"{function} of {' x '.join(f'{n:,}' for n in shape)} along {' and '.join(map(str, axes))}"
        return race(title, plan.execute, check, theirs, 0.97)


def measure(scale: float) -> Iterator[Result]:
    n = max(round(256 * scale**0.5), 1) * 16
    for function in ("fft", "ifft", "rfft", "irfft"):
        yield _case(function, (n, n), (1,))
    yield _case("fft", (n, n), (0,))
    yield _case("fft", (256, n // 16, n // 16), (1, 2))
    yield _case("fft", (256, n // 16, n // 16), (1,))
    yield _case("irfft", (256, n // 16, n // 16), (1, 2))
