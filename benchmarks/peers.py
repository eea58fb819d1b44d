"""PyTorch and CuPy, set up to run at their best. They are optional: without them or a GPU, they are left out."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.harness import Call, Missing, optional

EAGER, GRAPH, COMPILED = "PyTorch eager", "PyTorch in a CUDA graph", "torch.compile in a CUDA graph"
NO_GPU = "there is no GPU in use"

SetUp = Callable[..., Callable[[], Any]]
"""Does what needs doing only once, and gives the call to time, which returns its result."""


@dataclass(frozen=True)
class Ready:
    call: Call
    """One run, and its wait."""
    answer: Callable[[Any], Any]
    """Runs it, and gives that part of the result on the host."""


@dataclass(frozen=True)
class Peer:
    name: str
    library: str
    prepare: Callable[[], Ready]
    compile: Call | None = None
    """Fills the compiler's cache on disk, for another process to find."""


def require_gpu() -> None:
    if hy.empty(0).device.kind != "cuda":
        raise Missing(NO_GPU)


@functools.cache
def library(name: str) -> Any:
    """`torch` or `cupy`, ready for use."""
    require_gpu()
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise Missing(f"{name} cannot be imported ({error})") from None
    if not module.cuda.is_available():
        raise Missing(f"this build of {name} finds no GPU")
    if name == "torch":
        module.backends.cuda.matmul.allow_tf32 = module.backends.cudnn.allow_tf32 = False
        module.backends.cudnn.benchmark = True
        module.set_grad_enabled(False)
        warnings.filterwarnings("ignore", "Sparse |TensorFloat32 |Torchinductor does not support", UserWarning)
    return module


def load_torch() -> Any:
    """PyTorch, or None."""
    with contextlib.suppress(Missing):
        return library("torch")
    return None


def preload(peer: Peer) -> None:
    """Its slow imports. What fails here fails again in `prepare`, where it is reported."""
    with contextlib.suppress(Exception):
        library(peer.library)
        if peer.compile:
            importlib.import_module("torch._inductor.compile_fx")


def _copies(copy: Callable[[Any], Any], value: Any) -> Any:
    """A peer owns its arrays, so that neither side has to follow the other's stream."""
    if isinstance(value, Mapping):
        return {key: _copies(copy, item) for key, item in value.items()}
    return [_copies(copy, item) for item in value] if isinstance(value, (list, tuple)) else copy(np.asarray(value))


def _tensor(values: Any) -> Any:
    torch = library("torch")
    raw = torch.from_numpy(np.ascontiguousarray(values).view(np.uint8)).cuda()
    return raw.view(getattr(torch, values.dtype.name))


def _in_pytorch(set_up: SetUp, arrays: tuple[Any, ...], compiled: bool) -> Callable[[], Any]:
    torch = library("torch")
    # Inductor's choices among launch shapes are not saved, as the process that fills the cache has a busy card.
    options = {"autotune_local_cache": False}
    compiler = functools.partial(torch.compile, fullgraph=True, dynamic=False, options=options)
    return set_up(torch, compiler if compiled else lambda function: function, *_copies(_tensor, arrays))


def _to_numpy(tensor: Any) -> Any:
    return (tensor if tensor.is_complex() else tensor.double()).cpu().numpy()


def _eager(set_up: SetUp, arrays: tuple[Any, ...]) -> Ready:
    call, wait = _in_pytorch(set_up, arrays, False), library("torch").cuda.current_stream().synchronize
    call()
    return Ready(lambda: (call(), wait()), lambda part: _to_numpy(call()[part]))


def _in_a_graph(set_up: SetUp, arrays: tuple[Any, ...], compiled: bool) -> Ready:
    torch, call = library("torch"), _in_pytorch(set_up, arrays, compiled)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # this also restores the stream after a capture that fails
        for _ in range(3):
            call()
        with torch.cuda.graph(graph, stream=side):
            result = call()
    replay, wait = graph.replay, torch.cuda.current_stream().synchronize

    def answer(part: Any) -> Any:
        replay()
        return _to_numpy(result[part])

    # The graph does not own its inputs, so each timed call keeps `call`, which does.
    return Ready(lambda: (replay(), wait(), call), answer)


def _compile(set_up: SetUp, arrays: tuple[Any, ...]) -> None:
    torch = library("torch")
    torch.backends.cudnn.benchmark = False  # its choices end with this process, and would disturb others' timings
    _in_pytorch(set_up, arrays, True)()
    torch.cuda.synchronize()


def from_pytorch(set_up: SetUp, *arrays: Any, compiled: bool = True, detail: str = "") -> list[Peer]:
    """Each way to run `set_up(torch, compiler, *tensors)`, which passes its functions through `compiler`."""
    ways = {
        EAGER: functools.partial(_eager, set_up, arrays),
        GRAPH: functools.partial(_in_a_graph, set_up, arrays, False),
    }
    suffix = f", {detail}" * bool(detail)
    found = [Peer(name + suffix, "torch", prepare) for name, prepare in ways.items()]
    if compiled:
        prepare = functools.partial(_in_a_graph, set_up, arrays, True)
        found.append(Peer(COMPILED + suffix, "torch", prepare, functools.partial(_compile, set_up, arrays)))
    return found


def whole(function: Callable[..., Any]) -> SetUp:
    """For `from_pytorch`, where `function(torch, *tensors)` is all the work."""
    return lambda torch, compiler, *tensors: functools.partial(compiler(function), torch, *tensors)


def from_cupy(set_up: SetUp, *arrays: Any) -> list[Peer]:
    """`set_up(cupy, *arrays)`."""

    def prepare() -> Ready:
        cupy = library("cupy")
        call, wait = set_up(cupy, *_copies(cupy.asarray, arrays)), cupy.cuda.get_current_stream().synchronize
        call()
        return Ready(lambda: (call(), wait()), lambda part: cupy.asnumpy(call()[part]))

    return [Peer("CuPy", "cupy", prepare)]


def plain(function: Callable[..., Any]) -> SetUp:
    """For `from_cupy`, where `function(cupy, *arrays)` is all the work."""
    return lambda *arguments: functools.partial(function, *arguments)


def calls(peers: list[Peer]) -> dict[str, Call]:
    """Those of them that can be prepared."""
    found = {}
    for peer in peers:
        with optional(peer.name):
            found[peer.name] = peer.prepare().call
    return found


def pytorch(
    function: Callable[..., object], *arrays: hy.Array, eager: bool = True, detail: str = ""
) -> dict[str, Call]:
    """`function(torch, *tensors)` in a CUDA graph that is replayed directly, and eagerly."""
    ways = from_pytorch(whole(function), *arrays, compiled=False, detail=detail)
    return calls([way for way in ways if eager or not way.name.startswith(EAGER)])


def cupy(function: Callable[..., object], *arrays: hy.Array) -> dict[str, Call]:
    """`function(cupy, *arrays)`."""
    return calls(from_cupy(plain(function), *arrays))
