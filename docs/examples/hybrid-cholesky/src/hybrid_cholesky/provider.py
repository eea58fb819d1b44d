"""The steps of each operation, and what it means in SciPy.

cuSOLVER works in place, on matrices that are stored by columns. Kernels copy into and out of such temporaries, and so
any layout and any overlap is safe.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from hybrid.provider import Access, Argument, Context, Kernel, Library, Operation, Provider, Session, View, load_library
from hybrid_cholesky.calls import CholeskyContext


def copy(source: Any, target: Any) -> None:
    for index in hy.parallel(*target.shape):
        target[index] = source[index]


def copy_lower(a: Any, work: Any) -> None:
    """As in LAPACK, the other triangle and the diagonal's imaginary parts count for nothing."""
    for index in hy.parallel(*a.shape):
        row, column = index[-2:]
        work[index] = a[index] if row > column else a[index].real if row == column else 0


def judge(work: Any, status: Any, info: Any) -> None:
    """The library reports an infinite pivot late, or never. Two leading axes make `at` a tuple at any rank."""
    for at in hy.parallel(*status.shape):
        first = work.shape[-1]
        for k in hy.parallel(work.shape[-1]):
            if not np.isfinite(work[(*at, k, k)]):
                first = min(first, k)
        if first < (status[at] or work.shape[-1]):
            status[at] = first + 1
        if info is not None:
            info[at] = status[at]


def finish(work: Any, status: Any, out: Any) -> None:
    for index in hy.parallel(*out.shape):
        out[index] = np.nan if status[index[:-2]] else work[index] if index[-2] >= index[-1] else 0


class Cholesky(Provider):
    id = "example/cholesky"

    def libraries(self) -> Iterable[Library]:
        try:
            return [load_library("cusolver")]
        except hy.ProviderError as error:
            raise hy.ProviderError(
                f"{error}. cuSOLVER itself comes with hybrid-cholesky's cu13 or cu12 extra"
            ) from error

    def open(self, session: Session) -> Context:
        return CholeskyContext(session)

    def expand(self, operation: Operation) -> Iterator[Operation | Kernel]:
        out = operation["out"]
        work = _by_columns(out)
        if operation.function == "factor":
            status = hy.temp(out.shape[:-2], np.int32)
            info = operation["info"][None, None] if "info" in operation else None
            yield Kernel("staging copy of a", copy_lower, (operation["a"], work))
            arguments = {"a": Argument(work, Access.READ_WRITE), "status": Argument(status, Access.WRITE)}
            yield Operation(self.id, "potrf", arguments)
            yield Kernel("find the matrices that failed", judge, (work[None, None], status[None, None], info))
            yield Kernel("staging copy into out", finish, (work, status, out))
        else:
            c = operation["c"]
            staged = _by_columns(c)
            if c.strides != staged.strides or c.alignment < 16:
                yield Kernel("staging copy of c", copy, (c, staged))
                c = staged
            yield Kernel("staging copy of b", copy, (operation["b"], work))
            arguments = {"c": Argument(c), "b": Argument(work, Access.READ_WRITE)}
            yield replace(operation, function="potrs", arguments=arguments)
            yield Kernel("staging copy into out", copy, (work, out))

    def deterministic(self, operation: Operation) -> Operation:
        """cuSOLVER's default mode is the deterministic one, and nothing here is chosen by timing."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        """The CPU device runs `potrf` and `potrs`. The conformance kit checks `expand` against the other two."""
        from scipy import linalg

        matrices = arrays["a" if "a" in arrays else "c"]
        (potrf,) = linalg.get_lapack_funcs(["potrf"], [matrices])
        for at in np.ndindex(matrices.shape[:-2]):
            match operation.function:
                case "potrf":
                    matrices[at], arrays["status"][at] = potrf(matrices[at], lower=True)
                case "factor":
                    lower, status = potrf(matrices[at], lower=True)
                    pivots = lower.diagonal()[: status or None]
                    status = min(np.flatnonzero(~np.isfinite(pivots)) + 1, default=status)
                    arrays["out"][at] = np.nan if status else lower
                    if "info" in arrays:
                        arrays["info"][at] = status
                case "potrs" | "solve":
                    factored = matrices[at], not operation.options["upper"]
                    arrays.get("out", arrays["b"])[at] = linalg.cho_solve(factored, arrays["b"][at], check_finite=False)


def _by_columns(like: View) -> View:
    *stack, rows, columns = like.shape
    return hy.temp((*stack, columns, rows), like.dtype).transpose(*range(len(stack)), -1, -2)
