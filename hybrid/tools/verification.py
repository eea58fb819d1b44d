"""The result of `plan.verify()`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hybrid.tools.text import counted


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """True if no task differs from the CPU. Otherwise it describes the first that does."""

    checked: tuple[str, ...] = ()
    """The tasks that agreed each time that they ran."""
    unchecked: tuple[str, ...] = ()
    """The tasks whose outputs had to be taken on trust."""
    task: str | None = None
    suspects: tuple[str, ...] = ()
    """The tasks of a step that differs, if the fault lies in none as written. `task` then wrote `argument` last."""
    graph: str | None = None
    passes: tuple[tuple[str, int], ...] = ()
    """Each loop round the task, outermost first, and which pass it was in, counting from 1."""
    fault: str | None = None
    """What stopped the CPU's run, such as an index out of bounds. The fields below are then None."""
    argument: str | None = None
    index: tuple[int, ...] | None = None
    """Of the first element that differs."""
    actual: Any = None
    expected: Any = None
    tolerance: float | None = None
    """How far apart those two might have been."""
    count: int | None = None
    """How many of the argument's elements differ."""
    largest_error: float | None = None
    _size: int = 0
    _advice: str = ""
    _reasons: tuple[str, ...] = ()
    _skipped: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.task is None

    def __repr__(self) -> str:
        lines = [f"{counted(len(self.checked), 'task agrees', 'tasks agree')} with the CPU."]
        if self.task is not None:
            passes = "".join(f", in pass {number:,} of {loop!r}" for loop, number in self.passes)
            who = f"The step {'+'.join(self.suspects)!r}" if self.suspects[1:] else f"Task {self.task!r}"
            owner = f" of {self.task!r}" * bool(self.suspects[1:])
            where = f"{who} of graph {self.graph!r}{passes}{',' * bool(passes)}"
            lines = [f"{where} fails on the CPU, so it was not run on the device:", str(self.fault)]
            if self.index is not None:
                lines = [
                    f"{where} differs from the CPU:",
                    f"  {self.argument}[{', '.join(map(str, self.index)) or '()'}]{owner} is {self.actual!s}, "
                    f"but should be {self.expected!s}" + f" to within {self.tolerance:.2g}" * bool(self.tolerance),
                    f"  {self.count:,} of {counted(self._size, 'element')} {'differs' if self.count == 1 else 'differ'}"
                    f", by up to {self.largest_error:.3g}",
                    self._advice,
                ]
        lines += [f"Unchecked: {name!r}, as {why}." for name, why in zip(self.unchecked, self._reasons, strict=True)]
        if self._skipped:
            lines.append(f"Not reached with these inputs: {', '.join(map(repr, self._skipped))}.")
        return "\n".join(lines)
