"""Ordinary kernels get the instructions that a CUDA programmer would have chosen."""

import math
import re

import numpy as np
import pytest

import hybrid as hy

pytestmark = pytest.mark.nvidia

WIDE_LOAD = r"ld\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)"
WIDE_STORE = r"st\.global\.(v4\.[a-z]32|v2\.[a-z]64)"
ATOMIC = r"\b(atom|red)\."
N = 4096


def temp(*shape, dtype=np.float32):
    return hy.temp(shape, dtype)


def saxpy(a, x, y):
    for i in hy.parallel(len(x)):
        y[i] += a * x[i]


def gelu(x, bias, out):
    for i, j in hy.parallel(*x.shape):
        v = x[i, j] + bias[j]
        out[i, j] = 0.5 * v * (1 + math.erf(v / math.sqrt(2)))


def total(x, out):
    result = 0.0
    for i in hy.parallel(len(x)):
        result += x[i]
    out[0] = result / len(x)


def softmax(x, out):
    for i in hy.parallel(x.shape[0]):
        top, added = -math.inf, np.float32(0)
        for j in hy.parallel(x.shape[1]):
            top = max(top, x[i, j])
        for j in hy.parallel(x.shape[1]):
            added += math.exp(x[i, j] - top)
        for j in hy.parallel(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - top) / added


def gemv(a, x, y):
    for i, j in hy.parallel(*a.shape):
        y[i] += a[i, j] * x[j]


