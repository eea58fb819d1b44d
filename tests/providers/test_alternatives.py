"""What `Provider.alternatives` gives, run as ordinary tasks."""

import functools
import itertools

import numpy as np
import pytest
from scipy import sparse, special

import hybrid as hy
from hybrid import registry
from hybrid.provider import Kernel
from hybrid.providers import cublas, cublaslt, cudnn, cusparse
from tests.jit.parallel_support import everywhere
from tests.providers.support import BF16, E4M3, TOLERANCE, assert_close, exact, poisoned, random, run_steps

F16, F32, F64, C64 = np.float16, np.float32, np.float64, np.complex64


def ways(op, *args, **keywords):
    described = op(*args, **keywords)
    return registry.find(described.provider).alternatives(described)


class Trials:
    """Each alternative of each operation, with an output of its own."""

    def __init__(self):
        self.steps, self.results = [], []

    def add(self, make, start, expected, only=slice(None)):
        """`make(out)` gives the alternatives. Returns their names."""
        names = list(make(start))
        assert names
        for name in names[only]:
            out = np.copy(start)
            self.steps += make(out)[name]
            self.results.append((name, out, np.asarray(expected)))
        return names

    def check(self, device=None):
        run_steps(self.steps, device)
        for number, (name, out, expected) in enumerate(self.results):
            finite = np.isfinite(expected)
            try:
                np.testing.assert_array_equal(exact(out)[~finite], expected[~finite])
                assert_close(out[finite], expected[finite], TOLERANCE.get(out.dtype.name))
            except AssertionError as error:
                error.add_note(f"in trial {number}, {name}")
                raise


@everywhere
def test_every_tiling_of_a_layer(where):
    a, b, bias, residual = random((4, 40)), random((40, 12)), random(12), random((4, 1), F16)
    a[1, 3] = np.nan
    trials, expected = Trials(), np.maximum(exact(a) @ exact(b) + bias + exact(residual), 0)
    names = trials.add(
        lambda out: ways(cublaslt.matmul, a, b, out, bias=bias, residual=residual, activation="relu"),
        poisoned((4, 12)),
        expected,
    )
    assert [name.partition("tiles of ")[2] for name in names] == ["1 x 4", "2 x 4", "4 x 4"]
    trials.check(where)


def test_products_in_any_layout_and_type():
    trials, first, last = Trials(), slice(1), slice(-1, None)
    w, x, y = random((6, 300), BF16), random(600, BF16)[::-2], random(6)
    trials.add(lambda out: ways(cublas.gemv, w, x, out, alpha=2, beta=-1), y, 2 * exact(w) @ exact(x) - y)
    a, b, zero = random((2, 1, 17, 3), F64).swapaxes(-1, -2), random((3, 17, 5), F64), np.zeros((1, 1), np.int8)
    trials.add(lambda out: ways(cublas.gemm, a, b, out, beta=zero), poisoned((2, 3, 3, 5), F64), a @ b, last)
    c, d, bias, z = random((5, 3), F16), random((3, 7), F16), random(7), random((7, 5), F16).T
    h = exact(c) @ exact(d) + exact(bias.astype(F16)) + exact(z)
    trials.add(
        lambda out: ways(cublaslt.matmul, c, d, out, bias=bias, residual=out, activation="gelu_tanh"),
        z,
        h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))),
    )
    e, f, scale = random((1, 32), E4M3), random((32, 2), E4M3), np.array(3.0)
    trials.add(
        lambda out: ways(cublaslt.matmul, e, f, out, scale_a=scale, scale_b=0.5),
        poisoned((1, 2)),
        1.5 * exact(e) @ exact(f),
        first,
    )
    trials.add(lambda out: ways(cublas.gemm, c[:, :0], d[:0], out, beta=2), z, 2 * exact(z), first)
    trials.check()


def test_gemm_through_cublaslt():
    a, b, start, trials = random((300, 400)), random((200, 400)).T, random((200, 300)).T, Trials()
    expected = 2 * exact(a) @ exact(b) - 0.5 * start
    names = trials.add(lambda out: ways(cublas.gemm, a, b, out, alpha=2, beta=-0.5), start, expected)
    assert names == ["cuBLASLt"]  # it is too large for a kernel
    trials.check()
    assert ways(cublas.gemm, a, b, start, tf32=True)["cuBLASLt"][0].options["tf32"]
    assert not ways(cublas.gemm, a, b, start, alpha=np.ones(1))


