"""One token of docs/examples/generate.py's model: random weights of Llama-3.2-1B's shapes, 512 cached positions.

It also measures the start, and so its process begins with empty caches.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, double, judge, optional, random, require_close, rng, time_together
from docs.examples.llama import checkpoint, generator, model

COLD = True
BF16 = checkpoint.DTYPES["bfloat16"]
_ROPE = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_FREQUENCIES = checkpoint.frequencies({"rope_theta": 500_000, "rope_scaling": {"rope_type": "llama3", **_ROPE}}, 64)
LLAMA = model.Config(128_256, 2048, 8192, 16, 32, 8, _FREQUENCIES, 131_072)
CACHED, STREAMED = 512, 64
TUNED = f"{peers.COMPILED}, with coordinate_descent_tuning"
Tensors = Mapping[str, NDArray[Any]]


def random_checkpoint(config: model.Config) -> Tensors:
    """Matrices are windows on one long sequence, whose period is a prime. A billion fresh numbers would take long."""
    shapes, period = checkpoint.shapes(config), 1_000_003
    pool = np.resize(random(period, BF16, 0.02), max(map(math.prod, shapes.values())) + period)
    return {
        name: pool[rng.integers(period) :][: math.prod(shape)].reshape(shape)
        if shape[1:]
        else (1 + random(shape, scale=0.1)).astype(BF16)
        for name, shape in shapes.items()
    }


def _in_numpy(config: model.Config, tensors: Tensors, token: int, keys: Any, values: Any) -> NDArray[Any]:
    """The logits, in float32. `keys` and `values` are those of the positions before the token."""

    def weight(name: str) -> NDArray[Any]:
        return tensors[f"model.{name}.weight"].astype(np.float32)

    def norm(name: str, x: Any) -> Any:
        return x / np.sqrt(np.mean(x * x) + config.epsilon) * weight(name)

    def turned(heads: Any) -> Any:
        pairs = (heads[:, :half] + 1j * heads[:, half:]) * np.exp(1j * keys.shape[2] * np.array(config.frequencies))
        return np.hstack([pairs.real, pairs.imag]).astype(np.float32)

    embedding, half = weight("embed_tokens"), config.head_size // 2
    x = embedding[token]
    for n in range(config.layers):
        normed = norm(f"layers.{n}.input_layernorm", x)
        q, k, v = ((weight(f"layers.{n}.self_attn.{name}_proj") @ normed).reshape(-1, 2 * half) for name in "qkv")
        k, v = (np.hstack([old[n].astype(np.float32), new[:, None]]) for old, new in ((keys, turned(k)), (values, v)))
        scores = turned(q).reshape(len(k), -1, 2 * half) @ k.swapaxes(1, 2) / math.sqrt(2 * half)
        x = x + weight(f"layers.{n}.self_attn.o_proj") @ (special.softmax(scores, axis=2) @ v).ravel()
        normed = norm(f"layers.{n}.post_attention_layernorm", x)
        gate, up = (weight(f"layers.{n}.mlp.{name}_proj") @ normed for name in ("gate", "up"))
        x = x + weight(f"layers.{n}.mlp.down_proj") @ (gate * special.expit(gate) * up)
    return embedding @ norm("norm", x)


def _in_pytorch(config: model.Config, torch: Any, compiler: Any, *arrays: Any) -> Call:
    """One product makes the queries, keys and values, and one the gate and its input. The cache needs no mask."""
    tensors, tokens, positions, keys, values, frequencies = arrays
    functional, weights = torch.nn.functional, {name[6:-7]: tensor for name, tensor in tensors.items()}
    for layer in (f"layers.{n}" for n in range(config.layers)):
        weights[f"{layer}.qkv"] = torch.cat([weights[f"{layer}.self_attn.{name}_proj"] for name in "qkv"])
        weights[f"{layer}.wide"] = torch.cat([weights[f"{layer}.mlp.{name}_proj"] for name in ("gate", "up")])

    def norm(name: str, x: Any) -> Any:
        return functional.rms_norm(x, (config.hidden,), weights[name], config.epsilon)

    def forward() -> Any:
        x, angles = functional.embedding(tokens, weights["embed_tokens"]), positions[:, None] * frequencies
        cos, sin, count = angles.cos(), angles.sin(), len(tokens)
        for n in range(config.layers):
            heads = functional.linear(norm(f"layers.{n}.input_layernorm", x), weights[f"layers.{n}.qkv"])
            heads = heads.view(1, count, -1, config.head_size).transpose(1, 2)
            a, b = heads[:, : -config.kv_heads].chunk(2, dim=3)
            turned = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=3).to(x.dtype)
            keys[n].index_copy_(2, positions, turned[:, config.heads :])
            values[n].index_copy_(2, positions, heads[:, -config.kv_heads :])
            mixed = functional.scaled_dot_product_attention(
                turned[:, : config.heads], keys[n], values[n], is_causal=count > 1, enable_gqa=True
            )
            x = x + functional.linear(mixed.transpose(1, 2).reshape(count, -1), weights[f"layers.{n}.self_attn.o_proj"])
            wide = functional.linear(norm(f"layers.{n}.post_attention_layernorm", x), weights[f"layers.{n}.wide"])
            gate, up = wide.chunk(2, dim=1)
            x = x + functional.linear(functional.silu(gate) * up, weights[f"layers.{n}.mlp.down_proj"])
        logits = functional.linear(norm("norm", x[-1:]), weights["embed_tokens"])
        return logits, logits.argmax()

    compiled = compiler(forward)
    return lambda: compiled()[0]


@dataclass
class _Ours:
    """A model whose cache holds a prompt."""

    running: generator.Generator
    prompt: list[int]
    first_logits: NDArray[Any]
    start: tuple[float, float]
    """The seconds from the weights on the device to the first token, which the prefill gives, and on to the second."""
    step: hy.ExecutionPlan
    """Decodes `token`, straight after the prompt."""
    token: hy.Array

    def cache(self) -> list[NDArray[Any]]:
        return [
            array.numpy()[:, :, : len(self.prompt)] for array in (self.running.state.keys, self.running.state.values)
        ]

    def check(self, tensors: Tensors, tolerance: float) -> NDArray[Any]:
        config, state = self.running.config, self.running.state
        self.token.copy_from(token := rng.integers(config.vocabulary, size=1, dtype=np.int32))
        self.step.execute()
        expected, logits = double(_in_numpy(config, tensors, token[0], *self.cache())), state.logits.numpy()[0]
        require_close(logits, expected, tolerance)
        assert state.latest.numpy()[0] == logits.argmax(), "wrong result: the token is not the likeliest"
        return expected

    def tokens_a_second(self, count: int) -> float:
        """As generate.py decodes, with its visits to the host."""
        rates = []
        for _ in range(5):
            batches = self.running.generate(self.prompt, 1 + count)
            next(batches)
            start = time.perf_counter()
            rates.append(sum(map(len, batches)) / (time.perf_counter() - start))
        return float(np.median(rates))


def _start(config: model.Config, tensors: Tensors, cached: int, int8: bool, stack: contextlib.ExitStack) -> _Ours:
    weights, sampling = checkpoint.pack(config, tensors.__getitem__, BF16, int8=int8), model.Sampling()
    prompt, start = rng.integers(config.vocabulary, size=cached).tolist(), time.perf_counter()
    running = stack.enter_context(generator.Generator(config, weights, cached + STREAMED, sampling))
    batches, state, token = running.generate(prompt, 2), running.state, hy.zeros(1, np.int32)
    next(batches)
    first, logits = time.perf_counter(), state.logits.numpy()[0]
    next(batches)
    seconds = first - start, time.perf_counter() - first
    graph = hy.TaskGraph("step").task("rewind", model.set_length, cached, 1, state.length)
    model.predict(graph, config, weights, state, sampling, model.transformer(graph, config, weights, state, token))
    return _Ours(running, prompt, logits, seconds, stack.enter_context(hy.ExecutionPlan(graph)), token)


def _used_bytes() -> int:
    """Of the whole card, as the driver counts them."""
    from cuda.bindings import driver

    with hy.empty(0).device.current():
        _, free, total = driver.cuMemGetInfo()
    return int(total - free)


def _copy_rate(scale: float) -> float:
    """Bytes read and written in a microsecond."""
    source = hy.asarray(np.resize(random(1_000_003), int(2**28 * scale)))
    target = hy.empty(source.shape, source.dtype)
    with hy.ExecutionPlan(hy.TaskGraph("copy").task("copy", _copy, source, target)) as plan:
        times = time_together({"kernel": plan.execute, "driver": functools.partial(target.copy_from, source)})
    return 2 * source.nbytes / min(timing.median for timing in times.values())


def _copy(source: Any, target: Any) -> None:
    for i in hy.parallel(len(source)):
        target[i] = source[i]


def _ways(ours: _Ours, tensors: Tensors, set_up: peers.SetUp, *, prefill: bool = False) -> list[peers.Peer]:
    """PyTorch's, for the prompt or for the token after it. The compiled one is first."""
    cached, caches = len(ours.prompt), ours.cache()
    where = (np.array(ours.prompt), np.arange(cached)) if prefill else (ours.token.numpy(), np.array([cached]))
    caches = [np.zeros_like(each) if prefill else np.pad(each, [(0, 0), (0, 0), (0, 1), (0, 0)]) for each in caches]
    layers = (list(cache[:, None]) for cache in caches)
    return peers.from_pytorch(set_up, tensors, *where, *layers, ours.running.state.frequencies)[::-1]


