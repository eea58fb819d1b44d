"""Filters rows of samples in the frequency domain: a window, two transforms round a product, and a clip."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of, spread
from benchmarks.harness import double, random, refill
from hybrid.providers import cufft


def apply_window(x: Any, window: Any, out: Any) -> None:
    for i, j in hy.parallel(*x.shape):
        out[i, j] = x[i, j] * window[j]


def multiply(spectrum: Any, response: Any) -> None:
    for i, k in hy.parallel(*spectrum.shape):
        spectrum[i, k] *= response[k]


def clip(x: Any) -> None:
    for i, j in hy.parallel(*x.shape):
        x[i, j] = min(max(x[i, j], -1), 1)


def _graph(x: hy.Array, window: hy.Array, response: hy.Array, out: hy.Array) -> hy.TaskGraph:
    windowed, spectrum = hy.temp(x.shape, x.dtype), hy.temp((len(x), len(response)), response.dtype)
    return (
        hy.TaskGraph("fft_filter")
        .task("window", apply_window, x, window, windowed)
        .library_task("forward", cufft.rfft, windowed, spectrum)
        .task("multiply", multiply, spectrum, response)
        .library_task("inverse", cufft.irfft, spectrum, out)
        .task("clip", clip, out)
    )


def _filter(xp: Any, x: Any, window: Any, response: Any) -> Any:
    return xp.clip(xp.fft.irfft(xp.fft.rfft(x * window) * response, x.shape[1]), -1, 1)


def _case(rows: int, n: int, target: float | None) -> Case:
    x, out, sample = hy.asarray(random((rows, n))), hy.empty((rows, n), np.float32), spread(rows, 16)
    # A real filter's first and last bins are real. With others, the peers' inverse transform can be wrong.
    window, response = hy.asarray(np.hanning(n), "f4"), hy.asarray(np.fft.rfft(random(n, scale=n**-0.5)), "c8")
    return Case(
        f"{rows:,} x {n:,} float32",
        {"Hybrid": _graph(x, window, response, out)},
        out,
        expect=lambda: _filter(np, double(x[sample]), double(window), double(response)),
        renew=lambda: refill(x[sample]),
        tolerance=1e-5,
        peers=peers.from_pytorch(peers.whole(_filter), x, window, response)
        + peers.from_cupy(peers.plain(_filter), x, window, response),
        sample=sample,
        target=target,
    )


def cases(scale: float) -> list[Maker]:
    sizes = (1, 4096, None), (max(round(4096 * scale), 2), 4096, 1.3), (max(round(256 * scale), 1), 65536, 1.3)
    return [functools.partial(_case, *size) for size in sizes]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
