"""Simpler scripts. One that is no longer valid does no harm, since the model refuses it or judges none of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hybrid.fuzz.graphs.script import (
    Buffer,
    Call,
    Declaration,
    Graph,
    Matrix,
    Ref,
    Run,
    Script,
    parts,
    rewritten,
    tidied,
)


def _swapped(script: Script, old: Any, new: Any) -> Script:
    changed: Script = rewritten(script, lambda part: new if part == old else part)
    return changed


def _spliced(script: Script, old: Call, new: tuple[Call, ...]) -> Script:
    def splice(calls: tuple[Call, ...]) -> tuple[Call, ...]:
        return tuple(each for call in calls for each in (new if call.name == old.name else [call]))

    def change(part: Any) -> Any:
        if isinstance(part, Call):
            return replace(part, bodies=tuple(map(splice, part.bodies)))
        return replace(part, calls=splice(part.calls)) if isinstance(part, Graph) else part

    changed: Script = rewritten(script, change)
    return changed


def _hosted(script: Script, names: set[str]) -> Script:
    """With NumPy arrays for these buffers."""
    buffers = (replace(buffer, kind="host") if buffer.name in names else buffer for buffer in script.buffers)
    return replace(script, buffers=tuple(buffers))


def _dropped(script: Script, calls: list[Call]) -> Script:
    """Without these tasks. A temporary that one of them wrote is a NumPy array instead."""
    temps = {buffer.name for buffer in script.buffers if buffer.kind == "temp"}
    for call in calls:
        written = {ref.base for ref in parts(call.args[-1 - (call.function == "split") :], Ref)}
        script = _hosted(_spliced(script, call, ()), temps & written)
    return script


def _resized(old: int, new: int, part: Any) -> Any:
    if isinstance(part, (Buffer, Ref)):
        return replace(part, shape=tuple(new if extent == old else extent for extent in part.shape))
    return part


def _candidates(script: Script) -> Iterator[Script]:
    steps, calls = script.steps, list(parts(script.graphs, Call))
    for count in range(len(steps)):
        yield replace(script, steps=steps[:count])
    for graph in script.graphs if script.graphs[1:] else ():
        yield _swapped(script, graph, None)
    for half in (calls[len(calls) // 2 :], calls[: len(calls) // 2]):
        yield _dropped(script, half)
    for call in reversed(calls):
        yield _spliced(script, call, ())
        yield _dropped(script, [call])
        for body in call.bodies:
            yield _spliced(script, call, body)
    for k, step in enumerate(steps):
        for fewer in ((), *(step[:j] + step[j + 1 :] for j in range(len(step)))):
            yield replace(script, steps=(*steps[:k], fewer, *steps[k + 1 :]))
    for declaration in parts(script.graphs, Declaration):
        yield _swapped(script, declaration, None)
    for run in parts(steps, Run):
        yield _swapped(script, run, replace(run, launch=False))
        yield _swapped(script, run, replace(run, graph=""))
        for param in run.params:
            yield _swapped(script, run, replace(run, params=tuple(each for each in run.params if each != param)))
    for call in calls:
        yield _swapped(script, call, replace(call, pinned=False))
        for keyword in () if call.bodies else call.keywords:
            if keyword[0] not in ("eps", "window", "stride", "padding"):
                yield _swapped(script, call, replace(call, keywords=tuple(k for k in call.keywords if k != keyword)))
    for ref in dict.fromkeys(parts([script.settings, script.graphs, steps], Ref)):
        if ref.shape and (ref.suffix or ref.broadcast or ref.base.startswith("p")):
            kind = next((buffer.kind for buffer in script.buffers if buffer.name == ref.base), "host")
            name = f"{ref.base[0].replace('p', 'a')}{1 + max(int(buffer.name[1:]) for buffer in script.buffers)}"
            more = replace(script, buffers=(*script.buffers, Buffer(name, kind, ref.shape, ref.dtype, len(name))))
            yield _swapped(more, ref, Ref(name, "", ref.shape, ref.dtype))
    for buffer in script.buffers:
        yield _hosted(script, {buffer.name})
    refs, functions = list(parts(script, Ref)), "".join(call.function for call in calls)
    tied = list(parts(script, Matrix)) or "rfft" in functions or "2d" in functions
    if all(ref.suffix in ("", ".T") for ref in refs) and not tied:
        for extent in sorted({extent for ref in refs for extent in ref.shape}, reverse=True):
            for less in (n for n in (1, 2, extent // 2) if 0 < n < extent):
                yield rewritten(script, functools.partial(_resized, extent, less))


def simpler(script: Script) -> Iterator[Script]:
    seen = {script}
    for candidate in map(tidied, _candidates(script)):
        if candidate not in seen:
            seen.add(candidate)
            yield candidate


def without(script: Script, libraries: set[str]) -> Script:
    """With no task of these libraries."""
    calls = [call for call in parts(script.graphs, Call) if call.function.partition(".")[0] in libraries]
    return tidied(_dropped(script, calls)) if calls else script