def _checked(peer: peers.Peer, expected: NDArray[Any]) -> Call:
    ready = peer.prepare()
    require_close(ready.answer(0), expected, 0.1)
    return ready.call


def _peers(ours: _Ours, tensors: Tensors, expected: NDArray[Any]) -> tuple[dict[str, Call], list[float]]:
    """Also what `_Ours.start` is for torch.compile, if that runs. It goes first, while PyTorch is cold."""
    calls, seconds, prefilled = {}, [], None

    def set_up(*arguments: Any) -> Call:
        importlib.import_module("torch._inductor.compile_fx")  # importing the compiler is not compiling
        call: Any = _in_pytorch(ours.running.config, *arguments)
        start = time.perf_counter()
        call().argmax().item()
        seconds.append(time.perf_counter() - start)
        return call

    with optional("torch.compile of the prefill"):
        prefilled = _checked(_ways(ours, tensors, set_up, prefill=True)[0], double(ours.first_logits))
    for peer in _ways(ours, tensors, set_up):
        with optional(peer.name):
            calls[peer.name] = _checked(peer, expected)
    return calls, seconds[:2] if prefilled is not None and peers.COMPILED in calls else []


def _against_tuning(ours: _Ours, tensors: Tensors, expected: NDArray[Any]) -> Result:
    """With this option Inductor makes the products into kernels of its own, and searches for their best shapes."""

    def set_up(torch: Any, compiler: Any, *arrays: Any) -> Call:
        tuned = functools.partial(compiler, options={"coordinate_descent_tuning": True})
        return _in_pytorch(ours.running.config, torch, tuned, *arrays)

    calls: dict[str, Call] = {"Hybrid": ours.step.execute}
    with optional(TUNED):
        calls[TUNED] = _checked(_ways(ours, tensors, set_up)[0], expected)
    return judge("bfloat16, against tuning", time_together(calls, 1.0), None)


