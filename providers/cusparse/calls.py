"""cuSPARSE's descriptors and calls, and the choice of an algorithm by timing."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Context, Operation, Prepared, Session
from hybrid.providers import bindings, tuning
from hybrid.providers.bindings import DATA_TYPES, I32
from hybrid.providers.matrices import Matrix

_ALGORITHMS = {1: ("CSR_ALG1", "CSR_ALG2"), 2: ("CSR_ALG2", "CSR_ALG3", "CSR_ALG1")}
"""For an output of each rank, with the best guess first."""
_REPEATABLE = "CSR_ALG2"
"""Only for a matrix that is stored by rows, times a vector."""


class CusparseContext(Context):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.library, self.api = bindings.load("cusparse")
        self.handle = self.api.create()
        self.api.set_stream(self.handle, session.stream)
        self._chosen: dict[str, str] = {}

    def prepare(self, operation: Operation, addresses: Mapping[str, int]) -> Prepared:
        matrix = (
            operation.options["pattern"].fingerprint,
            operation.options["by_columns"],
            operation.options["transpose"],
        )
        key = repr((self.library.version, tuning.signature(operation), matrix, operation.arguments["out"].access.name))
        if key not in self._chosen:
            self._chosen[key] = self._choose(key, operation, addresses)
        return _Product(self, operation, addresses, self._chosen[key])

    def _choose(self, key: str, operation: Operation, addresses: Mapping[str, int]) -> str:
        """Values and operands are scratch data. The indices are the real ones, since they decide the speed."""
        candidates = {}
        algorithms: tuple[str, ...] = _ALGORITHMS[operation["out"].ndim]
        if self.session.deterministic:
            if operation["out"].ndim == 2 or operation.options["by_columns"]:
                raise hy.ProviderError("this product does not repeat. Pass it through Cusparse.deterministic first")
            algorithms = (_REPEATABLE,)
        with contextlib.ExitStack() as stack:
            for name in algorithms:
                with contextlib.suppress(self.api.cuSPARSEError, MemoryError):  # each takes only some layouts
                    product = _Product(self, operation, addresses, name)
                    stack.callback(product.close)
                    state = stack.enter_context(self.session.scratch(product.state_bytes))
                    product.initialize(0, state)
                    candidates[name] = product, state

            def run(candidate: tuple[_Product, int], scratch: Mapping[str, int], workspace: int) -> None:
                candidate[0].rebind(scratch)
                candidate[0].enqueue(workspace, candidate[1])

            views = {name: operation[name] for name in addresses.keys() - {"indptr", "indices"}}
            winner = tuning.fastest(self.session, key, candidates, views, run)
        if winner is None:
            raise hy.ProviderError(
                f"cuSPARSE {self.library.version} cannot run this product of {operation['indices'].size:,} entries "
                f"into shape {operation['out'].shape} on the {self.session.device.name}, or has no memory for it. "
                "Split it into several tasks, by rows or by columns"
            )
        return winner[0].algorithm

    def close(self) -> None:
        self.api.destroy(self.handle)


class _Product(Prepared):
    """A matrix descriptor remembers one preprocessed buffer, so each task has its own of both."""

    def __init__(
        self, context: CusparseContext, operation: Operation, addresses: Mapping[str, int], algorithm: str
    ) -> None:
        self.api, self.handle, self.operation, self.algorithm = context.api, context.handle, operation, algorithm
        self.vectors = operation["out"].ndim == 1
        self.names = "x" if "x" in operation else "b", "out"
        self.dtype = DATA_TYPES[operation["out"].dtype]
        self.numbers = {name: np.array(operation.options[name]) for name in ("alpha", "beta") if name not in operation}
        api = self.api
        with contextlib.ExitStack() as stack:
            self.matrix = self._sparse(stack, addresses)
            self.operands = [self._dense(stack, name, addresses[name]) for name in self.names]
            self.rebind(addresses)
            self.state_bytes = self._call(api.sp_mv_buffer_size if self.vectors else api.sp_mm_buffer_size)
            self.resources = stack.pop_all()

    def _sparse(self, stack: contextlib.ExitStack, addresses: Mapping[str, int]) -> int:
        """A matrix that is stored by columns is described as its transpose, by rows."""
        api, operation = self.api, self.operation
        columns, rows = (len(operation[name]) for name in self.names)
        index = api.IndexType.INDEX_32I if operation["indices"].dtype == I32 else api.IndexType.INDEX_64I
        matrix = api.create_csr(
            *((columns, rows) if operation.options["by_columns"] else (rows, columns)),
            *(operation["indices"].size, addresses["indptr"], addresses["indices"], addresses["data"]),
            *(index, index, api.IndexBase.ZERO, self.dtype),
        )
        stack.callback(api.destroy_sp_mat, matrix)
        return int(matrix)

    def _dense(self, stack: contextlib.ExitStack, name: str, address: int) -> int:
        api, view = self.api, self.operation[name]
        if self.vectors:
            descriptor = api.create_dn_vec(view.size, address, self.dtype)
        else:
            layout = Matrix.of(view)
            assert layout is not None
            order = api.Order.COL if layout.by_columns else api.Order.ROW
            descriptor = api.create_dn_mat(*view.shape, layout.leading, address, self.dtype, order)
        stack.callback(api.destroy_dn_vec if self.vectors else api.destroy_dn_mat, descriptor)
        return int(descriptor)

    def rebind(self, addresses: Mapping[str, int]) -> bool:
        """Everything but the indices may move after preprocessing."""
        api = self.api
        api.sp_mat_set_values(self.matrix, addresses["data"])
        for descriptor, name in zip(self.operands, self.names, strict=True):
            (api.dn_vec_set_values if self.vectors else api.dn_mat_set_values)(descriptor, addresses[name])
        self.factors = [self.numbers[n].ctypes.data if self.numbers else addresses[n] for n in ("alpha", "beta")]
        return True

    def _call(self, function: Any, *buffer: int) -> Any:
        """A routine, its preprocessing and its size query take the same arguments."""
        api, (alpha, beta), (operand, out) = self.api, self.factors, self.operands
        api.set_pointer_mode(self.handle, api.PointerMode.HOST if self.numbers else api.PointerMode.DEVICE)
        plain = api.Operation.NON_TRANSPOSE
        turn = api.Operation.TRANSPOSE if self.operation.options["by_columns"] else plain
        turns, algorithms = ((turn,), api.SpMVAlg) if self.vectors else ((turn, plain), api.SpMMAlg)
        return function(
            self.handle, *turns, alpha, self.matrix, operand, beta, out, self.dtype, algorithms[self.algorithm], *buffer
        )

    def initialize(self, workspace: int, state: int) -> None:
        self._call(self.api.sp_mv_preprocess if self.vectors else self.api.sp_mm_preprocess, state)

    def enqueue(self, workspace: int, state: int) -> None:
        self._call(self.api.sp_mv if self.vectors else self.api.sp_mm, state)

    def close(self) -> None:
        self.resources.close()
