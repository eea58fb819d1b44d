"""cuBLAS's staging, and its operations in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.provider import Argument, Context, Epilogue, Kernel, Library, Operation, Provider, Session, View, same_view
from hybrid.providers import absorption, bindings, epilogues, tiles
from hybrid.providers.bindings import computed_in
from hybrid.providers.cublas import vectors
from hybrid.providers.cublas.calls import CublasContext
from hybrid.providers.matrices import Matrix, product, stage_product
from hybrid.providers.products import Product
from hybrid.providers.staging import Stage, reshaped


class Cublas(Provider):
    id = "nvidia/cublas"

    def libraries(self) -> Iterable[Library]:
        return [bindings.load("cublas")[0]]

    def open(self, session: Session) -> Context:
        return CublasContext(session)

    def expand(self, operation: Operation) -> Iterable[Operation | Kernel]:
        first = next(iter(operation.arguments.values())).array
        if operation.function == "gemv" and (first.dtype.itemsize < 4 or not first.size):
            operation = _as_gemm(operation)
        stage = Stage(operation)
        output = next(name for name in ("out", "y", "x") if name in operation)
        stage.scalars(("alpha", "beta"), output, computed_in(first.dtype))
        if operation.function == "gemm":
            stage_product(stage)
            return stage.steps()
        if "a" in operation and not Matrix.of(operation["a"]):
            stage.copy("a", "layout")
        inputs = [name for name in ("a", "x", "y") if name != output]
        if stage.clashes(output, *inputs) and not (output == "y" and same_view(operation["x"], operation["y"])):
            stage.copy(output, "it overlaps an input")
        _stage_vectors(stage, [name for name in ("x", "y") if name in operation])
        if "out" in operation:
            _stage_vectors(stage, ["out"])
        return stage.steps()

    def absorb(self, operation: Operation, epilogue: Epilogue) -> Iterable[Operation | str]:
        return absorption.absorb(self, operation, epilogue) if "a" in operation else ()

    def alternatives(self, operation: Operation) -> Mapping[str, Sequence[Operation | Kernel]]:
        if "a" not in operation:
            return vectors.alternatives(operation)
        ways = tiles.alternatives(operation)
        if operation.function == "gemm":  # cuBLAS trusts its heuristic, where cuBLASLt's algorithms are timed
            matmul = epilogues.attempt(lambda: absorption.as_matmul(Product.of(operation)))
            ways |= {} if isinstance(matmul, str) else {"cuBLASLt": [matmul]}
        return ways

    def deterministic(self, operation: Operation) -> Operation:
        """The library repeats on one kind of card, given its own workspace and no atomics, which are off by default."""
        return operation

    def reference(self, operation: Operation, arrays: Mapping[str, NDArray[Any]]) -> None:
        dtype = computed_in(next(iter(arrays.values())).dtype)

        def factor(name: str) -> Any:
            return dtype.type(arrays[name].item() if name in arrays else operation.options[name])

        def wide(name: str) -> NDArray[Any]:
            return arrays[name].astype(dtype, copy=False)

        match operation.function:
            case "gemm" | "gemv":
                result = factor("alpha") * product(arrays["a"], arrays["b" if "b" in arrays else "x"])
                arrays["out"][...] = result + factor("beta") * wide("out") if factor("beta") != 0 else result
            case "dot":
                arrays["out"][...] = np.sum(
                    (wide("x").conj() if operation.options["conjugate"] else wide("x")) * wide("y")
                )
            case "nrm2":
                sizes = np.abs(wide("x")).astype(np.float64)
                largest = sizes.max(initial=0)  # scaled, as the squares may overflow where the norm does not
                arrays["out"][...] = (
                    largest * np.sqrt(np.sum((sizes / largest) ** 2)) if 0 < largest < np.inf else largest
                )
            case "axpy":
                arrays["y"][...] = factor("alpha") * wide("x") + wide("y")
            case "scal":
                arrays["x"][...] = factor("alpha") * wide("x")


def _as_gemm(operation: Operation) -> Operation:
    """The library's gemv has no narrow types."""
    arguments = dict(operation.arguments)
    arguments["b"] = Argument(arguments.pop("x").array[:, None])
    arguments["out"] = replace(arguments["out"], array=operation["out"][:, None])
    return replace(operation, function="gemm", arguments=arguments, options={**operation.options, "tf32": False})


def _as_vector(view: View) -> View | None:
    flat = reshaped(view, view.size)
    return (
        flat
        if flat is not None and flat.size and flat.strides[0] > 0 and flat.alignment >= flat.dtype.itemsize
        else None
    )


def _stage_vectors(stage: Stage, names: list[str]) -> None:
    """Flatten arrays of one shape in one order, each to a single positive stride."""
    views = stage.views
    if all(_as_vector(views[name].T) is not None for name in names):
        views.update({name: views[name].T for name in names})
    for name in names:
        if not views[name].size:  # an empty sum is zero, which one zero term gives too
            views[name] = views[name].reshape(0)
            stage.copy(name, "size", padded=(1,))
        elif _as_vector(views[name]) is None:
            stage.copy(name, "layout")
        views[name] = views[name].reshape(-1)
