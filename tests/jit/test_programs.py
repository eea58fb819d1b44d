"""Realistic kernels, as users write them, against plain Python."""

import math

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from tests.support import agree

f32, i32, u8, u32, u64 = np.float32, np.int32, np.uint8, np.uint32, np.uint64
PROGRAMS = {}


def R(*shape, t=f32):
    return np.random.default_rng(shape).standard_normal(shape).astype(t)


def I(high, *shape, t=i32):
    return np.random.default_rng(shape).integers(0, high, shape).astype(t)


def Z(*shape, t=f32):
    return np.zeros(shape, t)


def program(make, tol=2e-4):
    def register(function):
        PROGRAMS[function.__name__] = function, make, tol
        return function

    return register


@program(lambda: (2.5, R(4096), R(4096)))
def saxpy(a, x, y):
    for i in hy.parallel(len(x)):
        y[i] += a * x[i]


@program(lambda: (R(34, 64), Z(34, 64)))
def stencil(u, v):
    n, m = u.shape
    for i, j in hy.parallel(range(1, n - 1), range(1, m - 1)):
        v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@program(lambda: (R(6, 7, 16), Z(6, 7, 16)))
def periodic(u, v):
    a, b, c = u.shape
    for i, j, k in hy.parallel(*u.shape):
        s = -6 * u[i, j, k]
        for di, dj, dk in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
            s += u[(i + di) % a, (j + dj) % b, (k + dk) % c] + u[i - di, j - dj, k - dk]
        v[i, j, k] = s


@program(lambda: (R(70, 3), abs(R(70)), Z(70, 3)), 2e-3)
def nbody(p, m, acc):
    for i in hy.parallel(len(p)):
        ax = ay = az = 0.0
        for j in range(len(p)):
            if i == j:
                continue
            dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            w = m[j] * (dx**2 + dy**2 + dz**2 + 1e-2) ** -1.5
            ax += w * dx
            ay += w * dy
            az += w * dz
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az


@program(lambda: (Z(17, 23, t=i32),))
def mandelbrot(out):
    h, w = out.shape
    for y, x in hy.parallel(h, w):
        c = complex(-2.01 + 3 * x / w, -1.01 + 2 * y / h)
        z, n = 0j, 0
        while abs(z) <= 2 and n < 20:
            z = z * z + c
            n += 1
        out[y, x] = n


@program(lambda: (I(256, 64, 64, t=u8), Z(256, t=i32)))
def histogram(image, bins):
    for i, j in hy.parallel(*image.shape):
        bins[image[i, j]] += 1


@program(lambda: (R(2048), R(2048), Z(16)))
def weighted_histogram(x, w, bins):
    for i in hy.parallel(x.size):
        b = int(math.floor(x[i] * 4)) + 8
        if 0 <= b < len(bins):
            bins[b] += w[i]


def csr():
    ptr = np.concatenate([[0], np.cumsum(I(50, 40))]).astype(i32)
    return ptr, I(40, int(ptr[-1])), R(int(ptr[-1])), R(40), Z(40)


@program(csr)
def spmv(ptr, col, val, x, y):
    for i in hy.parallel(len(y)):
        s = 0.0
        for k in range(ptr[i], ptr[i + 1]):
            s += val[k] * x[col[k]]
        y[i] = s


@program(csr)
def spmv_warp(ptr, col, val, x, y):
    for i in hy.parallel(len(y)):
        y[i] = 0
        for k in hy.parallel(range(ptr[i], ptr[i + 1])):
            y[i] += val[k] * x[col[k]]


@program(lambda: (R(12, 20), R(20, 16), Z(12, 16)))
def matmul(a, b, c):
    for i, j in hy.parallel(*c.shape):
        c[i, j] = 0
        for k in range(a.shape[1]):
            c[i, j] += a[i, k] * b[k, j]


@program(lambda: (R(12, 20), R(20, 16), Z(12, 16)))
def matmul_3d(a, b, c):
    for i, j, k in hy.parallel(*c.shape, a.shape[1]):
        c[i, j] += a[i, k] * b[k, j]


def dot(u, v):
    s = f32(0)
    for k in hy.parallel(len(u)):
        s += f32(u[k]) * f32(v[k])
    return s


@program(lambda: (R(3, 5, 64, t=np.float16), R(3, 6, 64, t=np.float16), Z(3, 5, 6)))
def batched(a, b, c):
    for n in hy.parallel(len(a)):
        for i in hy.parallel(c.shape[1]):
            for j in hy.parallel(c.shape[2]):
                c[n, i, j] = dot(a[n, i], b[n][j])


