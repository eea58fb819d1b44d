"""A transformer's feed-forward block in bfloat16: layer norm, two linear layers with GELU, and a residual."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of, spread
from benchmarks.harness import double, random, refill
from benchmarks.workloads.chain import add_bias
from hybrid.providers import cublas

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


def gelu_tanh(h: Any) -> Any:
    return 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))


def gelu(y: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        y[i, j] = gelu_tanh(np.float32(y[i, j]))


def add_residual(y: Any, x: Any, out: Any) -> None:
    for i, j in hy.parallel(*y.shape):
        out[i, j] = y[i, j] + x[i, j]


def _graph(x: Any, gain: Any, shift: Any, w1: Any, b1: Any, w2: Any, b2: Any, out: Any) -> hy.TaskGraph:
    normal, hidden, y = (hy.temp((len(x), width), x.dtype) for width in (len(w2), len(w1), len(w2)))
    return (
        hy.TaskGraph("mlp")
        .task("norm", layer_norm, x, gain, shift, normal)
        .library_task("up", cublas.gemm, normal, w1.T, hidden)
        .task("up bias", add_bias, hidden, b1)
        .task("gelu", gelu, hidden)
        .library_task("down", cublas.gemm, hidden, w2.T, y)
        .task("down bias", add_bias, y, b2)
        .task("residual", add_residual, y, x, out)
    )


def _in_pytorch(torch: Any, x: Any, gain: Any, shift: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    functional = torch.nn.functional
    hidden = functional.linear(functional.layer_norm(x, x.shape[1:], gain, shift, EPSILON), w1, b1)
    return x + functional.linear(functional.gelu(hidden, approximate="tanh"), w2, b2)


def in_numpy(x: Any, gain: Any, shift: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON) * gain + shift
    h = normal @ w1.T + b1
    return x + (h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))) @ w2.T + b2


def operands(rows: int, width: int = WIDTH, hidden: int = HIDDEN) -> list[hy.Array]:
    """x, gain, shift, w1, b1, w2 and b2. The weights have a row for each output, as in PyTorch."""
    shapes = (rows, width), (width,), (width,), (hidden, width), (hidden,), (width, hidden), (width,)
    scales = 1, 1, 1, 0.03, 1, 0.02, 1
    return [hy.asarray(random(shape, ml_dtypes.bfloat16, scale)) for shape, scale in zip(shapes, scales, strict=True)]


def case_of(arrays: list[hy.Array], out: hy.Array, graphs: dict[str, hy.TaskGraph], **more: Any) -> Case:
    x, sample = arrays[0], spread(len(out), 64)
    return Case(
        f"{len(x):,} rows, {x.shape[1]} to {len(arrays[3]):,} to {x.shape[1]}, bfloat16",
        graphs,
        out,
        expect=lambda: in_numpy(*map(double, [x[sample], *arrays[1:]])),
        renew=lambda: [refill(x[sample]), *(refill(array) for array in arrays if array.ndim == 1)],
        tolerance=1e-2,
        peers=peers.from_pytorch(peers.whole(_in_pytorch), *arrays),
        sample=sample,
        **more,
    )


def case(rows: int, width: int = WIDTH, hidden: int = HIDDEN) -> Case:
    arrays, out = operands(rows, width, hidden), hy.empty((rows, width), ml_dtypes.bfloat16)
    return case_of(arrays, out, {"Hybrid": _graph(*[*arrays, out])}, target=1.0)


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, rows) for rows in (32, max(round(8192 * scale), 1))]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
