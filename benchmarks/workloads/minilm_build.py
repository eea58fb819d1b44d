"""Building the sentence encoder's plan, against `torch.compile`. Each build is a new process."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, empty_caches, left_out, require_close, rng
from benchmarks.workloads.minilm import random_checkpoint
from docs.examples import embed

TOKENS = 128


def _model() -> tuple[embed.Config, dict[str, NDArray[Any]], NDArray[Any]]:
    """The same seeded weights and tokens in every process."""
    config = embed.Config()
    return config, random_checkpoint(config), rng.integers(0, config.vocabulary, (1, TOKENS), np.int32)


def _hybrid() -> tuple[float, list[float]]:
    """From the weights on the device to the first result."""
    config, checkpoint, ids = _model()
    weights = {name: hy.asarray(weight) for name, weight in embed.pack(config, checkpoint, np.float16).items()}
    lengths, out = np.array([TOKENS], np.int32), np.empty((1, config.hidden), np.float32)
    start = time.perf_counter()
    with hy.ExecutionPlan(embed.build_graph(config, weights, ids, lengths, out)) as plan:
        plan.execute()
        return time.perf_counter() - start, out[0].tolist()


def _pytorch() -> tuple[float, list[float]]:
    torch, transformers = peers.load_torch(), importlib.import_module("transformers")
    importlib.import_module("torch._inductor.compile_fx")  # importing the compiler is not compiling
    config, checkpoint, tokens = _model()
    shape = {"hidden_size": config.hidden, "num_hidden_layers": config.layers, "intermediate_size": config.intermediate}
    model = transformers.BertModel(transformers.BertConfig(**shape), add_pooling_layer=False)
    model.load_state_dict({name: torch.from_numpy(weight) for name, weight in checkpoint.items()})
    model, ids = model.half().cuda().eval(), torch.from_numpy(tokens).cuda()
    torch.cuda.synchronize()
    start = time.perf_counter()
    encode = torch.compile(lambda ids: torch.nn.functional.normalize(model(ids).last_hidden_state.mean(1)))
    embedding = encode(ids)[0].tolist()
    return time.perf_counter() - start, embedding


def _in_a_process(side: str, folder: Path) -> tuple[float, list[float]]:
    environment = os.environ | empty_caches(folder)
    done = subprocess.run([sys.executable, "-m", __name__, side], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _entries(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in (folder / "HYBRID_CACHE_DIR").rglob("*") if path.is_file()}


def measure(scale: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (cold, first), before = _in_a_process("hybrid", folder), _entries(folder)
        warm, second = _in_a_process("hybrid", folder)
        made = len(_entries(folder) - before)  # whatever is compiled or timed is written to the cache
        yield Result("warm", f"{warm:.2f} s, {made} of {len(before)} cache entries made anew", "none", not made)
        if peers.load_torch() is None or not importlib.util.find_spec("transformers"):
            left_out["torch.compile"] = "it needs a GPU, PyTorch and transformers"
            yield Result("cold", f"{cold:.2f} s; no peer here")
            return
        theirs, expected = _in_a_process("pytorch", folder / "peer")
        require_close([first, second], np.array([expected] * 2), 1e-2)
        figure = f"{cold:.2f} s against torch.compile's {theirs:.2f} s, a ratio of {theirs / cold:.1f}"
        yield Result("cold", figure, "3", theirs >= 3 * cold)


if __name__ == "__main__":
    print(json.dumps({"hybrid": _hybrid, "pytorch": _pytorch}[sys.argv[1]]()))
