"""The phases, and what a child process does with one."""

from __future__ import annotations

import importlib
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import cast

from hybrid.devices.select import select
from hybrid.fuzz.cases import Case, Failure, Phase, raised

COUNTS = {"templates": 225, "programs": 1000, "graphs": 1000}
"""Each phase, with its default count."""


def load(name: str) -> Phase:
    return cast(Phase, importlib.import_module(f"hybrid.fuzz.{name}"))


def generate(phase: str, seeds: Sequence[int]) -> list[Case]:
    return [load(phase).generate(seed) for seed in seeds]


def check(phase: str, cases: Sequence[Case], device: str) -> tuple[list[Failure | None], bool]:
    """Also gives whether the device can still be used."""
    try:
        results = load(phase).check(cases, device)
    except Exception as error:
        if select(device).usable:
            raise
        return [raised(error)] * len(cases), False
    if len(results) != len(cases):
        raise ValueError(f"{phase} gave {len(results)} results for {len(cases)} cases")
    return results, select(device).usable


def remarks(phase: str, device: str) -> list[str]:
    """What a phase leaves out on this device."""
    return list(getattr(load(phase), "remarks", lambda device: ())(device))


def smaller(case: Case, start: int, count: int) -> list[Case]:
    return list(itertools.islice(case.smaller(), start, start + count))


def text(method: Callable[..., str], *args: str) -> str:
    """A case that the compiler refuses has no generated source, and the reason stands in for it."""
    try:
        return method(*args)
    except Exception:
        return "".join(f"// {line}\n" for line in traceback.format_exc().splitlines())
