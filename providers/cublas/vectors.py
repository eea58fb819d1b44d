"""The operations on vectors as loop-style kernels, which can fuse with their neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Kernel, Operation
from hybrid.providers.bindings import F32, computed_in
from hybrid.providers.indexing import factor, indices, is_safe, scalar


def dot(x: Any, y: Any, out: Any, conjugate: bool, number: Any) -> None:
    total = number(0)
    for i in hy.parallel(len(x)):
        total += (number(x[i]).conjugate() if conjugate else number(x[i])) * number(y[i])
    out[(0,) * out.ndim] = total


def nrm2(x: Any, out: Any) -> None:
    """No square of a float32 overflows a float64, or underflows it."""
    total = np.float64(0)
    for index in indices(x.shape):
        value = np.float64(x[index if x.ndim else ()])
        total += value * value
    out[(0,) * out.ndim] = np.sqrt(total)


def axpy(alpha: Any, x: Any, y: Any, number: Any) -> None:
    for item in indices(x.shape):
        index = item if x.ndim else ()
        y[index] = scalar(alpha, number) * number(x[index]) + number(y[index])


def scal(alpha: Any, x: Any, number: Any) -> None:
    for item in indices(x.shape):
        index = item if x.ndim else ()
        x[index] = scalar(alpha, number) * number(x[index])


def alternatives(operation: Operation) -> dict[str, list[Operation | Kernel]]:
    x, options = operation["x"], operation.options
    dtype, alpha = computed_in(x.dtype), operation["alpha"] if "alpha" in operation else options.get("alpha")
    purpose = f"{operation.function} in a kernel"
    match operation.function:
        case "dot" if is_safe(operation["out"], x, operation["y"]):
            kernel = Kernel(purpose, dot, (x, operation["y"], operation["out"], options["conjugate"], dtype.type))
        case "nrm2" if dtype == F32 and is_safe(operation["out"], x):
            kernel = Kernel(purpose, nrm2, (x, operation["out"]))
        case "axpy" if is_safe(operation["y"], alpha, elementwise=x):
            kernel = Kernel(purpose, axpy, (factor(alpha), x, operation["y"], dtype.type))
        case "scal" if is_safe(x, alpha):
            kernel = Kernel(purpose, scal, (factor(alpha), x, dtype.type))
        case _:
            return {}
    return {"a kernel": [kernel]}
