"""cuTENSOR's descriptors and plans, and the choice among them by timing."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import hybrid as hy
from hybrid.provider import Context, Operation, Prepared, Session
from hybrid.providers import bindings, tuning
from hybrid.providers.bindings import C128, DATA_TYPES, F64, computed_in
from hybrid.providers.cutensor.routes import Call, Route, Tensor, as_multiplication, as_partial_sums, describe, slots
from hybrid.providers.launches import Launch

WORTH_TIMING = 1 << 15
"""Multiply-adds below which any kernel lasts little longer than its launch."""
RANKS = {"GETT": 2, "DEFAULT": 12, "DEFAULT_PATIENT": 2, "TTGT": 2}
"""How many of each algorithm's kernels are timed, in the order of the library's performance model.

GETT leads since it copies no operand, and the first is taken if there is no room to time them.
"""


@dataclass(frozen=True)
class Choice:
    route: Route
    algorithm: str = "DEFAULT"
    rank: int = 0
    """These two are for the route's first call."""


def choices(call: Call) -> dict[str, Choice]:
    """By names that hold in any process."""
    found = {"DEFAULT 0": Choice((call,))}
    if call.function == "contract" and call.work >= WORTH_TIMING:
        found = {
            f"{name} {rank}": Choice((call,), name, rank) for name, count in RANKS.items() for rank in range(count)
        }
        if route := as_multiplication(call):
            found["elementwise"] = Choice(route)
        if route := as_partial_sums(call):
            found |= {f"partial sums {name}": Choice(route, name) for name in ("DEFAULT", "TTGT")}
    if call.tf32:  # older cards have no TF32
        found["float32"] = Choice((replace(call, tf32=False),))
    return found


class CutensorContext(Context):
    def __init__(self, session: Session) -> None:
        self.session = session
        self.library, self.api = bindings.load("cutensor")
        self.resources = contextlib.ExitStack()
        self.handle = self.api.create()
        self.resources.callback(self.api.destroy, self.handle)
        self._chosen: dict[str, _Candidate] = {}

    def prepare(self, operation: Operation, addresses: Mapping[str, int]) -> Prepared:
        call, options = describe(operation), operation.options
        key = repr((self.library.version, call))
        if key not in self._chosen:
            self._chosen[key] = self._choose(key, call, operation)
        factors = np.array([options["scale"], options["beta"]], computed_in(call.output.dtype))
        chosen, names = self._chosen[key], slots(operation)

        def run(at: Mapping[str, int], workspace: int) -> None:
            chosen.launch({slot: at[name] for slot, name in names.items()}, factors, workspace)

        return Launch(run, addresses, chosen.workspace_bytes)

    def _choose(self, key: str, call: Call, operation: Operation) -> _Candidate:
        offered, refusal = choices(call), "none of its kernels ran"
        remembered = self.session.recall(key)
        with contextlib.ExitStack() as losers:
            candidates: dict[str, _Candidate] = {}
            for name in sorted(offered, key=lambda name: name != remembered):
                try:
                    candidates[name] = _Candidate(self, offered[name], losers.enter_context(contextlib.ExitStack()))
                except self.api.cuTENSORError as error:
                    logging.getLogger("hybrid").debug("cuTENSOR has no plan for %s: %s", name, error)
                    refusal = str(error)
                if remembered in candidates or (candidates and self.session.deterministic):
                    break
            factors = np.array([1, call.accumulates], computed_in(call.output.dtype))
            winner = next(iter(candidates.values()), None)
            if len(candidates) > 1:
                winner = tuning.fastest(
                    self.session,
                    key,
                    candidates,
                    {slot: operation[name] for slot, name in slots(operation).items()},
                    lambda candidate, addresses, workspace: candidate.launch(addresses, factors, workspace),
                    lambda candidate: candidate.workspace_bytes,
                )
            if winner is None:
                shapes = ", ".join(f"{a.array.dtype}{list(a.array.shape)}" for a in operation.arguments.values())
                raise hy.ProviderError(
                    f"cuTENSOR {self.library.version} cannot run {operation.function} of {shapes} on the "
                    f"{self.session.device.name} ({refusal}). Its limits lie near 2**31 terms in a sum and 32 axes "
                    "in a tensor, and bfloat16 needs compute capability 8.0. "
                    "Split the task along an axis, or use float32"
                )
            self.resources.push(winner.resources.pop_all())
        return winner

    def close(self) -> None:
        self.resources.close()


