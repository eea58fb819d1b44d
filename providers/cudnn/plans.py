"""A plan's cuDNN handles, and its engines. Operations that differ only in their addresses share one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace

import hybrid as hy
from hybrid.provider import Argument, Context, Operation, Prepared, Session, load_library
from hybrid.providers import tuning
from hybrid.providers.cudnn.engines import Engine, Refused, choose
from hybrid.providers.cudnn.fixed import FixedFunctions, is_fixed
from hybrid.providers.cudnn.graphs import Graph, load_frontend
from hybrid.providers.launches import Launch

_WAYS_ROUND = {
    "sdpa": "It needs compute capability 8.0, and some cards take a head size of at most 128. Use cublas.gemm and "
    "softmax",
    "conv2d": "bfloat16 needs compute capability 8.0. Try float32, a smaller batch, or the activation in a kernel",
}


class _WithZeroBias(Launch):
    """The precompiled engines fuse nothing into a convolution without a bias. The state, all zeros, serves as one."""

    def __init__(self, engine: Engine, addresses: Mapping[str, int], state_bytes: int) -> None:
        super().__init__(engine.launch, addresses, engine.workspace_bytes)
        self.state_bytes = state_bytes

    def enqueue(self, workspace: int, state: int) -> None:
        self._run({**self._addresses, "bias": state}, workspace)


class CudnnContext(Context):
    def __init__(self, session: Session) -> None:
        self.session, self.frontend = session, load_frontend()
        self.resources = contextlib.ExitStack()
        self.handle = self.frontend.create_handle()
        self.resources.callback(self.frontend.destroy_handle, self.handle)
        self.frontend.set_stream(self.handle, session.stream)
        self._engines: dict[str, Engine] = {}

    @functools.cached_property
    def _fixed(self) -> FixedFunctions:
        return FixedFunctions(self.session.stream, self.resources)

    def prepare(self, operation: Operation, addresses: Mapping[str, int]) -> Prepared:
        fuses = "residual" in operation or operation.options.get("activation") is not None
        if fuses and "bias" not in operation:
            zeros = hy.temp(len(operation["w"]), operation["out"].dtype)
            biased = replace(operation, arguments={**operation.arguments, "bias": Argument(zeros)})
            return _WithZeroBias(self._engine(biased), addresses, zeros.nbytes)
        engine = self._engine(operation)
        return Launch(engine.launch, addresses, engine.workspace_bytes)

    def _engine(self, operation: Operation) -> Engine:
        versions = load_library("cudnn").version, self.frontend.backend_version(), self.frontend.__version__
        key = repr((versions, tuning.signature(operation), sorted(operation.options.items())))
        if key not in self._engines:
            try:
                self._engines[key] = (
                    self._fixed.engine(operation) if is_fixed(operation) else self._plan(key, operation)
                )
            except Refused as refusal:
                views = {name: argument.array for name, argument in operation.arguments.items()}
                operands = ", ".join(f"{name} {view.dtype}{list(view.shape)}" for name, view in views.items())
                raise hy.ProviderError(
                    f"cuDNN {versions[0]} has no engine for {operation.function} of {operands} on the "
                    f"{self.session.device.name} ({refusal}). "
                    + _WAYS_ROUND.get(operation.function, "Write the operation as a kernel")
                ) from refusal
        return self._engines[key]

    def _plan(self, key: str, operation: Operation) -> Engine:
        graph = Graph(self.frontend, self.handle, operation, self.session.device.compute_capability or (0, 0))
        if compiled := self.session.recall(f"compiled {key}"):
            with contextlib.suppress(Refused):
                return graph.restore(compiled)
        engine = choose(self.session, key, operation, graph.offers())
        if engine.serialize:
            with contextlib.suppress(Refused):
                self.session.remember(f"compiled {key}", engine.serialize())
        return engine

    def close(self) -> None:
        self._engines.clear()
        self.resources.close()
