"""cuBLASLt's descriptors, and the choice of an algorithm by timing."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Context, Operation, Prepared, Session
from hybrid.providers import bindings, tuning
from hybrid.providers.bindings import DATA_TYPES, compute_type, computed_in
from hybrid.providers.launches import Launch
from hybrid.providers.matrices import layouts

CANDIDATES = 8
_POINTERS = {"bias": "BIAS_POINTER", "scale_a": "A_SCALE_POINTER", "scale_b": "B_SCALE_POINTER"}


class CublasLtContext(Context):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.library, self.api = bindings.load("cublasLt")
        self.resources = contextlib.ExitStack()
        self.handle = self.api.create()
        self.resources.callback(self.api.destroy, self.handle)
        self._plans: dict[str, _Plan] = {}

    def prepare(self, operation: Operation, addresses: Mapping[str, int]) -> Prepared:
        if operation["a"].dtype.itemsize == 1 and (self.session.device.compute_capability or (0, 0)) < (8, 9):
            raise hy.ProviderError(
                f"float8 products need compute capability 8.9, and the {self.session.device.name} is older. "
                "Use float16 or bfloat16"
            )
        in_place = addresses.get("residual") == addresses["out"]
        forms = tuning.signature(operation)
        options = [operation.options.get(name) for name in ("activation", "tf32", "must_keep_nan")]
        key = repr((self.library.version, forms, *options, in_place))
        if key not in self._plans:
            plan = _Plan(self, operation)
            plan.choose(key, addresses)
            self._plans[key] = plan
        plan, factors = self._plans[key], [np.array(operation.options[name]) for name in ("alpha", "beta")]
        return Launch(
            lambda at, workspace: plan.launch(plan.chosen, at, factors, workspace),
            addresses,
            _workspace_bytes(plan.chosen),
        )

    def close(self) -> None:
        self.resources.close()


class _Plan:
    """All of a product but its addresses, so that the layers of a network share one."""

    def __init__(self, context: CublasLtContext, operation: Operation) -> None:
        self.context, self.api = context, context.api
        self.views = views = {name: argument.array for name, argument in operation.arguments.items()}
        self.matrices = layouts(views)
        self.options = operation.options
        self.chosen: Any = None
        api, working = self.api, computed_in(views["a"].dtype)
        self.units = np.array(1, working), np.array("residual" in views, working)
        self.descriptor = api.matmul_desc_create(
            compute_type(views["a"].dtype, operation.options["tf32"]), DATA_TYPES[working]
        )
        context.resources.callback(api.matmul_desc_destroy, self.descriptor)
        stem = {"relu": ["RELU"], "gelu_tanh": ["GELU"], None: []}[operation.options["activation"]]
        self._describe("EPILOGUE", api.Epilogue["_".join(stem + ["BIAS"] * ("bias" in views)) or "DEFAULT"])
        self._describe("TRANSA", self.matrices["b"].by_columns)
        self._describe("TRANSB", self.matrices["a"].by_columns)
        # The library's A, B, C and D.
        self.order = "b", "a", "residual" if "residual" in views else "out", "out"
        self.layouts = [self._layout(name) for name in self.order]

    def _describe(self, name: str, value: int) -> None:
        attribute = self.api.MatmulDescAttribute[name]
        dtype = self.api.get_matmul_desc_attribute_dtype(attribute)
        _set(self.api.matmul_desc_set_attribute, self.descriptor, attribute, np.array(value, dtype))

    def _layout(self, name: str) -> int:
        api, view, matrix = self.api, self.views[name], self.matrices[name]
        shape = view.shape[-2:] if matrix.by_columns else view.shape[:-3:-1]
        layout = api.matrix_layout_create(DATA_TYPES[view.dtype], *shape, matrix.leading)
        self.context.resources.callback(api.matrix_layout_destroy, layout)
        attribute, count = api.MatrixLayoutAttribute, math.prod(self.views["out"].shape[:-2])
        _set(api.matrix_layout_set_attribute, layout, attribute.BATCH_COUNT, np.array(count, np.int32))
        _set(
            api.matrix_layout_set_attribute,
            layout,
            attribute.STRIDED_BATCH_OFFSET,
            np.array(matrix.batch_stride, np.int64),
        )
        return int(layout)

    def _point(self, addresses: Mapping[str, int]) -> None:
        swapped = {"scale_a": "scale_b", "scale_b": "scale_a"}  # as the operands are
        for name in _POINTERS.keys() & addresses.keys():
            self._describe(_POINTERS[swapped.get(name, name)], addresses[name])

    def launch(self, candidate: Any, addresses: Mapping[str, int], factors: Any, workspace: int) -> None:
        self._point(addresses)
        alpha, beta = factors
        a, b, c, d = ((addresses[name], layout) for name, layout in zip(self.order, self.layouts, strict=True))
        self.api.matmul(
            *(self.context.handle, self.descriptor, alpha.ctypes.data, *a, *b, beta.ctypes.data, *c, *d),
            *(candidate.ctypes.data, workspace, _workspace_bytes(candidate), self.context.session.stream),
        )

    def _candidates(self, addresses: Mapping[str, int]) -> list[Any]:
        """The heuristic's results, best first. Each is an array of one, and starts with its algorithm."""
        api, attribute = self.api, self.api.MatmulPreferenceAttribute
        settings = {
            attribute.MAX_WORKSPACE_BYTES: np.array(bindings.workspace_bytes(self.context.session.device), np.uint64)
        }
        if self.views["out"].dtype.itemsize < 4:  # partial sums must not be rounded to the output's type
            settings[attribute.REDUCTION_SCHEME_MASK] = np.array(api.ReductionScheme.COMPUTE_TYPE, np.uint32)
        for letter, name in zip("ABCD", self.order, strict=True):
            view, matrix = self.views[name], self.matrices[name]
            alignment = math.gcd(
                view.alignment, *(s * view.dtype.itemsize for s in (matrix.leading, matrix.batch_stride))
            )
            settings[attribute[f"MIN_ALIGNMENT_{letter}_BYTES"]] = np.array(alignment, np.uint32)
        found, count = np.zeros(CANDIDATES, api.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        self._point(addresses)
        preference = api.matmul_preference_create()
        try:
            for key, value in settings.items():
                _set(api.matmul_preference_set_attribute, preference, key, value)
            with contextlib.suppress(api.cuBLASLtError):  # it says "not supported", and the caller says more
                api.matmul_algo_get_heuristic(
                    *(self.context.handle, self.descriptor, *self.layouts, preference),
                    *(CANDIDATES, found.ctypes.data, count.ctypes.data),
                )
        finally:
            api.matmul_preference_destroy(preference)
        return [found[k : k + 1] for k in range(count[0]) if found["state"][k] == 0]

    def _name(self, candidate: Any) -> str:
        """Its settings. An algorithm's own bytes differ from process to process."""
        api, written, settings = self.api, np.zeros(1, np.uint64), []
        for attribute in api.MatmulAlgoConfigAttribute:
            value = np.zeros(1, api.get_matmul_algo_config_attribute_dtype(attribute))
            with contextlib.suppress(api.cuBLASLtError):  # the bindings may know more settings than the library
                api.matmul_algo_config_get_attribute(
                    candidate.ctypes.data, attribute, value.ctypes.data, value.nbytes, written.ctypes.data
                )
            settings.append(str(value[0]))
        return ".".join(settings)

    def _try(self, candidate: Any, scratch: Mapping[str, int], workspace: int) -> None:
        self.launch(candidate, scratch, self.units, workspace)

    def _keeping_nan(self, key: str, candidates: dict[str, Any]) -> dict[str, Any]:
        """The relu of some algorithms turns NaN into zero, and only running them tells which."""
        session, strict = self.context.session, self.options.get("must_keep_nan")
        key = f"keeps NaN {key} {sorted(candidates)}"
        if (known := session.recall(key)) is None:
            try:
                known = " ".join(self._probe(candidates))
            except MemoryError:
                if strict or session.deterministic:
                    raise
                logging.getLogger("hybrid").warning("no room to test which of cuBLASLt's algorithms keep NaN")
                return candidates
            session.remember(key, known)
        keeping = {name: candidate for name, candidate in candidates.items() if name in known.split()}
        if strict and not keeping:
            raise hy.ProviderError("cuBLASLt's relu would turn NaN into zero")
        return keeping or candidates

    def _probe(self, candidates: Mapping[str, Any]) -> list[str]:
        """Those that take a NaN in the first element of `a` to the first of `out`."""
        from cuda.bindings import driver

        session, found = self.context.session, []
        nan, result = np.full(1, np.nan, self.views["a"].dtype), np.zeros(1, self.views["out"].dtype)

        def copy(target: int, source: int, nbytes: int) -> None:
            (started,) = driver.cuMemcpyAsync(target, source, nbytes, session.stream)
            if status := started or driver.cuStreamSynchronize(session.stream)[0]:
                raise hy.DeviceError(f"a trial of cuBLASLt's relu failed with {status.name}")

        most = max(map(_workspace_bytes, candidates.values()))
        with tuning.scratch_for(session, self.views) as scratch, session.scratch(most) as workspace:
            copy(scratch["a"], nan.ctypes.data, nan.nbytes)
            for name, candidate in candidates.items():
                with contextlib.suppress(self.api.cuBLASLtError):
                    self._try(candidate, scratch, workspace)
                    copy(result.ctypes.data, scratch["out"], result.nbytes)
                    found += [name] if result[0] != result[0] else []
        return found

    def choose(self, key: str, addresses: Mapping[str, int]) -> None:
        session = self.context.session
        candidates = {self._name(candidate): candidate for candidate in self._candidates(addresses)}
        if candidates and self.options["activation"] == "relu":
            candidates = self._keeping_nan(key, candidates)
        self.chosen = tuning.fastest(session, key, candidates, self.views, self._try, _workspace_bytes)
        if self.chosen is None:
            operands = ", ".join(f"{name} {view.dtype}{list(view.shape)}" for name, view in self.views.items())
            raise hy.ProviderError(
                f"cuBLASLt {self.context.library.version} has no algorithm for {operands} on the "
                f"{session.device.name}. Use cublas.gemm, and a kernel for the rest"
            )


def _workspace_bytes(candidate: Any) -> int:
    return int(candidate["workspace_size"][0])


def _set(setter: Callable[..., None], handle: int, attribute: int, value: Any) -> None:
    setter(handle, attribute, value.ctypes.data, value.nbytes)
