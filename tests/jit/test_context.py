"""Context kernels: the grid, shared and local arrays, barriers, vectors and asynchronous copies."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas
from tests.jit.cases import DTYPES, NARROW, edges
from tests.jit.context_support import aligned, all_ways, both_ways, each, layouts, same, window
from tests.jit.parallel_support import whole


@both_ways
@pytest.mark.parametrize("groups, size", [((2, 3, 4), (5, 3, 3)), ((2, 1, 1), (1, 2, 130))])
def test_indices(run, groups, size):
    def kernel(ctx: hy.KernelContext, out):
        local, group = (ctx.local_idx, ctx.local_idy, ctx.local_idz), (ctx.group_idx, ctx.group_idy, ctx.group_idz)
        # Python integers are signed, 64-bit and weak.
        typed = (ctx.lane - 1) * 2**40, np.int8(127) + (ctx.lane % 2)
        for k, value in enumerate(local + group + ctx.group_size + ctx.groups + (ctx.warp, ctx.lane) + typed):
            out[ctx.global_idx, ctx.global_idy, ctx.global_idz, k] = value

    out = np.full((*np.multiply(groups, size), 16), -7)
    run(kernel, out, grid=hy.Grid(groups, size))
    group, local = np.divmod(np.indices(out.shape[:3]), np.reshape(size, (3, 1, 1, 1)))
    warp, lane = np.divmod(np.ravel_multi_index(tuple(local), size, order="F"), 32)
    expected = *local, *group, *size, *groups, warp, lane, (lane - 1) << 40, np.where(lane % 2, -128, 127)
    for k, values in enumerate(expected):
        same(out[..., k], values, k)


@both_ways
@pytest.mark.parametrize("groups", [(1, 70_001, 1), (2, 1, 70_001)])
def test_any_axis_may_have_many_groups(run, groups):
    def kernel(ctx, out):
        out[ctx.group_idx, ctx.group_idy, ctx.group_idz] += 1 + ctx.global_idy + ctx.global_idz

    out = np.zeros(groups, np.int32)
    run(kernel, out, grid=hy.Grid(groups, 1))
    same(out, 1 + np.indices(groups)[1:].sum(0))


@both_ways
def test_no_groups_do_nothing(run):
    def kernel(ctx, out):
        out[0] = 1

    out = np.full(1, 5)
    run(kernel, out, grid=hy.Grid((3, 0), 32))
    assert out[0] == 5


@both_ways
def test_shared_and_local_arrays_of_every_dtype(run):
    def rotate(ctx, x, out):
        shared, own = ctx.shared(37, x.dtype), ctx.local(3, x.dtype)  # odd sizes, which the next must not follow
        shared[ctx.local_idx] = x[ctx.group_idx, ctx.local_idx]
        ctx.barrier()
        for k in range(3):
            own[k] = shared[ctx.local_idx - k]
        out[ctx.group_idx, ctx.local_idx] = own[ctx.local_idx % 3]

    cases = [(np.resize(edges(dtype), (3, 37)), np.zeros((3, 37), dtype)) for dtype in DTYPES]
    run(each, rotate, cases, grid=hy.Grid(3, 37))
    for x, out in cases:
        same(out, x[:, np.arange(37) - np.arange(37) % 3])


@both_ways
def test_all_of_shared_memory_and_the_largest_group(run, device):
    rows = device.limits.shared_bytes >> 10

    def kernel(ctx, out):
        first, rest = ctx.shared(1024, np.uint8), ctx.shared((rows - 1, 1024), np.uint8)
        t = ctx.local_idx + 32 * ctx.local_idy
        first[t] = t % 251
        for row in range(len(rest)):
            rest[row, t] = (row * t + ctx.group_idx) % 256
        ctx.barrier()
        total = int(first[-1 - t])
        for row in range(len(rest)):
            total += int(rest[row, -1 - t])
        out[ctx.group_idx, t] = total

    out = np.zeros((2, 1024), np.int32)
    run(kernel, out, grid=hy.Grid(2, (32, 32)))
    group, row, t = np.ogrid[:2, : rows - 1, 1023:-1:-1]
    same(out, ((row * t + group) % 256).sum(1) + t[0] % 251)


@all_ways
def test_barriers_in_loops_branches_and_helpers(run):
    def scratch(ctx):
        return ctx.shared(ctx.group_size[0], np.int32)

    def exchange(ctx, shared, value, source):
        shared[ctx.local_idx] = value
        ctx.barrier()
        value = shared[source]
        ctx.barrier()
        return value

    def kernel(ctx, x, steps, out):
        g, t = ctx.group_idx, ctx.local_idx
        if g == 3:
            return
        one, two, flag = scratch(ctx), scratch(ctx), ctx.shared((), np.int32)
        two[t] = value = x[g, t]
        if t == 69:
            flag[()] = steps[g]
        step = 1
        while step < ctx.group_size[0]:
            other = exchange(ctx, one, value, max(t - step, 0))
            value += other if t >= step else 0
            step *= 2
        out[0, g, t], out[1, g, t] = value, two[-1 - t]
        for k in range(100):
            if k == flag[()]:
                break
            if k % 2:
                continue
            value = exchange(ctx, one, value, t - 1)
        out[2, g, t] = value
        for k in range(2):
            kept = ctx.shared(70, np.int32)
            if k == 0:
                kept[t] = t
            else:
                out[3, g, t] = kept[-1 - t]
            ctx.barrier()

    x, steps, out = whole((4, 70)), np.array([0, 3, 6, 1], np.int32), np.full((4, 4, 70), 99, np.int32)
    run(kernel, x, steps, out, grid=hy.Grid(4, 70))
    same(out[:, 3], 99)
    for g in range(3):
        sums = x[g].cumsum()
        same(out[:, g], [sums, x[g, ::-1], np.roll(sums, (steps[g] + 1) // 2), np.arange(70)[::-1]], g)


@both_ways
def test_local_arrays_are_each_threads_own_and_loops_unroll(run):
    def kernel(ctx, x, out):
        t = ctx.global_idx
        small, large = hy.local((2, 3), np.int32), ctx.local(2000, np.int32)
        for i in ctx.unroll(range(2)):
            for j, weight in ctx.unroll(enumerate((1, 10, 100))):
                small[i, j] = x[t, i] * weight
        for k in range(len(large)):
            large[k] = k * t
        ctx.barrier()
        total = large[1999 - 7 * t]
        for k in ctx.unroll(range(5, -1, -1)):
            if k == 4:
                continue
            if k == t % 3:
                break
            total += small[k // 3][k % 3]
        out[t] = total

    x, out = whole((66, 2)), np.zeros(66, np.int32)
    run(kernel, x, out, grid=hy.Grid(2, 33))
    t, k = np.arange(66), np.arange(6)
    terms = (x[:, :, None] * [1, 10, 100]).reshape(66, 6) * ((k != 4) & (k > t[:, None] % 3))
    same(out, (1999 - 7 * t) * t + terms.sum(1))


@both_ways
def test_swizzled_arrays_index_like_plain_ones(run):
    def transpose(ctx, x, by_element, by_vector):
        rows, columns = x.shape
        tiles = ctx.shared((2, rows, columns), x.dtype, swizzle=True)
        for k in range(ctx.local_idx, x.size, 32):
            tiles[0, k // columns, k % columns] = x[k // columns, k % columns]
        for k in range(4 * ctx.local_idx, x.size, 128):
            at = k // columns, k % columns
            ctx.store_vector(tiles[1], at, ctx.load_vector(x, at, 4))
        ctx.barrier()
        for k in range(ctx.local_idx, x.size, 32):
            by_element[k % rows, k // rows] = tiles[1][k % rows][k // rows - columns]
        for k in range(4 * ctx.local_idx, x.size, 128):
            at = k // columns, k % columns
            ctx.store_vector(by_vector, at, ctx.load_vector(tiles, (0, *at), 4))

    kinds = ("i1", 9, 16), ("i1", 8, 32), ("f2", 17, 32), ("f2", 16, 64), ("f4", 11, 64), ("f4", 9, 12), ("c16", 9, 8)
    inputs = [np.arange(rows * columns).reshape(rows, columns).astype(dtype) for dtype, rows, columns in kinds]
    cases = [(x, np.zeros_like(x), np.zeros_like(x)) for x in inputs]
    run(each, transpose, cases, grid=hy.Grid(1, 32))
    for x, by_element, by_vector in cases:
        same(by_element, x, x.shape)
        same(by_vector, x, x.shape)


def reverse_vectors(ctx, x, out, count):
    for column in range(0, x.shape[1], count):
        values = ctx.load_vector(x, (ctx.local_idx, column), count)
        ctx.store_vector(out[ctx.local_idx], column, values[::-1])


@both_ways
def test_vectors_of_every_dtype_length_and_layout(run):
    cases = []
    for k, dtype in enumerate(DTYPES):
        x = aligned(np.resize(edges(dtype), (3, 32)))
        for count in {max(16 // dtype.itemsize, 1), 2 ** (k % 5)}:
            cases.append((x, aligned(np.zeros_like(x)), count))
    x = np.arange(96, dtype=np.float32).reshape(3, 32)
    cases += [(source, out, 4) for source, out in zip(layouts(x), layouts(0 * x)[::-1])]
    cases += [(np.broadcast_to(x[0], x.shape), 0 * x, 8), (x, np.zeros(x.shape, np.float16), 8)]
    run(each, reverse_vectors, cases, grid=hy.Grid(1, 3))
    for number, (x, out, count) in enumerate(cases):
        same(out, x.reshape(3, -1, count)[..., ::-1].reshape(x.shape), number)


@all_ways
def test_masked_vectors_on_every_side(run):
    def copy(ctx, x, loaded, out):
        row, column = ctx.local_idy - 1, 4 * ctx.local_idx - 4
        values = ctx.load_vector(x, (row, column), 4, masked=True)
        ctx.store_vector(loaded, (row + 1, column + 4), values)
        ctx.store_vector(out, (row, column), (values[0], 50, values[2], values[3]), masked=True)

    cases, frames = [], []
    for dtype, columns in ("f4", 8), ("f4", 10), ("f2", 9), ("i1", 11), ("f8", 3), ("f4", 0):
        x, frame = aligned(np.full((5, 20), 77, dtype)), aligned(np.full((5, 20), 99, dtype))
        x[1:4, 4 : 4 + columns] = whole((3, columns), dtype, 1, 40)
        cases.append((x[1:4, 4 : 4 + columns], np.ones((5, 20), dtype), frame[1:4, 4 : 4 + columns]))
        frames.append(frame)
    run(each, copy, cases, grid=hy.Grid(1, (5, 5)))
    for (x, loaded, out), frame in zip(cases, frames):
        same(loaded, window(x, -1, -4, 5, 20), x.shape)
        same(out, np.where(np.arange(x.shape[1]) % 4 == 1, 50, x), x.shape)
        assert (frame == 99).sum() == frame.size - out.size


@both_ways
def test_asynchronous_copies_of_any_dtype_and_layout(run):
    def copy(ctx, x, out, padding, swizzle, masked):
        count = 16 // x.itemsize
        tile = ctx.shared((6, 4 * count + padding), x.dtype, swizzle=swizzle)
        row, column = ctx.local_idy, ctx.local_idx * count
        for k in range(count):
            tile[row, column + k] = 1
        ctx.barrier()
        source = (row - 1, column - count) if masked else (row, column)
        ctx.async_copy(tile, (row, column), x, source, masked=masked)
        ctx.async_commit()
        ctx.async_wait()
        ctx.barrier()
        for k in range(count):
            out[5 - row, 4 * k + ctx.local_idx] = tile[5 - row, 4 * k + ctx.local_idx]

    inputs = [(aligned(whole((6, 64 // d.itemsize), d)), 0, False, False) for d in map(np.dtype, ("?", "u1", "c16"))]
    x = np.arange(1, 193).reshape(6, 32).astype(NARROW[1])
    inputs += [(view, 0, False, False) for view in layouts(x)]
    inputs += [(aligned(x), 8, False, False), (aligned(x), 1, False, False), (aligned(x), 0, True, False)]
    inputs += [(aligned(x)[:4, :columns], 0, columns == 11, True) for columns in (16, 11, 0)]
    inputs += [(aligned(x[:4, :11]), 0, False, True), (aligned(whole((6, 16), "f4", 1))[1:4, 4:9], 0, False, True)]
    cases = [(x, np.ones((6, 64 // x.itemsize), x.dtype), *rest) for x, *rest in inputs]
    run(each, copy, cases, grid=hy.Grid(1, (4, 6)))
    for number, (x, out, _, _, masked) in enumerate(cases):
        same(out, window(x, -1, -16 // x.itemsize, *out.shape) if masked else x, number)


@both_ways
def test_a_pipeline_of_copies_with_empty_batches(run):
    def kernel(ctx, x, out):
        stages, t = ctx.shared((3, 160), np.int32), ctx.local_idx
        total = 0
        for step in range(-2, x.shape[1]):
            if step >= 0:
                ctx.async_wait(1)
                ctx.barrier()
                total = 3 * total + stages[step % 3, 159 - 3 * t]
            if step + 2 < x.shape[1]:
                ctx.async_copy(stages[(step + 2) % 3], 4 * t, x[ctx.group_idx], (step + 2, 4 * t))
            ctx.async_commit()
        out[ctx.group_idx, t] = total

    x, out = aligned(whole((2, 7, 160))), np.zeros((2, 40), np.int32)
    run(kernel, x, out, grid=hy.Grid(2, 40))
    same(out, 3 ** np.arange(6, -1, -1) @ x[:, :, 159 - 3 * np.arange(40)])


@pytest.mark.parametrize("options", [{}, {"optimize": False, "cuda_graph": False}], ids=["default", "plain"])
def test_context_kernels_mix_with_other_tasks(options):
    def double(x, out):
        for i, j in hy.parallel(*x.shape):
            out[i, j] = 2 * x[i, j]

    def add_rows(ctx, x, out):
        total = ctx.warp_sum(x[ctx.group_idx, ctx.lane] if ctx.lane < x.shape[1] else 0)
        if ctx.lane == 0 and ctx.group_idx % 2:
            out[ctx.group_idx] = total
            ctx.atomic_add(out, 0, total)

    x, w, sums = whole((6, 5), np.float32), whole((5, 20), np.float32), np.zeros(6, np.float32)
    doubled, product = hy.temp(x.shape, x.dtype), hy.temp((6, 20), x.dtype)
    graph = (
        hy.TaskGraph("mixed")
        .task("double", double, x, doubled)
        .library_task("gemm", cublas.gemm, doubled, w, product)
        .task("add rows", add_rows, product, sums, grid=hy.Grid(6, 32))
    )
    with hy.ExecutionPlan(graph, **options) as plan:
        for seed in range(2):
            x[...], sums[...] = whole(x.shape, seed=seed), 7 + seed
            plan.execute()
            rows = (2 * x @ w).sum(1)
            same(sums, [7 + seed + rows[1::2].sum(), rows[1], 7 + seed, rows[3], 7 + seed, rows[5]])


def test_tasks_that_are_alike_and_nearly_alike():
    """Context kernels with equal arguments share a trace, each under its own name."""

    def scale(ctx, x, factor, out):
        out[ctx.global_idx] = x[ctx.global_idx] * factor

    x, factors = np.arange(1, 33, dtype=np.int8), [0.0, -0.0, 0.0, 100, 100.0, np.int16(100), 100, True]
    outs, graph = [np.zeros(32) for _ in factors], hy.TaskGraph("alike")
    for k, (factor, out) in enumerate(zip(factors, outs)):
        graph.task(f"scale {k}", scale, x, factor, out, grid=hy.Grid(1, 32))
    graph.task("half", scale, x, 100, half := np.zeros(32), grid=hy.Grid(1, 16))
    with hy.ExecutionPlan(graph) as plan:
        plan.execute()
        assert plan.device.kind != "cuda" or all(f"scale_{k}_kernel" in plan.explain() for k in range(len(outs)))
    for factor, out in zip(factors, outs):
        same(out, x * factor, factor)
    same(half, np.where(x <= 16, x * 100, 0))