def measure(scale: float) -> Iterator[Result]:
    small = {"vocabulary": 512, "hidden": 64, "intermediate": 128, "layers": 1, "heads": 2, "kv_heads": 1}
    config, cached = (LLAMA, CACHED) if scale >= 1 else (replace(LLAMA, **small), 8)  # type: ignore[arg-type]
    tensors, on_a_gpu = random_checkpoint(config), hy.empty(1).device.kind == "cuda"
    with contextlib.ExitStack() as stack:
        before = _used_bytes() if on_a_gpu else 0
        full = _start(config, tensors, cached, False, stack)
        weight_bytes, cache_bytes = sum(each.nbytes for each in tensors.values()), 2 * full.running.state.keys.nbytes
        if on_a_gpu:
            used, needed = (_used_bytes() - before) / 1e6, (weight_bytes + cache_bytes) / 1e6
            figure, most = f"{used:,.0f} MB, for {needed:,.0f} MB of weights and cache", 1.1 * needed + 256
            yield Result("memory", figure, f"{most:,.0f} MB", used <= most)
        narrow = _start(config, tensors, cached, True, stack)
        narrow.check(tensors, 5e-2)
        theirs, their_start = _peers(full, tensors, full.check(tensors, 2e-2))
        times = time_together({"Hybrid": full.step.execute, "int8": narrow.step.execute, **theirs}, 1.0)
        expected = full.check(tensors, 2e-2)
        narrow.check(tensors, 5e-2)
        quantized, rate = times.pop("int8"), _copy_rate(scale)
        yield judge("bfloat16", times, 1.3)
        yield judge("int8", {"Hybrid": quantized, "Hybrid in bfloat16": times["Hybrid"]}, 1.4)
        for name, side, timing, size in (("bfloat16", full, times["Hybrid"], 2), ("int8", narrow, quantized, 1)):
            read = weight_bytes * size / 2 + cache_bytes * cached / side.running.state.keys.shape[2]
            figure = f"{read / timing.median / rate:.0%} of the copy rate, {rate / 1e3:,.0f} GB/s"
            yield Result(f"{name}, bandwidth", figure)
            yield Result(f"{name}, streamed", f"{side.tokens_a_second(min(STREAMED, cached)):,.0f} tokens a second")
        for count, case in enumerate(("cold start to the first token", "cold start to the second token"), 1):
            ours, peer = sum(full.start[:count]), sum(their_start[:count])
            figure = f"{ours:.1f} s against torch.compile's {peer:.1f} s, a ratio of {peer / ours:.1f}"
            yield Result(case, figure, "3", peer >= 3 * ours) if peer else Result(case, f"{ours:.1f} s; no peer here")
        yield _against_tuning(full, tensors, expected)
