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

    @property
    def side_by_side(self) -> bool:
        """Whether independent calls may overlap. Only a CUDA Graph can do that, and a checked plan has none."""
        return self.concurrent and self.cuda_graph and not self.checked
