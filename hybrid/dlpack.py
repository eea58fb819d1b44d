"""DLPack capsules, read and written in place. NumPy's own support stops at host memory and its own dtypes."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.errors import GraphError
from hybrid.jit.types import BF16, DTYPES, E4M3, E5M2, SUPPORTED, DType, kind
from hybrid.view import wrap

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_CODES = {dtype: {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[kind(dtype)] for dtype in DTYPES} | {
    BF16: 4,
    E4M3: 10,
    E5M2: 12,
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """The capsule's tensor, and whether it is read-only."""
    name = _name(capsule)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer(capsule, name))
        return versioned.tensor, bool(versioned.flags & 1)
    return _Tensor.from_address(_pointer(capsule, b"dltensor")), False


@dataclass(frozen=True)
class Layout:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: DType
    writeable: bool


def read(capsule: object) -> Layout:
    """The capsule stays unconsumed: it owns the memory for as long as it lives, and then calls the deleter."""
    tensor, read_only = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise GraphError(f"this array's dtype is not supported. Use one of {SUPPORTED}")
    # CuPy divides a negative stride as if it were unsigned, which wrapping to 64 bits undoes.
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = None if steps is None else tuple(ctypes.c_int64(step * dtype.itemsize).value for step in steps)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Layout((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, not read_only)


def write(layout: Layout, device: tuple[int, int], owner: object, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes the capsule, so that its deleter is C code that is safe at exit. Only the labels are ours."""
    stand_in = np.dtype(np.complex128 if layout.dtype.itemsize == 16 else f"u{layout.dtype.itemsize}")
    array = wrap(layout.address, layout.shape, layout.strides, stand_in, owner, layout.writeable)
    capsule = array.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code, (tensor.device_type, tensor.device_id) = _CODES[layout.dtype], device
    if not array.size and device[0] != CPU:
        tensor.data = None
    return capsule
