"""Loaded kernels, and their launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.devices.commands import Address, Cell
from hybrid.devices.cuda.device import Stream
from hybrid.devices.cuda.driver import check, last_nodes
from hybrid.grid import Grid
from hybrid.view import address_of


@dataclass(frozen=True)
class Function:
    handle: Any
    kernel: Any
    """The same, in no context. Given `handle` to update a node, the driver crashes in a thread that has no context."""


class Loaded:
    """A cubin, in the current context."""

    def __init__(self, cu: Any, cubin: bytes) -> None:
        self.cu = cu
        self._library = check(cu.cuLibraryLoadData(cubin, None, None, 0, None, None, 0))

    def function(self, name: str) -> Function:
        cu, symbol = self.cu, name.encode()
        handle = check(cu.cuModuleGetFunction(check(cu.cuLibraryGetModule(self._library)), symbol))
        return Function(handle, check(cu.cuLibraryGetKernel(self._library, symbol)))

    def close(self) -> None:
        self.cu.cuLibraryUnload(self._library)


class Launcher:
    """Call it to enqueue the kernel, with its cells' present values."""

    def __init__(
        self,
        stream: Stream,
        function: Function,
        grid: Grid,
        dynamic_bytes: int,
        values: Sequence[Address | bytes],
        *,
        cooperative: bool = False,
        waits: bool = False,
    ) -> None:
        """A kernel that `waits` for the one before it by itself may start early."""
        self.stream, self.function, self.cooperative, self.waits = stream, function, cooperative, waits
        self.cells = [value for value in values if isinstance(value, Cell)]
        self.shape = function.handle, *grid.groups, *grid.group_size, dynamic_bytes
        data = [v if isinstance(v, bytes) else b"" if isinstance(v, Cell) else v.to_bytes(8, "little") for v in values]
        # The driver takes a pointer to each parameter. The table holds those, and then the constant parameters.
        self._table = table = np.frombuffer(bytearray(bytes(8 * len(data)) + b"".join(data) + bytes(8)), np.uint8)
        self.parameters = address_of(table)
        starts = self.parameters + np.cumsum([8 * len(data), *map(len, data)])[:-1]
        pointers = [v.address if isinstance(v, Cell) else start for v, start in zip(values, starts, strict=True)]
        table[: 8 * len(data)].view(np.int64)[:] = pointers

    def __call__(self) -> None:
        cu, stream = self.stream.cu, self.stream
        if self.cooperative:
            check(cu.cuLaunchCooperativeKernel(*self.shape, stream.handle, self.parameters))
        elif self.waits and self._follows_a_kernel():
            check(cu.cuLaunchKernelEx(self._early(), self.function.handle, self.parameters, 0))
        else:
            check(cu.cuLaunchKernel(*self.shape, stream.handle, self.parameters, 0))
        if self.cells and stream.watcher:
            stream.watcher(self)

    def _follows_a_kernel(self) -> bool:
        """In a graph. Outside one, the kernel before might be another plan's, and write what this one loads early."""
        cu = self.stream.cu
        if not check(cu.cuStreamIsCapturing(self.stream.handle)):
            return False
        kinds = [check(cu.cuGraphNodeGetType(node)) for node in last_nodes(cu, self.stream.handle)]
        return kinds == [cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL]

    def _early(self) -> Any:
        cu = self.stream.cu
        config, attribute = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        _, config.gridDimX, config.gridDimY, config.gridDimZ, *group, config.sharedMemBytes = self.shape
        config.blockDimX, config.blockDimY, config.blockDimZ = group
        config.hStream, config.attrs, config.numAttrs = self.stream.handle, [attribute], 1
        return config

    def node_parameters(self, context: Any) -> Any:
        """The same launch, as a graph's node describes it. The driver reads the cells whenever it is given this."""
        node = self.stream.cu.CUDA_KERNEL_NODE_PARAMS()
        _, node.gridDimX, node.gridDimY, node.gridDimZ, *group, node.sharedMemBytes = self.shape
        node.blockDimX, node.blockDimY, node.blockDimZ = group
        node.kern, node.ctx, node.kernelParams = self.function.kernel, context, self.parameters
        return node
