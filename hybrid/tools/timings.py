"""The result of `plan.profile()`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hybrid.tools import table, trace

ONCE = " (once)"
"""Ends the name of an upload that later executions do not repeat."""


@dataclass(frozen=True)
class Timing:
    """One task, step or copy, over a whole execution."""

    name: str
    kind: str
    """One of kernel, library, loop, branch, upload and download."""
    graph: str
    within: tuple[str, ...]
    """The loops and branches round it, outermost first."""
    count: int
    """How many times it ran."""
    seconds: float
    """For all those times. A loop's or a branch's include its body's."""
    bytes: int = 0
    """What a copy moved."""
    passes: int | None = None
    """How many times a loop's body, or a branch's `then`, ran."""
    compile_seconds: float = 0
    """What building the plan spent on it: tracing, compiling or reading the cache, and a library's planning."""
    cached: bool | None = None
    """Whether the disk cache had all that was looked for, or None if nothing was."""
    tasks: tuple[str, ...] = ()
    """All the tasks of its step, of which the optimiser may have fused several."""
    _kinds: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """Of each of them."""
    _spans: tuple[tuple[float, float], ...] = field(default=(), repr=False, compare=False)
    """The start and the length of its first runs, in seconds."""

    @property
    def _is_copy(self) -> bool:
        return self.kind in ("upload", "download")

    def _shares(self) -> list[Timing]:
        ways = len(self.tasks)
        share = replace(self, seconds=self.seconds / ways, compile_seconds=self.compile_seconds / ways)
        return [replace(share, name=name, kind=kind) for name, kind in zip(self.tasks, self._kinds, strict=True)]


@dataclass(frozen=True, repr=False)
class Profile:
    """Where one execution's time went. Print it for a table."""

    device: str
    seconds: float
    """The sum of the copies and of the steps that are in no loop or branch."""
    _timings: tuple[Timing, ...]
    _note: str
    """How the times were taken."""

    @property
    def tasks(self) -> tuple[Timing, ...]:
        """One for each task, by its own name. Fused tasks get equal shares of their step's times, so sums hold."""
        return tuple(timing for step in self.steps for timing in step._shares())

    @property
    def steps(self) -> tuple[Timing, ...]:
        """In order, each loop or branch before its body."""
        return tuple(timing for timing in self._timings if not timing._is_copy)

    @property
    def transfers(self) -> tuple[Timing, ...]:
        return tuple(timing for timing in self._timings if timing._is_copy)

    def to_dict(self) -> dict[str, Any]:
        """Dictionaries, lists, text and numbers, as JSON takes them."""
        names = [each.name for each in fields(Timing) if not each.name.startswith("_")]

        def plain(timing: Timing) -> dict[str, Any]:
            lists = {"within": list(timing.within), "tasks": list(timing.tasks)}
            return {name: getattr(timing, name) for name in names} | lists

        groups = {group: list(map(plain, getattr(self, group))) for group in ("tasks", "steps", "transfers")}
        return {"device": self.device, "seconds": self.seconds, **groups}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline in Chrome's trace format, which Perfetto opens too."""
        Path(path).write_text(json.dumps(trace.document(self)), encoding="ascii")

    def __repr__(self) -> str:
        return table.text(self)

    def _repr_html_(self) -> str:
        return table.html(self)
