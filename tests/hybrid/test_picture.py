"""`plan.svg()` shows the tasks, arrays and copies of a plan, and where the data go."""

import itertools
import re
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pytest

import hybrid as hy
from hybrid.providers import cublas
from tests.hybrid.toys import add, blank, double, move, numbers

SVG = "{http://www.w3.org/2000/svg}"


@dataclass
class Box:
    hint: str
    texts: list
    left: float
    top: float
    right: float
    bottom: float

    def holds(self, other):
        return self.left < other.left and other.right < self.right and self.top < other.top < other.bottom < self.bottom

    def meets(self, other):
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


class Picture:
    """Reads the geometry back, as a viewer would."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(svg)
        self.page = Box("", [], 0, 0, float(self.root.get("width")), float(self.root.get("height")))
        self.text = [text.text for text in self.root.iter(f"{SVG}text")]
        self.boxes, self.frames, self.lanes = [], [], []
        for column in self.root.findall(f"{SVG}g")[:-1]:
            dx, dy = map(float, re.findall(r"-?[\d.]+", column.get("transform")))

            def box(rect, hint="", texts=()):
                x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
                return Box(hint, list(texts), x + dx, y + dy, x + dx + width, y + dy + height)

            self.frames += [box(rect) for rect in column.findall(f"{SVG}rect") if rect.get("stroke")]
            for group in column.findall(f"{SVG}g"):
                if (rect := group.find(f"{SVG}rect")) is not None:
                    self.boxes.append(box(rect, group[0].text, (text.text for text in group.iter(f"{SVG}text"))))
                elif group.find(f"{SVG}path") is not None:
                    ends = (re.match(r"M (\S+) (\S+) H", path.get("d")) for path in group.iter(f"{SVG}path"))
                    self.lanes.append([float(end[2]) + dy for end in ends if end])
        assert all(map(self.page.holds, self.boxes + self.frames))
        assert not any(a.meets(b) for a, b in itertools.combinations(self.boxes, 2))

    def __getitem__(self, task):
        (found,) = (box for box in self.boxes if box.hint.startswith(f"{task}\n"))
        return found

    def joined(self, writer, reader):
        """Whether a lane runs from the first array under one task into the other."""
        start, end = self[writer].bottom, self[reader]
        return any(
            any(start < y < start + 25 for y in lane) and any(end.top < y < end.bottom for y in lane)
            for lane in self.lanes
        )


def draw(*graphs, **options):
    with hy.ExecutionPlan(*graphs) as plan:
        return Picture(plan.svg(**options))


def temps(count):
    return [hy.temp(8, np.float32) for _ in range(count)]


def test_it_shows_tasks_arrays_copies_and_params_in_order():
    weights, (a,) = numbers(), temps(1)
    graph = hy.TaskGraph("my graph").transfer_to_device(weights, mode=hy.FIRST_EXECUTION)
    graph.task("twice", double, hy.Param("batch", numbers()), a).task("bias", add, weights, a)
    with hy.ExecutionPlan(graph.library_task("result", move, a, blank()).pin("bias")) as plan:
        picture = Picture(plan.svg())
        assert plan._repr_svg_() == plan.svg()
    assert picture["twice"].bottom < picture["bias"].top < picture["result"].top
    assert (picture["twice"].texts, picture["result"].texts) == (
        ["twice", "kernel double"],
        ["result", "toy/mover/move"],
    )
    assert {"my graph", "batch", "float32[8]", "Param", "temporary"} <= set(picture.text)
    assert [text for text in picture.text if "load" in text] == ["upload 32 B", "upload 32 B once", "download 32 B"]
    assert plan._repr_svg_() is None
    with pytest.raises(hy.GraphError, match="closed"):
        plan.svg()


def test_a_fused_step_is_one_card_with_its_tasks_and_only_the_arrays_that_are_stored():
    a, b, c = temps(3)
    graph = hy.TaskGraph("g").library_task("start", move, numbers(), a).library_task("other", move, a, blank())
    graph.task("<twice>", double, a, b).task("bias", add, numbers(), b).task("again", double, b, c)
    graph.library_task("between", move, a, blank()).library_task("end", move, c, blank())
    with hy.ExecutionPlan(graph) as plan:
        plan.profile()
        picture = Picture(plan.svg())
    title, subtitle, time, *members = picture["<twice>"].texts
    assert (title, subtitle) == ("3 fused tasks", "1 kernel") and re.fullmatch(r"[\d.]+ .?s", time)
    assert members == [
        *("<twice>", "kernel double", "bias", "kernel add", "again", "kernel double"),
        "1 temporary never stored",
    ]
    assert picture.joined("start", "<twice>") and picture.joined("<twice>", "end")
    assert "total" not in picture.text and sum(text.startswith("upload") for text in picture.text) == 2


def test_a_long_fused_step_names_all_its_tasks_under_the_pointer():
    x, graph, names = numbers(), hy.TaskGraph("g"), [f"task {k}" for k in range(12)]
    for name in names:
        graph.task(name, double, x, x)
    card = draw(graph)["task 0"]
    assert [text for text in card.texts if "task" in text] == [
        "12 fused tasks",
        *names[:3],
        "7 more tasks",
        *names[-2:],
    ]
    assert card.hint.splitlines()[:12] == names


def test_lines_join_each_reader_to_the_last_writer():
    a, b, c = temps(3)
    graph = hy.TaskGraph("g")
    steps = {"stale": (numbers(), a), "fresh": (numbers(), a), "other": (numbers(), b), "reader": (a, c), "end": (b, a)}
    for name, arrays in steps.items():
        graph.library_task(name, move, *arrays)
    picture = draw(graph)
    pairs = {pair for pair in itertools.permutations(steps, 2) if picture.joined(*pair)}
    assert pairs == {("fresh", "reader"), ("other", "end")}


def test_loops_and_branches_frame_their_bodies():
    (a, b), flag = temps(2), np.ones(1, np.int32)
    yes, no = (hy.TaskGraph(name).library_task(name, move, b, a) for name in ("yes", "no"))
    body = hy.TaskGraph("body").library_task("first", move, a, b).branch("choose", flag, yes, no)
    graph = hy.TaskGraph("g").library_task("start", move, numbers(), a).loop_while("repeat", flag, body, 7)
    picture = draw(graph.library_task("end", move, a, blank()))
    names = "start", "repeat", "first", "choose", "yes", "no", "end"
    framed = [[name for name in names if frame.holds(picture[name])] for frame in picture.frames]
    assert framed == [["repeat", "first", "choose", "yes", "no"], ["choose", "yes", "no"]]
    assert {"then", "otherwise"} <= set(picture.text) and "at most 7" in picture["repeat"].texts[1]
    assert all(picture.joined(writer, "first") for writer in ("start", "yes", "no"))


def test_it_has_times_once_the_plan_is_profiled():
    body = hy.TaskGraph("body").task("add", add, numbers(), blank())
    with hy.ExecutionPlan(hy.TaskGraph("g").loop_while("loop", np.ones(1, np.int32), body, 5)) as plan:
        assert len(Picture(plan.svg())["add"].texts) == 2
        seconds = plan.profile().tasks[1].seconds
        picture = Picture(plan.svg())
    _, subtitle, time = picture["add"].texts
    value, unit = time.split()
    assert float(value) * {"µs": 1e-6, "ms": 1e-3, "s": 1}[unit] == pytest.approx(seconds, rel=0.03)
    assert "5 runs" in subtitle and "5 passes" in picture["loop"].texts[1]
    assert any(re.fullmatch(r"download 32 B · [\d.]+ .?s", text) for text in picture.text)


def test_a_long_plan_is_cut_into_columns():
    arrays, graph = [numbers(), *temps(99), blank()], hy.TaskGraph("g")
    for k in range(100):
        graph.library_task(f"task {k}", move, arrays[max(k - k % 3, 0)], arrays[k + 1])
    wide, tall, three = draw(graph), draw(graph, columns=1), draw(graph, columns=3)
    assert 1 < wide.page.right / wide.page.bottom < 2.5
    for picture, columns in ((tall, 1), (three, 3)):
        places = [(picture[f"task {k}"].left, picture[f"task {k}"].top) for k in range(100)]
        assert places == sorted(places) and len({left for left, _ in places}) == columns
    for columns in (0, 1.5, "2", True):
        with pytest.raises(hy.GraphError, match="columns"):
            draw(hy.TaskGraph("g"), columns=columns)


def test_a_streamed_graph_shows_its_chunks():
    graph = hy.TaskGraph("g").task("twice", double, numbers(512), blank(512))
    with hy.ExecutionPlan(graph, batch=1024) as plan:
        picture = Picture(plan.svg())
    assert any(" chunk" in text for text in picture.text) and "Param" not in picture.text


def test_empty_graphs_and_copies_that_no_task_needs():
    lone = hy.TaskGraph("lone").transfer_to_device(x := numbers()).transfer_to_host(x)
    picture = draw(hy.TaskGraph("empty"), lone.library_task("nothing", move, blank(0), blank(0)), columns=9)
    assert {"empty", "lone", "nothing to do", "upload 32 B", "download 32 B"} <= set(picture.text)


def test_any_name_stays_text():
    names = [
        "</text><script>alert(1)</script>",
        "a & b ]]> \"c\" 'd'",
        "正規化 ✨",
        "x" * 500 + "end",
        "\0\x1b\u202e\ud800",
    ]
    graph = hy.TaskGraph(names[0])
    for name in names:
        graph.library_task(name, move, hy.Param(name, numbers()), blank())
    with hy.ExecutionPlan(graph) as plan:
        svg = plan.svg()
    picture = Picture(svg)
    assert svg.isascii() and not any(element.tag.endswith("script") for element in picture.root.iter())
    assert [picture[name].texts[0] for name in names[:3]] == names[:3]
    assert re.fullmatch("x+…x+end", picture[names[3]].texts[0]) and picture.page.right < 900
    assert r"\x00\x1b\u202e\ud800" in picture.text


def test_what_is_made_before_the_chunks_is_joined_to_the_steps_that_read_it():
    x, weights, made = np.ones((32, 4), np.float32), np.ones((4, 4), np.float32), hy.temp((4, 4), np.float32)
    graph = hy.TaskGraph("g").library_task("make", move, weights, made)
    graph.library_task("between", move, numbers(), blank()).library_task("use", cublas.gemm, x, made, x.copy())
    with hy.ExecutionPlan(graph, batch=256) as plan:
        picture = Picture(plan.svg())
    assert picture.joined("make", "use")
    assert "copies of whole arrays" in picture.text and "declared copies" not in picture.text
