"""A profile in Chrome's trace event format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hybrid.tools.table import FUSED

if TYPE_CHECKING:
    from hybrid.tools.timings import Profile, Timing

MOST_RUNS = 1000
"""How many runs of each step the trace shows. The totals count them all."""


def _event(timing: Timing, run: int, start: float, length: float) -> dict[str, Any]:
    details: dict[str, Any] = {"graph": timing.graph}
    details |= {"run": run, "runs": timing.count} if timing.within else {}
    details |= {"bytes": timing.bytes} if timing._is_copy else {}
    details |= {"tasks": list(timing.tasks), "note": FUSED} if timing.tasks[1:] else {}
    return {
        "name": f"{timing.kind} {timing.name}" if timing._is_copy else timing.name,
        "cat": timing.kind,
        "ph": "X",
        "pid": 1,
        "tid": 1 + timing._is_copy,
        "ts": round(start * 1e6, 3),
        "dur": round(length * 1e6, 3),
        "args": details,
    }


def document(profile: Profile) -> dict[str, Any]:
    names = ("process_name", 0, profile.device), ("thread_name", 1, "tasks"), ("thread_name", 2, "transfers")
    labels = [{"name": what, "ph": "M", "pid": 1, "tid": tid, "args": {"name": name}} for what, tid, name in names]
    events = [_event(timing, run, *span) for timing in profile._timings for run, span in enumerate(timing._spans, 1)]
    events.sort(key=lambda event: (event["ts"], -event["dur"]))  # a viewer nests an event in the one before it
    return {"traceEvents": labels + events, "displayTimeUnit": "ns"}
