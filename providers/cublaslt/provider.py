"""cuBLASLt's staging, and its operation in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from hybrid.provider import Argument, Context, Epilogue, Kernel, Library, Operation, Provider, Session, same_view
from hybrid.providers import absorption, bindings, tiles
from hybrid.providers.bindings import F32
from hybrid.providers.cublaslt.plans import CublasLtContext
from hybrid.providers.matrices import product, stage_product
from hybrid.providers.staging import Stage


def add_bias(bias: Any, residual: Any, target: Any) -> None:
    for i, j in hy.parallel(*target.shape):
        target[i, j] = np.float32(bias[j]) + (0 if residual is None else residual[i, j])


class CublasLt(Provider):
    id = "nvidia/cublaslt"

    def libraries(self) -> Iterable[Library]:
        return [bindings.load("cublasLt")[0]]

    def open(self, session: Session) -> Context:
        return CublasLtContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        out = operation["out"]
        # With float8 operands the library holds a float32 product's bias in bfloat16. So it joins the residual.
        merge = "bias" in operation and out.dtype == F32 and operation["a"].dtype.itemsize == 1
        stage = Stage(
            replace(operation, arguments={"residual": Argument(out), **operation.arguments}) if merge else operation
        )
        views = stage.views
        if "residual" in operation:
            residual = operation["residual"]
            clash = stage.clashes("residual", "out") and not same_view(residual, out)
            if merge or clash or (residual.shape, residual.dtype) != (out.shape, out.dtype):
                stage.copy("residual", "shape, type or overlap", out.shape, dtype=out.dtype)
        if merge:
            rows = views["residual"].reshape(-1, out.shape[-1]) if "residual" in operation else None
            views["residual"], stage.options["beta"] = hy.temp(out.shape, F32), F32.type(1)
            args = views.pop("bias"), rows, views["residual"].reshape(-1, out.shape[-1])
            stage.before.append(Kernel("add bias to residual", add_bias, args))
        stage_product(stage)
        # The library assumes that these are aligned, and has no way to be told otherwise.
        stage.scalars(("scale_a", "scale_b"), "out", F32, alignment=16)
        if (bias := views.get("bias")) is not None:
            shape = views["out"].shape[-1:]
            fits = (bias.shape, bias.strides, bias.dtype) == (shape, (out.dtype.itemsize,), out.dtype)
            if not fits or bias.alignment < 16 or stage.clashes("bias", "out"):
                stage.copy("bias", "layout, type or alignment", padded=shape, dtype=out.dtype)
        return stage.steps()

    def absorb(self, operation: Operation, epilogue: Epilogue) -> Iterable[Operation | str]:
        return absorption.absorb(self, operation, epilogue)

    def alternatives(self, operation: Operation) -> Mapping[str, Sequence[Operation | Kernel]]:
        return tiles.alternatives(operation)

    def deterministic(self, operation: Operation) -> Operation:
        """Each algorithm repeats, and a deterministic session takes the heuristic's first."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        result = product(arrays["a"], arrays["b"])
        scales = (arrays[name].item() for name in ("scale_a", "scale_b") if name in arrays)
        result *= result.dtype.type(math.prod(scales, start=operation.options["alpha"]))
        for name, weight in {"residual": operation.options["beta"], "bias": 1}.items():
            if name in arrays:
                result = result + weight * arrays[name].astype(result.dtype, copy=False)
        if operation.options["activation"] == "relu":
            result = np.maximum(result, 0)
        elif operation.options["activation"] == "gelu_tanh":
            result *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (result + 0.044715 * result * result * result))
        arrays["out"][...] = result
