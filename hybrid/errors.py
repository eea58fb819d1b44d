"""Hybrid's errors."""

from __future__ import annotations

import contextlib
import inspect
import linecache
from collections.abc import Iterator

from hybrid.jit.errors import CompileError, HybridError, Span

__all__ = ["CompileError", "DeviceError", "GraphError", "HybridError", "ProviderError", "blame", "host_memory", "mark"]


class GraphError(HybridError):
    """A graph, its arrays or its plan is used in a way that cannot work."""


class DeviceError(HybridError):
    """A device is missing, is out of memory, or failed while it ran a task."""


class OutOfMemory(DeviceError, MemoryError):
    """A device has no room for an allocation."""


class TaskFault(DeviceError):
    """It names its own task, which is one of several in a step."""


class FatalError(DeviceError):
    """The device cannot be used again in this process."""

    located = False


class ProviderError(HybridError):
    """A library is missing, or a provider failed."""


def unfit_for_a_body(operation: str, control: str) -> GraphError:
    return GraphError(
        f"{operation} cannot stand in the body of {control!r}, which holds only kernels, copies and fills. "
        "Move it out, or repeat the graph from Python"
    )


@contextlib.contextmanager
def blame(task: str, foreign: str | None = None) -> Iterator[None]:
    """Name `task` in the errors raised inside. Other exceptions are taken to come from the provider `foreign`."""
    try:
        yield
    except Exception as error:
        mark(error, task, foreign)
        raise


def locate(error: Exception, where: str) -> Exception:
    """Say where a fatal error first showed, unless it names its task. Later errors quote it."""
    if isinstance(error, FatalError) and not error.located:
        error.located = True
        error.args = error.args if str(error).startswith("task ") else (f"{where}: {error}",)
    return error


def users_line() -> Span | None:
    """The line outside Hybrid that the present call came from."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "hybrid":
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line, frame.f_globals).rstrip()
    return Span(file, line, len(text) - len(text.lstrip()), len(text), text, frame.f_code.co_name)


@contextlib.contextmanager
def at(span: Span | None) -> Iterator[None]:
    """Show this line in the errors raised inside."""
    try:
        yield
    except CompileError as error:
        error.span = error.span or span
        raise
    except HybridError as error:
        error.args = (f"{error}\n{span.render()}",) if span else error.args
        raise


@contextlib.contextmanager
def host_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise DeviceError(f"out of memory on the host while {doing} ({error}). Use smaller arrays") from None


def mark(error: Exception, task: str, foreign: str | None) -> None:
    """What `blame` does with an error, for paths where a `with` costs too much. The caller then raises it again."""
    if isinstance(error, TaskFault):
        return
    if isinstance(error, CompileError):
        error.task = task
    elif isinstance(error, HybridError):
        prefix = f"task {task!r}: "
        error.args = (prefix + str(error).removeprefix(prefix),)
    elif foreign is not None:
        raise ProviderError(f"task {task!r}: {foreign} failed with {type(error).__name__}: {error}") from error
