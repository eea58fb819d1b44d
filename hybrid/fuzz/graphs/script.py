"""A random graph as data, and as the Python program that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

Shape = tuple[int, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    name: str
    kind: str
    """host, swapped, unaligned, device or temp."""
    shape: Shape
    dtype: str
    seed: int

    def __str__(self) -> str:
        if self.kind == "temp":
            return f"{self.name} = lab.temp({self.shape}, np.{self.dtype})"
        return f'{self.name} = lab.array("{self.name}", "{self.kind}", {self.shape}, np.{self.dtype}, {self.seed})'


@dataclass(frozen=True)
class Ref:
    """A view of a buffer or of a Param, or with no shape a scalar Param."""

    base: str
    suffix: str
    shape: Shape
    dtype: str
    broadcast: bool = False

    def __str__(self) -> str:
        return f"lab.broadcast({self.base}{self.suffix}, {self.shape})" if self.broadcast else self.base + self.suffix


@dataclass(frozen=True)
class Matrix:
    data: Ref
    shape: Shape
    seed: int

    def __str__(self) -> str:
        return f"lab.sparse(cusparse.Csr, {self.data}, {self.data.shape[0]}, {self.shape}, {self.seed})"


Argument = Ref | Matrix | str
Keywords = tuple[tuple[str, Argument], ...]


def _arguments(args: Sequence[object], keywords: Keywords) -> str:
    return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in keywords)])


@dataclass(frozen=True)
class Setting:
    name: str
    default: Argument

    def __str__(self) -> str:
        return f'{self.name} = lab.param("{self.name}", {self.default})'


@dataclass(frozen=True)
class Call:
    """A kernel, `library.operation`, or else `loop_while` or `branch` with bodies."""

    name: str
    function: str
    args: tuple[Argument, ...]
    keywords: Keywords = ()
    bodies: tuple[tuple[Call, ...], ...] = ()
    pinned: bool = False

    def lines(self, graph: str) -> Iterator[str]:
        names = [f"{self.name}_body{k}" for k in range(len(self.bodies))]
        for name, body in zip(names, self.bodies, strict=True):
            yield from Graph(name, body).lines()
        method = self.function if self.bodies else "library_task" if "." in self.function else "task"
        args = [*self.args, *names] if self.bodies else [self.function, *self.args]
        pin = f'.pin("{self.name}")' * self.pinned
        yield f'{graph}.{method}("{self.name}", {_arguments(args, self.keywords)}){pin}'


@dataclass(frozen=True)
class Declaration:
    method: str
    array: Ref
    mode: str = ""


@dataclass(frozen=True)
class Graph:
    name: str
    calls: tuple[Call, ...]
    declarations: tuple[Declaration, ...] = ()

    def lines(self) -> Iterator[str]:
        yield f'{self.name} = lab.graph("{self.name}")'
        for call in self.calls:
            yield from call.lines(self.name)
        for each in self.declarations:
            yield f"{self.name}.{each.method}({each.array}{f', mode=hy.{each.mode}' * bool(each.mode)})"


@dataclass(frozen=True)
class Run:
    graph: str = ""
    launch: bool = False
    params: Keywords = ()

    def __str__(self) -> str:
        plan, params = "lab.plan" + f'["{self.graph}"]' * bool(self.graph), _arguments((), self.params)
        return f"launches.append({plan}.launch({params}))" if self.launch else f"{plan}.execute({params})"


@dataclass(frozen=True)
class Edit:
    array: Ref
    seed: int

    def __str__(self) -> str:
        return f"lab.edit({self.array}, {self.seed})"


@dataclass(frozen=True)
class Fetch:
    array: Ref

    def __str__(self) -> str:
        return f"lab.plan.transfer_to_host({self.array})"


Action = Run | Edit | Fetch


@dataclass(frozen=True)
class Script:
    buffers: tuple[Buffer, ...]
    settings: tuple[Setting, ...]
    graphs: tuple[Graph, ...]
    steps: tuple[tuple[Action, ...], ...]
    batch: int = 0
    """If its rows are likely to be independent, a size at which it is streamed."""

    def libraries(self) -> list[str]:
        return sorted({call.function.partition(".")[0] for call in parts(self.graphs, Call) if "." in call.function})

    def text(self) -> str:
        lines = [*map(str, self.buffers), *map(str, self.settings), 'with lab.step("building"):']
        lines += [f"    {line}" for graph in self.graphs for line in graph.lines()]
        lines += [
            f"    lab.build({', '.join(graph.name for graph in self.graphs)})",
            "if lab.plan is None:",
            "    return",
        ]
        for k, step in enumerate(self.steps, 1):
            launches = any(isinstance(action, Run) and action.launch for action in step)
            lines += ["yield", f'with lab.step("step {k}"){" as launches" * launches}:', *(f"    {a}" for a in step)]
        return "def scenario(lab):\n" + "".join(f"    {line}\n" for line in (*lines, "yield"))


def parts(whole: Any, kind: type[T]) -> Iterator[T]:
    """Everything of this kind, at any depth."""
    if isinstance(whole, kind):
        yield whole
    inner = [getattr(whole, field.name) for field in fields(whole)] if is_dataclass(whole) else whole
    for part in inner if isinstance(inner, (list, tuple)) else ():
        yield from parts(part, kind)


def rewritten(whole: Any, change: Callable[[Any], Any]) -> Any:
    """`whole` with `change` applied to each part, innermost first. A part that becomes None leaves its tuple."""
    if isinstance(whole, tuple):
        return tuple(part for part in (rewritten(part, change) for part in whole) if part is not None)
    if is_dataclass(whole) and not isinstance(whole, type):
        return change(replace(whole, **{f.name: rewritten(getattr(whole, f.name), change) for f in fields(whole)}))
    return whole


def tidied(script: Script) -> Script:
    """Without the Params, buffers and steps that nothing uses."""
    used = {ref.base for ref in parts(script.graphs, Ref)}
    settings = tuple(setting for setting in script.settings if setting.name in used)
    graphs = {"", *(graph.name for graph in script.graphs)}
    given = [[value for name, value in run.params if name in used] for run in parts(script.steps, Run)]
    used |= {ref.base for ref in parts([settings, given], Ref)}

    def trimmed(part: Any) -> Any:
        if isinstance(part, Run):
            return replace(part, params=tuple(p for p in part.params if p[0] in used)) if part.graph in graphs else None
        return None if isinstance(part, (Edit, Fetch)) and part.array.base not in used else part

    steps = tuple(filter(None, rewritten(script.steps, trimmed)))
    buffers = tuple(buffer for buffer in script.buffers if buffer.name in used)
    return replace(script, buffers=buffers, settings=settings, steps=steps)
