"""The CUDA driver: starting it, its errors, and the fact that it does not survive a fork."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from hybrid.devices.cuda.libraries import cuda_major, install_hint
from hybrid.errors import DeviceError, FatalError

NOT_READY = 600
_SPINS = 200_000
"""About a tenth of a second, after which a sleep adds little to the wait."""
_STICKY = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_FORKED = (
    "CUDA was started before this process forked, and cannot be used in the child. Use "
    "multiprocessing.get_context('spawn'), or fork before the first use of the GPU"
)


class Unavailable(DeviceError):
    """This machine has no CUDA to offer."""


class Process:
    started = False
    forked = False
    fault: FatalError | None = None
    """The first error after which CUDA cannot go on."""

    @classmethod
    def check(cls) -> None:
        if cls.forked:
            raise DeviceError(_FORKED)
        if cls.fault:
            raise cls.aftermath()

    @classmethod
    def aftermath(cls) -> DeviceError:
        return DeviceError(f"the GPU failed earlier in this process, which must be restarted. First came: {cls.fault}")


def _after_fork() -> None:
    Process.forked = Process.started


os.register_at_fork(after_in_child=_after_fork)


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver. It works without NVIDIA's bindings."""
    try:
        number = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return number.value // 1000, number.value % 1000 // 10


@functools.cache
def api() -> Any:
    """The driver's bindings, started."""
    supported, major = version(), cuda_major()
    if supported is None:
        raise Unavailable("there is no NVIDIA driver")
    if major is None:
        raise Unavailable(f"NVIDIA's Python packages are missing. {install_hint()}")
    if supported[0] < major:
        raise Unavailable(
            f"the driver supports CUDA {supported[0]}.{supported[1]}, but the packages are for CUDA {major}. "
            "Update the driver" + (", or install the cu12 extra in place of this one" if supported[0] == 12 else "")
        )
    from cuda.bindings import driver

    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # another library started it, in the parent
        raise DeviceError(_FORKED)
    if status:
        raise Unavailable(f"the NVIDIA driver finds no usable GPU ({status.name})")
    Process.started = True
    return driver


def check(result: tuple[Any, ...]) -> Any:
    """The values that a driver call returned."""
    if result[0]:
        raise failure(result[0])
    return result[1] if len(result) == 2 else result[1:]


def failure(status: Any) -> DeviceError:
    if Process.fault:
        return Process.aftermath()
    text = f"CUDA failed with {status.name}: {(api().cuGetErrorString(status)[1] or b'').decode()}"
    if status not in _STICKY:
        return DeviceError(text)
    Process.fault = FatalError(
        f"{text}. The usual cause is an index out of bounds. To find the task and its line, build the plan with "
        "checked=True; for a hy.CudaKernel, also run under compute-sanitizer. This process cannot use the GPU again"
    )
    return Process.fault


def newest(name: str) -> Any:
    """The form of a call that takes data for each edge. CUDA 12 has it under another name."""
    return getattr(api(), f"{name}_v2", None) or getattr(api(), name)


@functools.cache
def require(oldest: tuple[int, int], what: str) -> None:
    if (found := version() or (0, 0)) < oldest:
        raise DeviceError(
            f"{what} needs a driver for CUDA {oldest[0]}.{oldest[1]}, and this one is for {found[0]}.{found[1]}. "
            "Update it, or build the plan with cuda_graph=False"
        )


def poll(query: Callable[[Any], tuple[Any]], handle: Any) -> Any:
    """Wait for a stream or an event so that Ctrl-C gets through, as it does not in the driver's own wait."""
    for tries in itertools.count():
        if (status := query(handle)[0]) != NOT_READY:
            return status
        if tries > _SPINS:
            time.sleep(2e-4)


def last_nodes(cu: Any, stream: Any) -> list[Any]:
    """What the next work on a capturing stream will depend on."""
    return [cu.CUgraphNode(int(node)) for node in check(cu.cuStreamGetCaptureInfo(stream))[3]]
