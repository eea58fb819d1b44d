"""What a running kernel tells the host: `print` output and failed checks.

The kernel appends raw values to a log, and the host formats them. So the text is Python's own, and
it goes to `sys.stdout`, where a notebook shows it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.jit.errors import Span
from hybrid.jit.types import DType

SLOT = 16
"""Bytes for each logged value. The log's first slot counts the slots asked for."""
PRINT_SLOTS = 1 << 16
CONVERSIONS: dict[str, Callable[[Any], Any]] = {"": lambda value: value, "s": str, "r": repr, "a": ascii}


@dataclass(frozen=True)
class Field:
    """A run-time value in a message, with the format of an f-string."""

    dtype: DType
    weak: bool = True
    conversion: str = ""
    spec: str = ""

    def render(self, raw: bytes) -> str:
        value: Any = np.frombuffer(raw, self.dtype, 1)[0]
        if self.weak or (self.spec and not self.conversion):  # not every ml_dtypes has numeric formats
            value = value.item()
        return format(CONVERSIONS[self.conversion](value), self.spec)


@dataclass(frozen=True, eq=False)
class Site:
    """A place in a kernel that can send a message."""

    parts: tuple[str | Field, ...]
    span: Span | None
    where: tuple[str | Field, ...] = ()
    """Says which iteration or thread sent it."""
    task: str | None = None
    """Set in a function that is fused from several."""

    def render(self, slots: Iterator[bytes]) -> str:
        return "".join(part if isinstance(part, str) else part.render(next(slots)) for part in self.parts + self.where)


Piece = str | tuple[Field, Any]
"""Text, or a field and the expression that fills it."""


def record_bytes(values: int) -> int:
    """A fault is its site's number, from 1, as an int64, and then a slot for each value."""
    return 8 + SLOT * values


def fault_site(record: bytes, sites: Sequence[Site]) -> Site | None:
    number = int.from_bytes(record[:8], "little")
    return sites[number - 1] if number else None


def read_fault(record: bytes, sites: Sequence[Site]) -> str | None:
    if (site := fault_site(record, sites)) is None:
        return None
    text = site.render(record[at : at + SLOT] for at in range(8, len(record), SLOT))
    return f"{text}\n{site.span.render()}" if site.span else text


def read_log(log: bytes, sites: Sequence[Site]) -> str:
    """The text of the `print` calls in `log`. Each is its site's number, from 1, and then its values."""
    wanted = int.from_bytes(log[:8], "little")
    slots = (log[at : at + SLOT] for at in range(SLOT, min(len(log), (wanted + 1) * SLOT), SLOT))
    lines = []
    for slot in slots:
        number = int.from_bytes(slot[:8], "little")
        if number == 0:
            break
        lines.append(sites[number - 1].render(slots))
    if wanted >= PRINT_SLOTS:
        lines.append(f"[hybrid: the rest was dropped; a task prints up to {PRINT_SLOTS:,} values an execution]\n")
    return "".join(lines)
