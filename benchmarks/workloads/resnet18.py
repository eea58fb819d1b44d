"""The classifier of docs/examples/classify.py in float16, with random weights, from bytes to probabilities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import special

import hybrid as hy
from benchmarks import peers
from benchmarks.cases import Case, Maker, graphs_of, spread
from benchmarks.harness import double, random, rng
from docs.examples import classify


def _random_checkpoint(config: classify.Config) -> dict[str, NDArray[Any]]:
    """Scaled so that the activations and the logits stay near 1."""

    def draw(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if len(shape) > 1:
            return random(shape, scale=math.prod(shape[1:]) ** -0.5)
        return random(shape, scale=0.05) + name.endswith((".weight", ".running_var"))

    return {name: draw(name, shape) for name, shape in classify.checkpoint_shapes(config).items()}


def _pictures(batch: int, size: int) -> NDArray[np.uint8]:
    """Noise over a colour of each one's own. Noise alone would average out, and give them all the same classes."""
    return rng.integers(0, 128, (batch, size, size, 3), np.uint8) + rng.integers(0, 128, (batch, 1, 1, 3), np.uint8)


def _layers(x: Any, conv: Callable[[str, Any, int], Any], relu: Callable[[Any], Any]) -> Any:
    """The eight residual blocks."""
    for layer in (1, 2, 3, 4):
        for block in (0, 1):
            name, stride = f"layer{layer}.{block}", 2 if layer > 1 and block == 0 else 1
            shortcut = x if stride == 1 else conv(f"{name}.downsample.0", x, stride)
            x = relu(conv(f"{name}.conv2", relu(conv(f"{name}.conv1", x, stride)), 1) + shortcut)
    return x


def _forward(torch: Any, pixels: Any, gain: Any, shift: Any, weights: Mapping[str, Any]) -> Any:
    functional = torch.nn.functional

    def conv(name: str, x: Any, stride: int) -> Any:
        w = weights[f"{name}.weight"]
        return functional.conv2d(x, w, weights[f"{name}.bias"], stride, w.shape[2] // 2)

    image = functional.pad(torch.addcmul(shift, pixels, gain).half(), (0, 1)).permute(0, 3, 1, 2)
    x = _layers(functional.max_pool2d(conv("conv1", image, 2).relu(), 3, 2, 1), conv, torch.relu)
    return (functional.linear(x.mean((2, 3)), weights["fc.weight"]) + weights["fc.bias"]).softmax(1)


def _in_pytorch(torch: Any, compiler: Any, pixels: Any, gain: Any, shift: Any, weights: Any) -> Callable[[], Any]:
    """It has our weights: channels last, batch norms folded in, and the fourth colour that cuDNN is faster with."""
    weights = {name: w.permute(0, 3, 1, 2) if w.ndim == 4 else w for name, w in weights.items()}
    return functools.partial(compiler(_forward), torch, pixels, gain, shift, weights)


def _in_numpy(config: classify.Config, pixels: NDArray[Any], weights: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    def windows(x: Any, size: int, stride: int) -> Any:
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride].transpose(0, 1, 2, 4, 5, 3)

    def conv(name: str, x: Any, stride: int) -> Any:
        w = double(weights[f"{name}.weight"][..., : x.shape[3]])
        return np.tensordot(windows(x, w.shape[1], stride), w, ((3, 4, 5), (1, 2, 3))) + weights[f"{name}.bias"]

    def relu(x: Any) -> Any:
        return np.maximum(x, 0)

    stem = relu(conv("conv1", (pixels / 255 - config.mean) / config.std, 2))
    means = _layers(windows(stem, 3, 2).max((3, 4)), conv, relu).mean((1, 2))
    return special.softmax(means @ double(weights["fc.weight"]).T + weights["fc.bias"], axis=1)


def case(config: classify.Config, batch: int) -> Case:
    packed = classify.pack(_random_checkpoint(config), np.float16)
    weights = {name: hy.asarray(weight) for name, weight in packed.items()}
    pixels, sample = hy.asarray(_pictures(batch, config.size)), spread(batch, 2)
    logits, out = (hy.empty((batch, config.classes), np.float32) for _ in range(2))
    mean, std = np.array([config.mean, config.std], np.float32)
    return Case(
        f"batch {batch:,}, {config.size} x {config.size}, float16",
        {"Hybrid": classify.build_graph(config, weights, pixels, logits, out)},
        out,
        expect=lambda: _in_numpy(config, pixels.numpy()[sample], packed),
        renew=lambda: pixels.copy_from(_pictures(batch, config.size)),
        tolerance=1e-2,
        peers=peers.from_pytorch(_in_pytorch, pixels, 1 / (255 * std), -mean / std, weights),
        sample=sample,
        target=1.0,
    )


def cases(scale: float) -> list[Maker]:
    return [functools.partial(case, classify.Config(), batch) for batch in (1, max(round(64 * scale), 2))]


def graphs(scale: float) -> Iterator[tuple[str, hy.TaskGraph]]:
    return graphs_of(cases(scale))
