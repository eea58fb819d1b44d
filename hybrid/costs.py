"""What building a plan spends on each step, for `plan.profile()`."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

_T = TypeVar("_T")
_current: contextvars.ContextVar[Cost | None] = contextvars.ContextVar("cost", default=None)


class Cost:
    def __init__(self, *parts: Cost) -> None:
        self.seconds: float = sum(part.seconds for part in parts)
        looked = [part.cached for part in parts if part.cached is not None]
        self.cached: bool | None = all(looked) if looked else None
        """Whether the disk cache had all that was looked for, or None if nothing was."""

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        token, start = _current.set(self), time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds += elapsed
            _current.reset(token)

    def call(self, function: Callable[..., _T], *args: object) -> _T:
        with self.counting():
            return function(*args)


def looked_up(found: bool) -> None:
    """The cache tells of each look-up."""
    if cost := _current.get():
        cost.cached = found and cost.cached is not False
