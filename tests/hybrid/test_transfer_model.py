"""Random graphs over random views of shared buffers, against NumPy and a byte-by-byte model of the device."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

import hybrid as hy
from tests.hybrid.toys import move

SIDE = 12
RECORD = np.dtype([("a", "u1"), ("b", "u4"), ("c", "u2"), ("d", "u4")])
BUFFERS = "plain", "swapped", "records", "shifted"
BYTES = SIDE * SIDE * RECORD.itemsize + 16
DECLARE = {
    "first": lambda graph, a: graph.transfer_to_device(a, mode=hy.FIRST_EXECUTION),
    "upload": lambda graph, a: graph.transfer_to_device(a),
    "download": lambda graph, a: graph.transfer_to_host(a),
    "demand": lambda graph, a: graph.transfer_to_host(a, mode=hy.ON_DEMAND),
    "persist": lambda graph, a: graph.persist_on_device(a),
    "consume": lambda graph, a: graph.consume_from_device(a),
}


@dataclass
class Window:
    """A view that can be laid over any copy of the buffers."""

    offset: int
    shape: tuple
    strides: tuple
    dtype: np.dtype
    writeable: bool

    def over(self, memory):
        view = np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)
        view.flags.writeable = self.writeable
        return view

    @property
    def mask(self):
        memory = np.zeros(BYTES * len(BUFFERS), np.uint8)
        np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)[...] = np.iinfo(self.dtype).max
        return memory > 0


def window(rng, buffers, shape, size, *, written):
    """Over bytes that hold native integers of any size, swapped or unaligned 4-byte integers, or packed records."""
    kind = rng.choice([k for k in buffers if size == 4 or k in ("plain", "records")] or ["plain"])
    offset, step, dtype = BYTES * BUFFERS.index(kind), size, np.dtype(f"u{size}")
    if kind == "records":
        offset, step = offset + RECORD.fields[rng.choice({1: "a", 2: "c", 4: "bd"}[size])][1], RECORD.itemsize
    elif kind == "swapped":
        dtype = dtype.newbyteorder()
    elif kind == "shifted":
        offset += 1
    strides = []
    for extent, unit in zip(shape, rng.sample([step, step * SIDE], 2)):
        skip = rng.choice([1, 1, 2, -1, -2] + [0] * (not written))
        reach = abs(skip) * max(extent - 1, 0)
        offset += unit * (rng.randrange(min(SIDE - reach, 4)) + reach * (skip < 0))
        strides.append(unit * skip)
    return Window(offset, shape, tuple(strides), dtype, written or rng.random() < 0.7)


def random_shape(rng):
    return tuple(rng.choice([0, 1, 2, 3, 3, 4, 4, 5, 6, 6]) for _ in range(rng.choice([0, 1, 2, 2, 2])))


def union(windows):
    return np.any([np.zeros(BYTES * len(BUFFERS), bool), *(w.mask for w in windows)], axis=0)


class Sketch:
    """One graph, and the bytes that it names."""

    def __init__(self, rng, buffers, rules):
        self.tasks, self.declarations = [], []
        for _ in range(rng.choice([1, 2, 3, 4, 12])):
            shape, size = random_shape(rng), rng.choice([1, 2, 4, 4, 4])
            source, out = (window(rng, buffers, shape, size, written=written) for written in (False, True))
            self.tasks.append((source, out, rng.choice([None, None, 2])))
        for _ in range(rng.randrange(4) if rules else 0):
            fresh = window(rng, buffers, random_shape(rng), 4, written=True)
            self.declarations.append((rng.choice(rules), rng.choice([fresh, rng.choice(self.tasks)[1]])))
        self.named = {rule: union(w for r, w in self.declarations if r == rule) for rule in DECLARE}
        self.written = union(out for _, out, _ in self.tasks)
        self.touched = self.written | union(t[0] for t in self.tasks) | union(w for _, w in self.declarations)

    def graph(self, name, memory):
        graph = hy.TaskGraph(name)
        for k, (source, out, count) in enumerate(self.tasks):
            graph.library_task(f"t{k}", move, source.over(memory), out.over(memory), count=count)
        for rule, declared in self.declarations:
            DECLARE[rule](graph, declared.over(memory))
        return graph

    def run(self, memory):
        for source, out, count in self.tasks:
            out.over(memory).flat[:count] = source.over(memory).copy().flat[:count]


def draw(seed, rules):
    rng = random.Random(seed)
    buffers = rng.sample(BUFFERS, rng.choice([1, 1, 2]))
    sketches = [Sketch(rng, buffers, rules) for _ in range(rng.choice([1, 2, 3]))]
    values = np.random.default_rng(seed)
    return sketches, lambda: values.integers(0, 256, BYTES * len(BUFFERS), np.uint8)


def build(sketches, memory, seed):
    graphs = (sketch.graph(f"g{k}", memory) for k, sketch in enumerate(sketches))
    return hy.ExecutionPlan(*graphs, cuda_graph=seed % 4 > 0)


def check_against_numpy(seed):
    sketches, noise = draw(seed, ["upload", "download"] * (seed % 2))
    memory = noise()
    with build(sketches, memory, seed) as plan:
        for _ in range(2):
            memory[:] = expected = noise()
            for sketch in sketches:
                sketch.run(expected)
            plan.execute()
            assert np.array_equal(memory, expected), f"seed {seed}"


def conflicts(sketches, anywhere):
    earlier = union([])
    yield anywhere["upload"] & (anywhere["first"] | anywhere["persist"])
    for sketch in sketches:
        named = sketch.named
        yield named["consume"] & (named["upload"] | named["first"] | ~earlier)
        yield named["download"] & (named["demand"] | named["persist"])
        earlier = earlier | sketch.touched


def check_against_model(seed):
    """Whether the declarations were free of conflicts."""
    sketches, noise = draw(seed, [*DECLARE, "persist", "demand", "first"])
    anywhere = {rule: np.any([sketch.named[rule] for sketch in sketches], axis=0) for rule in DECLARE}
    memory, device, valid = noise(), noise(), union([])
    if any(found.any() for found in conflicts(sketches, anywhere)):
        with pytest.raises(hy.GraphError, match="declared with both|no earlier graph"):
            build(sketches, memory, seed)
        return False
    with build(sketches, memory, seed) as plan:
        for _ in range(3):
            newer = union([])
            for k, sketch in enumerate(sketches):
                memory[:] = host = noise()
                named = sketch.named
                kept = (valid & (anywhere["first"] | anywhere["persist"])) | named["consume"] | newer
                np.copyto(device, host, where=(sketch.touched & ~kept) | named["upload"])
                sketch.run(device)
                down = (sketch.written & ~anywhere["persist"] & ~named["demand"]) | named["download"]
                np.copyto(host, device, where=down)
                valid, newer = valid | sketch.touched, (newer | sketch.written) & ~down
                plan[f"g{k}"].execute()
                assert np.array_equal(memory, host), f"seed {seed}"
        for rule, declared in (pair for sketch in sketches for pair in sketch.declarations):
            if rule in ("persist", "demand"):
                part = (slice(1, None),) * len(declared.shape) + (...,) if seed % 2 else ...
                declared.over(host)[part] = declared.over(device)[part]
                plan.transfer_to_host(declared.over(memory)[part])
                assert np.array_equal(memory, host), f"seed {seed}"
    return True


@pytest.mark.parametrize("start", [0, 40])
def test_a_graph_means_what_numpy_means(start):
    for seed in range(start, start + 40):
        check_against_numpy(seed)


@pytest.mark.parametrize("start", [0, 60])
def test_declarations_cover_the_bytes_they_name(start):
    assert 20 < sum(check_against_model(seed) for seed in range(start, start + 60)) < 60
