import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cudnn
from tests.providers.support import BF16, assert_close, call, exact, layouts, poisoned, random

gpu = pytest.mark.gpu


def attention(q, k, v, causal=False, scale=None, kv_lengths=None):
    """PyTorch's answer in float64, one batch entry at a time."""
    torch = pytest.importorskip("torch")
    q, k, v = (torch.tensor(exact(array)) for array in (q, k, v))
    out, queries = np.zeros((*q.shape[:3], v.shape[3])), q.shape[2]
    for b in range(len(q)):
        keys = k.shape[2] if kv_lengths is None else min(max(int(kv_lengths[b]), 0), k.shape[2])
        mask = np.tri(queries, keys, {False: keys, True: 0, "bottom_right": keys - queries}[causal], bool)
        if keys:
            out[b] = torch.nn.functional.scaled_dot_product_attention(
                q[b], k[b, :, :keys], v[b, :, :keys], torch.tensor(mask), scale=scale, enable_gqa=True
            )
    return out


def operands(queries, keys, size=32, dtype=np.float16, *, heads=4, shared=2, batch=2, value_size=None):
    value_size = value_size or size
    q, k = random((batch, heads, queries, size), dtype), random((batch, shared, keys, size), dtype)
    return q, k, random((batch, shared, keys, value_size), dtype), poisoned((batch, heads, queries, value_size), dtype)


def agrees(out, expected):
    """The weights are rounded to 16 bits on their way to the tensor cores."""
    assert_close(out, expected, 2e-3 if out.dtype == np.float16 else 1.6e-2)


@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
@pytest.mark.parametrize(
    "queries, keys, dtype", [(70, 150, np.float16), (1, 77, BF16), (9, 5, np.float16), (1, 1, np.float16)]
)
def test_masks_and_lengths(queries, keys, dtype, causal):
    q, k, v, out = operands(queries, keys, dtype=dtype)
    before = [array.copy() for array in (q, k, v)]
    assert "staging copy" not in call(cudnn.sdpa, q, k, v, out, causal=causal)
    agrees(out, attention(q, k, v, causal))
    assert all(map(np.array_equal, before, (q, k, v)))


@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
@pytest.mark.parametrize("queries", [270, pytest.param(1, marks=gpu)])
def test_lengths_are_read_at_each_execution(queries, causal):
    q, k, v, out = operands(queries, 300, batch=4)
    lengths, result = np.zeros(4, np.int64), hy.asarray(out)
    graph = hy.TaskGraph("g").library_task("attend", cudnn.sdpa, q, k, v, result, causal=causal, kv_lengths=lengths)
    with hy.ExecutionPlan(graph) as plan:
        for lengths[:] in ([300, 1, 129, 64], [0, 301, -1, 5], [2**32 + 3, -(2**40), 0, 0]):
            result.copy_from(out)
            plan.execute()
            agrees(result.numpy(), attention(q, k, v, causal, kv_lengths=lengths))


@pytest.mark.parametrize("garbage", ["k", "v"])
@pytest.mark.parametrize("queries, causal", [(70, False), (70, "bottom_right"), pytest.param(1, False, marks=gpu)])
def test_what_lies_past_the_lengths_is_ignored(queries, causal, garbage):
    q, k, v, out = operands(queries, 300, batch=4)
    lengths = np.array([200, 1, 0, 128])
    for b, length in enumerate(lengths):
        {"k": k, "v": v}[garbage][b, :, length:] = np.resize([np.nan, np.inf, -np.inf], 32)
    call(cudnn.sdpa, q, k, v, out, causal=causal, kv_lengths=lengths)
    agrees(out, attention(q, k, v, causal, kv_lengths=lengths))


@gpu
def test_lengths_in_a_cache_of_more_elements_than_32_bits_count():
    q, k, _, out = operands(5, 9, 128, batch=5)
    cache, lengths = (
        hy.empty((5, 2**21 + 8, 2, 128), np.float16)[:, :9].transpose(0, 2, 1, 3),
        np.array([3, 9, 6, 0, 8]),
    )
    for b in range(5):
        cache[b].copy_from(k[b])
    call(cudnn.sdpa, q, cache, cache, out, kv_lengths=lengths)
    agrees(out, attention(q, k, k, kv_lengths=lengths))


@gpu
def test_a_later_plan_gives_the_same_bits():
    """It restores the engine that the first compiled."""
    q, k, v, out = operands(130, 130, 64)
    again, lengths = out.copy(), np.array([130, 77])
    for result in (out, again):
        call(cudnn.sdpa, q, k, v, result, causal=True, kv_lengths=lengths)
    agrees(again, attention(q, k, v, True, kv_lengths=lengths))
    assert out.tobytes() == again.tobytes()


