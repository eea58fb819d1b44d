"""Hybrid's errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hybrid.jit.errors import CompileError, HybridError

__all__ = ["CompileError", "DeviceError", "GraphError", "HybridError", "ProviderError", "blame"]


class GraphError(HybridError):
    """A graph, its arrays or its plan is used in a way that cannot work."""


class DeviceError(HybridError):
    """A device is missing, is out of memory, or failed while it ran a task."""


class ProviderError(HybridError):
    """A library is missing, or a provider failed."""


@contextlib.contextmanager
def blame(task: str, foreign: str | None = None) -> Iterator[None]:
    """Name `task` in the errors raised inside. Other exceptions are taken to come from the provider `foreign`."""
    try:
        yield
    except CompileError as error:
        error.task = task
        raise
    except HybridError as error:
        prefix = f"task {task!r}: "
        error.args = (prefix + str(error).removeprefix(prefix),)
        raise
    except Exception as error:
        if foreign is None:
            raise
        raise ProviderError(f"task {task!r}: {foreign} failed with {type(error).__name__}: {error}") from error
