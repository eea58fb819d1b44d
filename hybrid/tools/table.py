"""A profile as a table, in plain text and in HTML."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.tools.text import cells, counted, duration, markup, visible
from hybrid.view import format_bytes

if TYPE_CHECKING:
    from hybrid.tools.timings import Profile, Timing

_HEADINGS = "", "kind", "runs", "time", "each", "share", "bytes", "GB/s", "compile"
_WORTH_A_RATE = 1 << 16
"""A smaller copy's time is all latency."""
_LEFT = 2
"""The columns of text, which come first."""
FUSED = "Fused tasks run as one step, which has one time. For a time each, use graph.pin(...) or optimize=False."


def _indent(timing: Timing) -> str:
    return "  " * (len(timing.within) + 1)


def _row(timing: Timing, whole: float) -> list[str]:
    kind = timing.kind
    if timing.passes is not None:
        kind += f", {counted(timing.passes, 'pass', 'passes')}" if kind == "loop" else f", {timing.passes:,} taken"
    if timing.tasks[1:]:
        kind = f"{len(timing.tasks):,} fused"
    origin = " (cached)" if timing.cached else ""
    return [
        _indent(timing) + visible(timing.tasks[0] if timing.tasks else timing.name),
        kind,
        f"{timing.count:,}",
        duration(timing.seconds) if timing.count else "",
        duration(timing.seconds / timing.count) if timing.count > 1 else "",
        f"{timing.seconds / whole:.1%}" if whole and timing.count else "",
        format_bytes(timing.bytes) if timing.bytes else "",
        f"{timing.bytes / timing.seconds / 1e9:,.1f}" if timing.bytes >= _WORTH_A_RATE and timing.seconds else "",
        duration(timing.compile_seconds) + origin if timing.compile_seconds else "",
    ]


def _rows(profile: Profile) -> list[list[str]]:
    """With the headings first, and without the columns that are empty."""
    rows, graph = [], None
    for timing in profile._timings:
        if timing.graph != graph:
            graph = timing.graph
            rows.append([visible(graph), "graph", *[""] * (len(_HEADINGS) - 2)])
        rows.append(_row(timing, profile.seconds))
        rows += [[f"{_indent(timing)}+ {visible(task)}", *[""] * (len(_HEADINGS) - 1)] for task in timing.tasks[1:]]
    kept = [k for k in range(len(_HEADINGS)) if any(row[k] for row in rows)]
    return [[row[k] for k in kept] for row in (list(_HEADINGS), *rows)] if rows else []


def _summary(profile: Profile) -> str:
    up, down = (sum(t.bytes for t in profile.transfers if t.kind == kind) for kind in ("upload", "download"))
    return (
        f"{duration(profile.seconds)} on {profile.device}; {format_bytes(up)} uploaded, {format_bytes(down)} downloaded"
    )


def _notes(profile: Profile) -> list[str]:
    return [FUSED] * any(step.tasks[1:] for step in profile.steps) + [profile._note]


def text(profile: Profile) -> str:
    rows = _rows(profile)
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]

    def padded(k: int, cell: str) -> str:
        gap = " " * (widths[k] - cells(cell))
        return cell + gap if k < _LEFT else gap + cell

    lines = ("  ".join(padded(k, cell) for k, cell in enumerate(row)).rstrip() for row in rows)
    return "\n".join([_summary(profile), *lines, *_notes(profile)])


def html(profile: Profile) -> str:
    def cell(tag: str, k: int, content: str) -> str:
        style = f"text-align:{'left' if k < _LEFT else 'right'};white-space:pre"
        if k >= _LEFT and content.endswith("%"):
            style += f";background:linear-gradient(to right,#e5484d55 {content},transparent {content})"
        return f'<{tag} style="{style}">{markup(content)}</{tag}>'

    lines = (
        f"<tr>{''.join(cell('td' if n else 'th', k, content) for k, content in enumerate(row))}</tr>"
        for n, row in enumerate(_rows(profile))
    )
    return (
        f"<div><p><b>{markup(_summary(profile))}</b></p><table>{''.join(lines)}</table>"
        f"<p><small>{'<br>'.join(map(markup, _notes(profile)))}</small></p></div>"
    )