@program(lambda: (R(2, 3, 8, 8), R(4, 3, 3, 3), R(4), Z(2, 4, 8, 8)))
def convolution(x, w, bias, y):
    _, C, H, W = x.shape
    for n, o, i, j in hy.parallel(*y.shape):
        s = bias[o]
        for c in range(C):
            for p in range(3):
                for q in range(3):
                    a, b = i + p - 1, j + q - 1
                    if 0 <= a < H and 0 <= b < W:
                        s += x[n, c, a, b] * w[o, c, p, q]
        y[n, o, i, j] = max(s, 0.0)


@program(lambda: (R(3, 8, 16), Z(3, 4, 8), Z(3, 4, 8)))
def pooling(x, top, mean):
    for c, i, j in hy.parallel(*top.shape):
        m = -math.inf
        for p in range(2):
            for q in range(2):
                m = max(m, x[c, 2 * i + p, 2 * j + q])
        top[c, i, j] = m
    for c, i, j in hy.parallel(*x.shape):
        mean[c, i // 2, j // 2] += x[c, i, j] / 4


@program(lambda: (R(2, 12, 16), R(2, 12, 16), R(2, 12, 16), Z(2, 12, 16)))
def attention(q, k, v, out):
    H, T, D = q.shape
    for h, t in hy.parallel(H, T):
        p = hy.local(T, f32)
        top = -np.inf
        for s in hy.parallel(t + 1):
            p[s] = dot(q[h, t], k[h, s]) / math.sqrt(D)
            top = max(top, p[s])
        total = 0.0
        for s in hy.parallel(t + 1):
            p[s] = np.exp(p[s] - top)
            total += p[s]
        for d in hy.parallel(D):
            a = 0.0
            for s in range(t + 1):
                a += p[s] * v[h, s, d]
            out[h, t, d] = a / total


@program(lambda: (R(5, 512, t=ml_dtypes.bfloat16), R(512), Z(5, 512, t=ml_dtypes.bfloat16)), 1e-2)
def rms_norm(x, g, y):
    for i in hy.parallel(len(x)):
        row = x[i]
        s = 0.0
        for j in hy.parallel(len(row)):
            s += f32(row[j]) ** 2
        r = 1 / math.sqrt(s / len(row) + 1e-6)
        for j in hy.parallel(len(row)):
            y[i, j] = f32(row[j]) * r * g[j]


@program(lambda: (R(6, 256), Z(6, 256)))
def softmax(x, y):
    for i in hy.parallel(x.shape[0]):
        m = float("-inf")
        for j in hy.parallel(x.shape[1]):
            m = max(m, x[i, j])
        s = 0.0
        for j in hy.parallel(x.shape[1]):
            s += math.exp(x[i, j] - m)
        for j in hy.parallel(x.shape[1]):
            y[i, j] = math.exp(x[i, j] - m) / s


@program(lambda: (R(4096), Z(4096)))
def gelu(x, y):
    for i in hy.parallel(x.size):
        y[i] = 0.5 * x[i] * (1 + math.erf(x[i] / math.sqrt(2))) + 1 / (1 + math.exp(-x[i]))


@program(lambda: (R(4096), Z(4096)))
def leaky(x, y):
    for i in hy.parallel(x.size):
        y[i] = (x[i] if x[i] > 0 else 0.01 * x[i]) * (1.0 if x[i] < 1 else 0.5)


@program(lambda: (R(7, 2, 32),))
def rotary(x):
    T, H, D = x.shape
    for t, h, d in hy.parallel(T, H, D // 2):
        angle = t * 10000.0 ** (-2 * d / D)
        c, s = math.cos(angle), math.sin(angle)
        a, b = x[t, h, 2 * d], x[t, h, 2 * d + 1]
        x[t, h, 2 * d] = a * c - b * s
        x[t, h, 2 * d + 1] = a * s + b * c


@program(lambda: (I(50, 3000).astype(f32), Z(1, t=np.int64)))
def argmax(x, out):
    best = (-np.inf, 0)
    for i in hy.parallel(len(x)):
        best = max(best, (x[i], -i))
    out[0] = -best[1]


@program(lambda: (R(4, 200), Z(4, 5, t=i32), Z(4, 5)))
def top_k(x, index, value):
    for r in hy.parallel(len(x)):
        taken = hy.local(x.shape[1], np.bool_)
        for j in hy.parallel(x.shape[1]):
            taken[j] = False
        for k in range(index.shape[1]):
            best = (f32(-np.inf), 0)
            for j in hy.parallel(x.shape[1]):
                if not taken[j]:
                    best = max(best, (x[r, j], -j))
            v, j = best
            taken[-j] = True
            index[r, k], value[r, k] = -j, v


@program(lambda: (R(300, 4), R(5, 4), Z(300, t=i32), Z(5, 4), Z(5, t=i32), Z(1)))
def kmeans(x, centres, label, sums, counts, inertia):
    for i in hy.parallel(len(x)):
        best, near = math.inf, -1
        for c in range(len(centres)):
            d = 0
            for k in range(x.shape[1]):
                d += (x[i, k] - centres[c, k]) ** 2
            if d < best:
                best, near = d, c
        label[i] = near
        counts[near] += 1
        inertia[0] += best
        for k in range(x.shape[1]):
            sums[near, k] += x[i, k]
    for c, k in hy.parallel(*centres.shape):
        if counts[c]:
            centres[c, k] = sums[c, k] / counts[c]


@program(lambda: (I(9, 300), Z(300, t=i32)))
def scan(a, b):
    step = 1
    while step < len(a):
        for i in hy.parallel(len(a)):
            b[i] = a[i] + (a[i - step] if i >= step else 0)
        for i in hy.parallel(len(a)):
            a[i] = b[i]
        step *= 2


@program(lambda: (R(9, 40),))
def cumsum_rows(x):
    for i in hy.parallel(len(x)):
        for j in range(1, x.shape[1]):
            x[i, j] += x[i, j - 1]


@program(lambda: (R(9, 20),))
def insertion_sort(x):
    for r in hy.parallel(len(x)):
        row = x[r]
        for i in range(1, len(row)):
            j = i
            while j > 0 and row[j - 1] > row[j]:
                row[j - 1], row[j] = row[j], row[j - 1]
                j -= 1


@program(lambda: (R(3, 128),))
def bitonic(x):
    n = x.shape[1]
    for r in hy.parallel(len(x)):
        k = 2
        while k <= n:
            j = k // 2
            while j:
                for i in hy.parallel(n):
                    o = i ^ j
                    if o > i and (x[r, i] > x[r, o]) == (i & k == 0):
                        x[r, i], x[r, o] = x[r, o], x[r, i]
                j >>= 1
            k <<= 1


@program(lambda: (Z(512, t=u32), Z(512)))
def murmur(out, uniform):
    for i in hy.parallel(len(out)):
        h = u32(i) ^ 0x9E3779B9
        h ^= h >> 16
        h *= 0x85EBCA6B
        h = (h << 13) | (h >> 19)
        out[i] = h
        uniform[i] = f32(h >> 8) * 2**-24


def splitmix(s):
    s += 0x9E3779B97F4A7C15
    z = (s ^ (s >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * u64(0x94D049BB133111EB)
    return s, z ^ (z >> 31)


@program(lambda: (u64(7), Z(1, t=np.int64)))
def monte_carlo(seed, out):
    hits = 0
    for i in hy.parallel(500):
        s, a = splitmix(seed + i)
        s, b = splitmix(s)
        hits += ((a >> 11) / 2**53) ** 2 + ((b >> 11) / 2**53) ** 2 < 1
    out[0] = hits


@program(lambda: (I(256, 20, 9, t=u8), Z(20, t=u64)))
def fnv(text, out):
    for i in hy.parallel(len(text)):
        h = u64(0xCBF29CE484222325)
        for byte in text[i]:
            h = (h ^ byte) * 0x100000001B3
        out[i] = h


@program(lambda: ((R(128) + 1j * R(128)[::-1]).astype(np.complex64),))
def fft(x):
    n, half = len(x), 1
    while half < n:
        for t in hy.parallel(n // 2):
            group, k = divmod(t, half)
            i = group * 2 * half + k
            w = np.complex64(np.exp(-1j * np.pi * k / half)) * x[i + half]
            x[i + half] = x[i] - w
            x[i] += w
        half *= 2


@program(lambda: (R(1024, t=np.complex64) * np.complex64(1 + 2j), Z(1024), Z(1, t=np.complex64)))
def power(z, p, total):
    for i in hy.parallel(len(z)):
        p[i] = z[i].real ** 2 + z[i].imag ** 2
        total[0] += z[i] * z[i].conjugate()


@program(lambda: (I(256, 16, 32, 4, t=u8), Z(16, 32, t=u8)))
def grey(rgba, out):
    for y, x in hy.parallel(*out.shape):
        r, g, b, _ = rgba[y, x]
        out[y, x] = (77 * int(r) + 150 * int(g) + 29 * int(b) + 128) >> 8


@program(lambda: (I(256, 16, 32, 3, t=u8), Z(16, 32, 3, t=u8)))
def brighten(rgb, out):
    for y, x, c in hy.parallel(*out.shape):
        out[y, x, c] = min(255, max(0, round(f32(rgb[y, x, c]) * 1.5 - 8)))


@program(lambda: (R(4, 256), Z(4, 256, t=np.int8), Z(4, 256, t=ml_dtypes.float8_e4m3fn), Z(4)))
def quantise(x, q, q8, scale):
    for i in hy.parallel(len(x)):
        top = 0.0
        for j in hy.parallel(x.shape[1]):
            top = max(top, abs(x[i, j]))
        scale[i] = top / 127
        for j in hy.parallel(x.shape[1]):
            q[i, j] = np.int8(np.clip(np.rint(x[i, j] / scale[i]), -127, 127))
            q8[i, j] = x[i, j] / top * 448


@program(lambda: (R(10, 10), Z(10, 10)), 5e-3)
def jacobi(u, v):
    for _ in range(200):
        change = 0.0
        for i, j in hy.parallel(range(1, 9), range(1, 9)):
            v[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
            change = max(change, abs(v[i, j] - u[i, j]))
        for i, j in hy.parallel(range(1, 9), range(1, 9)):
            u[i, j] = v[i, j]
        if change < 1e-3:
            break


@program(lambda: (np.arange(0, 201, 2, dtype=i32), I(100, 200), np.array([0] + [-1] * 99, i32), Z(100, t=i32)))
def bfs(ptr, edge, level, reached):
    depth, more = 0, True
    while more:
        more = False
        for v in hy.parallel(len(level)):
            if level[v] == depth:
                for e in range(ptr[v], ptr[v + 1]):
                    reached[edge[e]] += 1
        for v in hy.parallel(len(level)):
            if reached[v] and level[v] < 0:
                level[v] = depth + 1
                more |= True
        depth += 1


@program(lambda: (I(30, 12), R(30, 64), Z(12, 64), Z(30, 64)))
def embedding(ids, table, out, gradient):
    for t, d in hy.parallel(*out.shape):
        out[t, d] = table[ids[t], d]
    for t, d in hy.parallel(*out.shape):
        gradient[ids[t], d] += out[t, d]


@program(lambda: (R(100, 32), Z(32), Z(32)))
def column_statistics(x, total, top):
    for i, j in hy.parallel(*x.shape):
        total[j] += x[i, j]
        top[j] = max(top[j], x[i, j])


@program(lambda: (R(1024), R(1024), R(1024), abs(R(1024)), 3))
def adam(w, g, m, v, t):
    for i in hy.parallel(w.size):
        m[i] = 0.9 * m[i] + 0.1 * g[i]
        v[i] = 0.999 * v[i] + 0.001 * g[i] ** 2
        w[i] -= 1e-3 * m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-8)


@program(lambda: (R(8, 128), I(128, 8), Z(1)))
def cross_entropy(x, target, loss):
    total = 0.0
    for i in hy.parallel(len(x)):
        s = 0.0
        for j in hy.parallel(x.shape[1]):
            s += np.exp(x[i, j])
        total += np.log(s) - x[i, target[i]]
    loss[0] = total / len(x)


@program(lambda: (abs(R(20, 20)),))
def floyd(d):
    for k in range(len(d)):
        for i, j in hy.parallel(*d.shape):
            if i != k and j != k:
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])


@program(lambda: (np.sort(R(100)), R(64), Z(64, t=i32)))
def search(a, x, out):
    for i in hy.parallel(len(x)):
        lo, hi = 0, len(a)
        while lo < hi:
            mid = (lo + hi) // 2
            if a[mid] < x[i]:
                lo = mid + 1
            else:
                hi = mid
        out[i] = lo


# Sizes that take other launch shapes: many blocks, a block for a row, split reductions, a cooperative grid.
for function, make, tol in [
    (softmax, lambda: (R(3, 4099), Z(3, 4099)), 2e-4),
    (column_statistics, lambda: (R(4100, 33), Z(33), Z(33)), 2e-3),
    (top_k, lambda: (R(3, 3001), Z(3, 3, t=i32), Z(3, 3)), 0),
    (attention, lambda: (R(1, 70, 20), R(1, 70, 20), R(1, 70, 20), Z(1, 70, 20)), 2e-4),
    (scan, lambda: (I(9, 5003), Z(5003, t=i32)), 0),
    (bitonic, lambda: (R(2, 1024),), 0),
    (argmax, lambda: (I(50, 70001).astype(f32), Z(1, t=np.int64)), 0),
    (matmul_3d, lambda: (R(3, 9001), R(9001, 5), Z(3, 5)), 2e-3),
]:
    PROGRAMS[function.__name__ + "_large"] = function, make, tol


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    function, make, tol = PROGRAMS[name]
    agree(function, *make(), rtol=tol, atol=tol)