def test_no_kernel_is_offered_where_it_would_race_or_has_no_such_type():
    x, w, image = random((8, 8)), random((8, 8)), random((1, 1, 8, 8))
    for found in [
        ways(cublaslt.matmul, x, w, x),
        ways(cublaslt.matmul, w, w, x, residual=x[::-1]),
        ways(cublaslt.matmul, w, w, x, bias=x[0]),
        ways(cublas.gemv, w, w[0], x[0], alpha=x[0, :1]),
        ways(cublas.gemm, *(random((8, 8), C64) for _ in range(3))),
        ways(cublas.dot, x[0], w[0], x[0, :1]),
        ways(cublas.axpy, 2, x[::-1], x),
        ways(cublas.scal, x[0, :1], x),
        ways(cublas.nrm2, random(8, F64), random(1, F64)),
        ways(cusparse.spmv, sparse.csr_array(w), x[0], x[0]),
        ways(cusparse.spmv, sparse.csc_array(w), x[0], x[1]),
        ways(cudnn.softmax, x, x.T),
        ways(cudnn.layer_norm, w, x, weight=x[0]),
        ways(cudnn.max_pool2d, image, image, 3, stride=1, padding=1),
    ]:
        assert not found


@pytest.mark.nvidia
@pytest.mark.parametrize(
    "a, b",
    [
        (hy.temp((8, 256), F32), hy.temp((256, 256), F32)),
        (hy.temp((1, 2048), BF16), hy.temp((512, 2048), BF16).T),
    ],
    ids=["by rows", "by columns"],
)
def test_operands_are_loaded_sixteen_bytes_at_a_time(a, b):
    (kernel,) = list(ways(cublaslt.matmul, a, b, hy.temp((len(a), b.shape[1]), a.dtype)).values())[1]
    loads = [
        line.split()[0] for line in hy.compile(kernel.function, *kernel.args).ptx.splitlines() if "ld.global" in line
    ]
    assert loads and all(".v4." in load for load in loads)


def test_vectors():
    trials, x, y, alpha = Trials(), random(300, F16), random(600, F16)[::-2], np.array([[-2.0]])
    trials.add(lambda out: ways(cublas.dot, x, y, out), poisoned(1, F16), [exact(x) @ exact(y)])
    z = random(40, C64)
    trials.add(lambda out: ways(cublas.dot, z, z[::-1], out, conjugate=True), poisoned((), C64), np.vdot(z, z[::-1]))
    trials.add(lambda out: ways(cublas.dot, x[:0], x[:0], out), poisoned(1, F16), [0])
    for size in (1e30, 1e-30):
        v = random((5, 7)) * F32(size)
        trials.add(lambda out, v=v: ways(cublas.nrm2, v, out), poisoned(1), [np.linalg.norm(exact(v))])
    p, q = random((5, 7)), random((7, 5)).T
    trials.add(lambda out: ways(cublas.axpy, alpha, p, out), q, q - 2 * exact(p))
    trials.add(lambda out: ways(cublas.axpy, 2, out, out), q, 3 * exact(q))
    trials.add(lambda out: ways(cublas.scal, 1j, out), z[0, ...], 1j * z[0])
    trials.check()


@everywhere
def test_sparse_rows(where):
    rng, trials = np.random.default_rng(0), Trials()
    lengths = [0, 5, 1, 3, 0, 5, 2, 0]
    short = sparse.csr_array(random((8, 50), F64) * (rng.random((8, 50)).argsort() < np.c_[lengths]))
    x = random(50, F64)
    x[short.indices[5]] = np.inf  # which the row before it loads, and must not use
    names = trials.add(lambda out: ways(cusparse.spmv, short, x, out), poisoned(8, F64), short @ x)
    assert names == ["a kernel, a thread a row of up to 5"]
    long = sparse.coo_array((random(400), rng.integers(0, [[9], [60]], (2, 400))), (10, 60))
    y, start, beta = random(120, F16)[::2], random(10), np.array([0.5])
    expected = 3 * (long.astype(F64) @ exact(y)) + 0.5 * start
    names = trials.add(lambda out: ways(cusparse.spmv, long, y, out, alpha=3, beta=beta), start, expected)
    assert len(names) == 2 and all("threads a row" in name for name in names)
    trials.check(where)


