"""The matrix products of cuBLAS, cuBLASLt and CUTLASS in one form, so that one may stand in for another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hybrid.provider import Operation, View


@dataclass(frozen=True)
class Product:
    """`out = activation(alpha * prod(scales) * (a @ b) + beta * residual + bias)`.

    `alpha` and `beta` are numbers or one-element views. Where `beta` is zero, `residual` is not read.
    """

    a: View
    b: View
    out: View
    alpha: Any
    beta: Any
    residual: View | None
    bias: View | None
    scales: dict[str, View]
    activation: Any
    tf32: bool

    @staticmethod
    def of(operation: Operation) -> Product:
        """A product with a vector is one with a single row."""
        views, options = {name: argument.array for name, argument in operation.arguments.items()}, operation.options
        a, b, out = views["a"], views.get("b"), views["out"]
        if b is None:
            a, b, out = views["x"][None], a.T, out[None]
        alpha, beta = (views.get(name, options.get(name, 1)) for name in ("alpha", "beta"))
        reads_out = operation.function != "matmul" and (isinstance(beta, View) or beta != 0)
        residual = out if reads_out else views.get("residual")
        scales = {name: view for name, view in views.items() if name in ("scale_a", "scale_b")}
        activation, tf32 = options.get("activation", options.get("epilogue")), options.get("tf32", False)
        return Product(a, b, out, alpha, beta, residual, views.get("bias"), scales, activation, tf32)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, columns and terms."""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def has_device_factors(self) -> bool:
        return isinstance(self.alpha, View) or isinstance(self.beta, View)
