"""`deterministic=True` gives the same bits, or says why it cannot."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import hybrid as hy
from hybrid import determinism
from hybrid.devices.cuda.module import compile_module
from hybrid.devices.cuda.session import CudaSession
from hybrid.jit.limits import Limits
from hybrid.planning import steps
from hybrid.provider import Access, Argument, Context, Kernel, Operation, Prepared, Provider, operation
from hybrid.providers import cublas, cublaslt, cudnn, cufft, cusparse, tuning
from hybrid.providers.cudnn import engines
from tests.hybrid.drivers import Host, StandIn
from tests.providers.support import assert_close, exact, poisoned, random

F16 = np.float16
GRID = hy.Grid(groups=2, group_size=32)


def run(graph, **options):
    with hy.ExecutionPlan(graph, deterministic=True, **options) as plan:
        plan.execute()
        return plan.explain()


def test_libraries_repeat_across_plans_with_no_timing(monkeypatch, device):
    scale = 8 if device.kind == "cuda" else 1
    n, rng = 64 * scale, np.random.default_rng(0)
    a, b, x = random((16, 8 * n), F16), random((8 * n, 32), F16), random((n, 4))
    image, w = random((2, 8, 8, 16), F16).transpose(0, 3, 1, 2), random((16, 3, 3, 16), F16).transpose(0, 3, 1, 2)
    matrix = sparse.csr_array(random((n, n)) * (rng.random((n, n)) < rng.random((n, 1)) ** 4))
    vector, wide = x[:, 0].copy(), exact(matrix.toarray())
    windows = np.lib.stride_tricks.sliding_window_view(exact(image), (3, 3), (2, 3))
    cases = [
        (cublas.gemm, (a, b), {}, F16, exact(a) @ exact(b)),
        (cublaslt.matmul, (a, b), {}, F16, exact(a) @ exact(b)),
        (cudnn.conv2d, (image, w), {}, F16, np.einsum("nchwij,kcij->nkhw", windows, exact(w))),
        (cufft.rfft, (vector,), {}, np.complex64, np.fft.rfft(exact(vector))),
        (cusparse.spmv, (matrix, vector), {}, np.float32, wide @ vector),
        (cusparse.spmv, (matrix, vector), {"transpose": True}, np.float32, wide.T @ vector),
        (cusparse.spmm, (matrix, x), {"alpha": 2}, np.float32, 2 * wide @ x),
    ]
    graph, outs = hy.TaskGraph("g"), [poisoned(expected.shape, dtype) for *_, dtype, expected in cases]
    for k, ((op, args, keywords, *_), out) in enumerate(zip(cases, outs)):
        graph.library_task(str(k), op, *args, out, **keywords)
    with monkeypatch.context() as patch:
        patch.delattr(CudaSession, "time")
        text = run(graph)
    assert "staging copy of data (order)" in text and "product in a kernel (cuSPARSE's does not repeat)" in text
    for out, (*_, expected) in zip(outs, cases):
        assert_close(out, expected)
    first = [out.tobytes() for out in outs]
    hy.ExecutionPlan(graph).close()  # on a GPU, this remembers its timings
    for _ in range(3):
        run(graph)
        assert [out.tobytes() for out in outs] == first


def test_the_first_algorithm_is_taken_and_no_other_is_built():
    session, built = SimpleNamespace(deterministic=True, recall=lambda key: None), []
    assert tuning.fastest(session, "key", {"first": 1, "second": 2}, {}, None) == 1

    def offer(name):
        def build():
            built.append(name)
            if name == "refused":
                raise engines.Refused
            return name

        return engines.Offer(build, compiles=False)

    offers = {name: offer(name) for name in ("refused", "next", "last")}
    assert engines.choose(session, "key", Operation("nvidia/cudnn", "conv2d", {}), offers) == "next"
    assert built == ["refused", "next"]


def scatter(x, keys, out):
    for i in hy.parallel(len(x)):
        out[keys[i]] += x[i]


def columns(x, keys, out):
    for i in hy.parallel(4):
        for j in hy.parallel(4):
            out[j] += x[4 * i + j]


def orderless(x, keys, counts, sums, largest, whole):
    for i in hy.parallel(len(x)):
        counts[keys[i]] += 1.0
        sums[keys[i]] += i
        largest[keys[i]] = max(largest[keys[i]], x[i])
        whole[0] += x[i]


def two_kinds(x, keys, out):
    for i in hy.parallel(len(x)):
        keys[int(x[i]) % 4] += i
        keys[int(x[i]) % 3] *= 2


def keep_nan(x, keys, out):
    for i in hy.parallel(len(x)):
        out[keys[i]] = np.maximum(out[keys[i]], x[i])


def add_floats(ctx, x, keys, out):
    ctx.atomic_add(out, 0, x[ctx.global_idx])


def compact(ctx, x, keys, out):
    out[ctx.atomic_add(keys, 0, 1)] = x[ctx.global_idx]


def swap(ctx, x, keys, out):
    ctx.atomic_exchange(keys, 0, ctx.global_idx)


def count(ctx, keys, counts):
    ctx.atomic_add(counts, keys[ctx.global_idx], ctx.lane)


@pytest.mark.parametrize(
    "kernel, grid, options, cause",
    [
        (scatter, None, {}, r"accumulates floats in 'out'(?s:.*)out\[keys\[i\]\] \+= x\[i\]"),
        (columns, None, {"optimize": False}, "accumulates floats in 'out'"),
        (two_kinds, None, {}, "two kinds of atomic"),
        (keep_nan, None, {"checked": True}, "first NaN or zero"),
        (add_floats, GRID, {}, "accumulates floats in 'out'"),
        (compact, GRID, {}, "old value of an atomic on 'keys'"),
        (swap, GRID, {}, "the value of one thread"),
    ],
)
def test_atomics_whose_order_shows_are_refused(kernel, grid, options, cause):
    body = hy.TaskGraph("body").task("racy", kernel, random(64), np.zeros(64, np.int32), random(64), grid=grid)
    with pytest.raises(hy.CompileError, match=f"task 'racy': .*{cause}") as caught:
        run(hy.TaskGraph("g").branch("if", np.ones(1), body), **options)
    assert "leave out deterministic=True" in str(caught.value)


def test_reductions_and_atomics_whose_order_cannot_show_run():
    x, keys = random(64), np.arange(64) % 4
    counts, largest, whole = np.zeros(4), np.full(4, -9, np.float32), np.zeros(1)
    sums, lanes = np.zeros(4, int), np.zeros(4, np.int32)
    graph = hy.TaskGraph("g").task("loop", orderless, x, keys, counts, sums, largest, whole)
    run(graph.task("context", count, keys, lanes, grid=GRID))
    assert (counts == 16).all() and (largest == x.reshape(16, 4).max(0)).all()
    assert (sums == np.bincount(keys, np.arange(64))).all() and (lanes == np.bincount(keys, np.arange(64) % 32)).all()
    assert whole[0] == pytest.approx(exact(x).sum())


@pytest.mark.nvidia
def test_raw_cuda_is_refused_if_it_adds_floats_atomically():
    def step(kind, dtype):
        kernel = hy.CudaKernel(f"__global__ void add({kind}* x) {{ atomicAdd(x, threadIdx.x); }}", "add")
        (task,) = hy.TaskGraph("g").task("raw", kernel, hy.temp(1, dtype), grid=GRID).snapshot()._tasks
        return steps.Step(("raw",), steps.raw_calls(task, compile_module(kernel, (), "sm_90"), Limits.of_arch("sm_90")))

    determinism.require(step("int", np.int32), optimize=True)
    with pytest.raises(hy.CompileError, match="task 'raw': add adds floats atomically"):
        determinism.require(step("float", np.float32), optimize=True)


@operation
def toy(provider, out, **options):
    return Operation(provider, "toy", {"out": Argument(out, Access.READ_WRITE)}, options)


class Idle(Context, Prepared):
    def prepare(self, operation, addresses):
        operation.options["prepare"](self.session)
        return self

    def enqueue(self, workspace, state):
        pass


class Silent(Provider):
    id = "toy/silent"

    def libraries(self):
        return []

    def reference(self, operation, arrays):
        pass

    def expand(self, operation):
        return operation.options.get("expand", lambda operation: [operation])(operation)

    def open(self, session):
        context = Idle()
        context.session = session
        return context


class Vouching(Silent):
    id = "toy/vouching"

    def deterministic(self, operation):
        return operation


def staged(operation):
    out, keys = operation["out"], hy.zeros(4, np.int32)
    return [Kernel("staging", scatter, (out, keys, hy.zeros(4)))]


@pytest.mark.parametrize(
    "provider, options, message",
    [
        (Silent.id, {}, "toy/silent does not say that the results of toy repeat"),
        (Vouching.id, {"expand": lambda op: [dataclasses.replace(op, provider=Silent.id)]}, "toy/silent does not say"),
        (Vouching.id, {"expand": staged}, "this accumulates floats"),
    ],
)
def test_a_provider_must_vouch_and_its_staging_is_checked(provider, options, message):
    with pytest.raises(hy.HybridError, match=f"task 'toy': {message}"):
        run(hy.TaskGraph("g").library_task("toy", toy, provider, np.zeros(4), **options))


def test_a_deterministic_session_neither_times_nor_recalls_timings(monkeypatch):
    machine, memory, seen = StandIn(), {"key": "timed"}, []
    monkeypatch.setattr(Host, "recall", lambda self, key: memory.get(key), raising=False)
    monkeypatch.setattr(Host, "remember", lambda self, key, value: memory.update({key: value}), raising=False)

    def prepare(session):
        seen.extend([session.deterministic, session.recall("key")])
        session.remember("key", "compiled")
        seen.append(session.recall("key"))
        session.time(lambda: None)

    with pytest.raises(hy.ProviderError, match="task 'toy': a deterministic plan times nothing"):
        run(hy.TaskGraph("g").library_task("toy", toy, Vouching.id, np.zeros(4), prepare=prepare), device=machine)
    assert seen == [True, None, "compiled"] and memory["key"] == "timed"


def test_nothing_depends_on_where_numpy_put_an_array():
    pool, alignments = np.zeros(128, np.float32), set()

    def note(operation):
        alignments.add(operation["out"].alignment)
        return []

    for start in (0, 1, 4, 16):
        run(hy.TaskGraph("g").library_task("toy", toy, Vouching.id, pool[start : start + 64], expand=note))
    assert alignments == {256}
