"""The chart: the pipelines against their best peers, and the ladders. It needs matplotlib."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks import report, suite
from benchmarks.cases import RUNGS
from benchmarks.saved import Row

INK, FAINT, OURS, LOSS, PEER = "#1f2328", "#59636e", "#1f6fc5", "#c93c37", "#e69f00"
RUNG_COLOURS = "#8c959f", "#a6cbf0", "#5c9fe0", OURS, PEER
COLUMNS = 4
_STYLE: Any = {"font.size": 10, "text.color": INK, "xtick.color": FAINT, "ytick.color": INK, "text.parse_math": False}


def _duration(microseconds: float) -> str:
    value = float(f"{microseconds:.3g}")
    size, unit = (1e6, "s") if value >= 1e6 else (1e3, "ms") if value >= 1e3 else (1, "µs")
    return f"{value / size:#.3g}".rstrip(".") + f" {unit}"


def _shape(row: Row) -> str:
    return row["case"].replace(" x ", "\N{MULTIPLICATION SIGN}")


def _heading(panel: Any, title: str, note: str) -> None:
    height = panel.bbox.height / panel.dpi
    panel.text(0.015, 1 - 0.3 / height, title, size=13, weight="bold")
    panel.text(0.015, 1 - 0.52 / height, note, color=FAINT)


def _bare(axes: Any, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _pipelines(panel: Any, rows: Sequence[Row]) -> None:
    note = "The best peer's time ÷ Hybrid's. Longer is better, red is a loss, and a black mark is the target."
    _heading(panel, "Pipelines of small tasks, against the fastest of PyTorch, torch.compile and CuPy", note)
    height = panel.bbox.height / panel.dpi
    axes = panel.subplots(gridspec_kw={"left": 0.37, "right": 0.8, "top": 1 - 0.75 / height, "bottom": 0.35 / height})
    labels = [f"{row['workload']}: {_shape(row)}" for row in rows]
    ratios, targets = [row["ratio"] for row in rows], [float(row["target"]) for row in rows]
    if len(rows) == suite.TARGET_CASES:
        labels.append("Geometric mean")
        ratios.append(statistics.geometric_mean(ratios))
        targets.append(suite.MEAN_TARGET)
    axes.barh(range(len(ratios)), ratios, 0.7, color=[OURS if round(ratio, 2) >= 1 else LOSS for ratio in ratios])
    axes.axvline(1, color=FAINT, linewidth=0.8, linestyle=(0, (3, 2)))
    axes.scatter(targets, range(len(targets)), s=170, marker="|", color=INK, linewidths=2, zorder=3)
    for k, (ratio, target) in enumerate(zip(ratios, targets, strict=True)):
        place = max(ratio, target), k
        axes.annotate(f"{ratio:.2f}", place, (6, 0), textcoords="offset points", va="center", weight="bold")
    for k, row in enumerate(rows):
        ours, theirs = (_duration(row["times"][side]["median"]) for side in ("Hybrid", row["peer"]))
        beside = axes.get_yaxis_transform()
        axes.text(1.42, k, f"{ours} against {theirs}", transform=beside, ha="right", va="center", size=9, color=FAINT)
    axes.set_xlim(0, 1.12 * max(*ratios, *targets))
    _bare(axes, labels)
    for label in axes.get_yticklabels()[len(rows) :]:
        label.set_fontweight("bold")


def _ladder(axes: Any, row: Row) -> None:
    times = [row["times"].get(side, {}).get("median") for side in (*RUNGS, row["peer"])]
    fastest = min(filter(None, times))
    speeds = [fastest / time if time else 0 for time in times]
    axes.barh(range(len(times)), speeds, 0.72, color=RUNG_COLOURS)
    for k, (time, speed) in enumerate(zip(times, speeds, strict=True)):
        text, colour = (_duration(time), INK) if time else ("not measured", FAINT)
        axes.annotate(text, (speed, k), (4, 0), textcoords="offset points", va="center", size=9, color=colour)
    axes.axvline(0, color=FAINT, linewidth=0.8)
    axes.set(xlim=(0, 1.5), xticks=[])
    _bare(axes, [*RUNGS, "Best peer"])
    axes.tick_params(labelleft=axes.get_subplotspec().is_first_col())
    corner = {"xy": (0, 1), "xycoords": "axes fraction", "textcoords": "offset points"}
    axes.annotate(suite.LADDERS[row["workload"]], xytext=(0, 27), size=11, weight="bold", **corner)
    axes.annotate(textwrap.fill(_shape(row), 28), xytext=(0, 23), va="top", size=8.5, color=FAINT, **corner)


def _ladders(panel: Any, rows: Sequence[Row]) -> None:
    note = "Speed as a share of the fastest, with the time of one call. Longer is better, and blue is Hybrid."
    _heading(panel, "From NumPy to the vendor's library", note)
    height = panel.bbox.height / panel.dpi
    margins = {"left": 0.165, "right": 0.99, "top": 1 - 1.25 / height, "bottom": 0.1 / height}
    grid = panel.add_gridspec(math.ceil(len(rows) / COLUMNS), COLUMNS, wspace=0.08, hspace=0.55, **margins)
    for k, row in enumerate(rows):
        _ladder(panel.add_subplot(grid[k]), row)


def draw(rows: Sequence[Row], path: Path) -> bool:
    """False if the rows hold nothing that the chart shows."""
    pipelines = report.judged(rows)
    ladders = [row for row in rows if row["workload"] in suite.LADDERS and row["times"]]
    panels = [
        (_pipelines, pipelines, 1.35 + 0.27 * len(pipelines)),
        (_ladders, ladders, 0.7 + 1.85 * math.ceil(len(ladders) / COLUMNS)),
    ]
    if not (panels := [panel for panel in panels if panel[1]]):
        return False
    shown = [*pipelines, *ladders]
    footer = f"Measured on {report.setting(shown)}."
    if any(row["left_out"] for row in shown):
        footer += " Some sides were left out: the table says which."
    heights = [*(height for _, _, height in panels), 0.3]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, sum(heights)), dpi=160, facecolor="white")
        *areas, foot = figure.subfigures(len(heights), 1, height_ratios=heights)
        for area, (fill, members, _) in zip(areas, panels, strict=True):
            fill(area, members)
        foot.text(0.015, 0.4, footer, size=9, color=FAINT)
        figure.savefig(path)
    return True
