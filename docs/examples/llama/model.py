"""The Llama architecture, as small Python kernels and library calls. Hybrid's optimiser fuses them.

One definition, `transformer`, serves a chunk of the prompt and a single new token. Arithmetic is float32, and so is
the residual stream. The other activations, and the cache, have the dtype of the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import hybrid as hy
from hybrid.providers import cublaslt, cudnn

NO_TOKEN = -1
"""Chosen where the logits are not finite."""


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]
    """The radians by which each pair of a head's elements turns from one position to the next."""
    context: int
    epsilon: float = 1e-5
    tied: bool = True
    """The embedding is also the output's matrix."""
    end_tokens: tuple[int, ...] = ()

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


class Matrix(NamedTuple):
    """A row for each output. In int8, row `i` stands for `values[i] * scales[i]`."""

    values: Any
    scales: Any = None


class Layer(NamedTuple):
    attention_gain: Any
    real: Matrix
    """It makes the first half of each head: of the queries, then of the keys, then of the values."""
    imaginary: Matrix
    """And the second half. Rotary embeddings treat the two as complex numbers."""
    output: Matrix
    feed_forward_gain: Any
    gate: Matrix
    up: Matrix
    down: Matrix


class Weights(NamedTuple):
    embedding: Matrix
    layers: Sequence[Layer]
    gain: Any
    unembedding: Matrix


class Sampling(NamedTuple):
    temperature: float = 0.0
    """At 0, the likeliest token is taken."""
    top_k: int | None = None


class State:
    """What stays on the device from token to token. Every graph of a model shares it."""

    def __init__(self, config: Config, positions: int, dtype: Any, device: Any = None) -> None:
        shape = config.layers, config.kv_heads, positions, config.head_size
        self.keys, self.values = hy.empty(shape, dtype, device=device), hy.empty(shape, dtype, device=device)
        self.frequencies = hy.asarray(np.array(config.frequencies, np.float32), device=device)
        self.length = hy.zeros(1, np.int32, device=device)
        """Of the text, with the tokens that are about to pass through the model."""
        self.latest = hy.zeros(1, np.int32, device=device)
        self.chosen = hy.zeros(positions + 1, np.int32, device=device)
        """By position."""
        self.logits = hy.zeros((1, config.vocabulary), np.float32, device=device)
        self.more = hy.zeros(1, bool, device=device)


# The kernels. Activations have a row for each token.


def scaled(matrix: Matrix, row: int, value: Any) -> Any:
    return np.float32(value) if matrix.scales is None else np.float32(value) * matrix.scales[row]


def embed(tokens: Any, table: Matrix, x: Any) -> None:
    for t, j in hy.parallel(*x.shape):
        x[t, j] = scaled(table, tokens[t], table.values[tokens[t], j])


def rotations(length: Any, frequencies: Any, cos: Any, sin: Any) -> None:
    for t, i in hy.parallel(*cos.shape):
        angle = np.float32(length[0] - len(cos) + t) * frequencies[i]
        cos[t, i], sin[t, i] = np.cos(angle), np.sin(angle)


def rms_norm(x: Any, gain: Any, epsilon: float, out: Any) -> None:
    tokens, width = x.shape
    for t in hy.parallel(tokens):
        squares = np.float32(0)
        for j in hy.parallel(width):
            squares += x[t, j] * x[t, j]
        inverse = 1 / np.sqrt(squares / width + epsilon)
        for j in hy.parallel(width):
            out[t, j] = x[t, j] * inverse * gain[j]


def matvec(matrix: Matrix, x: Any, out: Any, accumulate: bool) -> None:
    """Nearly all of decoding's time, for weights of any dtype."""
    rows, columns = matrix.values.shape
    for i in hy.parallel(rows):
        total = np.float32(0)
        for j in hy.parallel(columns):
            total += np.float32(matrix.values[i, j]) * np.float32(x[j])
        out[i] = out[i] + scaled(matrix, i, total) if accumulate else scaled(matrix, i, total)


def dequantize(matrix: Matrix, out: Any) -> None:
    for i, j in hy.parallel(*out.shape):
        out[i, j] = scaled(matrix, i, matrix.values[i, j])


