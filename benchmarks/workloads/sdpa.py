"""Fused attention: a long causal prompt, and one decoding step with grouped queries."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, race, random, refill, require_close, rng
from hybrid.providers import cudnn

BACKENDS = "CUDNN", "FLASH"


def in_pytorch(torch: Any, q: Any, k: Any, v: Any, *, backend: str, causal: bool) -> Any:
    grouped = q.shape[1] != k.shape[1]
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, f"{backend}_ATTENTION")):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _peers(q: hy.Array, k: hy.Array, v: hy.Array, causal: bool) -> dict[str, Call]:
    found: dict[str, Call] = {}
    for backend in BACKENDS:
        found |= peers.pytorch(
            functools.partial(in_pytorch, backend=backend, causal=causal), q, k, v, detail=backend.lower()
        )
    return found


def _case(title: str, shape: tuple[int, int, int, int], shared: int, keys: int, dtype: Any, causal: bool) -> Result:
    batch, heads, queries, size = shape
    q, out = hy.asarray(random(shape, dtype)), hy.empty(shape, dtype)
    k, v = (hy.asarray(np.repeat(random((1, shared, keys, size), dtype), batch, 0)) for _ in range(2))
    graph = hy.TaskGraph("sdpa").library_task("sdpa", cudnn.sdpa, q, k, v, out, causal=causal)
    with hy.ExecutionPlan(graph.pin("sdpa")) as plan:

        def check() -> None:
            """One head, chosen at random, gets new values. Up to 64 of its rows are compared."""
            b, h, rows = rng.integers(batch), rng.integers(heads), rng.permutation(queries)[:64]
            query = refill(q[b, h])
            key, value = (refill(array[b, h * shared // heads]) for array in (k, v))
            plan.execute()
            weights = np.exp(query[rows] @ key.T / size**0.5) * (np.arange(keys) <= rows[:, None] if causal else 1)
            expected = weights @ value / weights.sum(1, keepdims=True)
            require_close(out[b, h].numpy()[rows], expected, float(ml_dtypes.finfo(dtype).eps))

        return race(f"{title}, {q.dtype}", plan.execute, check, _peers(q, k, v, causal), 0.97)


def measure(scale: float) -> Iterator[Result]:
    n = max(round(4096 * scale**0.5), 2)
    yield _case(f"causal, 4 x 16 x {n:,} x 128", (4, 16, n, 128), 16, n, np.float16, True)
    n = max(round(3000 * scale), 2)
    yield _case(f"one query, {n:,} keys, 16 x 32 heads on 8, size 64", (16, 32, 1, 64), 8, n, ml_dtypes.bfloat16, False)
