"""Finds providers."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import inspect
from dataclasses import dataclass

from hybrid.errors import ProviderError
from hybrid.provider import Provider

GROUP = "hybrid.providers"


@dataclass(frozen=True)
class Installed:
    id: str
    origin: str
    """The distribution, and the object that its entry point names."""
    provider: Provider | None
    problem: str = ""


@functools.cache
def _entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    points: dict[tuple[str, str], importlib.metadata.EntryPoint] = {}
    for distribution in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # one package's damaged metadata must not hide the others
            for point in distribution.entry_points.select(group=GROUP):
                points.setdefault((point.name, point.value), point)
    # Where two claim one id, a provider inside this package keeps it.
    return tuple(
        sorted(points.values(), key=lambda point: (point.name, not point.value.startswith("hybrid."), point.value))
    )


@functools.cache
def _load(point: importlib.metadata.EntryPoint) -> Installed:
    origin = f"{point.dist.name if point.dist else 'unknown'} ({point.value})"
    first = next(other for other in _entry_points() if other.name == point.name)
    if first is not point:
        return Installed(point.name, origin, None, f"its id is taken by {first.value}. Uninstall one of them")
    try:
        provider = point.load()()
    except (Exception, SystemExit) as error:
        return Installed(point.name, origin, None, f"it failed to load, with {type(error).__name__}: {error}")
    if not isinstance(provider, Provider) or getattr(provider, "id", None) != point.name:
        return Installed(point.name, origin, None, f"it is not a hy.provider.Provider with the id {point.name!r}")
    return Installed(point.name, origin, provider)


def installed() -> list[Installed]:
    return [_load(point) for point in _entry_points()]


def find(identifier: str) -> Provider:
    """The installed provider with this id, or else the newest class with it that the program itself defines."""
    for point in _entry_points():
        if point.name == identifier:
            entry = _load(point)
            if entry.provider is None:
                raise ProviderError(f"the provider {identifier!r} from {entry.origin} cannot be used: {entry.problem}")
            return entry.provider
    classes = Provider.__subclasses__()
    for base in classes:
        classes += base.__subclasses__()
    for candidate in reversed(classes):
        if vars(candidate).get("id") == identifier and not inspect.isabstract(candidate):
            return candidate()
    raise ProviderError(
        f"no provider has the id {identifier!r}. Install its package, "
        f"which must list it in the entry-point group {GROUP!r}"
    )
