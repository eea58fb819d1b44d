"""Chooses among a library's algorithms by timing them, and remembers the winner."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import hybrid as hy
from hybrid.provider import Operation, Session, View, same_view

_C = TypeVar("_C")


def signature(operation: Operation) -> str:
    """Equal for operations whose arrays differ only in their addresses. It leaves out the options."""
    views = {name: argument.array for name, argument in operation.arguments.items()}
    forms = sorted((name, v.shape, v.strides, str(v.dtype), v.alignment) for name, v in views.items())
    return repr((operation.provider, operation.function, forms))


def fastest(
    session: Session,
    key: str,
    candidates: Mapping[str, _C],
    views: Mapping[str, View],
    run: Callable[[_C, Mapping[str, int], int], None],
    workspace_bytes: int | Callable[[_C], int] = 0,
) -> _C | None:
    """The candidate that is quickest on this card, or None if the library refuses them all.

    `candidates` go by names that hold in any process, with the best guess first. `run(candidate, addresses,
    workspace)` enqueues one. The addresses are of random data laid out like `views`, so the user's is not touched.
    A deterministic session gets the first.
    """
    if not candidates or session.deterministic:
        return next(iter(candidates.values()), None)
    winner = session.recall(key)
    if winner is None or winner not in candidates:
        try:
            times = _time(session, candidates, views, run, workspace_bytes)
        except MemoryError:
            logging.getLogger("hybrid").warning("no room to time the library's algorithms; taking its first choice")
            return next(iter(candidates.values()))
        if not times:
            return None
        winner = min(times, key=times.__getitem__)
        session.remember(key, winner)
    return candidates[winner]


@contextlib.contextmanager
def scratch_for(session: Session, views: Mapping[str, View]) -> Iterator[dict[str, int]]:
    """The addresses of random data laid out like `views`. The same view, given twice, has one."""
    with contextlib.ExitStack() as stack:
        scratch: dict[str, int] = {}
        for name, view in views.items():
            twin = next((other for other in scratch if same_view(view, views[other])), None)
            scratch[name] = stack.enter_context(session.scratch(view)) if twin is None else scratch[twin]
        yield scratch


def _time(
    session: Session,
    candidates: Mapping[str, _C],
    views: Mapping[str, View],
    run: Callable[[_C, Mapping[str, int], int], None],
    workspace_bytes: int | Callable[[_C], int],
) -> dict[str, float]:
    times = {}
    most = max(map(workspace_bytes, candidates.values())) if callable(workspace_bytes) else workspace_bytes
    with scratch_for(session, views) as scratch, session.scratch(most) as workspace:
        for name, candidate in candidates.items():
            try:
                times[name] = session.time(functools.partial(run, candidate, scratch, workspace))
            except (hy.DeviceError, MemoryError, TypeError, AttributeError, LookupError):
                raise
            except Exception as error:  # each library has its own class for "not supported"
                logging.getLogger("hybrid").debug("the algorithm %s does not run: %s", name, error)
    return times