@pytest.mark.parametrize("causal", [False, True, "bottom_right"])
def test_float32(causal):
    q, k, v, out = operands(9, 70, 20, np.float32, batch=3, value_size=5)
    lengths = np.array([99, 4, 0])
    k[1, :, 4:] = v[1, :, 4:] = np.nan
    assert "attention in float32" in call(cudnn.sdpa, q, k, v, out, causal=causal, scale=-0.3, kv_lengths=lengths)
    assert_close(out, attention(q, k, v, causal, -0.3, lengths))


def test_float32_in_place_with_a_long_cache_and_a_scale_on_the_device():
    q, k, v, _ = operands(2, 9000, 4, np.float32)
    expected = attention(q, k, v, scale=0.75)
    call(cudnn.sdpa, q, k, v, q, scale=np.array([0.75]))
    assert_close(q, expected)


def test_narrow_lengths():
    q, k, v, out = operands(3, 300)
    lengths = np.array([255, 0, 7, 0], np.uint8)[::2]
    call(cudnn.sdpa, q, k, v, out, kv_lengths=lengths)
    agrees(out, attention(q, k, v, kv_lengths=lengths))


@pytest.mark.parametrize("batch", [1, 2])
def test_slices_of_a_packed_buffer_need_no_copy(batch):
    packed, out = random((batch, 40, 3, 12, 32), np.float16), poisoned((batch, 40, 12, 32), np.float16)
    on_device, lengths = hy.asarray(packed), np.array([37, 17][:batch], np.int32)
    q, k, v = (on_device[:, :, part].transpose(0, 2, 1, 3) for part in range(3))
    assert "staging copy" not in call(cudnn.sdpa, q, k, v, out.transpose(0, 2, 1, 3), kv_lengths=lengths)
    agrees(out.transpose(0, 2, 1, 3), attention(*packed.transpose(2, 0, 3, 1, 4), kv_lengths=lengths))


@pytest.mark.parametrize("size, value_size", [(20, 20), (256, 256), (192, 128), pytest.param(8, 3, marks=gpu)])
def test_head_sizes(size, value_size):
    q, k, v, out = operands(33, 33, size, value_size=value_size, shared=4)
    call(cudnn.sdpa, q, k, v, out, causal=True, cuda_graph=False)
    agrees(out, attention(q, k, v, True))


@pytest.mark.parametrize("scale", [0.5, -0.25, pytest.param(0, marks=gpu)])
def test_scale(scale):
    q, k, v, out = operands(20, 20)
    call(cudnn.sdpa, q, k, v, out, causal=True, scale=scale)
    agrees(out, attention(q, k, v, True, scale))


@pytest.mark.parametrize(
    "name", ["misaligned", *(pytest.param(name, marks=gpu) for name in ("transposed", "padded", "stepped", "reversed"))]
)
def test_layouts(name):
    q, k, v, out = operands(8, 8, shared=4)
    *inputs, result = (layouts(array)[name] for array in (q, k, v, out))
    assert "staging copy of q" in call(cudnn.sdpa, *inputs, result)
    agrees(result.numpy(), attention(q, k, v))


def test_broadcast_keys_and_an_output_that_is_the_queries():
    q, k, _, _ = operands(8, 8, shared=4)
    k = np.broadcast_to(k[:1], k.shape)
    expected = attention(q, k, k)
    call(cudnn.sdpa, q, k, k, q)
    agrees(q, expected)


@gpu
def test_a_batch_past_the_grid_limit():
    q, k, v, out = operands(2, 3, 8, heads=1, shared=1, batch=66_000)
    call(cudnn.sdpa, q, k, v, out)
    agrees(out[::5999], attention(q[::5999], k[::5999], v[::5999]))


def test_empty_arrays():
    q, k, v, out = operands(3, 0)
    call(cudnn.sdpa, q, k, v, out)
    assert not out.any()
    assert "nvidia/cudnn" not in call(cudnn.sdpa, *operands(0, 3))


def test_refusals():
    q, k, v, out = operands(3, 5)
    for args, keywords, message in [
        (operands(3, 5, dtype=np.float64), {}, "float16 or bfloat16.*cublas.gemm"),
        (operands(3, 5, 264), {}, "at most 256"),
        (operands(3, 5, shared=3), {}, "4 heads.*k's 3"),
        ((q[0], k, v, out), {}, "q must have 4"),
        ((q, k[..., :8], v, out), {}, "k has shape"),
        ((q, k, v[:, :, :4], out), {}, "v has shape"),
        ((q, k, v, out[:1]), {}, "out has shape"),
        ((q, k.astype(BF16), v, out), {}, "k is bfloat16"),
        ((q, k, v, out), {"causal": "top"}, "'bottom_right', not 'top'"),
        ((q, k, v, out), {"scale": np.nan}, "scale must be a real number"),
        ((q, k, v, out), {"kv_lengths": np.ones(2)}, "must hold integers"),
        ((q, k, v, out), {"kv_lengths": np.ones(3, int)}, "one length for each"),
    ]:
        with pytest.raises(hy.GraphError, match=message):
            hy.TaskGraph("g").library_task("attend", cudnn.sdpa, *args, **keywords)
