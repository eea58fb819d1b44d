"""`plan.verify()` raises no alarm over a real GPU's own rounding, in kernels and in libraries."""

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas, cublaslt, cudnn, cufft, cusparse
from tests.hybrid.test_verify import call, normal, one_task, row_sums, scatter, verify
from tests.hybrid.toys import blank


def total(x, out):
    for i in hy.parallel(len(x)):
        out[0] += x[i]


def columns(x, out):
    for i, j in hy.parallel(*x.shape):
        out[j] += x[i, j]


def cancelling(x, out):
    for i in hy.parallel(len(x)):
        v = x[i]
        out[i, 0], out[i, 1], out[i, 2] = v * v - v * v, np.exp(v * 1e-4) - 1, np.sin(v) ** 2 + np.cos(v) ** 2 - 1
        out[i, 3], out[i, 4] = np.tanh(v) / (v * 0.7 - 0.1), np.log(abs(v)) + v * np.sqrt(abs(v)) + v**3


def thresholds(x, out):
    for i in hy.parallel(len(x)):
        out[i] = int(np.exp(x[i]) * 1000 + x[i] * 0.3) + 1000 * (np.sin(x[i]) > 0.5)


def mandelbrot(c, out):
    for i in hy.parallel(len(c)):
        z, n = c[i], 0
        while n < 300 and abs(z) < 2:
            z, n = z * z + c[i], n + 1
        out[i] = n


def serial_product(a, b, out):
    for i, j in hy.parallel(*out.shape):
        s = np.float32(0)
        for k in range(len(b)):
            s += a[i, k] * b[k, j]
        out[i, j] = s


def warp_totals(ctx, x, out):
    s = ctx.warp_sum(x[ctx.global_idx] * x[ctx.global_idx] - 1)
    if ctx.lane == 0:
        ctx.atomic_add(out, 0, s)


def tensor_cores(ctx, a, b, out):
    c = ctx.mma_fragment(0, np.float32)
    for k in range(0, len(b), 16):
        c = ctx.mma(ctx.mma_load_a(a, 16 * ctx.group_idx, k), ctx.mma_load_b(b, k, 0), c)
    ctx.mma_store(c, out, 16 * ctx.group_idx, 0)


