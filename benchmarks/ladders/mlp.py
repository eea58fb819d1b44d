"""The feed-forward block of the `mlp` workload, with each bias, the GELU and the residual fused by hand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy
from benchmarks.ladders import tiles
from benchmarks.workloads import mlp
from docs.examples.gemm import TENSOR_TILING
from hybrid.providers import cublaslt

Activation = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


def in_loops(x: Any, w: Any, bias: Any, activation: Activation, residual: Any, out: Any) -> None:
    """`w` has a column for each output, so that neighbouring iterations read neighbouring weights."""
    for i, j in hy.parallel(*out.shape):
        total = np.float32(bias[j])
        for k in range(x.shape[1]):
            total += np.float32(x[i, k]) * w[k, j]
        out[i, j] = activation(total) + (0 if residual is None else residual[i, j])


def on_tensor_cores(
    ctx: hy.KernelContext, x: Any, w: Any, bias: Any, activation: Activation, residual: Any, out: Any
) -> None:
    def finish(values: Any, row: int, col: int) -> None:
        shifts = ctx.load_vector(bias, col, 8, masked=True)
        extras = (0,) * 8 if residual is None else ctx.load_vector(residual, (row, col), 8, masked=True)
        for k, shift in enumerate(shifts):
            values[k] = activation(np.float32(values[k]) + shift) + extras[k]

    tiles.product(ctx, x, lambda row, k: (row, k), w, finish, out, TENSOR_TILING)


def case(rows: int, width: int = mlp.WIDTH, wide: int = mlp.HIDDEN) -> Case:
    x, gain, shift, w1, b1, w2, b2 = arrays = mlp.operands(rows, width, wide)
    normal, hidden, out = hy.temp(x.shape, x.dtype), hy.temp((rows, wide), x.dtype), hy.empty(x.shape, x.dtype)
    up, down = (hy.asarray(w.numpy().T.copy()) for w in (w1, w2))

    def after_the_norm(name: str) -> hy.TaskGraph:
        return hy.TaskGraph(name).task("norm", mlp.layer_norm, x, gain, shift, normal)

    graphs = {
        LOOPS: after_the_norm("loops")
        .task("up", in_loops, normal, up, b1, mlp.gelu_tanh, None, hidden)
        .task("down", in_loops, hidden, down, b2, unchanged, x, out),
        CONTEXT: after_the_norm("context")
        .task(
            "up", on_tensor_cores, normal, w1, b1, mlp.gelu_tanh, None, hidden, grid=tiles.grid(hidden, TENSOR_TILING)
        )
        .task("down", on_tensor_cores, hidden, w2, b2, unchanged, x, out, grid=tiles.grid(out, TENSOR_TILING)),
        LIBRARY: after_the_norm("library")
        .library_task("up", cublaslt.matmul, normal, w1.T, hidden, bias=b1, activation="gelu_tanh")
        .library_task("down", cublaslt.matmul, hidden, w2.T, out, bias=b2, residual=x)
        .pin("up", "down"),
    }
    return mlp.case_of(arrays, out, graphs, on_host=in_numpy(mlp.in_numpy, *arrays))


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(8192 * scale), 1))]
