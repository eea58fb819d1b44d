"""The benchmarks run, and pass their own checks of the result. Their times are not judged here."""

import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from scipy import sparse

import hybrid as hy
from benchmarks import cases, harness, peers, report, suite
from benchmarks.workloads import minilm, resnet18
from docs.examples import classify, embed

SCALE = 0.001


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    timer = harness.time_together
    monkeypatch.setattr(harness, "time_together", lambda calls, *_: timer(calls, 0, 2))
    monkeypatch.setattr(harness, "time_slow", functools.partial(harness.time_slow, seconds=0))
    harness.left_out.clear()


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("HYBRID_DEVICE", "cpu")
    peers.library.cache_clear()


@pytest.fixture
def stand_ins(on_the_cpu, monkeypatch):
    """The peers' own code runs on the host: PyTorch with no streams or compiler, and NumPy in CuPy's place."""
    torch = pytest.importorskip("torch")
    for name in ("Stream", "CUDAGraph", "stream", "graph", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock(spec=getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = torch.cuda.graph.return_value = contextlib.nullcontext()
    torch.cuda.CUDAGraph.return_value = mock.Mock()
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    cupy = SimpleNamespace(
        **vars(np) | {"asarray": np.array, "asnumpy": np.asarray, "cuda": mock.Mock(), "fft": np.fft}
    )
    monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", sparse)
    monkeypatch.setattr(peers, "library", {"torch": torch, "cupy": cupy}.get)


def run(case):
    trial = cases.Trial(case)
    trial.build()
    return trial.run()


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *map(str, arguments)],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )


def test_the_command_at_a_small_scale(tmp_path, device):
    names, results = ["chain", "gemv", "saxpy", "softmax", "sum", "transfer"], tmp_path / "results.json"
    done = command(*names, "--scale", SCALE, "--json", results)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(results.read_text())
    assert [(row["workload"], row["device"]) for row in rows] == [(name, device.name) for name in names]
    assert "timing sum, 5 of 6" in done.stderr
    if device.kind == "cpu":
        assert all(set(row["left_out"].values()) == {peers.NO_GPU} for row in rows)


@pytest.mark.parametrize(
    "name", "block_sum conv cutlass einsum fft gemm_python histogram nbody sdpa spmv stencil".split()
)
def test_a_workload_on_the_cpu(name, on_the_cpu):
    results = list(suite.load(name).measure(SCALE))
    assert results and all(result.times["Hybrid"].median > 0 for result in results)


SMALL = {
    "minilm": lambda: minilm.case(embed.Config(100, 16, 32, 2, 64, 2), 2, 8),
    "resnet18": lambda: resnet18.case(classify.Config(classes=10, size=16), 2),
}


@pytest.mark.filterwarnings("ignore:Sparse ")
@pytest.mark.parametrize("name", suite.TARGETS)
def test_every_side_of_a_target_gives_the_reference(name, stand_ins):
    case = SMALL.get(name, suite.load(name).cases(SCALE)[-1])()
    result = run(case)
    assert not result.failed and not harness.left_out
    assert {"Hybrid", peers.EAGER, peers.GRAPH, peers.COMPILED} <= result.times.keys()
    fastest = min(result.times[peer.name].median for peer in case.peers)
    assert result.ratio == fastest / result.times["Hybrid"].median and result.met == (result.ratio >= case.target)


def double_it(x, out):
    for i in hy.parallel(len(x)):
        out[i] = 2 * x[i]


def doubling(**changes):
    x, out = hy.asarray(harness.random(64)), hy.empty(64, np.float32)
    graphs = {"Hybrid": hy.TaskGraph("double").task("double", double_it, x, out)}
    sides = peers.from_cupy(peers.plain(lambda xp, x: x + x), x)
    case = cases.Case("double", graphs, out, lambda: 2 * x.numpy(), lambda: harness.refill(x), 1e-6, sides, target=1)
    return dataclasses.replace(case, **changes)


def test_a_peer_that_fails_or_is_wrong_is_left_out_with_the_reason(stand_ins):
    case = doubling()
    broken = peers.from_pytorch(peers.whole(lambda torch, x: x @ x[:3]), case.out, compiled=False, detail="broken")
    wrong = peers.from_pytorch(peers.whole(lambda torch, x: x), np.ones(64), compiled=False, detail="wrong")
    result = run(dataclasses.replace(case, peers=[*broken, *wrong, *case.peers]))
    assert list(result.times) == ["Hybrid", "CuPy"] and result.peer == "CuPy" and not result.failed
    assert all(harness.left_out[peer.name].startswith("RuntimeError: inconsistent tensor size") for peer in broken)
    assert all("wrong result" in harness.left_out[peer.name] for peer in wrong)


def test_a_result_of_ours_that_goes_wrong_on_new_inputs_gets_no_ratio(stand_ins):
    case = doubling()
    first = case.expect()
    result = run(dataclasses.replace(case, expect=lambda: first))
    assert result.failed and "wrong result" in result.figure
    assert result.ratio is None and list(result.times) == ["CuPy"]


def row(workload, ratio, target="1", **changes):
    times = {"Hybrid": harness.Timing(10, 9, 11), peers.GRAPH: harness.Timing(10 * ratio, 9 * ratio, 11 * ratio)}
    result = dataclasses.asdict(harness.judge("a case", times, float(target) if target else None))
    return {"workload": workload, "device": "a card", "scale": 1, "left_out": {}, **result, **changes}


def test_the_geometric_mean_is_judged_only_on_all_eleven_cases():
    counted = [row("mlp", 2**11), *(row("cg", 1) for _ in range(10))]
    rows = [row("fft_filter", 50, target=""), row("saxpy", 50), *counted]
    assert report.headline(rows) == "Geometric mean of the 11 target cases: 2.00 (target 1.3: met)"
    assert report.headline(rows[:-1]) == "Geometric mean of 10 of the 11 target cases: 2.14"
    assert report.headline([*rows[:-1], row("cg", 1, left_out={"CuPy": "why"})]).endswith("(with peers left out)")
    assert report.headline([*rows[:-1], row("cg", 1, scale=0.5)]).endswith("(not at full size)")
    assert report.headline(rows[:2]) is None
