"""CUTLASS's staging, and its operation in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from hybrid.provider import (
    Context,
    Epilogue,
    Kernel,
    Library,
    Operation,
    Provider,
    ScalarFunction,
    Session,
    load_library,
)
from hybrid.providers import absorption
from hybrid.providers.bindings import F32, F64
from hybrid.providers.cutlass.compiler import headers
from hybrid.providers.cutlass.launch import CutlassContext
from hybrid.providers.matrices import layouts, product, stage_product
from hybrid.providers.staging import Stage, matrix_order


class Cutlass(Provider):
    id = "nvidia/cutlass"
    slow_to_prepare = True

    def libraries(self) -> Iterable[Library]:
        return [*headers(), load_library("nvrtc")]

    def open(self, session: Session) -> Context:
        return CutlassContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        stage = Stage(operation)
        stage.options["epilogue"] = _compiled(operation.options["epilogue"])
        stage.scalars(("alpha", "beta"), "out", F32)
        if (bias := stage.views.get("bias")) is not None:
            if bias.dtype == F64 or bias.strides != (bias.dtype.itemsize,) or stage.clashes("bias", "out"):
                stage.copy("bias", "type, layout or overlap", dtype=F32)
        stage_product(stage)
        if operation["a"].dtype.itemsize == 2:
            _align(stage, "a")
            _align(stage, "b")
        return stage.steps()

    def absorb(self, operation: Operation, epilogue: Epilogue) -> Iterable[Operation | str]:
        return absorption.absorb(self, operation, epilogue)

    def deterministic(self, operation: Operation) -> Operation:
        """The tile follows from the shape and the card, and no sum is split."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        alpha, beta = (F32.type(arrays[n].item() if n in arrays else operation.options[n]) for n in ("alpha", "beta"))
        result = alpha * product(arrays["a"], arrays["b"])
        if beta != 0:
            result = result + beta * arrays["out"].astype(F32)
        if "bias" in arrays:
            result = result + arrays["bias"].astype(F32)
        epilogue = _compiled(operation.options["epilogue"])
        arrays["out"][...] = result if epilogue is None else epilogue(result)


def _compiled(function: Any) -> ScalarFunction | None:
    return function if function is None or isinstance(function, ScalarFunction) else ScalarFunction(function)


def _align(stage: Stage, name: str) -> None:
    """The tensor cores' kernels load eight elements at once, along whichever axis is contiguous, and sum eight."""
    view, matrix = stage.views[name], layouts(stage.views)[name]
    contiguous, summed = -2 if matrix.by_columns else -1, -1 if name == "a" else -2
    extents = view.shape[contiguous], view.shape[summed]
    if not math.gcd(view.alignment // 2, matrix.leading, matrix.batch_stride, *extents) % 8:
        return
    stage.views[name] = view = view if matrix.batch_stride else view[(0,) * (view.ndim - 2)]
    shape = list(view.shape)
    shape[summed] += -shape[summed] % 8
    padded = list(shape)
    padded[contiguous] += -padded[contiguous] % 8
    stage.copy(name, "alignment", padded=padded, order=matrix_order(view.ndim, matrix.by_columns))
    stage.views[name] = stage.views[name][tuple(map(slice, shape))]
