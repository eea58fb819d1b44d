"""100 iterations of conjugate gradients on a Poisson matrix, as a textbook has them, in a loop on the device."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import linalg

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of
from benchmarks.harness import random, rng
from benchmarks.workloads.spmv import csr_arrays, poisson
from hybrid.providers import cusparse

ITERATIONS = 100


def start(b: Any, x: Any, r: Any, p: Any) -> None:
    for i in hy.parallel(len(b)):
        x[i], r[i], p[i] = 0, b[i], b[i]


def dot(u: Any, v: Any, out: Any) -> None:
    total = 0.0
    for i in hy.parallel(len(u)):
        total += u[i] * v[i]
    out[0] = total


def unsolved(rho: Any, going: Any) -> None:
    going[0] = rho[0] > 0


def step_length(rho: Any, curvature: Any, alpha: Any) -> None:
    alpha[0] = rho[0] / curvature[0]


def update_x(alpha: Any, p: Any, x: Any) -> None:
    for i in hy.parallel(len(x)):
        x[i] += alpha[0] * p[i]


def update_r(alpha: Any, q: Any, r: Any) -> None:
    for i in hy.parallel(len(r)):
        r[i] -= alpha[0] * q[i]


def advance(next_rho: Any, rho: Any, beta: Any, going: Any) -> None:
    beta[0] = next_rho[0] / rho[0]
    rho[0] = next_rho[0]
    going[0] = next_rho[0] > 0


def update_p(beta: Any, r: Any, p: Any) -> None:
    for i in hy.parallel(len(p)):
        p[i] = r[i] + beta[0] * p[i]


def _graph(a: Any, b: hy.Array, x: hy.Array) -> hy.TaskGraph:
    r, p, q = (hy.temp(b.shape, b.dtype) for _ in range(3))
    rho, next_rho, curvature, alpha, beta = (hy.temp(1, b.dtype) for _ in range(5))
    going = hy.temp(1, np.int32)
    iteration = (
        hy.TaskGraph("iteration")
        .library_task("product", cusparse.spmv, a, p, q)
        .task("curvature", dot, p, q, curvature)
        .task("step length", step_length, rho, curvature, alpha)
        .task("update x", update_x, alpha, p, x)
        .task("update r", update_r, alpha, q, r)
        .task("residual", dot, r, r, next_rho)
        .task("advance", advance, next_rho, rho, beta, going)
        .task("update p", update_p, beta, r, p)
    )
    return (
        hy.TaskGraph("cg")
        .transfer_to_device(a, mode=hy.FIRST_EXECUTION)
        .task("start", start, b, x, r, p)
        .task("first residual", dot, r, r, rho)
        .task("unsolved", unsolved, rho, going)
        .loop_while("iterate", going, iteration, max_iterations=ITERATIONS)
    )


def _step(torch: Any, x: Any, r: Any, p: Any, q: Any, rho: Any) -> Any:
    """All of an iteration but its sparse product, which torch.compile does not take. Each update is one kernel."""
    alpha = rho / torch.dot(p, q)
    x.addcmul_(p, alpha)
    r.addcmul_(q, alpha, value=-1)
    next_rho = torch.dot(r, r)
    torch.addcmul(r, p, next_rho / rho, out=p)
    return next_rho


def _in_pytorch(torch: Any, compiler: Any, data: Any, indices: Any, indptr: Any, b: Any) -> Callable[[], Any]:
    """The iterations are unrolled, and the scalars stay on the device."""
    matrix = torch.sparse_csr_tensor(indptr, indices, data, (len(b), len(b)), check_invariants=False)
    step = compiler(_step)

    def solve() -> Any:
        x, r, p, q, rho = torch.zeros_like(b), b.clone(), b.clone(), torch.zeros_like(b), torch.dot(b, b)
        for _ in range(ITERATIONS):
            torch.addmv(q, matrix, p, beta=0, out=q)
            rho = step(torch, x, r, p, q, rho)
        return x

    return solve


def _in_cupy(cupy: Any, data: Any, indices: Any, indptr: Any, b: Any) -> Callable[[], Any]:
    matrix = importlib.import_module("cupyx.scipy.sparse").csr_matrix((data, indices, indptr), (len(b), len(b)))

    def solve() -> Any:
        x, r, p, rho = cupy.zeros_like(b), b.copy(), b.copy(), b @ b
        for _ in range(ITERATIONS):
            q = matrix @ p
            alpha = rho / (p @ q)
            x += alpha * p
            r -= alpha * q
            rho, last = r @ r, rho
            p = r + rho / last * p
        return x

    return solve


def _case(side: int, target: float) -> Case:
    """The solution turns and scales with the right-hand side, so one solve in SciPy serves for new ones."""
    a, given = poisson(side), random((side, side), np.float64)
    b, x, quarters, factor = hy.asarray(given.ravel()), hy.zeros(side * side), 0, 1.0

    @functools.cache
    def solution() -> Any:
        return linalg.cg(a, given.ravel(), rtol=0, maxiter=ITERATIONS)[0].reshape(side, side)

    def renew() -> None:
        nonlocal quarters, factor
        quarters, factor = quarters + 1, rng.uniform(1, 2)
        b.copy_from(factor * np.rot90(given, quarters).ravel())

    return Case(
        f"{side:,} x {side:,} grid, {ITERATIONS} iterations",
        {"Hybrid": _graph(a, b, x)},
        x,
        expect=lambda: factor * np.rot90(solution(), quarters).ravel(),
        renew=renew,
        tolerance=1e-8,
        peers=peers.from_pytorch(_in_pytorch, *csr_arrays(a), b) + peers.from_cupy(_in_cupy, *csr_arrays(a), b),
        target=target,
    )


def cases(scale: float) -> list[Maker]:
    """A grid of under 64 x 64 would converge, and leave only rounding error to iterate on."""
    sizes = (max(round(256 * scale**0.5), 64), 2.0), (max(round(2048 * scale**0.5), 72), 1.15)
    return [functools.partial(_case, *size) for size in sizes]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
