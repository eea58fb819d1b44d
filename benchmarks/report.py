"""Results as text: for the terminal, and as tables in Markdown."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Sequence

from benchmarks import suite
from benchmarks.cases import RUNGS
from benchmarks.saved import Row


def _omissions(row: Row) -> dict[str, str]:
    """The sides that were left out, gathered by their reason."""
    reasons = row["left_out"]
    return {"; ".join(name for name in reasons if reasons[name] == why): why for why in reasons.values()}


def lines(row: Row) -> Iterator[str]:
    verdict = "" if row["met"] is None else f" (target {row['target']}: {'met' if row['met'] else 'MISSED'})"
    yield f"{row['workload']} {row['case']}".rstrip() + f": {row['figure']}{verdict}"
    for name, timing in row["times"].items():
        yield "    {:<32}{median:>12,.1f} us  [{low:,.1f} to {high:,.1f}]".format(name, **timing)
    for names, why in _omissions(row).items():
        yield f"    left out: {names} ({why})"


def judged(rows: Sequence[Row]) -> list[Row]:
    """The cases that the geometric mean covers."""
    return [row for row in rows if row["workload"] in suite.TARGETS and row["target"] and row["ratio"]]


def headline(rows: Sequence[Row]) -> str | None:
    """The target is for all the cases, at full size, against all the peers. A lesser run gets no verdict."""
    if not (cases := judged(rows)):
        return None
    mean = statistics.geometric_mean(row["ratio"] for row in cases)
    if len(cases) < suite.TARGET_CASES:
        return f"Geometric mean of {len(cases)} of the {suite.TARGET_CASES} target cases: {mean:.2f}"
    if any(row["scale"] != 1 for row in cases):
        verdict = "not at full size"
    elif any(row["left_out"] for row in cases):
        verdict = "with peers left out"
    else:
        verdict = f"target {suite.MEAN_TARGET:g}: {'met' if mean >= suite.MEAN_TARGET else 'MISSED'}"
    return f"Geometric mean of the {len(cases)} target cases: {mean:.2f} ({verdict})"


def _place(row: Row) -> str:
    return row["device"] + f" at scale {row['scale']:g}" * (row["scale"] != 1)


def _places(rows: Sequence[Row]) -> list[str]:
    """The commonest comes first."""
    return [place for place, _ in collections.Counter(map(_place, rows)).most_common()]


def setting(rows: Sequence[Row]) -> str:
    """The devices, and the scale if it is not 1."""
    return " and ".join(_places(rows))


def _time(row: Row, side: str | None) -> str:
    if side not in row["times"]:
        return "left out" if side in row["left_out"] else ""
    timing = row["times"][side]
    digits = 0 if timing["median"] >= 1000 else 1
    return "{median:,.{0}f} ({low:,.{0}f}\N{EN DASH}{high:,.{0}f})".format(digits, **timing)


def _name(row: Row, rows: Sequence[Row]) -> str:
    place = "" if _place(row) == _places(rows)[0] else f"on {_place(row)}"
    case = row["case"].replace(" x ", " \N{MULTIPLICATION SIGN} ")
    return ", ".join(filter(None, [suite.LADDERS.get(row["workload"], f"`{row['workload']}`"), case, place]))


def _target(row: Row) -> str:
    return row["target"] + ", **missed**" * (row["met"] is False)


def _race(row: Row) -> list[str]:
    ratio = f"{row['ratio']:.2f}" if row["ratio"] else ""
    return [_time(row, "Hybrid"), row["peer"] or "none", _time(row, row["peer"]), ratio, _target(row)]


def _ladder(row: Row) -> list[str]:
    return [*(_time(row, rung) for rung in RUNGS), row["peer"] or "none", _time(row, row["peer"])]


def _figure(row: Row) -> list[str]:
    return [row["figure"], "; ".join(f"{side}: {_time(row, side)}" for side in row["times"]), _target(row)]


def _section(row: Row) -> str:
    if row["workload"] in suite.LADDERS and row["times"]:
        return "Ladders"
    if row["failed"]:
        return "Failures"
    if row["workload"] in suite.TARGETS:
        return "Pipelines"
    return "Kernels and libraries" if row["ratio"] or list(row["times"]) == ["Hybrid"] else "Overheads and building"


_RACE = ["Hybrid", "Best peer", "Peer's time", "Ratio", "Target"], _race
_SECTIONS = {
    "Pipelines": _RACE,
    "Ladders": ([*RUNGS, "Best peer", "Peer's time"], _ladder),
    "Kernels and libraries": _RACE,
    "Overheads and building": (["Result", "Times", "Target"], _figure),
}


def _table(title: str, header: Sequence[str], body: Sequence[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return [f"### {title}", "", line(header), "|" + "---|" * len(header), *map(line, body), ""] if body else []


def markdown(rows: Sequence[Row]) -> str:
    usual, *others = _places(rows)
    text = [
        f"Measured on {usual}{', except where marked' * bool(others)}. Times are microseconds: the median, with the "
        "10th and 90th percentiles. A ratio is the best peer's time ÷ Hybrid's, in the same run.",
        "",
    ]
    for title, (header, cells) in _SECTIONS.items():
        body = [[_name(row, rows), *cells(row)] for row in rows if _section(row) == title]
        text += _table(title, ["Workload", *header], body)
        if title == "Pipelines" and (mean := headline(rows)):
            text += [f"{mean}.", ""]
    text += _table("Failures", ["Workload", "Result"], [[_name(r, rows), r["figure"]] for r in rows if r["failed"]])
    omitted: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for key in _omissions(row).items():
            omitted.setdefault(key, {})[f"`{row['workload']}`"] = None
    body = [[sides, ", ".join(names), why] for (sides, why), names in omitted.items()]
    return "\n".join(text + _table("Left out", ["Sides", "From", "Why"], body))
