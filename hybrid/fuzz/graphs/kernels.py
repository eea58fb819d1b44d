"""The kernels of random graphs. Each writes its last argument, and `split` its last two.

None jumps at a float's value, so an input that is nearly right gives an output that is nearly right.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import hybrid as hy

ACTIVATIONS = {"relu", "rectify", "maximum", "squash", "gelu", "silu", "sigmoid"}
ELEMENTWISE = {"fill", "copy", "add", "multiply", "scale", "affine", "real", "split", "accumulate", "masked"}
ELEMENTWISE |= {"clamp", "number", *ACTIVATIONS}
IN_PLACE = ELEMENTWISE | {"add_row", "scale_rows", "centre", "normalize", "softmax", "prefix", "countdown", "head"}
IN_PLACE |= {"add_channels", "centre_columns", "row_prefix", "mirror_rows", "centre_all", "leading", "unless", "tick"}
"""Their output may be the very view that an input is."""
UPDATES = {"accumulate", "masked", "head", "column_sum", "add_total", "scatter", "countdown", "tick", "clamp", "bump"}
UPDATES |= {"leading", "unless", "poke", "twice"}
"""They read their output, or leave part of it as it was."""


def fill(value: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = value


def copy(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = out.dtype.type(x[i])


def add(x: Any, y: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] + y[i]


def multiply(x: Any, y: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] * y[i]


def scale(x: Any, factor: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] * factor


def affine(x: Any, factor: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] * factor + 1


def relu(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = max(x[i], 0)


def rectify(x: Any, out: Any) -> None:
    """Unlike `relu`, it turns NaN into 0."""
    for i in hy.parallel(*out.shape):
        out[i] = max(0, x[i])


def maximum(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = np.maximum(x[i], 0)


def clamp(out: Any) -> None:
    for i in hy.parallel(*out.shape):
        if out[i] < 0:
            out[i] = 0


def gelu(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        v = x[i] * np.float32(1)
        out[i] = 0.5 * v * (1 + np.tanh(0.7978845608028654 * (v + 0.044715 * v * v * v)))


def silu(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] / (1 + np.exp(-x[i]))


def sigmoid(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = 1 / (1 + np.exp(-x[i]))


def squash(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = 4 * x[i] / (1 + abs(x[i]))


def real(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i].real - x[i].imag


def split(x: Any, y: Any, sums: Any, differences: Any) -> None:
    for i in hy.parallel(*sums.shape):
        sums[i], differences[i] = x[i] + y[i], x[i] - y[i]


def accumulate(x: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] += x[i]


def masked(x: Any, keys: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        if keys[i] & 1:
            out[i] = x[i]


def head(x: Any, out: Any) -> None:
    for i, j in hy.parallel((out.shape[0] + 1) // 2, out.shape[1]):
        out[i, j] = x[i, j]


def add_row(x: Any, row: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i, j] + row[j]


def bump(row: Any, out: Any) -> None:
    for i in hy.parallel(out.shape[0]):
        for j in hy.parallel(out.shape[1]):
            out[i, j] += row[j]


def add_channels(x: Any, bias: Any, out: Any) -> None:
    for n, c, h, w in hy.parallel(*out.shape):
        out[n, c, h, w] = x[n, c, h, w] + bias[c]


def number(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i, j] + (i + 2 * j) % 3


def leading(x: Any, count: Any, out: Any) -> None:
    for i, j in hy.parallel(min(count, out.shape[0]), out.shape[1]):
        out[i, j] = x[i, j] + 1


def unless(x: Any, key: Any, out: Any) -> None:
    if key[0] & 1:
        return
    for i in hy.parallel(*out.shape):
        out[i] = x[i] + 1


def twice(x: Any, out: Any) -> None:
    for _ in range(2):
        for i in hy.parallel(*out.shape):
            out[i] += x[i]


def scale_rows(x: Any, column: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i, j] * column[i]


def centre(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        total = 0
        for j in hy.parallel(x.shape[1]):
            total += x[i, j]
        for j in hy.parallel(x.shape[1]):
            out[i, j] = x[i, j] - total


def centre_columns(x: Any, out: Any) -> None:
    for j in hy.parallel(x.shape[1]):
        total = 0
        for i in hy.parallel(x.shape[0]):
            total += x[i, j]
        for i in hy.parallel(x.shape[0]):
            out[i, j] = x[i, j] - total


def centre_all(x: Any, out: Any) -> None:
    total = 0
    for i in hy.parallel(*x.shape):
        total += x[i]
    for i in hy.parallel(*x.shape):
        out[i] = x[i] - total


def row_prefix(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        total = 0
        for j in range(x.shape[1]):
            total += x[i, j]
            out[i, j] = total


def mirror_rows(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        row = hy.local(x.shape[1], x.dtype)
        for j in hy.parallel(x.shape[1]):
            row[j] = x[i, j]
        for j in hy.parallel(x.shape[1]):
            out[i, j] = row[-1 - j]


def normalize(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        total = x.dtype.type(1)
        for j in hy.parallel(x.shape[1]):
            total += x[i, j] * x[i, j]
        for j in hy.parallel(x.shape[1]):
            out[i, j] = 4 * x[i, j] / np.sqrt(total)


def softmax(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        top, total = x.dtype.type(-np.inf), x.dtype.type(0)
        for j in hy.parallel(x.shape[1]):
            top = max(top, x[i, j])
        for j in hy.parallel(x.shape[1]):
            total += np.exp(x[i, j] - top)
        for j in hy.parallel(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top) / total


def row_sum(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        total = 0
        for j in hy.parallel(x.shape[1]):
            total += x[i, j]
        out[i] = total


def row_max(x: Any, out: Any) -> None:
    for i in hy.parallel(x.shape[0]):
        top = x.dtype.type(0)
        for j in hy.parallel(x.shape[1]):
            top = max(top, x[i, j])
        out[i] = top


def column_sum(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*x.shape):
        out[j] += x[i, j]


def total(x: Any, out: Any) -> None:
    found = 0
    for i in hy.parallel(*x.shape):
        found += x[i]
    out[0] = found


def inner(x: Any, y: Any, out: Any) -> None:
    found = 0
    for i in hy.parallel(*x.shape):
        found += x[i] * y[i]
    out[0] = found


def add_total(x: Any, out: Any) -> None:
    for i in hy.parallel(*x.shape):
        out[0] += x[i]


def subtract_first(x: Any, first: Any, out: Any) -> None:
    for i in hy.parallel(*out.shape):
        out[i] = x[i] - first[0]


def add_first(x: Any, first: Any, out: Any) -> None:
    value = first[0]
    for i in hy.parallel(*out.shape):
        out[i] = x[i] + value


def combine(x: Any, y: Any, out: Any) -> None:
    out[0] = x[-1] - y[0]


def poke(x: Any, out: Any) -> None:
    out[-1, 0] = x[0]


def outer(x: Any, y: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i] * y[j]


def transpose(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[j, i]


def stencil(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i - 1, j] + x[i, j - 1]


def shift(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i, j + 1] if j + 1 < x.shape[1] else 0


def pad(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i - 1, j - 1] if 0 < i <= x.shape[0] and 0 < j <= x.shape[1] else 0


def tile(x: Any, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = x[i % x.shape[0], j % x.shape[1]]


def reverse(x: Any, out: Any) -> None:
    for i in hy.parallel(len(out)):
        out[i] = x[-1 - i]


def prefix(x: Any, out: Any) -> None:
    total = 0
    for i in range(len(out)):
        total += x[i]
        out[i] = total


def gather(x: Any, keys: Any, out: Any) -> None:
    for i in hy.parallel(len(out)):
        out[i] = x[int(keys[i]) % len(x)]


def scatter(x: Any, keys: Any, out: Any) -> None:
    for i in hy.parallel(len(x)):
        out[int(keys[i]) % len(out)] += x[i]


def countdown(flag: Any) -> None:
    flag[0] = (flag[0] - 1) & 3


def tick(flag: Any) -> None:
    flag[0] = (flag[0] - 1) & 15
