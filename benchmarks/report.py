"""Results as text: for the terminal, and as tables in Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from benchmarks import suite
from benchmarks.runner import Row


def _omissions(row: Row) -> dict[str, str]:
    """The sides that were left out, gathered by their reason."""
    reasons = row["left_out"]
    return {"; ".join(name for name in reasons if reasons[name] == why): why for why in reasons.values()}


def lines(row: Row) -> Iterator[str]:
    verdict = "" if row["met"] is None else f" (target {row['target']}: {'met' if row['met'] else 'MISSED'})"
    yield f"{row['workload']} {row['case']}".rstrip() + f": {row['figure']}{verdict}"
    for name, timing in row["times"].items():
        yield "    {:<34}{median:>12,.1f} us  [{low:,.1f} to {high:,.1f}]".format(name, **timing)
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
