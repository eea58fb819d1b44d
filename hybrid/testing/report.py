"""The checks' names, and what the kit says about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hybrid.errors import GraphError, ProviderError

CHECKS = (
    "build",
    "expand",
    "reference",
    "new data",
    "repeat",
    "inputs",
    "access",
    "bounds",
    "prepare",
    "replay",
    "capture",
    "allocation",
    "workspace",
    "leak",
    "rows",
    "rebind",
    "loop",
    "alternatives",
    "absorb",
)


@dataclass(frozen=True)
class Report:
    """What `check_provider` found to be right, and what it could not try."""

    device: str
    checked: tuple[str, ...]
    """The checks that every case passed."""
    skipped: Mapping[str, str]
    """Why each of the others was not made, for one case or more."""

    def __str__(self) -> str:
        skipped = (f"not checked: {check} ({why})" for check, why in self.skipped.items())
        return "\n".join([f"passed on {self.device}: {', '.join(self.checked)}", *skipped])


class ConformanceError(ProviderError):
    """A provider failed a check."""

    provider: str | None = None
    """Its id, unless the operation itself raised."""
    case: str
    check: str
    argument: str | None = None
    """The operation's name for the array at fault, if there is one."""


class Misuse(GraphError):
    """The case is at fault, and not its provider."""


class Fault(Exception):
    """A failure, before it is known by its provider and case."""

    def __init__(self, check: str, problem: str, fix: str, argument: str | None = None) -> None:
        super().__init__(f"{problem.rstrip('.')}. {fix}")
        self.check, self.problem, self.argument = check, problem, argument

    def named(self, provider: str | None, case: str, device: str) -> ConformanceError:
        error = ConformanceError(
            f"{provider or 'the provider'} fails the {self.check!r} check on {device}, in {case}: {self}"
        )
        error.provider, error.case, error.check, error.argument = provider, case, self.check, self.argument
        return error