def rotate(real: Any, imaginary: Any, cos: Any, sin: Any, length: Any, queries: Any, keys: Any, values: Any) -> None:
    """Turns the queries and the keys by their position, and appends the keys and the values to the cache."""
    (tokens, heads, pairs), first_key, first_value = real.shape, len(queries), len(queries) + len(keys)
    for t, h, i in hy.parallel(tokens, heads, pairs):
        a, b, position = real[t, h, i], imaginary[t, h, i], length[0] - tokens + t
        turned = a * cos[t, i] - b * sin[t, i], a * sin[t, i] + b * cos[t, i]
        if h < first_key:
            queries[h, t, i], queries[h, t, pairs + i] = turned
        elif h < first_value:
            keys[h - first_key, position, i], keys[h - first_key, position, pairs + i] = turned
        else:
            values[h - first_value, position, i], values[h - first_value, position, pairs + i] = a, b


def swiglu(gate: Any, up: Any, out: Any) -> None:
    for t, j in hy.parallel(*out.shape):
        out[t, j] = gate[t, j] / (1 + np.exp(-gate[t, j])) * up[t, j]


def draw(logits: Any, temperature: float, floor: Any, seed: Any, position: Any) -> Any:
    """Samples among the tokens whose (logit, -token) is above `floor`, by adding Gumbel noise and taking the best."""
    best = np.float32(-np.inf), -len(logits)
    for token in hy.parallel(len(logits)):
        score = logit = np.fmin(logits[token], np.inf)  # so that a NaN wins, and shows
        if temperature:
            score -= temperature * np.log(-np.log(hy.random.uniform(seed, token, stream=position)))
        if floor is None or (logit, -token) > floor:
            best = max(best, (score, -token))
    return -best[1] if np.isfinite(best[0]) else NO_TOKEN


def sample(logits: Any, sampling: Sampling, seed: Any, position: Any) -> Any:
    """A draw that is not among the top k rules out all that rank no higher. Few draws are needed, and no sort."""
    if not sampling.temperature or sampling.top_k is None:
        return draw(logits, sampling.temperature, None, seed, position)
    floor = np.float32(-np.inf), 0
    while True:
        token = draw(logits, sampling.temperature, floor, seed, position)
        floor, rank = (logits[token], -token), 0
        for other in hy.parallel(len(logits)):
            rank += (logits[other], -other) > floor
        if rank < sampling.top_k or token == NO_TOKEN:
            return token


def choose(logits: Any, sampling: Sampling, seed: Any, end_tokens: tuple[int, ...], *state: Any) -> None:
    length, latest, chosen, more = state
    token = sample(logits, sampling, seed, length[0])
    latest[0] = chosen[length[0]] = token
    more[0] = token not in (NO_TOKEN, *end_tokens) and length[0] + 1 < len(chosen)
    length[0] += 1


def set_length(start: Any, count: Any, length: Any) -> None:
    length[0] = start + count


def last_row(x: Any, count: Any, out: Any) -> None:
    for j in hy.parallel(x.shape[1]):
        out[0, j] = x[count - 1, j]


# The model.


def linear(graph: hy.TaskGraph, name: str, matrix: Matrix, x: Any, out: Any = None) -> Any:
    """`x @ matrix.T`, which is added to `out` if that is given."""
    result = hy.temp((len(x), len(matrix.values)), np.float32) if out is None else out
    if len(x) == 1:
        graph.task(name, matvec, matrix, x[0], result[0], out is not None)
        return result
    dense = matrix.values
    if matrix.scales is not None:  # cuBLASLt has no product of floats with int8
        graph.task(f"{name}.dequantize", dequantize, matrix, dense := hy.temp(dense.shape, x.dtype))
    graph.library_task(name, cublaslt.matmul, x, dense.T, result, residual=out).pin(name)
    return result


