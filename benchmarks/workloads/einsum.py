"""Tensor contractions, each as one library task."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, race, random, refill, require_close
from hybrid.providers import cutensor


def _case(subscripts: str, dtype: Any, tolerance: float, **extents: int) -> Result:
    """The check samples the first axis of the result."""
    *inputs, output = subscripts.replace("->", ",").split(",")
    operands = [hy.asarray(random(tuple(extents[label] for label in term), dtype)) for term in inputs]
    out = hy.empty([extents[label] for label in output], dtype)
    theirs = peers.pytorch(lambda torch, *tensors: torch.einsum(subscripts, *tensors), *operands)
    theirs |= peers.cupy(lambda cupy, *arrays: cupy.einsum(subscripts, *arrays, optimize=len(arrays) > 2), *operands)
    sampled = slice(None, None, max(len(out) // 8 - 1, 1))
    graph = hy.TaskGraph("einsum").library_task("einsum", cutensor.einsum, subscripts, *operands, out=out)
    with hy.ExecutionPlan(graph.pin("einsum")) as plan:

        def check() -> None:
            values = [
                refill(operand)[tuple(sampled if label == output[0] else slice(None) for label in term)]
                for term, operand in zip(inputs, operands, strict=True)
            ]
            plan.execute()
            require_close(out.numpy()[sampled], np.einsum(subscripts, *values, optimize=True), tolerance)

        shapes = " by ".join("x".join(map(str, operand.shape)) for operand in operands)
        return race(f"{subscripts}, {shapes}, {out.dtype}", plan.execute, check, theirs, 0.97)


def measure(scale: float) -> Iterator[Result]:
    n = max(round(128 * scale**0.5), 1) * 16
    yield _case("ikl,lkj->ij", np.float32, 1e-5, i=n, j=n, k=64, l=64)
    yield _case("bqhd,bkhd->bhqk", np.float16, 1e-3, b=8, h=16, q=n // 2, k=n // 2, d=64)
    yield _case("ij,jk,kl->il", np.float32, 1e-5, i=2 * n, j=n, k=2 * n, l=n // 4)
