"""Context kernels: the tensor cores. Inputs are random whole numbers: sums are exact, and any permutation shows."""

import functools

import numpy as np
import pytest

import hybrid as hy
from tests.jit import context_support
from tests.jit.cases import NARROW
from tests.jit.context_support import aligned, all_ways, both_ways, compiled, each, layouts, window
from tests.jit.parallel_support import whole

F16, BF16, E4M3, E5M2 = NARROW
F32, I8, U8 = map(np.dtype, ("f4", "i1", "u1"))

# The tensor cores promise no sign for a zero.
same = functools.partial(context_support.same, zeros=False)


def operand(shape, dtype, seed=0):
    low, high = {I8: (-128, 128), U8: (0, 256), E4M3: (-4, 5), E5M2: (-4, 5)}.get(dtype, (-9, 10))
    return aligned(whole(shape, dtype, low, high, seed))


def accumulator(dtype):
    return np.dtype(np.int32) if dtype in (I8, U8) else F32


def product(a, b):
    return a.astype(float) @ b.astype(float)


def staged(ctx, x, how):
    """`x` as a tile: itself, or a copy in shared memory."""
    if how == "argument":
        return x
    flipped, swizzle = how in ("transposed", "swizzled and transposed"), how in ("swizzled", "swizzled and transposed")
    rows, columns = x.shape[::-1] if flipped else x.shape
    padding = 16 // x.itemsize if how == "padded" else 1 if how == "odd" else 0
    tile = ctx.shared((2, rows, columns + padding), x.dtype, swizzle=swizzle)[1]
    for k in range(ctx.local_idx, x.size, ctx.group_size[0]):
        i, j = divmod(k, columns)
        tile[i, j] = x[j, i] if flipped else x[i, j]
    ctx.barrier()
    return tile.T if flipped else tile


def multiply(ctx, a, b, out, how_a, how_b, row, k, col):
    left, right = ctx.mma_load_a(staged(ctx, a, how_a), row, k), ctx.mma_load_b(staged(ctx, b, how_b), k, col)
    ctx.mma_store(ctx.mma(left, right, ctx.mma_fragment(3, out.dtype)), out, 0, 0)