def transformer(graph: hy.TaskGraph, config: Config, weights: Weights, state: State, tokens: Any) -> Any:
    """The residual stream of `tokens`, which are the last of `state.length`. Their keys and values join the cache."""
    count, dtype, pairs = len(tokens), state.keys.dtype, config.head_size // 2
    x, normed = hy.temp((count, config.hidden), np.float32), hy.temp((count, config.hidden), dtype)
    cos, sin = hy.temp((count, pairs), np.float32), hy.temp((count, pairs), np.float32)
    queries, attended = (hy.temp((count, config.heads, config.head_size), dtype).transpose(1, 0, 2) for _ in range(2))
    hidden = hy.temp((count, config.intermediate), dtype)

    graph.task("rotations", rotations, state.length, state.frequencies, cos, sin)
    graph.task("embed", embed, tokens, weights.embedding, x)
    for n, layer in enumerate(weights.layers):
        keys, values = state.keys[n], state.values[n]
        graph.task(f"{n}.attention_norm", rms_norm, x, layer.attention_gain, config.epsilon, normed)
        real = linear(graph, f"{n}.real", layer.real, normed).reshape(count, -1, pairs)
        imaginary = linear(graph, f"{n}.imaginary", layer.imaginary, normed).reshape(count, -1, pairs)
        graph.task(f"{n}.rotate", rotate, real, imaginary, cos, sin, state.length, queries, keys, values)
        batch = (array[None] for array in (queries, keys, values, attended))
        graph.library_task(f"{n}.attend", cudnn.sdpa, *batch, causal="bottom_right", kv_lengths=state.length)
        if count > 1:  # a prompt passes once, so it is not worth timing other ways than the library's
            graph.pin(f"{n}.attend")
        linear(graph, f"{n}.output", layer.output, attended.transpose(1, 0, 2).reshape(count, -1), out=x)

        graph.task(f"{n}.feed_forward_norm", rms_norm, x, layer.feed_forward_gain, config.epsilon, normed)
        gate, up = linear(graph, f"{n}.gate", layer.gate, normed), linear(graph, f"{n}.up", layer.up, normed)
        graph.task(f"{n}.swiglu", swiglu, gate, up, hidden)
        linear(graph, f"{n}.down", layer.down, hidden, out=x)
    return x


def predict(graph: hy.TaskGraph, config: Config, weights: Weights, state: State, sampling: Sampling, x: Any) -> None:
    """Appends the token that follows the one row of `x`."""
    normed, seed = hy.temp(x.shape, state.keys.dtype), hy.Param("seed", 0)
    graph.task("norm", rms_norm, x, weights.gain, config.epsilon, normed)
    graph.task("unembed", matvec, weights.unembedding, normed[0], state.logits[0], False)
    text = state.length, state.latest, state.chosen, state.more
    graph.task("choose", choose, state.logits[0], sampling, seed, config.end_tokens, *text)


def prefill(config: Config, weights: Weights, state: State, sampling: Sampling, bucket: int) -> hy.TaskGraph:
    """Reads the prompt's `tokens[:count]`, which begin at position `start`. The rest of `tokens` is padding."""
    tokens, start, count = hy.Param("tokens", np.zeros(bucket, np.int32)), hy.Param("start", 0), hy.Param("count", 1)
    graph, row = hy.TaskGraph("prefill"), hy.temp((1, config.hidden), np.float32)
    graph.task("begin", set_length, start, bucket, state.length)
    graph.task("last", last_row, transformer(graph, config, weights, state, tokens), count, row)
    graph.task("drop padding", set_length, start, count, state.length)
    predict(graph, config, weights, state, sampling, row)
    return graph


def step(config: Config, weights: Weights, state: State, sampling: Sampling) -> hy.TaskGraph:
    """From the latest token to the next."""
    graph = hy.TaskGraph("step")
    predict(graph, config, weights, state, sampling, transformer(graph, config, weights, state, state.latest))
    return graph


def decode(config: Config, weights: Weights, state: State, sampling: Sampling) -> hy.TaskGraph:
    """Up to `count` steps, with no word from the host. An end token or a full cache stops it sooner."""
    body = step(config, weights, state, sampling)
    return hy.TaskGraph("decode").loop_while("tokens", state.more, body, hy.Param("count", 1))