def test_a_matrix_with_one_very_long_row_is_left_to_the_library():
    a = sparse.vstack([np.ones((1, 5000)), sparse.eye_array(5000)], format="csr")
    assert not ways(cusparse.spmv, a, np.ones(5000), np.ones(5001))


def test_activations_softmax_and_norms():
    trials, x = Trials(), random((3, 6, 20))
    x[0, 0, 7], x[0, 1, 7], x[0, 2, 7], x[0, 3], x[1, :, 4] = np.nan, np.inf, -np.inf, -np.inf, -np.inf
    wide, out = exact(x), poisoned(x.shape)
    with np.errstate(all="ignore"):
        trials.add(lambda out: ways(cudnn.relu, out, out), x, np.maximum(wide, 0))
        trials.add(lambda out: ways(cudnn.sigmoid, x, out), out, special.expit(wide))
        trials.add(lambda out: ways(cudnn.tanh, x[2, 0, 0, ...], out), poisoned(()), np.tanh(wide[2, 0, 0]))
        trials.add(lambda out: ways(cudnn.softmax, out, out), x, special.softmax(wide, -1))
        assert len(trials.add(lambda out: ways(cudnn.softmax, x, out, axis=1), out, special.softmax(wide, 1))) == 2
        weight, bias = random((6, 20), F64), random((6, 20), F16)
        normal = (wide - wide.mean((1, 2), keepdims=True)) / np.sqrt(wide.var((1, 2), keepdims=True) + 1e-5)
        trials.add(lambda out: ways(cudnn.layer_norm, x, out, weight=weight, bias=bias), out, normal * weight + bias)
    row = (random(300) * 100).astype(F16)  # its squares overflow float16
    trials.add(lambda out: ways(cudnn.rms_norm, out, out), row, exact(row) / np.sqrt(np.mean(exact(row) ** 2)))
    trials.check()


def pooled(x, size, stride, padding, shape, reduce):
    """`reduce` is given the pixels of a window, and its area with the padding but without what overhangs that."""
    out = np.empty(shape)
    for i, j in itertools.product(*map(range, shape[2:])):
        starts = i * stride - padding, j * stride - padding
        area = np.prod([min(size, n + padding - start) for start, n in zip(starts, x.shape[2:])])
        window = exact(x)[(..., *(slice(max(start, 0), start + size) for start in starts))]
        out[..., i, j] = reduce(window, area)
    return out


def test_pooling():
    trials, x = Trials(), random((2, 10, 8, 8), F16).transpose(0, 3, 1, 2)
    x[0, 0, 0, 0], x[0, 1, 3, 3], x[0, 2] = np.nan, np.inf, -np.inf
    for op, size, stride, padding, shape, keywords, reduce in [
        (cudnn.max_pool2d, 3, 2, 1, (6, 5), {"ceil_mode": True}, lambda window, _: window.max((2, 3))),
        (cudnn.max_pool2d, 6, 4, 2, (3, 2), {}, lambda window, _: window.max((2, 3))),
        (cudnn.avg_pool2d, 3, 2, 1, (6, 5), {"ceil_mode": True}, lambda window, area: window.sum((2, 3)) / area),
        (cudnn.avg_pool2d, 6, 4, 2, (3, 2), {"count_include_pad": False}, lambda window, _: window.mean((2, 3))),
    ]:
        keywords = {"window": size, "stride": stride, "padding": padding, **keywords}
        start = poisoned((2, *shape, 8), F16).transpose(0, 3, 1, 2)
        expected = pooled(x, size, stride, padding, start.shape, reduce)
        trials.add(lambda out, op=op, keywords=keywords: ways(op, x, out, **keywords), start, expected)
    assert len(trials.steps) == 6 and all(isinstance(step, Kernel) for step in trials.steps)
    trials.check()


@pytest.mark.nvidia
def test_pooling_loads_eight_channels_at_a_time():
    x, out = (hy.temp((4, side, side, 64), F16).transpose(0, 3, 1, 2) for side in (112, 56))
    ((kernel,),) = ways(cudnn.max_pool2d, x, out, 3, stride=2, padding=1).values()
    ptx = hy.compile(kernel.function, *kernel.args).ptx
    assert ptx.count("ld.global") == ptx.count("ld.global.nc.v4") == 9


