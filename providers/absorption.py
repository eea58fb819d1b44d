"""A matrix product and its epilogue as one call: to cuBLASLt where that matches, or else to CUTLASS.

Both are imported late, since their providers import this.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Epilogue, Operation, Provider, View, same_view
from hybrid.providers import epilogues
from hybrid.providers.bindings import F32, computed_in
from hybrid.providers.epilogues import Unfit
from hybrid.providers.products import Product

_CUTLASS_TILE, _FEWEST_TILES = 64, 32
_LONG_SUM = 2048
"""From here on, a pass over the result costs a few percent of a float32 product, or of one with few tiles."""


def absorb(provider: Provider, operation: Operation, epilogue: Epilogue) -> Iterator[Operation | str]:
    from hybrid.providers import cublaslt, cutlass

    product = Product.of(operation)
    if operation.function == "gemv":
        epilogue = replace(epilogue, out=epilogue.out[None], addends=tuple(each[None] for each in epilogue.addends))
    try:
        product = _scaled(product, epilogue.scale)
    except Unfit as reason:
        yield str(reason)
        return
    plain, size = list(provider.expand(operation)), product.out.size

    def into_cublaslt() -> Operation:
        fused = _with_cublaslt(product, epilogue)
        epilogues.require_no_new_pass("cuBLASLt", size, plain, cublaslt.CublasLt().expand(fused))
        return fused

    def into_cutlass() -> Operation:
        fused = _with_cutlass(product, epilogue)
        if provider.id != cutlass.Cutlass.id:
            _require_a_chance(product)
        epilogues.require_no_new_pass("CUTLASS", size, plain, cutlass.Cutlass().expand(fused))
        return fused

    yield (first := epilogues.attempt(into_cublaslt))
    if isinstance(first, str):
        yield epilogues.attempt(into_cutlass)


def as_matmul(product: Product) -> Operation:
    """The product as `cublaslt.matmul`, which has no keyword for `alpha` or `beta`."""
    from hybrid.providers import cublaslt

    if product.has_device_factors:
        raise Unfit("cuBLASLt cannot read alpha or beta on the device")
    if product.alpha == 0:
        raise Unfit("alpha is zero, where libraries differ on whether NaN reaches the result")
    keywords: dict[str, Any] = {"bias": product.bias, "residual": product.residual, **product.scales}
    try:
        matmul = cublaslt.matmul(
            product.a, product.b, product.out, activation=product.activation, tf32=product.tf32, **keywords
        )
    except hy.GraphError:
        raise Unfit(f"cuBLASLt has no product of {product.a.dtype} into {product.out.dtype}") from None
    number = computed_in(product.a.dtype).type
    beta = {} if product.residual is None else {"beta": number(product.beta)}
    return replace(matmul, options={**matmul.options, "alpha": number(product.alpha), **beta})


def _scaled(product: Product, scale: float) -> Product:
    dtype = computed_in(product.a.dtype)
    if dtype.kind != "f":
        raise Unfit(f"no library has an epilogue for {product.a.dtype} products")
    if product.activation is not None:
        raise Unfit("the product has an activation already")
    if scale == 1:
        return product
    if product.bias is not None:
        raise Unfit("the scale would have to apply to the product's bias too")
    if product.has_device_factors:
        raise Unfit("the scale cannot join an alpha or beta that is read on the device")
    factors = {"alpha": product.alpha} | ({} if product.residual is None else {"beta": product.beta})
    scaled: dict[str, Any] = {name: float(value) * scale for name, value in factors.items()}
    limits = np.finfo(dtype)
    # A library skips an operand whose factor is zero, and with it any NaN.
    if not all(float(limits.tiny) <= abs(value) <= float(limits.max) for value in scaled.values()):
        raise Unfit(f"with the scale, a factor would be zero or out of {dtype}'s range")
    return replace(product, **scaled)


def _with_cublaslt(product: Product, epilogue: Epilogue) -> Operation:
    out = epilogue.out
    activation = epilogues.activation_for("cuBLASLt", epilogue, ("relu", "gelu_tanh"))
    if activation == "gelu_tanh" and out.dtype.itemsize > 2:
        raise Unfit(f"cuBLASLt's GELU is good to three digits, which is too few for {out.dtype}")
    own = [view for view in (product.bias, product.residual) if view is not None and out.dtype != product.out.dtype]
    epilogues.require_exact("cuBLASLt", (*own, *epilogue.addends), out.dtype)
    fused = as_matmul(replace(_with_addends("cuBLASLt", product, epilogue), activation=activation))
    return replace(fused, options={**fused.options, "must_keep_nan": True})


def _with_cutlass(product: Product, epilogue: Epilogue) -> Operation:
    from hybrid.providers import cutlass

    if product.tf32:
        raise Unfit("CUTLASS's kernels have no tf32")
    epilogues.require_exact("CUTLASS", epilogue.addends, F32)
    fused = _with_addends("CUTLASS", product, epilogue)
    if fused.residual is not None and not same_view(fused.residual, fused.out):
        raise Unfit("CUTLASS adds a residual only if it is the output")
    beta = 0 if fused.residual is None else fused.beta
    try:
        return cutlass.gemm(
            fused.a, fused.b, fused.out, alpha=fused.alpha, beta=beta, bias=fused.bias, epilogue=epilogue.function
        )
    except hy.GraphError:
        raise Unfit(f"CUTLASS has no such product of {fused.a.dtype} into {fused.out.dtype}") from None


def _with_addends(library: str, product: Product, epilogue: Epilogue) -> Product:
    bias, residual = epilogues.share_out(library, epilogue, -1, product.bias, product.residual)
    beta: View | float = 1 if product.residual is None else product.beta
    return replace(product, out=epilogue.out, bias=bias, residual=residual, beta=beta)


def _require_a_chance(product: Product) -> None:
    """Compiling a CUTLASS kernel takes seconds."""
    m, n, k = product.sizes
    tiles = math.prod(product.out.shape[:-2]) * -(-m // _CUTLASS_TILE) * -(-n // _CUTLASS_TILE)
    if min(m, n) == 1:
        raise Unfit("CUTLASS's tiles are wasted on a vector")
    if k >= _LONG_SUM and tiles < _FEWEST_TILES:
        raise Unfit("CUTLASS does not split a long sum, so it would leave most of the GPU idle")
    if k >= _LONG_SUM and product.a.dtype == F32:
        raise Unfit("CUTLASS would lose more on this float32 product than the epilogue costs")
