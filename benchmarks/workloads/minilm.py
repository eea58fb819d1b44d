"""The sentence encoder of docs/examples/embed.py in float16, with random weights of all-MiniLM-L6-v2's shapes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of, spread
from benchmarks.harness import double, random, rng
from docs.examples import embed


def random_checkpoint(config: embed.Config) -> dict[str, NDArray[Any]]:
    return {
        name: random(shape, np.float16, 0.05) + name.endswith("LayerNorm.weight")
        for name, shape in embed.checkpoint_shapes(config).items()
    }


def _in_pytorch(config: embed.Config, torch: Any, ids: Any, weights: Mapping[str, Any]) -> Any:
    """One product makes the queries, keys and values. No sentence has padding, so attention needs no mask."""
    functional, (batch, tokens) = torch.nn.functional, ids.shape

    def linear(name: str, x: Any) -> Any:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: Any) -> Any:
        gain, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, (config.hidden,), gain, shift, config.epsilon)

    x = norm("norm", functional.embedding(ids, weights["words"]) + weights["positions"][:tokens])
    for n in range(config.layers):
        q, k, v = linear(f"{n}.qkv", x).view(batch, tokens, config.heads, 3, -1).permute(3, 0, 2, 1, 4).unbind()
        context = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        x = norm(f"{n}.attention_norm", x + linear(f"{n}.project", context))
        x = norm(f"{n}.output_norm", x + linear(f"{n}.down", functional.gelu(linear(f"{n}.up", x))))
    return functional.normalize(x.mean(1, dtype=torch.float32))


def _in_numpy(config: embed.Config, ids: NDArray[Any], weights: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    def linear(name: str, x: Any) -> Any:
        return x @ double(weights[f"{name}.weight"]).T + weights[f"{name}.bias"]

    def norm(name: str, x: Any) -> Any:
        normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + config.epsilon)
        return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, tokens = ids.shape
    x = norm("norm", (double(weights["words"][ids]) + weights["positions"][:tokens]).reshape(-1, config.hidden))
    for n in range(config.layers):
        q, k, v = linear(f"{n}.qkv", x).reshape(batch, tokens, config.heads, 3, -1).transpose(3, 0, 2, 1, 4)
        context = special.softmax(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), axis=3) @ v
        x = norm(f"{n}.attention_norm", x + linear(f"{n}.project", context.swapaxes(1, 2).reshape(x.shape)))
        wide = linear(f"{n}.up", x)
        x = norm(f"{n}.output_norm", x + linear(f"{n}.down", wide * special.ndtr(wide)))
    means = x.reshape(batch, tokens, -1).mean(1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def case(config: embed.Config, batch: int, tokens: int) -> Case:
    packed = embed.pack(config, random_checkpoint(config), np.float16)
    weights = {name: hy.asarray(weight) for name, weight in packed.items()}
    ids, lengths = hy.empty((batch, tokens), np.int32), hy.asarray(np.full(batch, tokens, np.int32))
    out, sample = hy.empty((batch, config.hidden), np.float32), spread(batch, 3)

    def renew() -> None:
        ids.copy_from(rng.integers(0, config.vocabulary, ids.shape, np.int32))

    def encode(torch: Any, ids: Any, weights: Any) -> Any:
        return _in_pytorch(config, torch, ids, weights)

    renew()
    return Case(
        f"{batch:,} x {tokens} tokens, float16",
        {"Hybrid": embed.build_graph(config, weights, ids, lengths, out)},
        out,
        expect=lambda: _in_numpy(config, ids.numpy()[sample], packed),
        renew=renew,
        tolerance=5e-3,
        peers=peers.from_pytorch(peers.whole(encode), ids, weights),
        sample=sample,
        target=1.0,
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, embed.Config(), batch, 128) for batch in (1, max(round(256 * scale), 2))]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
