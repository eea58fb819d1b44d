"""NVIDIA's Python bindings, imported when a plan first needs them."""

from __future__ import annotations

import importlib
from typing import Any

import ml_dtypes
import numpy as np

import hybrid as hy
from hybrid.provider import Library, load_library

DType = np.dtype[Any]

F16, F32, F64, C64, C128, I8, I32 = map(np.dtype, ("f2", "f4", "f8", "c8", "c16", "i1", "i4"))
BF16, E4M3, E5M2 = map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))

DATA_TYPES: dict[DType, int] = {F32: 0, F64: 1, F16: 2, I8: 3, C64: 4, C128: 5, I32: 10, BF16: 14, E4M3: 28, E5M2: 29}
"""The values of `cudaDataType_t`."""


def load(name: str) -> tuple[Library, Any]:
    """A library and its module in `nvmath.bindings`."""
    library = load_library(name)
    try:
        return library, importlib.import_module(f"nvmath.bindings.{name}")
    except ImportError as error:
        raise hy.ProviderError(
            f"the bindings for {name} are missing ({error}). Install Hybrid's cu13 or cu12 extra, which "
            "brings nvmath-python"
        ) from error


def computed_in(dtype: DType) -> DType:
    """The type in which products of `dtype` accumulate, and of their alpha and beta."""
    return I32 if dtype == I8 else dtype if dtype in (F64, C64, C128) else F32


def compute_type(dtype: DType, tf32: bool) -> int:
    """The value of `cublasComputeType_t`."""
    return 77 if tf32 else {F32: 68, C64: 68, F64: 70, C128: 70, I32: 72}[computed_in(dtype)]


def workspace_bytes(device: hy.Device) -> int:
    """What cuBLAS's manual advises for the card."""
    return (32 if (device.compute_capability or (0, 0)) >= (9, 0) else 4) << 20
