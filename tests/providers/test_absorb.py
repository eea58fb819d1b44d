"""What `Provider.absorb` gives, run as ordinary tasks."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import registry
from hybrid.devices.cuda.session import CudaSession
from hybrid.provider import Epilogue, Operation, ScalarFunction, as_view
from hybrid.providers import cublas, cublaslt, cudnn, cutlass, tuning
from tests.providers.support import BF16, assert_close, exact, poisoned, random, run_steps

F16, F32, F64 = np.float16, np.float32, np.float64
FUNCTIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softsign": lambda x: x / (1 + abs(x)),
}


def offers(described, out, *addends, scale=1.0, function=None):
    epilogue = Epilogue(
        as_view(out),
        scale,
        tuple(as_view(np.broadcast_to(addend, out.shape)) for addend in addends),
        function and ScalarFunction(FUNCTIONS[function]),
        None if function == "softsign" else function,
    )
    return list(registry.find(described.provider).absorb(described, epilogue))


def fused(library, *args, **keywords):
    (found,) = (offer for offer in offers(*args, **keywords) if isinstance(offer, Operation))
    assert found.provider == f"nvidia/{library}"
    run_steps([found])


def refusal(*args, **keywords):
    found = offers(*args, **keywords)
    assert found and all(isinstance(offer, str) for offer in found)
    return "; ".join(found)


def operands(dtype, m=24, k=32, n=16):
    a, b = (random((m, k)) / 4).astype(dtype), random((n, k), dtype).T
    return a, b, exact(a) @ exact(b)


@pytest.mark.parametrize("dtype", [F16, F32, F64])
def test_a_scale_a_bias_a_residual_and_relu_go_to_cublaslt(dtype):
    a, b, product = operands(dtype)
    bias, residual, out = random(16, dtype), random((24, 16), dtype), poisoned((24, 16), dtype)
    described = cublas.gemm(a, b, hy.temp(out.shape, dtype), alpha=3)
    fused("cublaslt", described, out, residual, bias, scale=-0.5, function="relu")
    assert_close(out, np.maximum(-1.5 * product + exact(bias) + exact(residual), 0))


def test_what_the_product_adds_already_is_kept():
    a, b, product = operands(F32)
    bias, old, out = random(16), random((24, 16)), poisoned((24, 16))
    fused("cublaslt", cublas.gemm(a, b, old, beta=0.5), out, bias, scale=3)
    assert_close(out, 3 * product + 1.5 * old + bias)
    expected = product + bias + out
    fused("cublaslt", cublaslt.matmul(a, b, old, bias=bias), out, out)
    assert_close(out, expected)
    fused("cublaslt", cutlass.gemm(a, b, old, bias=bias), out, function="relu")
    assert_close(out, np.maximum(product + bias, 0))


def test_a_vector_and_a_wider_output():
    a, b, product = operands(BF16)
    bias, residual, out = random(24), random(24), poisoned(24)
    fused("cublaslt", cublas.gemv(a, b[:, 0], hy.temp(24, BF16)), out, bias, residual)
    assert_close(out, product[:, 0] + bias + residual)


def test_what_cublaslt_cannot_match_goes_to_cutlass():
    a, b, product = operands(F16)
    bias, out = random(16), random((24, 16), F16)
    expected = FUNCTIONS["softsign"](2 * product + 0.5 * exact(out) + bias)
    fused("cutlass", cublas.gemm(a, b, out, alpha=np.full(1, 2, F32), beta=0.5), out, bias, function="softsign")
    assert_close(out, expected)


def test_the_approximate_gelu_is_for_16_bit_results_and_an_addend_is_never_narrowed():
    a, b, _ = operands(F16)
    described = cublas.gemm(a, b, hy.temp((24, 16), F16))
    narrow, wide = poisoned((24, 16), F16), poisoned((24, 16))
    assert [offer.provider for offer in offers(described, narrow, function="gelu_tanh")] == ["nvidia/cublaslt"]
    for (reason, other), words in [
        (offers(described, wide, function="gelu_tanh"), "three digits"),
        (offers(described, narrow, random(16)), "would round a float32 addend to float16"),
        (offers(cublaslt.matmul(a, b, wide, bias=random(16)), narrow), "would round a float32 addend to float16"),
    ]:
        assert words in reason and other.provider == "nvidia/cutlass"
    assert refusal(described, wide, random(16, F64)).count("would round a float64 addend") == 2


def test_products_say_why_they_refuse():
    (a, b, _), result, out = operands(F32, 16, 16, 16), poisoned((16, 16)), poisoned((16, 16))
    plain, row, full = cublas.gemm(a, b, result), random(16), random((16, 16))
    long = cublas.gemm(hy.temp((16, 4096), F16), hy.temp((4096, 16), F16), result)
    for reason, words in [
        (refusal(cublaslt.matmul(a, b, result, activation="relu"), out, row), "activation already"),
        (refusal(cublaslt.matmul(a, b, result, bias=row), out, scale=2), "bias too"),
        (refusal(cublas.gemm(a, b, result, alpha=row[:1]), out, scale=2), "read on the device"),
        (refusal(plain, out, scale=0), "zero or out of float32's range"),
        (refusal(cublas.gemm(a, b, result, alpha=1e30), out, scale=1e30), "zero or out of float32's range"),
        (refusal(plain, out, full, full), "one bias and one residual"),
        (refusal(plain, out, full, function="softsign"), "only if it is the output"),
        (refusal(plain, a, row), "it overlaps an input"),
        (refusal(plain, out, out[::-1]), "staging copy of residual"),
        (refusal(plain, out, row[:, None]), "staging copy of residual"),
        (refusal(plain, out.T, row), "staging copy into out"),
        (refusal(plain, out.astype(F16), row.astype(F16)), "product of float32 into float16"),
        (refusal(cublas.gemm(a, b, result, tf32=True), out, function="sigmoid"), "no tf32"),
        (refusal(cublas.gemv(a, row, result[0]), out[0], function="sigmoid"), "wasted on a vector"),
        (refusal(long, out, function="sigmoid"), "does not split a long sum"),
        (refusal(cublas.gemm(*[random((16, 16), np.complex64)] * 3), out), "complex64"),
    ]:
        assert words in reason
    assert offers(cublas.gemm(a, b, result, tf32=True), out, row)[0].options["tf32"]


def nhwc(shape, dtype=F16):
    return random(shape, dtype).transpose(0, 3, 1, 2)


def test_convolutions():
    x, w, bias = nhwc((2, 6, 6, 8)), nhwc((8, 2, 2, 8)) / F16(4), random(8, F16)
    result, residual, out = (nhwc((2, 6, 6, 8)) for _ in range(3))
    padded = np.pad(exact(x), [(0, 0), (0, 0), (0, 1), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3))
    sums, described = np.einsum("nchwij,kcij->nkhw", windows, exact(w)), cudnn.conv2d(x, w, result, padding="same")
    column = bias[:, None, None]
    fused("cudnn", described, out, residual, column, function="relu")
    assert_close(out, np.maximum(sums + exact(residual) + exact(column), 0), 2e-3)
    fused("cudnn", described, result, function="sigmoid")
    assert_close(result, FUNCTIONS["sigmoid"](sums), 2e-3)
    single = cudnn.conv2d(x.astype(F32), w.astype(F32), result.astype(F32), padding="same")
    for reason, words in [
        (refusal(described, out, scale=2), "does not scale"),
        (refusal(described, out.astype(F32)), "float16 into float32"),
        (refusal(described, out, column.astype(F32)), "would round"),
        (refusal(described, out, function="softsign"), "no epilogue for this function"),
        (refusal(described, x, column), "it overlaps an input"),
        (refusal(single, out.astype(F32), function="sigmoid"), "sigmoid in a kernel"),
        (refusal(cudnn.conv2d(x, w[:, :1], result, padding="same", groups=8), out, column), "narrow groups"),
        (refusal(cudnn.conv2d(x, w, result, padding="same", activation="relu"), out, column), "activation already"),
    ]:
        assert words in reason


def with_each_algorithm(monkeypatch, run):
    """Runs once for each candidate that timing could have chosen."""
    counts, turn = [1], 0

    def in_turn(session, key, candidates, *rest):
        counts.append(len(candidates))
        name = list(candidates)[turn % len(candidates)]
        return fastest(session, key, {name: candidates[name]}, *rest) or fastest(session, key, candidates, *rest)

    fastest = tuning.fastest
    monkeypatch.setattr(tuning, "fastest", in_turn)
    monkeypatch.setattr(CudaSession, "recall", lambda *_: None)
    monkeypatch.setattr(CudaSession, "remember", lambda *_: None)
    while turn < max(counts):
        yield run()
        turn += 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
@pytest.mark.parametrize("m, k, n", [(1, 256, 256), (8, 4096, 64), (37, 21, 19), (512, 256, 512)])
def test_cublaslt_keeps_nan_through_relu(monkeypatch, dtype, m, k, n):
    a, b, bias = random((m, k), dtype), random((n, k), dtype).T, random(n, dtype)
    b[3, 5] = np.nan

    def keeps():
        outs = np.zeros((2, m, n), dtype)
        run_steps([cublaslt.matmul(a, b, out, bias=c, activation="relu") for out, c in zip(outs, (None, bias))])
        return bool((np.isnan(exact(outs)) == (np.arange(n) == 5)).all())

    kept = list(with_each_algorithm(monkeypatch, keeps))
    assert all(kept), kept


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, channels, order", [(F16, 64, "K"), (F16, 4, "K"), (BF16, 16, "C"), (F32, 16, "C")])
def test_cudnn_keeps_nan_through_relu(monkeypatch, dtype, channels, order):
    x, w = (nhwc(shape, dtype).copy(order) for shape in [(2, 14, 14, channels), (32, 3, 3, channels)])
    w[5, 1, 1, 1] = np.nan

    def keeps():
        out = np.zeros_like(nhwc((2, 12, 12, 32), dtype), order=order)
        run_steps([cudnn.conv2d(x, w, out, activation="relu")])
        return bool((np.isnan(exact(out)) == (np.arange(32) == 5)[:, None, None]).all())

    kept = list(with_each_algorithm(monkeypatch, keeps))
    assert all(kept), kept
