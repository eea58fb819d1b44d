"""cuTENSOR's provider, and its operation in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.provider import Context, Kernel, Library, Operation, Provider, Session
from hybrid.providers import bindings
from hybrid.providers.bindings import F64, computed_in
from hybrid.providers.cutensor.plans import CutensorContext
from hybrid.providers.cutensor.steps import on_device, split


class Cutensor(Provider):
    id = "nvidia/cutensor"

    def libraries(self) -> Iterable[Library]:
        return [bindings.load("cutensor")[0]]

    def open(self, session: Session) -> Context:
        return CutensorContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        return list(split(operation))

    def deterministic(self, operation: Operation) -> Operation:
        """A deterministic session takes the first kernel that the library can plan."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        *inputs, (name, output) = operation.options["terms"].items()
        out, dtype = arrays[name], computed_in(arrays[name].dtype)
        # NumPy takes at most 52 labels, so they are numbered afresh.
        number = {label: k for k, label in enumerate(dict.fromkeys("".join(labels for _, labels in inputs)))}
        args: list[Any] = []
        for key, labels in inputs:
            args += arrays[key].astype(dtype, copy=False), [number[label] for label in labels]
        args.append([number[label] for label in output])
        # Alone, an operand is summed one element after another, which float32 cannot sustain.
        result = np.einsum(*args, optimize=True) if inputs[1:] else np.einsum(*args, dtype=np.result_type(dtype, F64))
        factors = (dtype.type(arrays[key].item()) for key in on_device(operation) if key != "beta")
        alpha = math.prod(factors, start=dtype.type(operation.options["scale"]))
        beta = dtype.type(arrays["beta"].item() if "beta" in arrays else operation.options["beta"])
        result = result if alpha == 1 else alpha * result
        out[...] = result + beta * out.astype(dtype) if beta != 0 else result