def attention(q, k, v, causal=False, scale=None, kv_lengths=None):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, h, i in np.ndindex(q.shape[:3]):
        length = k.shape[2] if kv_lengths is None else min(max(int(kv_lengths[b]), 0), k.shape[2])
        seen = min(i + 1 + (length - q.shape[2] if causal == "bottom_right" else 0), length) if causal else length
        if seen > 0:
            keys, values = (exact(x[b, h * k.shape[1] // q.shape[1], :seen]) for x in (k, v))
            scores = keys @ exact(q[b, h, i]) * (q.shape[3] ** -0.5 if scale is None else scale)
            out[b, h, i] = special.softmax(scores) @ values
    return out


@pytest.mark.parametrize(
    "dtype, queries, keys, sizes, keywords",
    [
        (F16, 70, 200, (32, 32), {"kv_lengths": np.array([130, 999, -1]), "causal": "bottom_right"}),
        (BF16, 37, 21, (20, 40), {"causal": True, "scale": -0.5}),
        (F16, 1, 65, (128, 7), {"kv_lengths": np.array([0, 64, 3], np.uint8), "scale": np.zeros(1)}),
    ],
)
def test_attention(dtype, queries, keys, sizes, keywords):
    q, k = random((3, queries, 2, sizes[0]), dtype).swapaxes(1, 2), random((3, 1, keys, sizes[0]), dtype)
    v = random((3, 1, keys, sizes[1]), dtype)
    q[1, 0, -1, 0] = np.nan
    for b, length in enumerate(keywords.get("kv_lengths", ())):
        k[b, :, max(length, 0) :] = v[b, :, max(length, 0) :] = np.nan
    trials, expected = Trials(), attention(q, k, v, **keywords)
    trials.add(lambda out: ways(cudnn.sdpa, q, k, v, out, **keywords), poisoned(expected.shape, dtype), expected)
    trials.check()


@pytest.mark.parametrize(
    "dtype, heads, keys, sizes, keywords",
    [
        (BF16, (6, 2), 300, (64, 64), {"kv_lengths": np.array([257, 1, 0]), "causal": "bottom_right"}),
        (F16, (2, 2), 9, (20, 7), {"scale": -0.5}),
        (F32, (2, 1), 2100, (4, 4), {"kv_lengths": np.array([9999, 2049, -1]), "scale": 0}),
        pytest.param(F32, (4, 1), 70, (128, 96), {"causal": True}, marks=pytest.mark.gpu),
        pytest.param(
            F16, (32, 8), 9000, (128, 128), {"kv_lengths": np.array([9000, 513, 8191])}, marks=pytest.mark.gpu
        ),
        pytest.param(BF16, (96, 12), 77, (256, 256), {}, marks=pytest.mark.gpu),
    ],
)
def test_attention_for_one_query(dtype, heads, keys, sizes, keywords):
    q, k = random((3, heads[0], 1, sizes[0]), dtype), random((3, keys, heads[1], sizes[0]), dtype).swapaxes(1, 2)
    v = random((3, heads[1], keys, sizes[1]), dtype)
    q[1, 0, 0, 0] = np.nan
    for b, length in enumerate(keywords.get("kv_lengths", ())):
        k[b, :, max(length, 0) :] = v[b, :, max(length, 0) :] = np.nan
    trials, expected = Trials(), attention(q, k, v, **keywords)
    names = trials.add(
        lambda out: ways(cudnn.sdpa, q, k, v, out, **keywords), poisoned(expected.shape, dtype), expected
    )
    assert all("warps for" in name for name in names)
    trials.check()


def test_attention_takes_huge_scores_and_leaves_long_sequences_to_the_library():
    q, k, v = (random((1, 1, 16, 16), BF16) for _ in range(3))
    q, k, trials = q * BF16(2**40), k * BF16(2**40), Trials()
    trials.add(lambda out: ways(cudnn.sdpa, q, k, v, out), poisoned(q.shape, BF16), attention(q, k, v))
    trials.check()
    one, ones, trials = np.ones((1, 1, 1, 1), F32), np.ones((1, 1, 3, 1), F32), Trials()
    for scores, expected in (([3e38, 0, 1], 1), ([-3e38] * 3, 1), ([-np.inf] * 3, np.nan)):
        make = functools.partial(ways, cudnn.sdpa, one, np.reshape(F32(scores), ones.shape), ones, scale=1)
        trials.add(make, poisoned(one.shape), one * expected)
    trials.check()
    long = np.zeros((1, 1, 1025, 16), BF16)
    assert not ways(cudnn.sdpa, q, long, long, v) and not ways(cudnn.sdpa, q, k, v, q)
