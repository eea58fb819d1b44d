"""cuFFT's staging, and its operations in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.provider import Context, Kernel, Library, Operation, Provider, Session
from hybrid.providers import bindings
from hybrid.providers.cufft.plans import CufftContext
from hybrid.providers.cufft.routes import Transform


class Cufft(Provider):
    id = "nvidia/cufft"

    def libraries(self) -> Iterable[Library]:
        return [bindings.load("cufft")[0]]

    def open(self, session: Session) -> Context:
        return CufftContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        return Transform(operation).steps()

    def deterministic(self, operation: Operation) -> Operation:
        """A plan follows from the layout and the card, with no timing."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        x, options, function = arrays["x"], operation.options, getattr(np.fft, f"{operation.function}n")
        # NumPy's irfft reads uninitialised memory when it has no bins.
        arrays["out"][...] = function(x, options["lengths"], options["axes"], options["norm"]) if x.size else 0
