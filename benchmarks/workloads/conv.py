"""Convolutions as library tasks: a ResNet layer on the tensor cores, and a strided one in true float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, race, random, refill, require_close, rng
from hybrid.providers import cudnn


def _array(shape: tuple[int, ...], dtype: Any, channels_last: bool) -> hy.Array:
    n, c, h, w = shape
    return (
        hy.asarray(random((n, h, w, c), dtype)).transpose(0, 3, 1, 2)
        if channels_last
        else hy.asarray(random(shape, dtype))
    )


def _peers(x: hy.Array, w: hy.Array, stride: int, padding: int, channels_last: bool) -> dict[str, Call]:
    """PyTorch gets the same memory order, and its own fastest engine."""
    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else ((0, 1, 2, 3),) * 2
    return peers.pytorch(
        lambda torch, x, w: torch.nn.functional.conv2d(x.permute(back), w.permute(back), None, stride, padding),
        x.transpose(there),
        w.transpose(there),
    )


def _case(shape: tuple[int, ...], channels: int, size: int, stride: int, dtype: Any, channels_last: bool) -> Result:
    batch, depth, extent, _ = shape
    padding, positions = size // 2, (extent - 1) // stride + 1
    x, w, out = (
        _array(form, dtype, channels_last)
        for form in (shape, (channels, depth, size, size), (batch, channels, positions, positions))
    )
    graph = hy.TaskGraph("conv").library_task("conv", cudnn.conv2d, x, w, out, stride=stride, padding=padding)
    with hy.ExecutionPlan(graph.pin("conv")) as plan:

        def check() -> None:
            """The filters and one image, chosen at random, get new values."""
            n = rng.integers(batch)
            image, filters = np.pad(refill(x[n]), [(0, 0), (padding, padding), (padding, padding)]), refill(w)
            plan.execute()
            windows = sliding_window_view(image, (size, size), (1, 2))[:, ::stride, ::stride]
            expected = np.tensordot(filters, windows, ((1, 2, 3), (0, 3, 4)))
            require_close(out[n], expected, 1e-5 if dtype == np.float32 else 1e-3)

        title = f"{' x '.join(map(str, shape))}, {channels} filters of {size} x {size}, stride {stride}, {x.dtype}"
        theirs = _peers(x, w, stride, padding, channels_last)
        return race(title + ", channels last" * channels_last, plan.execute, check, theirs, 0.97)


def measure(scale: float) -> Iterator[Result]:
    yield _case((max(round(64 * scale), 1), 64, 56, 56), 64, 3, 1, np.float16, True)
    yield _case((max(round(16 * scale), 1), 30, 97, 97), 100, 5, 2, np.float32, False)
