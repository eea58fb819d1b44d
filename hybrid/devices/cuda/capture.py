"""Records commands as a CUDA Graph, and audits what the libraries put in it."""

from __future__ import annotations

import bisect
import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

from hybrid.devices.base import Command
from hybrid.devices.cuda.driver import api, check
from hybrid.errors import ProviderError, blame


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Another library's finalizer could free memory in this thread, and so invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def capture(stream: Any, commands: Sequence[Command], resources: contextlib.ExitStack) -> tuple[Any, int]:
    """The executable graph, and the number of its nodes."""
    cu = api()
    counts = [0]
    with _without_collection():
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            for command in commands:
                command()
                counts.append(_audit(stream, command, counts[-1]))
        finally:
            ended = cu.cuStreamEndCapture(stream)  # even a broken capture must end, to free the stream
            if not ended[0]:
                resources.callback(cu.cuGraphDestroy, ended[1])
    graph = check(ended)
    nodes = check(cu.cuGraphGetNodes(graph, counts[-1]))[0] if counts[-1] else []
    allocating = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_ALLOC, cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_FREE
    for position, node in enumerate(nodes):  # the driver lists them in the order in which they were made
        if check(cu.cuGraphNodeGetType(node)) in allocating:
            command = commands[bisect.bisect_right(counts, position) - 1]
            _refuse(command, "recorded an allocation. It must ask for workspace_bytes or state_bytes instead")
    executable = check(cu.cuGraphInstantiate(graph, 0))
    resources.callback(cu.cuGraphExecDestroy, executable)
    return executable, counts[-1]


def _audit(stream: Any, command: Command, before: int) -> int:
    cu = api()
    status, state, _, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status or state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        _refuse(command, "broke the capture. Its enqueue must neither allocate nor wait")
    count = int(check(cu.cuGraphGetNodes(graph, 0))[1])
    if command.provider and count == before:
        _refuse(command, "recorded nothing. It must work on the session's stream, or declare the operation empty")
    return count


def _refuse(command: Command, what: str) -> None:
    with blame(command.task) if command.task is not None else contextlib.nullcontext():
        raise ProviderError(f"{command.provider or 'a call'} {what}")
