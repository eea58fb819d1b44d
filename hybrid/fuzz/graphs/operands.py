"""Random buffers, and views of them in every layout."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hybrid.fuzz.graphs.script import Buffer, Ref, Setting, Shape
from hybrid.jit.fuzz.dice import Dice

HOSTED = "host", "swapped", "unaligned"
_KINDS = {"host": 14, "device": 5, "swapped": 1, "unaligned": 1}
_PINNED = 1 << 20


class Operands:
    def __init__(self, dice: Dice) -> None:
        self.dice = dice
        self.buffers: dict[str, Buffer] = {}
        self.settings: dict[str, Setting] = {}
        self.untidy = dice.pick([0, 0.2, 0.5, 0.8])
        """How often a view is not the whole of a dense buffer."""
        self.parametric = dice.pick([0, 0, 0.15, 0.35])
        self.poisonous = False
        """Some arrays hold NaN and infinities."""
        self.inexact = False
        """Every float array starts with sevenths."""

    def kind(self, ref: Ref) -> str:
        return self.buffers[ref.base].kind if ref.base in self.buffers else "param"

    def buffer(self, kind: str, shape: Shape, dtype: str) -> Ref:
        name = f"{'t' if kind == 'temp' else 'd' if kind == 'device' else 'a'}{len(self.buffers)}"
        seed = self.dice.below(1000) + 1000 * (self.poisonous and self.dice.chance(0.4))
        seed += 4 - seed % 5 if self.inexact else 0
        self.buffers[name] = Buffer(name, kind, shape, dtype, seed)
        return Ref(name, "", shape, dtype)

    def whole(self, name: str) -> Ref:
        source: Any = self.buffers.get(name) or self.settings[name].default
        return Ref(name, "", source.shape, source.dtype)

    def _layout(self, shape: Shape) -> tuple[Shape, str]:
        """The shape of a dense array, and the suffix that makes a view of this shape from it."""
        dice = self.dice
        if len(shape) == 2 and dice.chance(0.3):
            outer, suffix = self._layout(shape[::-1]) if dice.chance(0.3) else (shape[::-1], "")
            return outer, f"{suffix}.T"
        if len(shape) == 4 and dice.chance(0.6):  # channels last
            return (shape[0], *shape[2:], shape[1]), ".transpose(0, 3, 1, 2)"
        if len(shape) == 1 and dice.chance(0.15):
            return (shape[0], 3), f"[:, {dice.below(3)}]"
        extents, slices = [], []
        for k, n in enumerate(shape):
            step, before, after = dice.pick([1, 1, 1, 1, 2, 3, -1, -2]), dice.pick([0, 0, 1, 4]), dice.pick([0, 0, 1])
            step, before = (1, 0) if k + 2 < len(shape) else (step, before)
            end = before + max((n - 1) * abs(step) + 1, 0) * bool(n)
            extents.append(end + after)
            if step < 0 and n:
                slices.append(f"{end - 1}:{before - 1 if before else ''}:{step}")
            else:
                slices.append(f"{before or ''}:{end if after or not n else ''}" + f":{step}" * (step > 1))
        return tuple(extents), "" if set(slices) == {":"} else f"[{', '.join(slices)}]"

    def fresh(self, shape: Shape, dtype: str, kind: str = "") -> Ref:
        """A view of a new buffer."""
        dice = self.dice
        kind = kind or dice.weighted(_KINDS)
        if kind == "host" and dice.chance(0.005):  # large enough to be page-locked where it lies
            large = self.buffer(kind, (_PINNED // np.dtype(dtype).itemsize + math.prod(shape),), dtype)
            return self.window(large, shape) or self.buffer(kind, shape, dtype)
        outer, suffix = self._layout(shape) if dice.chance(self.untidy) else (shape, "")
        return replace(self.buffer(kind, outer, dtype), suffix=suffix, shape=shape)

    def window(self, whole: Ref, shape: Shape) -> Ref | None:
        """A view of this shape anywhere in a buffer, if one fits."""
        outer, suffix = self._layout(shape) if self.dice.chance(0.5) else (shape, "")
        if (room := math.prod(whole.shape) - (size := math.prod(outer))) < 0:
            return None
        start = self.dice.pick([0, room, self.dice.below(room + 1), min(room, 1)])
        flat = ".reshape(-1)" * (len(whole.shape) > 1) + f"[{start}:{start + size}]" * bool(room)
        return Ref(whole.base, flat + f".reshape{outer}" * (len(outer) > 1) + suffix, shape, whole.dtype)

    def part(self, ref: Ref) -> Ref:
        """Some or all of a view's elements, in another arrangement."""
        if ref.broadcast:
            return ref
        choices = ["[::-1]", "[1:]", "[:-1]", "[::2]"]
        if len(ref.shape) == 2:
            choices += [".T", ".T", "[:, ::-1]", "[:, 1:]", *["[0]", "[:, -1]"] * all(ref.shape)]
        if not ref.suffix and all(ref.shape):
            rows = [n for n in (2, 3, 4, *ref.shape) if math.prod(ref.shape) % n == 0]
            choices += [".reshape(-1)"] * 2 * (len(ref.shape) > 1) + [f".reshape({n}, -1)" for n in rows]
        changed = replace(ref, suffix=ref.suffix + self.dice.pick(choices))
        return replace(changed, shape=self.positions(changed).shape)

    def halves(self, shape: Shape, dtype: str) -> tuple[Ref, Ref, Ref]:
        """Two views that fill a new temporary, interleaved or one after the other, and then all of it."""
        if self.dice.chance(0.5):
            whole = self.buffer("temp", (*shape[:-1], 2 * shape[-1]), dtype)
            suffixes = "[..., ::2]", "[..., 1::2]"
        else:
            whole = self.buffer("temp", (2 * shape[0], *shape[1:]), dtype)
            suffixes = f"[:{shape[0]}]", f"[{shape[0]}:]"
        first, second = (replace(whole, suffix=suffix, shape=shape) for suffix in suffixes)
        return first, second, whole

    def positions(self, ref: Ref) -> Any:
        shape = self.whole(ref.base).shape
        return eval(f"whole{ref.suffix}", {"whole": np.arange(math.prod(shape)).reshape(shape)})

    def meet(self, a: Ref, b: Ref) -> bool:
        return a.base == b.base and bool(np.isin(self.positions(a), self.positions(b)).any())

    def broadcast(self, shape: Shape, dtype: str) -> Ref:
        smaller = self.dice.pick([(1,), shape[-1:], (shape[0], 1, 1, 1)[: len(shape)]])
        return replace(self.fresh(smaller, dtype, "host"), shape=shape, broadcast=True)

    def outside(self, shape: Shape, dtype: str) -> Ref:
        """A new array that is no temporary, and may be a Param."""
        ref = self.fresh(shape, dtype)
        return self.param(ref, shape, dtype) if self.dice.chance(self.parametric) else ref

    def param(self, default: Ref | str, shape: Shape, dtype: str) -> Ref:
        name = f"p{len(self.settings)}"
        self.settings[name] = Setting(name, default)
        return Ref(name, "", shape, dtype)

    def number(self, sort: str) -> str:
        """A scalar of this sort: int, float, or a NumPy dtype."""
        value = self.dice.pick([1, 2, 2, 3, 3, 3, 0] if "int" in sort else [2.0, -1.0, 3.0, 0.5, 0.0])
        return str(value) if sort in ("int", "float") else f"np.{sort}({value})"

    def scalar(self, dtype: str) -> Ref | str:
        """A number that suits arrays of this dtype, or a Param."""
        sort = self.dice.pick(["int", dtype, "int" if "int" in dtype else "float"])
        if not self.dice.chance(2 * self.parametric):
            return self.number(sort)
        known = [name for name, setting in self.settings.items() if _sort(setting.default) in ("int", sort)]
        if known and self.dice.chance(0.7):
            return Ref(self.dice.pick(known), "", (), sort)
        return self.param(self.number(sort), (), sort)

    def another(self, setting: Setting) -> str:
        return self.number(_sort(setting.default))


def _sort(default: object) -> str:
    if not isinstance(default, str):
        return "array"
    return default[3:].partition("(")[0] if default.startswith("np.") else "float" if "." in default else "int"
