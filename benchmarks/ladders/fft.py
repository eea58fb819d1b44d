"""Complex transforms of rows of 4,096 points. Both kernels follow Stockham's order, which needs no bit reversal."""

from __future__ import annotations

import cmath
import functools
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import CONTEXT, LIBRARY, LOOPS, Case, Maker, in_numpy, library_task, spread
from benchmarks.harness import double, random, refill
from hybrid.providers import cufft

COMPILES = False
POINTS, THREADS = 4096, 256
SIXTEENTHS = tuple(cmath.exp(-2j * cmath.pi * k / 16) for k in range(16))


def number(real: Any, imag: Any) -> Any:
    return np.complex64(complex(real, imag))


def four_points(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    turned = number((b - d).imag, -(b - d).real)
    return (a + c) + (b + d), (a - c) + turned, (a + c) - (b + d), (a - c) - turned


def one_pass(x: Any, roots: Any, out: Any) -> None:
    """Joins the transforms `x[i, :, g]`, which are as long as `roots`, into `out[i, g]`."""
    for i, g, k in hy.parallel(len(x), *x.shape[2:]):
        w = roots[k]
        terms = x[i, 0, g, k], x[i, 1, g, k] * w, x[i, 2, g, k] * (w * w), x[i, 3, g, k] * (w * w * w)
        for r, value in enumerate(four_points(*terms)):
            out[i, g, r, k] = value


def _in_loops(x: Any, out: hy.Array) -> hy.TaskGraph:
    graph, spares = hy.TaskGraph("loops"), [hy.temp(x.shape, x.dtype) for _ in range(2)]
    for k, target in enumerate([*spares, *spares, spares[0], out]):
        done = 4**k
        roots = hy.asarray(np.exp(-2j * np.pi * np.arange(done) / (4 * done)), "c8")
        graph.task(f"pass {k}", one_pass, x.reshape(len(x), 4, -1, done), roots, target.reshape(len(x), -1, 4, done))
        x = target
    return graph


def sixteen_points(v: Any) -> None:
    """In place. Result `r` ends at `v[r % 4 * 4 + r // 4]`."""
    for a in (0, 1, 2, 3):
        for b, value in enumerate(four_points(v[a], v[a + 4], v[a + 8], v[a + 12])):
            v[a + 4 * b] = value * SIXTEENTHS[a * b] if a * b else value
    for b in (0, 4, 8, 12):
        v[b], v[b + 1], v[b + 2], v[b + 3] = four_points(v[b], v[b + 1], v[b + 2], v[b + 3])


def in_registers(ctx: hy.KernelContext, x: Any, twiddles: Any, out: Any) -> None:
    """A group takes a row, in three passes of radix 16. Between them, the row changes hands in shared memory.

    The arrays are viewed as floats, so that a pair is one access of 8 bytes.
    """
    held, v = ctx.shared(POINTS + POINTS // 16, np.complex64), ctx.local(16, np.complex64)
    row, j = ctx.group_idx, ctx.local_idx

    def padded(index: int) -> int:
        """A stride of 16 would put all of a warp in one bank."""
        return index + index // 16

    for r in range(16):
        v[r] = number(*ctx.load_vector(x, (row, 2 * (j + r * THREADS)), 2))
    sixteen_points(v)
    for stage, done in enumerate((1, 16)):
        if stage:
            ctx.barrier()
        for r in range(16):
            held[padded(j // done * done * 16 + j % done + r * done)] = v[r % 4 * 4 + r // 4]
        ctx.barrier()
        v[0] = held[padded(j)]
        for r in range(1, 16):
            twiddle = number(*ctx.load_vector(twiddles, (stage, r, 2 * (j % (16 * done))), 2))
            v[r] = held[padded(j + r * THREADS)] * twiddle
        sixteen_points(v)
    for r in range(16):
        value = v[r % 4 * 4 + r // 4]
        ctx.store_vector(out, (row, 2 * (j + r * THREADS)), (value.real, value.imag))


def _transform(xp: Any, x: Any) -> Any:
    return xp.fft.fft(x)


def case(rows: int) -> Case:
    x, out, sample = hy.asarray(random((rows, POINTS), "c8")), hy.empty((rows, POINTS), "c8"), spread(rows, 16)
    angles = -2 * np.pi * np.outer(np.arange(16), np.arange(THREADS))
    twiddles = hy.asarray(np.exp(1j * np.stack([angles / 256, angles / POINTS])), "c8")
    floats = [array.view(np.float32) for array in (x, twiddles, out)]
    return Case(
        f"{rows:,} rows of {POINTS:,}, complex64",
        {
            LOOPS: _in_loops(x, out),
            CONTEXT: hy.TaskGraph("context").task("fft", in_registers, *floats, grid=hy.Grid(rows, THREADS)),
            LIBRARY: library_task(cufft.fft, x, out),
        },
        out,
        expect=lambda: np.fft.fft(double(x[sample])),
        renew=lambda: refill(x[sample]),
        tolerance=2e-6,
        peers=peers.from_pytorch(peers.whole(_transform), x, compiled=COMPILES)
        + peers.from_cupy(peers.plain(_transform), x),
        sample=sample,
        on_host=in_numpy(np.fft.fft, x),
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, max(round(4096 * scale), 1))]
