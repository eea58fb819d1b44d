"""Sixteen small layers, where launches cost more than the arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of
from benchmarks.harness import double, random, refill
from hybrid.providers import cublas

LAYERS, ROWS, WIDTH = 16, 8, 256


def add_bias(y: Any, bias: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        y[i, j] += bias[j]


def softsign(y: Any, out: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] / (1 + abs(y[i, j]))


def _graph(x: Any, weights: list[hy.Array], biases: list[hy.Array], out: hy.Array) -> hy.TaskGraph:
    graph = hy.TaskGraph("chain")
    for k in range(LAYERS):
        y, following = hy.temp(x.shape, x.dtype), out if k == LAYERS - 1 else hy.temp(x.shape, x.dtype)
        graph.library_task(f"product {k}", cublas.gemm, x, weights[k], y)
        graph.task(f"bias {k}", add_bias, y, biases[k])
        graph.task(f"softsign {k}", softsign, y, following)
        x = following
    return graph


def _in_pytorch(torch: Any, x: Any, weights: Any, biases: Any) -> Any:
    for k in range(LAYERS):
        y = torch.addmm(biases[k], x, weights[k])
        x = y / (1 + y.abs())
    return x


def _in_arrays(xp: Any, x: Any, weights: Any, biases: Any) -> Any:
    for w, b in zip(weights, biases, strict=True):
        y = x @ w + b
        x = y / (1 + xp.abs(y))
    return x


def _case() -> Case:
    """The weights are large enough that the input still shows after the last layer."""
    x, out = hy.asarray(random((ROWS, WIDTH))), hy.empty((ROWS, WIDTH), np.float32)
    weights = [hy.asarray(random((WIDTH, WIDTH), scale=0.1)) for _ in range(LAYERS)]
    biases = [hy.asarray(random(WIDTH, scale=0.1)) for _ in range(LAYERS)]
    return Case(
        f"{LAYERS} layers, {ROWS} x {WIDTH} float32",
        {"Hybrid": _graph(x, weights, biases, out)},
        out,
        expect=lambda: _in_arrays(np, double(x), map(double, weights), map(double, biases)),
        renew=lambda: [refill(x), *(refill(array, 0.1) for array in weights + biases)],
        tolerance=1e-5,
        peers=peers.from_pytorch(peers.whole(_in_pytorch), x, weights, biases)
        + peers.from_cupy(peers.plain(_in_arrays), x, weights, biases),
        target=3.0,
    )


def cases(scale: float) -> list[Maker]:
    return [_case]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
