"""A transformer's feed-forward block in bfloat16: layer norm, two linear layers with GELU, and a residual."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cublaslt

WIDTH, HIDDEN, EPSILON = 768, 3072, 1e-5


def layer_norm(x: Any, gain: Any, shift: Any, out: Any) -> None:
    rows, n = x.shape
    for i in hy.parallel(rows):
        total = np.float32(0)
        for j in hy.parallel(n):
            total += x[i, j]
        mean = total / n
        squares = np.float32(0)
        for j in hy.parallel(n):
            squares += (x[i, j] - mean) ** 2
        inverse = 1 / np.sqrt(squares / n + EPSILON)
        for j in hy.parallel(n):
            out[i, j] = (x[i, j] - mean) * inverse * gain[j] + shift[j]


def _in_pytorch(torch: Any, x: Any, gain: Any, shift: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    functional = torch.nn.functional
    hidden = functional.linear(functional.layer_norm(x, (WIDTH,), gain, shift, EPSILON), w1, b1)
    return x + functional.linear(functional.gelu(hidden, approximate="tanh"), w2, b2)


def _in_numpy(x: Any, gain: Any, shift: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON) * gain + shift
    h = normal @ w1.T + b1
    return x + (h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h * h * h)))) @ w2.T + b2


def _case(rows: int) -> Result:
    dtype = ml_dtypes.bfloat16
    shapes = (rows, WIDTH), (WIDTH,), (WIDTH,), (HIDDEN, WIDTH), (HIDDEN,), (WIDTH, HIDDEN), (WIDTH,)
    scales = 1, 1, 1, 0.03, 1, 0.02, 1
    arrays = [hy.asarray(random(shape, dtype, scale)) for shape, scale in zip(shapes, scales, strict=True)]
    x, gain, shift, w1, b1, w2, b2 = arrays
    normal, hidden, out = hy.temp(x.shape, dtype), hy.temp((rows, HIDDEN), dtype), hy.empty(x.shape, dtype)
    graph = (
        hy.TaskGraph("mlp")
        .task("norm", layer_norm, x, gain, shift, normal)
        .library_task("up", cublaslt.matmul, normal, w1.T, hidden, bias=b1, activation="gelu_tanh")
        .library_task("down", cublaslt.matmul, hidden, w2.T, out, bias=b2, residual=x)
    )
    with hy.ExecutionPlan(graph) as plan:

        def check() -> None:
            expected = _in_numpy(*map(refill, arrays, scales))
            plan.execute()
            require_close(out, expected, 1e-2)

        return race(f"{rows:,} rows", plan.execute, check, peers.pytorch(_in_pytorch, *arrays, eager=False), 1.0)


def measure(scale: float) -> Iterator[Result]:
    yield _case(32)
    yield _case(max(int(8192 * scale), 1))
