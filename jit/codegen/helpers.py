"""Picks from `include/` the helpers that a kernel uses, so that its source is short and stands alone.

A helper is one paragraph of a header, and goes by the first `hy_` name that it declares.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

_NAME = re.compile(r"\bhy_\w+")


@functools.cache
def _library(headers: tuple[str, ...]) -> dict[str, tuple[str, list[str]]]:
    library = {}
    for header in headers:
        for paragraph in (Path(__file__).parent / "include" / header).read_text().split("\n\n"):
            names = _NAME.findall(re.sub(r"//.*", "", paragraph))
            own = re.search(r"(?:struct|using) (hy_\w+)|\b(hy_\w+)\(", re.sub(r"//.*", "", paragraph))
            if own:
                library[own[1] or own[2]] = paragraph.strip(), names
    return library


def needed(text: str, headers: tuple[str, ...]) -> list[str]:
    """The definitions that `text` needs, each after those that it needs itself."""
    library = _library(headers)
    seen: set[str] = set()
    found: list[str] = []

    def visit(name: str) -> None:
        if name in library and name not in seen:
            seen.add(name)
            for inner in library[name][1]:
                visit(inner)
            found.append(library[name][0])

    for name in _NAME.findall(text):
        visit(name)
    return found
