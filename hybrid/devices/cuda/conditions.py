"""CUDA's conditional nodes, and the kernel that tests a flag for them."""

from __future__ import annotations

import contextlib
from typing import Any

from hybrid.devices.base import Action
from hybrid.devices.commands import Address, Control, Element
from hybrid.devices.cuda import driver
from hybrid.devices.cuda.device import CudaDevice, Stream
from hybrid.devices.cuda.driver import check
from hybrid.devices.cuda.launcher import Launcher, Loaded
from hybrid.grid import Grid
from hybrid.jit.types import kind

_SOURCE = r"""
typedef unsigned long long u64;
extern "C" __device__ void cudaGraphSetConditional(u64 handle, unsigned value);

// A byte at a time, since a view may be less aligned than its size.
__device__ __forceinline__ u64 load(const unsigned char* bytes, int size) {
    u64 bits = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) bits |= k < size ? u64(bytes[k]) << 8 * k : 0;
    return bits;
}

// counter[1] is the gate of an unrolled body's kernels. It is shut from the loop's end until the end of that pass.
extern "C" __global__ void hybrid_test_flag(
    u64 handle, u64 again, u64 within, u64* counter, const volatile unsigned* cancelled,
    const unsigned char* flag, u64 flag_size, u64 low_mask, u64 high_mask,
    u64 most, const unsigned char* limit, u64 limit_size, u64 limit_sign,
    unsigned char* iterations, u64 iterations_size)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    bool go = (load(flag, flag_size) & low_mask) | (load(flag + 8, int(flag_size) - 8) & high_mask);
    if (counter) {
        const bool ended = counter[1];
        const u64 count = again ? counter[0] + !ended : 0;
        if (limit) most = load(limit, limit_size);
        go = go & !ended & !(most & limit_sign) & (count < most) & !*cancelled;
        counter[0] = count;
        counter[1] = within & !go;
        if (!go && !ended)
            for (int k = 0; k < iterations_size; ++k) iterations[k] = count >> 8 * k;
    }
    if (!within) cudaGraphSetConditional(handle, go);
}
"""


def add_node(device: CudaDevice, graph: Any, after: list[Any], handle: Any, form: str, size: int) -> tuple[Any, Any]:
    """The node, and the graphs of its bodies."""
    cu = device.cu
    node = cu.CUgraphNodeParams()
    node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.handle, node.conditional.size, node.conditional.ctx = handle, size, device.context
    node.conditional.type = getattr(cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{form}")
    added = check(driver.newest("cuGraphAddNode")(graph, after or None, None, len(after), node))
    return added, [cu.CUgraph(int(node.conditional.phGraph_out[k])) for k in range(size)]


def _sized(element: Element | None) -> tuple[Address, int]:
    return (element.address, element.dtype.itemsize) if element else (0, 0)


class Conditions:
    def __init__(self, device: CudaDevice, stream: Stream, resources: contextlib.ExitStack) -> None:
        driver.require((12, 8), "a loop or a branch in a CUDA Graph")
        self.device, self.stream, loaded = device, stream, Loaded(device.cu, device.compile(_SOURCE, ()))
        resources.callback(loaded.close)
        self._function = loaded.function("hybrid_test_flag")
        self._cancelled, free = device.allocate(4)
        resources.callback(free)
        self.cancel(False)

    def cancel(self, cancelled: bool) -> None:
        self.device.write(self._cancelled, int(cancelled).to_bytes(4, "little"))

    def test(self, control: Control, handle: Any, *, again: bool, within: bool = False) -> Action:
        """Sets the condition: before the node, and for a loop `again` after each iteration, also `within` a pass."""
        mask, limit = control.flag.mask.ljust(16, b"\0"), control.limit
        most, given = (limit, None) if isinstance(limit, int) else (0, limit)
        sign = 1 << 8 * given.dtype.itemsize - 1 if given and kind(given.dtype) == "i" else 0
        values: list[Address | bytes] = [
            *(int(handle), again, within, control.counter * control.loops, self._cancelled),
            *(*_sized(control.flag), mask[:8], mask[8:]),
            *(most, *_sized(given), sign),
            *_sized(control.iterations),
        ]
        return Launcher(self.stream, self._function, Grid(1, 1), 0, values, waits=control.unroll > 1)
