"""cuSPARSE's staging, and its operations in SciPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from hybrid.provider import Argument, Context, Kernel, Library, Operation, Provider, Session, View, as_view
from hybrid.providers import bindings
from hybrid.providers.cusparse import kernels
from hybrid.providers.cusparse.calls import CusparseContext
from hybrid.providers.cusparse.structure import ARRAYS, Structure
from hybrid.providers.indexing import factor, is_safe
from hybrid.providers.matrices import Matrix
from hybrid.providers.staging import Stage, reshaped

ALIGNMENT = 16
"""Some of the library's kernels use 16-byte accesses whatever the address. They read a vector an element at a time."""
_SHORT_ROW, _LARGEST_TEAM = 12, 256


def gather(data: Any, order: Any, groups: Any, values: Any) -> None:
    for k in hy.parallel(len(values)):
        if groups is None:
            values[k] = data[order[k]]
        else:
            total = values.dtype.type(0)
            for j in range(groups[k], groups[k + 1]):
                total += values.dtype.type(data[order[j]])
            values[k] = total


def scale(beta: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = 0 if beta[0] == 0 else beta[0] * out[i, j]


class Cusparse(Provider):
    id = "nvidia/cusparse"

    def libraries(self) -> Iterable[Library]:
        return [bindings.load("cusparse")[0]]

    def open(self, session: Session) -> Context:
        return CusparseContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        stage = Stage(operation)
        views, dtype = stage.views, operation["out"].dtype
        stage.scalars(("alpha", "beta"), "out", dtype)
        if _is_zero(operation):
            beta = views["beta"] if "beta" in views else (stage.options["beta"],)
            out = views["out"] if views["out"].ndim == 2 else views["out"][None]
            return [*stage.before, Kernel("scale out, as the product is zero", scale, (beta, out))]
        _stage_values(stage)
        dense = "x" if "x" in views else "b"
        if views["out"].shape[1:] == (1,):  # the library's product with a vector is the faster one
            views[dense], views["out"] = views[dense][:, 0], views["out"][:, 0]
        if views[dense].dtype != dtype:
            stage.copy(dense, "type", dtype=dtype)
        if stage.clashes("out", dense, "data"):
            stage.copy("out", "it overlaps an input")
        if views["out"].ndim == 2 and operation.options.get("deterministic"):
            product = Kernel(
                "product in a kernel (cuSPARSE's does not repeat)", kernels.elements, _kernel_arguments(stage)
            )
            return [*stage.before, product, *stage.after]
        if views["out"].ndim == 1:
            stage.dense(dense)
            stage.dense("out", alignment=ALIGNMENT)
        else:
            for name in (dense, "out"):
                if not _is_usable_matrix(views[name]):
                    stage.dense(name, alignment=ALIGNMENT)
        return stage.steps()

    def alternatives(self, operation: Operation) -> Mapping[str, Sequence[Operation | Kernel]]:
        if operation.function != "spmv" or operation.options["by_columns"] or _is_zero(operation):
            return {}
        inputs = (argument.array for name, argument in operation.arguments.items() if name != "out")
        if not is_safe(operation["out"], *inputs):
            return {}
        stage = Stage(operation)
        _stage_values(stage)
        structure, args = _structure(operation).by_rows, _kernel_arguments(stage)
        longest, mean = structure.longest, len(structure.indices) / structure.shape[0]
        ways: dict[str, tuple[Any, tuple[Any, ...]]] = {}
        if longest <= _SHORT_ROW:
            ways[f"a kernel, a thread a row of up to {longest}"] = kernels.short_rows, (*args, tuple(range(longest)))
        for team in _teams(longest, mean, len(structure.indices)):
            ways[f"a kernel, {team} threads a row of up to {longest}"] = kernels.rows, (*args, team)
        return {name: [*stage.before, Kernel(f"product in {name}", *call)] for name, call in ways.items()}

    def deterministic(self, operation: Operation) -> Operation:
        """The library's product by columns is atomic, so the matrix is described by rows."""
        arguments = dict(operation.arguments)
        if operation.options["by_columns"]:
            arguments = {name: argument for name, argument in arguments.items() if name not in ARRAYS}
            arguments |= {
                name: Argument(as_view(a), constant=True) for name, a in _structure(operation).by_rows.arrays.items()
            }
        options = {**operation.options, "by_columns": False, "deterministic": True}
        return replace(operation, arguments=arguments, options=options)

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        from scipy import sparse

        out, dense, indices = arrays["out"], arrays["x" if "x" in arrays else "b"], arrays["indices"]
        alpha, beta = (
            out.dtype.type(arrays[name].item() if name in arrays else operation.options[name])
            for name in ("alpha", "beta")
        )
        values = arrays["data"].ravel().astype(out.dtype, copy=False)
        values = values[arrays["order"]] if "order" in arrays else values[: len(indices)]
        if "groups" in arrays:
            values = np.add.reduceat(values, arrays["groups"][:-1])
        kind = sparse.csc_array if operation.options["by_columns"] else sparse.csr_array
        matrix = kind((values, indices, arrays["indptr"]), shape=(len(out), len(dense)))
        result = alpha * (matrix @ dense.astype(out.dtype, copy=False))
        out[...] = result + beta * out if beta != 0 else result


def _is_zero(operation: Operation) -> bool:
    return not operation["indices"].size or operation.options.get("alpha") == 0


def _structure(operation: Operation) -> Structure:
    structure: Structure = operation.options["pattern"].structure
    return structure.transposed if operation.options["transpose"] else structure


def _teams(longest: int, mean: float, entries: int) -> list[int]:
    """Sizes that give a thread one or two entries of an ordinary row, or four times as many."""
    if longest <= _SHORT_ROW:
        return []
    wide = 1 << (int(mean).bit_length() - 1) if mean >= 2 else 2
    sizes = dict.fromkeys(min(max(size, 2), _LARGEST_TEAM) for size in (wide, wide // 4))
    # A team's steps follow one another, and each takes as long as memory needs for some 2**16 entries. The library
    # shares out a long row, so it wins where that would outlast the rest.
    return [size for size in sizes if longest / size <= 16 + (entries >> 16)]


def _kernel_arguments(stage: Stage) -> tuple[Any, ...]:
    views = stage.views
    alpha, beta = (views.get(name, stage.options.get(name)) for name in ("alpha", "beta"))
    scaled = isinstance(alpha, View) or alpha != 1
    matrix, dense = (views["indptr"], views["indices"], views["data"]), views["x" if "x" in views else "b"]
    return matrix, dense, views["out"], factor(alpha) if scaled else None, factor(beta)


def _is_usable_matrix(view: View) -> bool:
    """CSR_ALG3 widens its accesses to suit a row's length, and faults if the gap between rows misaligns them."""
    layout = Matrix.of(view)
    if layout is None or view.alignment < ALIGNMENT:
        return False
    return layout.leading == view.shape[not layout.by_columns] or layout.leading * view.dtype.itemsize % ALIGNMENT == 0


def _stage_values(stage: Stage) -> None:
    """Leave in `data` one value of the result's type for each entry, in the order of the indices."""
    views = stage.views
    dtype, count = views["out"].dtype, views["indices"].size
    if reshaped(views["data"], -1) is None:
        stage.copy("data", "layout")
    views["data"] = views["data"].reshape(-1)
    if "order" in views:
        values, groups = hy.temp(count, dtype), views.pop("groups", None)
        why = "order" if groups is None else "duplicates"
        args = views["data"], views.pop("order"), groups, values
        stage.before.append(Kernel(f"staging copy of data ({why})", gather, args))
        views["data"] = values
        return
    views["data"] = views["data"][:count]
    if views["data"].dtype != dtype:
        stage.copy("data", "type", dtype=dtype)
    stage.dense("data", alignment=ALIGNMENT)
