"""Building the sentence encoder's plan, against `torch.compile`. Each build is a new process."""

from __future__ import annotations

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Result, random, require_close, rng

TOKENS = 128
_CACHES = "HYBRID_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def _hybrid() -> float:
    """From the weights on the device to the first result."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))
    embed = importlib.import_module("embed")
    config = embed.Config()
    checkpoint = {name: random(shape, scale=0.05) for name, shape in embed.checkpoint_shapes(config).items()}
    weights = {name: hy.asarray(weight) for name, weight in embed.pack(config, checkpoint, np.float16).items()}
    ids, lengths = rng.integers(0, config.vocabulary, (1, TOKENS), np.int32), np.array([TOKENS], np.int32)
    out = np.empty((1, config.hidden), np.float32)
    start = time.perf_counter()
    with hy.ExecutionPlan(embed.build_graph(config, weights, ids, lengths, out)) as plan:
        plan.execute()
        seconds = time.perf_counter() - start
    require_close(np.linalg.norm(out, axis=1), np.ones(1), 1e-3)  # the tests check the values, on real weights
    return seconds


def _pytorch() -> float:
    torch, transformers = peers.load_torch(), importlib.import_module("transformers")
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = transformers.BertModel(config, add_pooling_layer=False).half().cuda().eval()
    ids = torch.randint(0, config.vocab_size, (1, TOKENS), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    encode = torch.compile(lambda ids: torch.nn.functional.normalize(model(ids).last_hidden_state.mean(1)))
    encode(ids).cpu()
    return time.perf_counter() - start


def _in_a_process(side: str, folder: Path) -> float:
    caches = {name: str(folder / name) for name in _CACHES}
    done = subprocess.run(
        [sys.executable, "-m", __name__, side], env=os.environ | caches, stdout=subprocess.PIPE, check=True
    )
    return float(done.stdout.split()[-1])


def _entries(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in (folder / _CACHES[0]).rglob("*") if path.is_file()}


def measure(scale: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold, before = _in_a_process("hybrid", folder), _entries(folder)
        warm = _in_a_process("hybrid", folder)
        made = len(_entries(folder) - before)  # whatever is compiled or timed is written to the cache
        yield Result("warm", f"{warm:.2f} s, {made} of {len(before)} cache entries made anew", "none", not made)
        if peers.load_torch() is None or not importlib.util.find_spec("transformers"):
            yield Result("cold", f"{cold:.2f} s; no peer here")
            return
        theirs = _in_a_process("pytorch", folder / "peer")
        figure = f"{cold:.2f} s against torch.compile's {theirs:.2f} s, a ratio of {theirs / cold:.1f}"
        yield Result("cold", figure, "3", theirs >= 3 * cold)


if __name__ == "__main__":
    print({"hybrid": _hybrid, "pytorch": _pytorch}[sys.argv[1]]())