class _Candidate:
    """The plans of one choice. They hold no address, so steps of one layout share them."""

    def __init__(self, context: CutensorContext, choice: Choice, resources: contextlib.ExitStack) -> None:
        self.api, self.handle, self.session = context.api, context.handle, context.session
        self.route, self.resources = choice.route, resources
        self.plain = np.array([1, 0], computed_in(self.route[-1].output.dtype))
        first, *rest = self.route
        self.plans = [self._plan(first, choice.algorithm, choice.rank), *(self._plan(c, "DEFAULT", 0) for c in rest)]
        # The workspace holds the route's own tensors, and then what the library asks for.
        self.offsets, self.start = {}, 0
        for call in self.route[:-1]:
            self.offsets[call.output.slot] = self.start
            self.start += -(-call.output.nbytes // 256) * 256
        self.workspace_bytes = self.start + max(size for _, size in self.plans)

    def _tensor(self, tensor: Tensor) -> tuple[int, list[int]]:
        # The spare last entries are not read. They keep a scalar's pointers from being null.
        extents, strides = [mode.extent for mode in tensor.modes], [mode.stride for mode in tensor.modes]
        descriptor = self.api.create_tensor_descriptor(
            self.handle, len(extents), [*extents, 1], [*strides, 1], DATA_TYPES[tensor.dtype], tensor.alignment
        )
        self.resources.callback(self.api.destroy_tensor_descriptor, descriptor)
        return descriptor, [*tensor.labels, -1]

    def _operation(self, call: Call) -> int:
        api, handle = self.api, self.handle
        same, add, multiply = api.Operator.OP_IDENTITY, api.Operator.OP_ADD, api.Operator.OP_MUL
        inputs = [item for tensor in call.inputs for item in (*self._tensor(tensor), same)]
        out = self._tensor(call.output)
        if call.output.dtype in (F64, C128):
            compute = api.ComputeDesc.COMPUTE_64F()
        else:
            compute = api.ComputeDesc.COMPUTE_TF32() if call.tf32 else api.ComputeDesc.COMPUTE_32F()
        match call.function:
            case "contract":
                descriptor = api.create_contraction(handle, *inputs, *out, same, *out, compute)
            case "multiply":
                descriptor = api.create_elementwise_binary(handle, *inputs, *out, multiply, compute)
            case "reduce":
                descriptor = api.create_reduction(handle, *inputs, *out, same, *out, add, compute)
            case "add":
                descriptor = api.create_elementwise_binary(handle, *inputs, *out, same, *out, add, compute)
            case "permute":
                descriptor = api.create_permutation(handle, *inputs, *out, compute)
        self.resources.callback(api.destroy_operation_descriptor, descriptor)
        return int(descriptor)

    def _plan(self, call: Call, algorithm: str, rank: int) -> tuple[int, int]:
        """The plan, and the bytes of workspace that it needs."""
        api, handle, attribute = self.api, self.handle, self.api.PlanPreferenceAttribute
        descriptor = self._operation(call)
        preference = api.create_plan_preference(handle, api.Algo[algorithm], api.JitMode.NONE)
        self.resources.callback(api.destroy_plan_preference, preference)
        # The handle's own cache could answer with the plan of an earlier choice.
        for key, setting in {attribute.CACHE_MODE: api.CacheMode.NONE, attribute.KERNEL_RANK: rank}.items():
            value = np.array(setting, np.int32)
            api.plan_preference_set_attribute(handle, preference, key, value.ctypes.data, value.nbytes)
        # Room for a permuted copy of each tensor. With less, the library passes over its fastest algorithms.
        limit = 4 * bindings.workspace_bytes(self.session.device) + sum(t.nbytes for t in (*call.inputs, call.output))
        plan = api.create_plan(handle, descriptor, preference, limit)
        self.resources.callback(api.destroy_plan, plan)
        size = np.zeros((), np.uint64)
        api.plan_get_attribute(handle, plan, api.PlanAttribute.REQUIRED_WORKSPACE, size.ctypes.data, size.nbytes)
        return plan, int(size)

    def launch(self, addresses: Mapping[str, int], factors: Any, workspace: int) -> None:
        """`factors` holds alpha and beta, which the library reads before it returns."""
        api, handle, stream, one = self.api, self.handle, self.session.stream, self.plain.ctypes.data
        places = {slot: workspace + offset for slot, offset in self.offsets.items()} | dict(addresses)
        for call, (plan, size) in zip(self.route, self.plans, strict=True):
            alpha = factors.ctypes.data if call is self.route[-1] else one
            beta, out = alpha + factors.itemsize, places[call.output.slot]
            a, b = places[call.inputs[0].slot], places[call.inputs[-1].slot]
            scratch = workspace + self.start if size else 0
            match call.function:
                case "contract":
                    api.contract(handle, plan, alpha, a, b, beta, out, out, scratch, size, stream)
                case "multiply":
                    api.elementwise_binary_execute(handle, plan, alpha, a, one, b, out, stream)
                case "reduce":
                    api.reduce(handle, plan, alpha, a, beta, out, out, scratch, size, stream)
                case "add":
                    api.elementwise_binary_execute(handle, plan, alpha, a, beta, out, out, stream)
                case "permute":
                    api.permute(handle, plan, alpha, a, out, stream)
