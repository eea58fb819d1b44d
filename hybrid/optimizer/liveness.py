"""After which calls a temporary's values are no longer needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hybrid.planning.steps import Call, ControlCall, Step, walk
from hybrid.view import Scratch, Storage


def temporaries(steps: Iterable[Step]) -> set[Storage]:
    uses = (use for step in walk(steps) for call in step._calls for use in call.uses)
    return {use.view._storage for use in uses if isinstance(use.view._storage, Scratch)}


class Liveness:
    """Works backwards through straight runs of steps."""

    def __init__(self) -> None:
        self.dead: dict[Call, set[Storage]] = {}
        """The temporaries that each call uses, and that nothing reads afterwards before overwriting them."""
        self._needs: dict[int, set[Storage]] = {}

    def run(self, steps: Sequence[Step], live: set[Storage], *, repeats: bool = False) -> set[Storage]:
        """Changes `live` from what is needed after `steps` to what is needed before them, and gives it."""
        if repeats:
            live |= self._needed(steps)
        for call in (call for step in reversed(steps) for call in reversed(step._calls)):
            uses = [use for use in call.uses if isinstance(use.view._storage, Scratch)]
            reads = {use.view._storage for use in uses if use.usage.inherits}
            if isinstance(call, ControlCall):
                live |= reads
                ends = [temporaries(body) & live for body in call.bodies]
                for body, end in zip(call.bodies, ends, strict=True):
                    live |= self.run(body, end, repeats=call.task.loops)
                continue
            self.dead[call] = {use.view._storage for use in uses} - live
            live -= {u.view._storage for u in uses if u.usage.overwrites and u.view.nbytes == u.view._storage.nbytes}
            live |= reads
        return live

    def _needed(self, steps: Sequence[Step]) -> set[Storage]:
        """What one pass needs of the pass before. Remembered, or nested loops would take exponential time."""
        if id(steps) not in self._needs:
            self._needs[id(steps)] = self.run(steps, set())
        return self._needs[id(steps)]

    def after(self, steps: Sequence[Step]) -> set[Storage]:
        """The temporaries of these steps, which hold no loop or branch, that are needed after the last."""
        live: set[Storage] = set()
        for call in (call for step in steps for call in step._calls):
            live |= {use.view._storage for use in call.uses if isinstance(use.view._storage, Scratch)}
            live -= self.dead[call]
        return live
