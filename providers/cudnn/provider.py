"""The provider: which code stages, plans and stands in for each operation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hybrid.provider import Context, Epilogue, Kernel, Library, Operation, Provider, Session, load_library
from hybrid.providers import epilogues
from hybrid.providers.bindings import F32
from hybrid.providers.cudnn import absorption, attention, decoding, substitutes
from hybrid.providers.cudnn.expansion import EXPANSIONS
from hybrid.providers.cudnn.fixed import SYMBOLS
from hybrid.providers.cudnn.graphs import load_frontend
from hybrid.providers.cudnn.plans import CudnnContext
from hybrid.providers.cudnn.reference import FUNCTIONS
from hybrid.providers.staging import Stage

_NOT_INPUTS = "out", "q_lengths", "k_offsets", "v_offsets"
_ENGINE_OPTIONS = "tf32", "transforms"


class Cudnn(Provider):
    id = "nvidia/cudnn"
    symbols: ClassVar[tuple[str, ...]] = SYMBOLS

    def libraries(self) -> Iterable[Library]:
        load_frontend()
        return [load_library("cudnn")]

    def open(self, session: Session) -> Context:
        return CudnnContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        return EXPANSIONS[operation.function](Stage(operation))

    def absorb(self, operation: Operation, epilogue: Epilogue) -> Iterable[Operation | str]:
        if operation.function != "conv2d":
            return ()
        return [epilogues.attempt(lambda: absorption.convolution(operation, epilogue))]

    def alternatives(self, operation: Operation) -> Mapping[str, Sequence[Operation | Kernel]]:
        return (attention if operation.function == "sdpa" else substitutes).alternatives(operation)

    def worth_timing(self, operation: Operation) -> bool:
        return operation.function != "sdpa" or not decoding.is_small(operation["q"], operation["k"], operation["v"])

    def deterministic(self, operation: Operation) -> Operation:
        """Engines that do not repeat are never used, and a deterministic session takes the first of the rest."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        inputs = {
            name: array if array.dtype.kind in "iu" else array.astype(F32, copy=False)
            for name, array in arrays.items()
            if name not in _NOT_INPUTS
        }
        options = {name: value for name, value in operation.options.items() if name not in _ENGINE_OPTIONS}
        options |= {name: float(inputs.pop(name).item()) for name in ("scale", "eps") if name in inputs}
        with np.errstate(all="ignore"):
            arrays["out"][...] = FUNCTIONS[operation.function](**inputs, **options)
