"""Sparse products as library tasks, on a regular matrix and an irregular one."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, race, random, refill, require_close, rng
from hybrid.providers import cusparse


def poisson(side: int) -> Any:
    """The 5-point Laplacian of a square grid."""
    n = side * side
    beside = np.where(np.arange(1, n) % side, -1.0, 0.0)
    return sparse.diags_array([-1.0, beside, 4.0, beside, -1.0], offsets=[-side, -1, 0, 1, side], shape=(n, n)).tocsr()


def power_law(n: int, dtype: Any) -> Any:
    """Like a web graph: most rows are short, a few are very long, and the columns are anywhere."""
    lengths = np.minimum(rng.pareto(1.5, n) * 6, n // 4).astype(np.int32)
    indptr = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    indices = rng.integers(0, n, indptr[-1], np.int32)
    matrix = sparse.csr_array((random(len(indices), dtype), indices, indptr), shape=(n, n))
    matrix.sum_duplicates()
    return matrix


def csr_arrays(a: Any) -> tuple[Any, Any, Any]:
    """With the 32-bit indices that are fastest for a peer."""
    return a.data, a.indices.astype(np.int32, copy=False), a.indptr.astype(np.int32, copy=False)


def in_pytorch(
    a: Any, torch: Any, compiler: Any, data: Any, indices: Any, indptr: Any, dense: Any, out: Any
) -> Callable[[], Any]:
    matrix = torch.sparse_csr_tensor(indptr, indices, data, a.shape, check_invariants=False)
    return functools.partial(torch.addmv if dense.ndim == 1 else torch.addmm, out, matrix, dense, beta=0, out=out)


def in_cupy(a: Any, cupy: Any, data: Any, indices: Any, indptr: Any, dense: Any, out: Any) -> Callable[[], Any]:
    calls, turned = importlib.import_module("cupyx.cusparse"), a.format == "csc"
    kind = importlib.import_module("cupyx.scipy.sparse").csr_matrix
    matrix = kind((data, indices, indptr), a.shape[::-1] if turned else a.shape)
    if dense.ndim == 1:  # given a CSC matrix, it would check the indices again in every call
        return functools.partial(calls.spmv, matrix, dense, out, transa=turned)
    return functools.partial(calls.spmm, matrix, cupy.asfortranarray(dense), cupy.asfortranarray(out))


def _peers(a: Any, dense: hy.Array, out: hy.Array) -> dict[str, Call]:
    """Each gets an output to write into, and builds its matrix once."""
    arrays = *csr_arrays(a), dense, out
    ways = peers.from_cupy(functools.partial(in_cupy, a), *arrays)
    if a.format == "csr":  # PyTorch converts a CSC matrix to CSR in every call, which cannot be captured
        ways += peers.from_pytorch(functools.partial(in_pytorch, a), *arrays, compiled=False)
    return peers.calls(ways)


def _case(name: str, a: Any, *width: int) -> Result:
    dense, out = hy.asarray(random((a.shape[1], *width), a.dtype)), hy.zeros((a.shape[0], *width), a.dtype)
    graph = hy.TaskGraph("spmv").transfer_to_device(a, mode=hy.FIRST_EXECUTION)
    graph.library_task("product", cusparse.spmm if width else cusparse.spmv, a, dense, out)
    with hy.ExecutionPlan(graph.pin("product")) as plan:

        def check() -> None:
            expected = a @ refill(dense)
            plan.execute()
            require_close(out, expected, 50 * float(np.finfo(a.dtype).eps))

        case = f"{name}, {a.shape[0]:,} rows, {a.nnz:,} entries, {a.dtype}"
        return race(case, plan.execute, check, _peers(a, dense, out), 0.97)


def measure(scale: float) -> Iterator[Result]:
    yield _case("Poisson", poisson(max(round(2048 * scale**0.5), 2)))
    irregular = power_law(max(round(2**20 * scale), 64), np.float32)
    yield _case("power law", irregular)
    yield _case("power law, transposed", irregular.T)
    yield _case("power law times 64 columns", power_law(max(round(2**17 * scale), 64), np.float32), 64)
