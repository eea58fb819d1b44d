"""The activations that have names. They are compiled as a user's function is, and mean what PyTorch's do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def relu(x: Any) -> Any:
    return 0 if x < 0 else x


def gelu(x: Any) -> Any:
    return x * 0.5 * (1 + np.float32(math.erf(x * 0.5**0.5)))


def gelu_tanh(x: Any) -> Any:
    return x * 0.5 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def tanh(x: Any) -> Any:
    return np.tanh(x)


def hardswish(x: Any) -> Any:
    return x * min(max(x + 3, 0), 6) * (1 / 6)


BY_NAME: dict[str, Callable[[Any], Any]] = {
    function.__name__: function for function in (relu, gelu, gelu_tanh, silu, sigmoid, tanh, hardswish)
}