def halves(n, dtype=np.float32):
    """Its sum is 0, by way of partial sums that are huge."""
    x = np.abs(normal(n // 2, dtype=dtype))
    return np.concatenate([x, -x[::-1]])


N = 1 << 18
KEYS = np.random.default_rng(0).integers(0, 100, N)
KERNELS = {
    "cancelling sum": lambda: one_task(total, halves(16 * N), blank(1)),
    "float64 sum": lambda: one_task(total, np.full(16 * N, 0.1), np.zeros(1)),
    "float16 sum": lambda: one_task(total, normal(N, dtype=np.float16), np.zeros(1, np.float16)),
    "complex sum": lambda: one_task(total, normal(N, dtype=np.complex64), np.zeros(1, np.complex64)),
    "overflowing sum": lambda: one_task(total, np.float32([3e38, 3e38, -3e38, -3e38] * 64), blank(1)),
    "rows": lambda: one_task(row_sums, normal(4096, 300), blank(4096)),
    "columns": lambda: one_task(columns, np.full((N // 4, 16), 0.1, np.float32), blank(16)),
    "atomics": lambda: one_task(scatter, halves(N), KEYS, blank(100)),
    "sorted atomics": lambda: one_task(scatter, np.float32([1e3, -1e3] * (N // 2)) + normal(N), KEYS * 0, blank(1)),
    "float16 atomics": lambda: one_task(scatter, normal(N // 8, dtype=np.float16), KEYS, np.zeros(100, np.float16)),
    "functions": lambda: one_task(cancelling, normal(N), np.zeros((N, 5), np.float32)),
    "float64 functions": lambda: one_task(cancelling, normal(N, dtype=float), np.zeros((N, 5))),
    "float16 functions": lambda: one_task(cancelling, normal(N, dtype=np.float16), np.zeros((N, 5), np.float16)),
    "complex functions": lambda: one_task(cancelling, normal(N, dtype=np.complex64), np.zeros((N, 5), np.complex64)),
    "fast math": lambda: one_task(cancelling, normal(N), np.zeros((N, 5), np.float32), options=["--use_fast_math"]),
    "thresholds": lambda: one_task(thresholds, normal(N), np.zeros(N, np.int32)),
    "chaos": lambda: one_task(mandelbrot, normal(N // 8, dtype=np.complex64) / 2, np.zeros(N // 8, np.int32)),
    "products": lambda: one_task(serial_product, normal(128, 256), normal(256, 128), np.zeros((128, 128), np.float32)),
    "warps": lambda: one_task(warp_totals, normal(N // 8), blank(1), grid=hy.Grid(N // 1024, 128)),
    "tensor cores": lambda: one_task(
        tensor_cores,
        normal(1024, 64, dtype=np.float16),
        normal(64, 8, dtype=np.float16),
        np.zeros((1024, 8), np.float32),
        grid=hy.Grid(64, 32),
    ),
}


def product(dtype, function=cublas.gemm, k=2048, change=np.asarray, out=None, **keywords):
    a, b = change(normal(256, k, dtype=dtype)), change(normal(k, 256, dtype=dtype))
    return call(function, a, np.asfortranarray(b), shape=(256, 256), dtype=out, **keywords)


def attention(dtype, spread=1):
    q, k, v = (normal(3, 2, 4, 200, 64) * spread).astype(dtype)
    return call(cudnn.sdpa, q, k, v, shape=q.shape, causal=True)


def convolution(dtype, **keywords):
    x, w = normal(8, 64, 48, 48, dtype=dtype), normal(64, 64, 3, 3, dtype=dtype)
    return call(cudnn.conv2d, x, w, shape=x.shape, padding=1, **keywords)


def sparse_product():
    from scipy import sparse

    matrix = sparse.random(2000, 2000, 0.05, "csr", np.float32, 0)
    return call(cusparse.spmv, matrix, normal(2000), shape=2000)


def masked(x):
    x[0], x[1:, ::3] = -np.inf, -np.inf
    return x


LIBRARIES = {
    **{f"gemm {np.dtype(t)}": lambda t=t: product(t) for t in ("f2", ml_dtypes.bfloat16, "f4", "f8", "c8")},
    "gemm of positives": lambda: product(np.float32, k=16384, change=np.abs),
    "gemm into float32": lambda: product(np.float16, change=np.abs, out=np.float32),
    "tf32": lambda: product(np.float32, tf32=True),
    "tf32 of positives": lambda: product(np.float32, change=np.abs, tf32=True),
    "float8": lambda: product(ml_dtypes.float8_e4m3fn, cublaslt.matmul, out=np.float32),
    "gelu": lambda: product(np.float32, cublaslt.matmul, k=4, activation="gelu_tanh"),
    "float64 gelu": lambda: product(np.float64, cublaslt.matmul, k=4, activation="gelu_tanh"),
    "float16 gelu": lambda: product(np.float16, cublaslt.matmul, k=8, activation="gelu_tanh"),
    "dot": lambda: call(cublas.dot, halves(4 * N), np.ones(4 * N, np.float32), shape=1),
    "nrm2": lambda: call(cublas.nrm2, normal(4 * N), shape=1),
    "fft with a peak": lambda: call(cufft.fft, normal(512, 512, dtype="c8") + 1000, shape=(512, 512), axes=(0, 1)),
    "prime fft": lambda: call(cufft.fft, normal(4, 10007, dtype="c16"), shape=(4, 10007)),
    "irfft": lambda: call(cufft.irfft, normal(64, 513, dtype="c8"), shape=(64, 1024), dtype=np.float32),
    "attention": lambda: attention(np.float16),
    "sharp attention": lambda: attention(ml_dtypes.bfloat16, 4),
    "convolution": lambda: convolution(np.float32),
    "tf32 convolution": lambda: convolution(np.float32, tf32=True),
    "float16 convolution": lambda: convolution(np.float16, activation="gelu"),
    "softmax": lambda: call(cudnn.softmax, masked(normal(64, 1000) * 20), shape=(64, 1000)),
    "tanh": lambda: call(cudnn.tanh, normal(64, 1000), shape=(64, 1000)),
    "layer norm": lambda: call(cudnn.layer_norm, normal(64, 1000) + 100, shape=(64, 1000)),
    "spmv": sparse_product,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*KERNELS, *LIBRARIES])
def test_the_gpus_own_rounding_is_no_alarm(name):
    report = verify((KERNELS | LIBRARIES)[name]())
    assert report and report.checked == ("t",), report


@pytest.mark.gpu
def test_a_queue_filled_through_an_atomic_is_unchecked():
    def compact(ctx, x, count, out):
        if x[ctx.global_idx] > 0:
            out[ctx.atomic_add(count, 0, 1)] = x[ctx.global_idx]

    report = verify(one_task(compact, normal(N), np.zeros(1, np.int32), blank(N), grid=hy.Grid(N // 256, 256)))
    assert report and report.unchecked == ("t",)
