"""Runs every candidate's calls without a GPU, against a model of the contract in cutensor.h."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import hybrid as hy
from hybrid.provider import Library
from hybrid.providers import bindings, cutensor
from hybrid.providers.cutensor import plans, routes
from tests.providers.support import BF16, call, random
from tests.providers.test_cutensor import EQUATIONS, check, operands_of

pytestmark = pytest.mark.nvidia
DTYPES = {code: dtype for dtype, code in bindings.DATA_TYPES.items()}


def memory(address, dtype, shape=(), strides=()):
    span = dtype.itemsize + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
    return np.ndarray(shape, dtype, (ctypes.c_char * span).from_address(address), strides=strides)


class Model:
    """Stands in for the bindings, and computes in host memory."""

    def __init__(self, real):
        self.real, self.live, self.numbers, self.planned, self.refuse = real, {}, itertools.count(1), 0, False

    def __getattr__(self, name):
        """The real bindings convert the arguments first. With no handle, the library goes no further."""
        real = getattr(self.real, name)
        if isinstance(real, type):
            return real
        if name.startswith("destroy"):
            return self.live.pop

        def checked(*args):
            if args:
                assert self.live[args[0]] == "handle"
                with pytest.raises(self.real.cuTENSORError, match="NOT_INITIALIZED|INVALID_VALUE"):
                    real(0, *args[1:])
            made = getattr(self, f"_{name}")(*args[1:])
            if name.startswith("create"):
                self.live[number := next(self.numbers)] = made
                return number

        return checked

    def _create(self):
        return "handle"

    def _create_tensor_descriptor(self, count, extents, strides, code, alignment):
        dtype = DTYPES[code]
        assert min(extents) > 0 and min(strides) > 0 and alignment % dtype.itemsize == 0
        return dtype, extents[:count], [stride * dtype.itemsize for stride in strides[:count]], alignment

    def _operation(self, kind, args, count, operators):
        """The arguments are (descriptor, modes, operator) of `count` inputs, then the output's two."""
        tensors = [
            (self.live[d], modes[: len(self.live[d][1])]) for d, modes in zip(args[::3], args[1::3][: count + 1])
        ]
        *inputs, (output, kept) = tensors
        assert set(args[2 : 3 * count : 3]) == {self.Operator.OP_IDENTITY}
        assert args[3 * count + 2 : -1] == tuple(self.Operator[name] for name in operators)
        assert kind == "permute" or (inputs[-1] if kind == "multiply" else inputs.pop()) == (output, kept)
        assert all(tensor[0] == output[0] and len(set(modes)) == len(modes) for tensor, modes in tensors)
        labels = {label for _, modes in inputs for label in modes}
        assert labels >= set(kept) if kind in ("contract", "reduce") else labels == set(kept)
        double = output[0] in (np.float64, np.complex128)
        allowed = ["64F"] if double else ["32F", "TF32"] if kind == "contract" and output[0].itemsize > 2 else ["32F"]
        assert args[-1] in [getattr(self.ComputeDesc, f"COMPUTE_{name}")() for name in allowed]
        return kind, inputs, (output, kept)

    def _create_contraction(self, *args):
        return self._operation("contract", args, 3, [])

    def _create_reduction(self, *args):
        return self._operation("reduce", args, 2, ["OP_ADD"])

    def _create_elementwise_binary(self, *args):
        if args[-2] == self.Operator.OP_MUL:
            return self._operation("multiply", args, 2, ["OP_MUL"])
        return self._operation("add", args, 2, ["OP_ADD"])

    def _create_permutation(self, *args):
        return self._operation("permute", args, 1, [])

    def _create_plan_preference(self, algorithm, jit):
        return algorithm

    def _plan_preference_set_attribute(self, preference, attribute, address, size):
        assert (
            preference in self.live
            and size == np.dtype(self.real.get_plan_preference_attribute_dtype(attribute)).itemsize
        )

    def _create_plan(self, operation, preference, limit):
        if self.refuse or self.live[preference] == self.Algo.GETT:
            raise self.cuTENSORError(self.Status.NOT_SUPPORTED)
        self.planned += 1
        return self.live[operation]

    def _plan_get_attribute(self, plan, attribute, address, size):
        answer = memory(address, np.dtype(self.real.get_plan_attribute_dtype(attribute)))
        assert size == answer.nbytes
        answer[()] = 512

    def _run(self, kind, plan, factors, addresses, beta, c, d, workspace=None, size=None):
        made_for, inputs, output = self.live[plan]
        assert made_for == kind and c == d
        if workspace is not None:
            assert workspace % 256 == 0 and size >= 512
            ctypes.memset(workspace, 255, size)
        arrays = []
        for address, ((dtype, shape, strides, alignment), _) in zip((*addresses, d), (*inputs, output), strict=True):
            assert address % alignment == 0
            arrays.append(memory(address, dtype, shape, strides))
        out, scalar = arrays.pop(), bindings.computed_in(dtype)
        assert not any(np.shares_memory(out, array) for array in arrays)
        args = [item for array, (_, modes) in zip(arrays, inputs) for item in (array.astype(scalar), modes)]
        result = np.einsum(*args, output[1]) * np.prod([memory(factor, scalar) for factor in factors])
        out[...] = result + memory(beta, scalar) * out.astype(scalar) if beta and memory(beta, scalar) else result

    def _contract(self, plan, alpha, a, b, beta, c, d, workspace, size, stream):
        self._run("contract", plan, [alpha], [a, b], beta, c, d, workspace, size)

    def _reduce(self, plan, alpha, a, beta, c, d, workspace, size, stream):
        self._run("reduce", plan, [alpha], [a], beta, c, d, workspace, size)

    def _elementwise_binary_execute(self, plan, alpha, a, gamma, c, d, stream):
        if self.live[plan][0] == "multiply":
            self._run("multiply", plan, [alpha, gamma], [a, c], None, d, d)
        else:
            self._run("add", plan, [alpha], [a], gamma, c, d)

    def _permute(self, plan, alpha, a, b, stream):
        self._run("permute", plan, [alpha], [a], None, b, b)


