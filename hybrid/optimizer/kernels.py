"""Fuses neighbouring kernels, the user's and providers' alike."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hybrid.errors import blame
from hybrid.jit import fusion, ir
from hybrid.jit.access import Usage
from hybrid.jit.fusion import Refused
from hybrid.jit.fusion.flat import flat, retarget
from hybrid.jit.program import Trace
from hybrid.jit.types import ArrayType
from hybrid.planning.byteset import overlapping
from hybrid.planning.steps import Call, KernelCall, Step, Use, joined
from hybrid.view import Storage, View, byte_range, identity

MOST_KERNELS = 32
MOST_STATEMENTS = 512
MOST_ARRAYS = 64
"""In one fused kernel. Past these it would run out of registers, and planning would not stay linear."""

_flats: weakref.WeakKeyDictionary[KernelCall, ir.Function] = weakref.WeakKeyDictionary()


def flat_function(call: KernelCall, task: str) -> ir.Function:
    if call not in _flats:
        with blame(task):
            _flats[call] = flat(call.traced.function, task)
    return _flats[call]


def obstacle(step: Step, call: KernelCall) -> str | None:
    """Why this kernel fuses with no other."""
    body = call.traced.function.body
    if step._pinned:
        return f"{step._name!r} is pinned"
    if call.traced.function.geometry:
        return f"{step._name!r} has a grid of its own"
    if ir.contains(body, ir.Print):
        return f"{step._name!r} prints, and its lines must keep their order"
    if _size(body) > MOST_STATEMENTS or len(call.uses) > MOST_ARRAYS:
        return f"{step._name!r} is too large to grow"
    return None


def _size(body: ir.Body) -> int:
    return sum(1 for _ in ir.walk(body))


@dataclass(frozen=True)
class _Group:
    """Some kernels, as one."""

    call: KernelCall
    step: Step
    """That of the last of them."""
    dead: frozenset[Storage]
    count: int = 1


Joins = dict[tuple[Call, Call, frozenset[Storage], frozenset[Storage]], tuple[_Group, str]]


def fuse(steps: Sequence[Step], dead: Mapping[Call, set[Storage]], known: Joins) -> list[Step]:
    """For one straight run of steps. Those whose kernels fuse become one step.

    `known` keeps a fused kernel the same from build to build.
    """
    runs: list[tuple[list[Step], list[Call], list[str]]] = []
    group: _Group | None = None
    for step in steps:
        runs.append(([step], [], []))
        group = group if step._calls else None
        for call in step._calls:
            earlier, group = group, None
            if isinstance(call, KernelCall) and not step._implicit:
                group = _Group(call, step, frozenset(dead[call]))
            if earlier and group:
                subject = f"{_named(group)} with {_named(earlier)}"
                try:
                    key = earlier.call, call, earlier.dead, group.dead
                    group, how = known[key] = known.get(key) or _join(earlier, group)
                except Refused as refusal:
                    runs[-1][2].extend([f"did not fuse {subject}: {refusal}"] * (earlier.step is not step))
                else:
                    if not runs[-1][1]:
                        runs.pop()
                        runs[-1][0].append(step)
                    runs[-1][1][-1] = group.call
                    runs[-1][2].append(f"fused {subject}: {how}")
                    continue
            runs[-1][1].append(call)
    return [joined(members, calls, notes) for members, calls, notes in runs]


def _named(group: _Group) -> str:
    """Its last kernel."""
    own = group.step._operation is None or not group.step._calls[1:]
    return f"{'' if own else 'a kernel of '}{group.step._name!r}"


def _join(first: _Group, second: _Group) -> tuple[_Group, str]:
    a, b = first.call, second.call
    if reason := obstacle(second.step, b) or (first.count == 1 and obstacle(first.step, a)):
        raise Refused(reason)
    if a.options != b.options:
        raise Refused("they have different compiler options")
    functions = flat_function(a, first.step._name), flat_function(b, second.step._name)
    if first.count >= MOST_KERNELS or _size(functions[0].body + functions[1].body) > MOST_STATEMENTS:
        raise Refused("the kernel is as long as a fused one may be")
    # From here on, `reads_first` says that it may read what was there before.
    given = b.uses if first.count > 1 else a.uses + b.uses
    cautious = tuple(replace(use, usage=replace(use.usage, reads_first=use.usage.inherits)) for use in given)
    uses, buffers = (a.uses if first.count > 1 else ()) + cautious, functions[0].parameters + functions[1].parameters
    places: dict[ir.Buffer, tuple[ir.Buffer, int]] = {}
    roots: dict[ir.Buffer, Use] = {}
    for members in _sharing(uses):
        use = _merged([uses[k] for k in members])
        array = ArrayType(use.view.dtype, (use.view.size,), (1,), min(use.view.alignment, 16))
        roots[root := replace(buffers[members[0]], type=array)] = use
        places |= {
            buffers[k]: (root, (uses[k].view._offset - use.view._offset) // array.dtype.itemsize) for k in members
        }
    # One pass over both, so that they share their run-time scalars.
    both, split = retarget(functions[0].body + functions[1].body, places), len(functions[0].body)
    dead = (first.dead - {use.view._storage for use in b.uses}) | second.dead
    gone = [root for root, use in roots.items() if use.view._storage in dead]
    fused = fusion.fuse(both[:split], both[split:], gone, [root for root in gone if _is_fresh(roots[root].usage)])

    reads, writes = ir.touched(fused.body)
    reads |= {var.buffer for var in ir.used(fused.body) if isinstance(var, ir.Uniform)}
    kept = {
        root: replace(use, usage=_left(use.usage, root in reads, root in writes, root in gone))
        for root, use in roots.items()
        if root in reads or root in writes
    }
    if len(kept) > MOST_ARRAYS:
        raise Refused("the kernel has as many arrays as a fused one may have")
    function = ir.Function(tuple(kept), fused.body)
    traced = Trace(function, tuple(use.usage for use in kept.values()), a.traced.float64 + b.traced.float64)
    call = KernelCall(f"{a.title} + {b.title}", tuple(kept.values()), traced, a.options)
    _flats[call] = function
    vanished = [repr(use.name) for root, use in roots.items() if root not in kept and use.usage.writes]
    how = (
        f"{fused.how}; {' and '.join(vanished)} never reach{'es' * (len(vanished) == 1)} memory"
        if vanished
        else fused.how
    )
    return _Group(call, second.step, dead, first.count + 1), how


def _sharing(uses: Sequence[Use]) -> list[list[int]]:
    """The positions of the views that must be one buffer: those that are the same, or where one writes the other."""
    leaders = list(range(len(uses)))

    def leader(k: int) -> int:
        return k if leaders[k] == k else leader(leaders[k])

    def unite(j: int, k: int) -> None:
        low, high = sorted((leader(j), leader(k)))
        leaders[high] = low

    firsts: dict[object, int] = {}
    for k, use in enumerate(uses):
        unite(firsts.setdefault(identity(use.view) if use.view.size else k, k), k)
    for j, k in overlapping([use.view for use in uses], [use.usage.writes for use in uses]):
        unite(j, k)
    groups: dict[int, list[int]] = {}
    for k in range(len(uses)):
        groups.setdefault(leader(k), []).append(k)
    return list(groups.values())


def _merged(uses: Sequence[Use]) -> Use:
    """One view that holds them all, and what is done to it by all of them in turn."""
    first, views = uses[0], [use.view for use in uses]
    view = max(views, key=lambda each: each.writeable)
    if len(set(map(identity, views))) > 1 and view.size:
        low, high = min(byte_range(each)[0] for each in views), max(byte_range(each)[1] for each in views)
        size = view.dtype.itemsize
        if any(each.dtype != view.dtype or (each._offset - low) % size for each in views):
            raise Refused(f"they see the memory of {first.name!r} as different elements")
        view = View(view._storage, low, ((high - low) // size,), None, view.dtype)
    whole = [use.usage.overwrites and use.view.nbytes == view.nbytes for use in uses]
    before = uses[: whole.index(True) + 1] if any(whole) else uses
    usage = Usage(
        reads=any(use.usage.reads for use in uses),
        writes=any(use.usage.writes for use in uses),
        overwrites=any(whole),
        reads_first=any(use.usage.reads_first for use in before),
    )
    return Use(first.name, view, usage)


def _is_fresh(usage: Usage) -> bool:
    return usage.overwrites and not usage.reads_first


def _left(usage: Usage, reads: bool, writes: bool, dead: bool) -> Usage:
    """What remains after fusion, which may have dropped some stores to a dead array."""
    overwrites, rereads = usage.overwrites and writes and not dead, reads and _is_fresh(usage)
    return Usage(reads, writes, overwrites, usage.reads_first and reads, rereads=rereads)
