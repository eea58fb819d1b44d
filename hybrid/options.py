"""How a plan is to be built."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    cuda_graph: bool
    optimize: bool
    checked: bool
    deterministic: bool
    concurrent: bool
    memory_limit: int | None
    batch: int | None