@pytest.fixture
def model(monkeypatch):
    """The CPU device runs each step through the provider's context. `winner` names the candidate that it recalls."""
    try:
        model = Model(bindings.load("cutensor")[1])
    except hy.ProviderError as error:
        pytest.skip(str(error))
    model.winner, model.recalled = "DEFAULT 0", 0
    session = SimpleNamespace(
        device=hy.empty(0, device="cpu").device, stream=0, deterministic=False, recall=lambda key: model.winner
    )
    monkeypatch.setenv("HYBRID_DEVICE", "cpu")
    monkeypatch.setattr(bindings, "load", lambda name: (Library(name, "2", ""), model))
    monkeypatch.setattr(plans, "WORTH_TIMING", 0)

    def run(self, operation, arrays):
        wanted = model.winner
        if wanted in plans.choices(routes.describe(operation)):
            model.recalled += 1
        else:
            model.winner = "DEFAULT 0"
        with contextlib.closing(self.open(session)) as context:
            addresses, planned = {name: array.ctypes.data for name, array in arrays.items()}, model.planned
            context.prepare(operation, addresses)
            assert model.planned - planned <= 2, "only the remembered route is planned"
            planned, prepared = model.planned, context.prepare(operation, addresses)
            assert model.planned == planned, "steps of one layout share their plans"
            workspace = np.full(prepared.workspace_bytes + 512, 255, np.uint8)
            start = -workspace.ctypes.data % 256
            workspace[start + prepared.workspace_bytes :] = 0
            prepared.enqueue(workspace.ctypes.data + start, 0)
            assert not workspace[start + prepared.workspace_bytes :].any()
        model.winner = wanted
        assert not model.live

    monkeypatch.setattr(cutensor.Cutensor, "reference", run)
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("winner", ["DEFAULT 0", "elementwise"])
def test_every_kind_of_call(model, dtype, winner):
    model.winner = winner
    cases = [(subscripts, operands_of(subscripts, dtype)) for subscripts in EQUATIONS]
    check(cases, alpha=3)
    check(cases, alpha=-2, beta=0.5)
    assert model.recalled >= 3


@pytest.mark.parametrize("winner", ["TTGT 1", "partial sums TTGT", "float32"])
def test_other_candidates(model, winner):
    model.winner = winner
    extents = {"i": 3, "j": 5, "k": 32, "l": 8, "b": 3}
    cases = [(s, operands_of(s, np.float32, extents)) for s in ("ikl,lkj->ij", "kibl,jlbk->jbi", "kll,jkl->j", "l,l")]
    check([*cases, ("ik,kj", [random((4, 33))[:, :32], random((64, 5))[::2]])], alpha=2, beta=-1, tf32=True)
    assert model.recalled == 5


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_half_precision_takes_float32_factors(model, dtype):
    check([(s, operands_of(s, dtype)) for s in ("ij,jk", "ij->ji", "ij->j")], alpha=0.5, beta=3)


def test_a_step_that_the_library_refuses(model):
    model.refuse = True
    with pytest.raises(hy.ProviderError, match=r"cannot run einsum ij,j->i of float32\[2, 3\].*NOT_SUPPORTED"):
        call(cutensor.einsum, "ij,j", random((2, 3)), random(3), out=random(2))
    assert not model.live