ORDINARY = {
    "saxpy": (saxpy, 2.5, temp(N * N), temp(N * N)),
    "saxpy with a tail": (saxpy, 2.5, temp(N * N + 3), temp(N * N + 3)),
    "saxpy in float16": (saxpy, 2.5, temp(N * N, dtype=np.float16), temp(N * N, dtype=np.float16)),
    "gelu": (gelu, temp(N, 1536), temp(1536), temp(N, 1536)),
    "gelu by columns": (gelu, temp(1536, N).T, temp(1536), temp(1536, N).T),
    "sum": (total, temp(N * N), temp(1)),
    "softmax of short rows": (softmax, temp(N, 128), temp(N, 128)),
    "softmax of long rows": (softmax, temp(N, N), temp(N, N)),
    "gemv": (gemv, temp(N, N), temp(N), temp(N)),
    "transposed gemv": (gemv, temp(N, N).T, temp(N), temp(N)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_wide_accesses_and_nothing_slow(name):
    function, *args = ORDINARY[name]
    ptx = hy.compile(function, *args).ptx
    assert re.search(WIDE_LOAD, ptx)
    assert re.search(WIDE_STORE, ptx) or function in (total, gemv)
    assert "shfl.sync" in ptx or function in (saxpy, gelu)
    assert not re.search(r"\.f64|\.local|(div|rem)\.[su]64|\b(atom|red)\.\S*f32", ptx)


@pytest.mark.parametrize("shape, dtype", [((N, 1024), "f4"), ((64, 192), "f4"), ((64, 384), "f2"), ((1, 576), "f2")])
def test_a_row_is_loaded_once(shape, dtype):
    ptx = hy.compile(softmax, *(temp(*shape, dtype=dtype) for _ in range(2))).ptx
    assert ptx.count("ld.global") == ptx.count("st.global")


def test_a_misaligned_array_gets_narrow_accesses():
    assert not re.search(WIDE_LOAD, hy.compile(saxpy, 2.5, temp(N + 1)[1:], temp(N + 1)[1:]).ptx)


def test_distinct_elements_need_no_atomics():
    def kernel(x, n, a, b, c, d, e):
        for i in hy.parallel(n[0]):
            a[i] += x[i]
        for i in hy.parallel(range(1, 100, 3)):
            a[-i] += x[i]
            b[2 * i] += x[i]
            b[2 * i + 1] += x[i]
            for k in range(4):
                c[4 * i + k] += x[k]
        for i, j in hy.parallel(30, 20):
            a[20 * i + j] += 1
            d[j, i] *= 2
            e[i + j, j] += 1
        for i in hy.parallel(30):
            for j in hy.parallel(20):
                d[i, j] += x[j]
                a[i] += x[j]

    source = hy.compile(kernel, temp(N), temp(1, dtype=np.int32), *(temp(N) for _ in "abc"), temp(64, 64), temp(64, 64))
    assert not re.search(ATOMIC, source.ptx)


def test_a_fixed_element_is_a_reduction():
    def kernel(x, at, out):
        k = at[0]
        for i in hy.parallel(len(x)):
            if x[i] > 0:
                out[k] += x[i]

    assert "atomicAdd" not in hy.compile(kernel, temp(N * N), temp(1, dtype=np.int32), temp(8)).source


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_a_histogram_uses_the_hardware_addition(dtype):
    def kernel(keys, bins):
        for i in hy.parallel(len(keys)):
            bins[keys[i]] += 1

    ptx = hy.compile(kernel, temp(N, dtype=np.uint8), temp(256, dtype=dtype)).ptx
    assert re.search(ATOMIC + r"\S*add", ptx) and ".cas" not in ptx


def test_local_arrays_never_exceed_shared_memory():
    def kernel(x):
        for i in hy.parallel(x.shape[0]):
            for k in (1, 2, 3):
                saved = hy.local(x.shape[1], x.dtype)
                for j in hy.parallel(x.shape[1]):
                    saved[j] = x[i, j] * k
                for j in hy.parallel(x.shape[1]):
                    x[i, j] = saved[-1 - j]

    assert hy.compile(kernel, temp(N, 8000)).cubin


def test_the_source_does_not_vary():
    """Or the disk cache would miss."""
    assert len({hy.compile(*ORDINARY[name]).source for name in ["transposed gemv"] * 4}) == 1


def test_serial_loops_and_neighbouring_elements_load_wide():
    def kernel(x, pixels, out):
        for i in hy.parallel(len(x)):
            r, g, b, a = pixels[i]
            running = r + g + b * a
            for j in range(x.shape[1]):
                running += x[i, j]
                out[i, j] = running

    ptx = hy.compile(kernel, temp(N, N, dtype=np.float16), temp(N, 4), temp(N, N)).ptx
    accesses = re.findall(r"(?:ld|st)\.global\S*", ptx)
    assert accesses and all(re.match(f"{WIDE_LOAD}|{WIDE_STORE}", access) for access in accesses)


def test_a_row_that_is_written_twice_is_stored_once():
    def kernel(x, out):
        for i in hy.parallel(len(x)):
            added = np.float32(0)
            for j in hy.parallel(x.shape[1]):
                out[i, j] = np.exp(x[i, j])
                added += out[i, j]
            for j in hy.parallel(x.shape[1]):
                out[i, j] /= added

    ptx = hy.compile(kernel, temp(N, N), temp(N, N)).ptx
    assert ptx.count("st.global") == ptx.count("ld.global") > 0


def test_interleaved_pairs_move_wide():
    def rotate(x, cos, sin, out):
        for t, d in hy.parallel(*cos.shape):
            a, b = x[t, 2 * d], x[t, 2 * d + 1]
            out[t, 2 * d], out[t, 2 * d + 1] = a * cos[t, d] - b * sin[t, d], a * sin[t, d] + b * cos[t, d]

    ptx = hy.compile(rotate, *(temp(N, n, dtype=np.float16) for n in (128, 64, 64, 128))).ptx
    assert all(re.match(f"{WIDE_LOAD}|{WIDE_STORE}", access) for access in re.findall(r"(?:ld|st)\.global\S*", ptx))


def test_a_flat_index_split_in_two_needs_no_atomic():
    def kernel(x, y):
        for i in hy.parallel(len(x)):
            y[i // 100, i % 100] += x[i]

    assert not re.search(ATOMIC, hy.compile(kernel, temp(5000), temp(50, 100)).ptx)
