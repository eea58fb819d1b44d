"""Sixteen small layers, where launches cost more than the arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cublaslt

LAYERS, ROWS, WIDTH = 16, 8, 256


def softsign(y: Any, out: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] / (1 + abs(y[i, j]))


def _in_pytorch(torch: Any, x: Any, weights: Any, biases: Any) -> Any:
    for w, b in zip(weights, biases, strict=True):
        y = torch.addmm(b, x, w)
        x = y / (1 + y.abs())
    return x


def measure(scale: float) -> Iterator[Result]:
    x, out = hy.asarray(random((ROWS, WIDTH))), hy.empty((ROWS, WIDTH), np.float32)
    weights, biases = hy.asarray(random((LAYERS, WIDTH, WIDTH), scale=0.1)), hy.asarray(random((LAYERS, WIDTH)))
    graph, y = hy.TaskGraph("chain"), hy.temp(x.shape, np.float32)
    for k in range(LAYERS):
        graph.library_task(f"linear {k}", cublaslt.matmul, out if k else x, weights[k], y, bias=biases[k])
        graph.task(f"softsign {k}", softsign, y, out)
    with hy.ExecutionPlan(graph) as plan:

        def check() -> None:
            expected = refill(x)
            for w, b in zip(refill(weights, 0.1), refill(biases), strict=True):
                expected = expected @ w + b
                expected /= 1 + np.abs(expected)
            plan.execute()
            require_close(out, expected, 1e-5)

        theirs = peers.pytorch(_in_pytorch, x, weights, biases, eager=False)
        yield race(f"{LAYERS} layers, {ROWS} x {WIDTH} float32", plan.execute, check, theirs, 1.0)
