"""Small and skinny matrix products as loop-style kernels, which start sooner than a library's and can fuse."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import hybrid as hy
from hybrid.provider import Kernel, Operation, View, same_view
from hybrid.providers.activations import BY_NAME
from hybrid.providers.bindings import computed_in
from hybrid.providers.indexing import Index, broadcast, factor, is_safe, scalar
from hybrid.providers.products import Product

_MOST_WORK = {1: 1 << 21, 2: 1 << 22, 4: 1 << 24, 8: 1 << 23}
"""The multiply-adds, by the operands' size, that take the CUDA cores a few microseconds. Tensor cores win sooner."""
_SKINNY = 8
"""With an extent this short, memory is the limit however large the others are."""
_SHORT_SUM = 16
_TOTALS = 16
_MANY = 1 << 17
_LOAD, _SECTOR = 16, 32


def _terms(a: Any, b: Any, corner: Index, k: int, rows: Index, columns: Index, number: Any) -> Any:
    """The `k`th term of each sum in a tile, row by row."""
    batch, top, left = corner[:-2], corner[-2], corner[-1]
    across: Any = ()
    for c in columns:
        across += (number(broadcast(b, (*batch, k, left + c))),)
    terms: Any = ()
    for r in rows:
        value = number(broadcast(a, (*batch, top + r, k)))
        for other in across:
            terms += (value * other,)
    return terms


def _sums(a: Any, b: Any, corner: Index, rows: Index, columns: Index, number: Any) -> Any:
    """Only a variable reduces in registers, so each sum has a name. The compiler drops the unused ones."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = s11 = s12 = s13 = s14 = s15 = number(0)
    for k in hy.parallel(a.shape[-1]):
        t = _terms(a, b, corner, k, rows, columns, number) + (0,) * _TOTALS
        s0, s1, s2, s3 = s0 + t[0], s1 + t[1], s2 + t[2], s3 + t[3]
        s4, s5, s6, s7 = s4 + t[4], s5 + t[5], s6 + t[6], s7 + t[7]
        s8, s9, s10, s11 = s8 + t[8], s9 + t[9], s10 + t[10], s11 + t[11]
        s12, s13, s14, s15 = s12 + t[12], s13 + t[13], s14 + t[14], s15 + t[15]
    return (s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11, s12, s13, s14, s15)[: len(rows) * len(columns)]


def _addend(array: Any, index: Index, out: Any, number: Any) -> Any:
    """cuBLASLt holds its bias and residual in the result's type."""
    return number(out.dtype.type(broadcast(array, index)))


def _store(total: Any, bias: Any, index: Index, out: Any, finish: Any, number: Any) -> None:
    factors, beta, residual, activation = finish
    for each in factors:
        total *= scalar(each, number)
    if residual is not None and scalar(beta, number) != 0:
        total += scalar(beta, number) * _addend(residual, index, out, number)
    total = total if bias is None else total + bias
    out[index[len(index) - out.ndim :]] = total if activation is None else activation(total)


def by_tiles(
    a: Any, b: Any, bias: Any, out: Any, finish: Any, shape: Index, rows: Index, columns: Index, number: Any
) -> None:
    """A team of threads shares the sums of a tile. `rows` and `columns` count through one, so that loops unroll."""
    for tile in hy.parallel(*shape[:-2], shape[-2] // len(rows), shape[-1] // len(columns)):
        batch, top, left = tile[:-2], tile[-2] * len(rows), tile[-1] * len(columns)
        biases: Any = ()  # loaded first, so that nothing waits for them at the end
        for c in columns:
            biases += (None if bias is None else _addend(bias, (left + c,), out, number),)
        sums = _sums(a, b, (*batch, top, left), rows, columns, number)
        if len(sums) == 1:
            _store(sums[0], biases[0], tile, out, finish, number)
        else:
            for i, j in hy.parallel(len(rows), len(columns)):
                total, added = sums[i * len(columns) + j], None if bias is None else biases[j]
                _store(total, added, (*batch, top + i, left + j), out, finish, number)


def by_elements(a: Any, b: Any, bias: Any, out: Any, finish: Any, shape: Index, steps: Index, number: Any) -> None:
    for index in hy.parallel(*shape):
        total = number(0)
        for k in steps:
            total += _terms(a, b, index, k, (0,), (0,), number)[0]
        _store(total, None if bias is None else _addend(bias, index, out, number), index, out, finish, number)


def alternatives(operation: Operation) -> dict[str, list[Operation | Kernel]]:
    product, out = Product.of(operation), operation["out"]
    dtype, (m, n, k), residual = computed_in(product.a.dtype), product.sizes, product.residual
    inputs = product.a, product.b, product.bias, product.alpha, product.beta, *product.scales.values()
    if dtype.kind != "f" or not is_safe(product.out, *inputs, elementwise=residual):
        return {}
    if min(m, n, k) > _SKINNY and product.out.size * k > _MOST_WORK[product.a.dtype.itemsize]:
        return {}
    factors = [each for each in (product.alpha, *product.scales.values()) if isinstance(each, View) or each != 1]
    residual = out if residual is not None and same_view(residual, product.out) else residual
    finish = tuple(map(factor, factors)), factor(product.beta), residual, BY_NAME.get(product.activation)
    a = operation["x"] if operation.function == "gemv" else product.a

    def way(name: str, kernel: Callable[..., None], *counts: int) -> dict[str, list[Operation | Kernel]]:
        counters = (tuple(range(count)) for count in counts)
        args = a, product.b, product.bias, out, finish, product.out.shape, *counters, dtype.type
        return {name: [Kernel(f"product in {name}", kernel, args)]}

    if k <= _SHORT_SUM:
        return way("a kernel, a thread an element", by_elements, k)
    found: dict[str, list[Operation | Kernel]] = {}
    for rows, columns in _tilings(product):
        found |= way(f"a kernel, by tiles of {rows} x {columns}", by_tiles, rows, columns)
    return found


def _tilings(product: Product) -> list[tuple[int, int]]:
    """For each of three sizes, the tile that loads least for each sum. Tiles divide the result: no guards."""
    m, n, k = product.sizes
    a, b = (product.a.strides[-1], product.a.strides[-2]), (product.b.strides[-2], product.b.strides[-1])
    itemsize = product.a.dtype.itemsize

    def traffic(strides: tuple[int, int], side: int) -> int:
        """Neighbouring threads take neighbouring terms. Unless those lie side by side, each load costs a sector."""
        along, across = strides
        if along == itemsize:
            return side * itemsize
        return _SECTOR * (-(-side * itemsize // _LOAD) if across == itemsize else side)

    def cost(tile: tuple[int, int]) -> tuple[float, int]:
        """Of equals, the one that crosses the larger operand fewer times."""
        return (traffic(a, tile[0]) + traffic(b, tile[1])) / math.prod(tile), -tile[m > n]

    areas: tuple[int, ...] = (4, 8, _TOTALS)
    if k > 256 * product.out.size and k * product.out.size >= _MANY:
        areas = (1,)  # the compiler spreads a few long sums over the GPU, but not a tile of them
    elif min(m, n) == 1 and (b if m == 1 else a)[0] == itemsize:
        areas = (1, 2, 4)
    elif min(m, n) == 1 and k * product.out.size >= _MANY:
        areas = (1, 8, _TOTALS)  # and it gives sums down the columns of a large matrix a thread each
    sides = range(1, _TOTALS + 1)
    tiles = [(rows, columns) for rows in sides for columns in sides if m % rows == n % columns == 0]
    return list(dict.fromkeys(min((t for t in tiles if math.prod(t) <= area), key=cost) for area in areas))