def check_products(run, cases):
    cases = [(a, b, np.zeros((16, 8), accumulator(a.dtype)), *rest) for a, b, *rest in cases]
    run(each, multiply, cases, grid=hy.Grid(1, 32))
    for number, (a, b, out, *hows, row, k, col) in enumerate(cases):
        depth = slice(k, k + 32 // a.itemsize)
        same(out, product(a[row : row + 16, depth], b[depth, col : col + 8]) + 3, f"{number} {a.dtype} {hows}")


@both_ways
@pytest.mark.parametrize("dtype", [F16, F32, I8], ids=str)
def test_operands_from_every_kind_of_tile(run, dtype):
    depth = 32 // dtype.itemsize
    a, b = operand((32, 2 * depth), dtype), operand((2 * depth, 16), dtype, 1)
    kinds = "argument", "plain", "padded", "odd", "swizzled", "transposed", "swizzled and transposed"
    cases = [(a, b, how, how, 16, depth, 8) for how in kinds]
    cases += [(a, b, "swizzled", "swizzled and transposed", 3, depth // 2, 5), (a, b, "plain", "transposed", 5, 3, 1)]
    check_products(run, cases)


@both_ways
def test_operands_of_the_other_dtypes_and_layouts(run):
    cases = []
    for left, right in (BF16, BF16), (U8, U8), (I8, U8), (U8, I8):
        depth = 32 // left.itemsize
        a, b = operand((16, depth), left), operand((depth, 8), right, 1)
        cases += [(a, b, "argument", "argument", 0, 0, 0), (a, b, "plain", "transposed", 0, 0, 0)]
    views = zip(layouts(operand((17, 18), F16)), layouts(operand((18, 10), F16, 1)))
    check_products(run, cases + [(a, b, "argument", "argument", 1, k % 3, 2) for k, (a, b) in enumerate(views)])


@both_ways
def test_float8_operands(run, device):
    if run is compiled and device.kind == "cuda" and device.compute_capability < (8, 9):
        pytest.skip("this card has no float8 tensor cores")
    cases = []
    for left, right in (E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2), (E5M2, E4M3):
        a, b = operand((16, 64), left), operand((64, 8), right, 1)
        cases += [(a, b, "argument", "argument", 0, 1, 0), (a, b, "swizzled", "transposed", 0, 32, 0)]
    check_products(run, cases)


@both_ways
def test_tf32_rounding_wrapping_and_special_values(run):
    def case(ctx, a, b, c):
        ctx.mma_store(ctx.mma(ctx.mma_load_a(a, 0, 0), ctx.mma_load_b(b, 0, 0), ctx.mma_load_c(c, 0, 0)), c, 0, 0)

    # From 1,024 to 2,048, TF32 holds the whole numbers. Each sum has one term, so it is exact.
    fractions = np.resize([0, 0.25, 0.4999, 0.5, 0.75], (16, 8))
    rough = ((1024 + np.arange(128).reshape(16, 8) + fractions) * np.resize([1, -1, 1], (16, 8))).astype(F32)
    rounded = np.trunc(rough + np.copysign(0.5, rough))
    special, ones = operand((16, 16), F16), np.ones((16, 8), F16)
    special[2, 3], special[9, 12], special[11, 0], special[11, 15] = np.nan, np.inf, np.inf, -np.inf
    a, b, large = operand((16, 32), I8), operand((32, 8), I8, 1), np.full((16, 8), 2**31 - 1, np.int32)
    # A GPU's own NaN has every bit of its fraction set, so rounding it must not carry.
    nans = np.ones((16, 8), F32)
    nans.view(np.uint32)[:5, 3] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800000, 0xFF800000
    cases = [
        (rough, np.eye(8, dtype=F32), np.zeros((16, 8), F32)),
        (np.eye(16, 8, dtype=F32), rough[:8], np.zeros((16, 8), F32)),
        (special, ones, whole((16, 8), F32)),
        (a, b, large.copy()),
        (nans, np.ones((8, 8), F32), np.zeros((16, 8), F32)),
    ]
    run(each, case, cases, grid=hy.Grid(1, 32))
    same(cases[0][2], rounded)
    same(cases[1][2], window(rounded[:8], 0, 0, 16, 8))
    with np.errstate(all="ignore"):
        same(cases[2][2], product(special, ones) + whole((16, 8)))
    same(cases[3][2], product(a, b).astype(int) + large)
    same(cases[4][2].T, [np.nan] * 3 + [np.inf, -np.inf] + [8] * 11)


@both_ways
def test_arrays_of_fragments(run):
    def case(ctx, a, b, out, how_a, how_b):
        left, right, depth = staged(ctx, a, how_a), staged(ctx, b, how_b), 32 // a.itemsize
        columns = out.shape[1] // 8
        c = ctx.mma_fragment(0, out.dtype, (2, columns))
        for k in range(0, a.shape[1], depth):
            xs = ctx.mma_load_a(left, 32 * ctx.warp, k, count=2)
            ys = ctx.mma_load_b(right, k, 0, count=columns)
            for i in range(2):
                for j in range(columns):
                    c[i, j] = ctx.mma(xs[i], ys[j], c[i, j])
        for i in range(2):
            for j in range(columns):
                ctx.mma_store(c[i, j], out, 32 * ctx.warp + 16 * i, 8 * j)

    cases = []
    for dtype, n, *hows in [
        (F16, 32, "swizzled", "swizzled"),
        (F16, 24, "transposed", "transposed"),
        (BF16, 24, "padded", "plain"),
        (I8, 24, "swizzled", "swizzled and transposed"),
        (F32, 16, "argument", "transposed"),
    ]:
        k = 64 // dtype.itemsize
        cases.append((operand((64, k), dtype), operand((k, n), dtype, 1), np.zeros((64, n), accumulator(dtype)), *hows))
    run(each, case, cases, grid=hy.Grid(1, 64))
    for a, b, out, *hows in cases:
        same(out, product(a, b), f"{a.dtype} {hows}")


@all_ways
def test_masked_tiles_on_every_side(run):
    def case(ctx, a, b, c, out, how):
        left, right = staged(ctx, a, how), staged(ctx, b, how)
        row, col, depth = 16 * ctx.group_idx - 19, 8 * ctx.warp - 11, 32 // a.itemsize
        total = ctx.mma_load_c(c, row, col, masked=True)
        for k in range(-depth // 2, a.shape[1] + depth, depth):
            x = ctx.mma_load_a(left, row - 16, k, count=2, masked=True)[1]
            total = ctx.mma(x, ctx.mma_load_b(right, k, col, masked=True), total)
        ctx.mma_store(total, out, row, col, masked=True)

    cases, frames = [], []
    for dtype, k, n, how in (F16, 21, 11, "argument"), (F16, 24, 8, "plain"), (I8, 37, 10, "argument"):
        frames.append(aligned(np.full((60, 40), 0.5 if dtype == F16 else 2**30, accumulator(dtype))))
        a, b, c = operand((20, k), dtype), operand((k, n), dtype, 1), whole((20, n), accumulator(dtype))
        cases.append((a, b, c, frames[-1][20:40, 12 : 12 + n], how))
    run(each, case, cases, grid=hy.Grid(4, 128))
    for (a, b, c, out, _), frame in zip(cases, frames):
        same(out, product(a, b) + c, a.shape)
        assert (frame == frame[0, 0]).sum() == frame.size - out.size


@both_ways
def test_accumulators_are_mapped_converted_and_stored_anywhere(run):
    def kernel(ctx, x, bias, scale, a, b, outs, mapped):
        c, shared = ctx.mma_load_c(x, 1, 2), ctx.shared((16, 16), np.float32, swizzle=True)
        for out in outs:
            ctx.mma_store(c, out, 1, 2)
        factor, halves = scale[0], ctx.mma_load_c(bias.T, 0, 0)
        ctx.mma_store(ctx.mma_map(lambda v, w: max(v * factor + w, 0), c, halves), mapped[0], 0, 0)
        wrapped = ctx.mma_map(lambda v: np.int8(v) * np.int8(50), c)
        ctx.mma_store(ctx.mma_map(lambda v: v >> 1, wrapped), mapped[1], 0, 0)
        zeros = ctx.mma_map(lambda v: max(v - 1000, 0), c)
        ctx.mma_store(ctx.mma(ctx.mma_load_a(a, 0, 0), ctx.mma_load_b(b, 0, 0), zeros), shared.T, 0, 8)
        ctx.warp_barrier()
        ctx.mma_store(ctx.mma_load_c(shared.T, 0, 8), mapped[2], 0, 0)
        ctx.mma_store(ctx.mma_fragment(factor, np.float32) if factor > 0 else c, mapped[3], 0, 0)

    x, bias = whole((18, 12), F32, -100, 100) / 4, whole((8, 16), F16)
    a, b = operand((16, 16), F16), operand((16, 8), F16, 1)
    outs = [*layouts(np.zeros((18, 12), F32)), aligned(np.zeros((18, 12), F16), 1)]
    outs += [aligned(np.zeros((18, 12), dtype)) for dtype in (*NARROW, I8, bool, np.int64, float, np.complex64)]
    mapped, block = np.zeros((4, 16, 8), F32), x[1:17, 2:10]
    run(kernel, x, bias, np.array([1.5], F32), a, b, outs, mapped, grid=hy.Grid(1, 32))
    for number, out in enumerate(outs):
        same(out, window(block, -1, -2, 18, 12), number)
    same(mapped[0], np.maximum(block * 1.5 + bias.T, 0))
    same(mapped[1], block.astype(I8) * np.int8(50) >> 1)
    same(mapped[2], product(a, b))
    same(mapped[3], 1.5)


@both_ways
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_rows_are_masked_reduced_and_multiplied_again(run, dtype):
    def kernel(ctx, x, b, outs):
        left, right = ctx.mma_load_c(x, 0, 0), ctx.mma_load_c(x, 0, 8)
        rows, columns = ctx.mma_indices()
        ctx.mma_store(ctx.mma_map(lambda v, i, j: v if j <= i else 100 * i + j, left, rows, columns), outs[0], 0, 0)
        ctx.mma_store(ctx.mma_reduce_rows(np.add, left), outs[1], 0, 0)
        ctx.mma_store(ctx.mma_reduce_rows(np.fmax, right), outs[2], 0, 0)
        ctx.mma_store(ctx.mma_reduce_rows(lambda p, q: (p + q) / 2, columns), outs[3], 0, 0)
        a = ctx.mma_as_a(left, right, b.dtype)
        ctx.mma_store(ctx.mma(a, ctx.mma_load_b(b, 0, 0), ctx.mma_fragment(0, np.float32)), outs[4], 0, 0)

    x, b, outs = whole((16, 16), F32, -3000, 3000), operand((16, 8), dtype), np.zeros((5, 16, 8), F32)
    run(kernel, x, b, outs, grid=hy.Grid(1, 32))
    i, j = np.indices((16, 8))
    same(outs[0], np.where(j <= i, x[:, :8], 100 * i + j))
    same(outs[1], x[:, :8].sum(1, keepdims=True))
    same(outs[2], x[:, 8:].max(1, keepdims=True))
    same(outs[3], 3)  # 0 2 4 6, then 1 5, in integers
    same(outs[4], product(x.astype(dtype), b))


@both_ways
def test_only_sixteen_bit_operands_come_from_accumulators(run):
    def kernel(ctx, x):
        ctx.mma_as_a(ctx.mma_load_c(x, 0, 0), ctx.mma_load_c(x, 0, 0), x.dtype)

    with pytest.raises(hy.CompileError, match="makes float16 or bfloat16, not float32"):
        run(kernel, np.zeros((16, 8), F32), grid=hy.Grid(1, 32))


def test_misaligned_device_arrays():
    """A plan may realign its copy of a NumPy array, but it uses a `hy.Array` where it lies."""

    def kernel(ctx, a, b, c, copy):
        tile, at = ctx.shared((16, 16), a.dtype), (ctx.lane // 2, ctx.lane % 2 * 8)
        ctx.async_copy(tile, at, a, at)
        ctx.async_commit()
        ctx.async_wait()
        ctx.barrier()
        ctx.store_vector(copy, at, ctx.load_vector(a, at, 8))
        total = ctx.mma(ctx.mma_load_a(tile, 0, 0), ctx.mma_load_b(b.T, 0, 0), ctx.mma_load_c(c, 0, 0))
        ctx.mma_store(ctx.mma(ctx.mma_load_a(a, 0, 0), ctx.mma_load_b(b.T, 0, 0), total), c, 0, 0)

    a, b, c = operand((16, 16), F16), operand((8, 16), F16, 1), whole((16, 8), F32)
    arrays = [hy.asarray(np.insert(x.ravel(), 0, 0))[1:].reshape(x.shape) for x in (a, b, c, 0 * a)]
    compiled(kernel, *arrays, grid=hy.Grid(1, 32))
    same(arrays[2].numpy(), 2 * product(a, b.T) + c)
    same(arrays[3].numpy(), a)
