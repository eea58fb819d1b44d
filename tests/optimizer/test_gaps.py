"""Kernels that start early, and loops that run several iterations in a pass."""

import re

import numpy as np
import pytest

import hybrid as hy
import hybrid.build
from hybrid.devices.cuda import nvrtc
from hybrid.optimizer import gaps
from tests import emulator
from tests.optimizer.support import check, graph_of

F32 = np.float32


def layer(x, weights, out):
    for j in hy.parallel(len(out)):
        total = F32(0)
        for k in hy.parallel(len(x)):
            total += weights[j, k] * x[k]
        out[j] = total % 7


def rotate(x, out):
    for i in hy.parallel(len(x)):
        out[i] = x[i - 1] + 1


def layers(a):
    x, y = a.whole(128), a.whole(128)
    return [(layer, *pair[:1], a.whole((128, 128)), pair[1]) for pair in ((x, y), (y, x))] * 6


class Overlapping(emulator.Emulator):
    overlaps_launches = True


@pytest.fixture
def where(device):
    if device.kind == "cpu" and not emulator.available():
        pytest.skip("the CUDA emulator needs g++ 11 or later")
    return Overlapping() if device.kind == "cpu" else device


@pytest.fixture
def sources(monkeypatch):
    """Of the kernels that the test generates."""
    sources, generate = [], hybrid.build.generate

    def spy(*args, **options):
        sources.append((program := generate(*args, **options)).source)
        return program

    monkeypatch.setattr(hybrid.build, "generate", spy)
    return sources


@pytest.mark.nvidia
def test_only_weights_are_loaded_before_the_wait(where, sources):
    check(
        lambda a: layers(a)[: 12 if where.kind == "cuda" else 2],
        [1] * (12 if where.kind == "cuda" else 2),
        device=where,
    )
    if where.overlaps_launches:
        before, after = sources[0].partition('extern "C"')[2].split("hy_wait_for_earlier();")
        assert "&weights_" in before and "&x_" not in before and "&x_" in after and "&weights_" not in after
        before, after = nvrtc.build(sources[0], "sm_90", ()).ptx.split("griddepcontrol.wait")
        assert "ld.global" in before and not re.search(r"st\.global", before) and "ld.global.nc" not in before + after


@pytest.mark.nvidia
@pytest.mark.parametrize("fewest", [1 << 10, 1 << 30])
def test_weights_that_overflow_the_cache_pass_it_by(where, fewest, sources, monkeypatch):
    monkeypatch.setattr(gaps, "FEWEST_COLD_BYTES", fewest)
    check(lambda a: [(layer, a.whole(256), a.whole((256, 256)), a.whole(256))], [1], device=where)
    assert any("hy_load_cold(&weights" in each for each in sources) == (where.overlaps_launches and fewest < 1 << 18)
    assert not any("hy_load_cold(&x" in each for each in sources)


def test_kernels_that_run_backwards_give_the_same(where, monkeypatch):
    def case(a):
        x, y = a.whole(3001), a.whole(3001)
        return (rotate, x, y), (rotate, y, x), (rotate, x, y)

    monkeypatch.setattr(gaps, "FEWEST_CACHED_BYTES", 1000)
    check(case, [1, 1, 1], device=where)


def test_a_loop_ends_anywhere_in_a_pass(device):
    """The flag falls in the middle of an iteration, whose last task must still run."""

    def count_down(left):
        left[0] -= 1

    x, y, left, count = np.zeros(5000, F32), hy.temp(5000, F32), np.zeros(1, np.int32), np.zeros(1, np.int64)
    body = graph_of([(rotate, x, y), (count_down, left), (rotate, y, x)])
    graph = hy.TaskGraph("g").loop_while("loop", left, body, hy.Param("most", 100), iterations=count)
    with hy.ExecutionPlan(graph) as plan:
        assert ("8 iterations in each pass" in plan.explain()) == device.overlaps_launches
        for wanted, most in [*((n, 100) for n in range(18)), *((100, n) for n in range(18)), (3, 100)]:
            x[:], left[0] = np.arange(5000), wanted
            plan.execute(most=most)
            done = min(wanted, most)
            assert (count[0], left[0]) == (done, wanted - done)
            assert (x == np.roll(np.arange(5000), 2 * done) + 2 * done).all()
