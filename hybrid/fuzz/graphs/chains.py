"""Random tasks, each of which tends to read what the last one wrote."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hybrid.fuzz.graphs import forms
from hybrid.fuzz.graphs.forms import FLOATS, INEXACT, INTEGERS, REAL, Form
from hybrid.fuzz.graphs.kernels import IN_PLACE, UPDATES
from hybrid.fuzz.graphs.operands import Operands
from hybrid.fuzz.graphs.script import Argument, Call, Matrix, Ref, Shape, parts

_MOST_ELEMENTS = 4200
_WIDER = {"float32": "complex64", "float64": "complex128"}
_LIKED = {"layers": ("gemm", "gemv", "matmul", "conv2d"), "images": ("conv2d",), "spectra": ("fft",)}
"""The library tasks that these themes prefer."""
_THEMES = {"": 20, "layers": 9, "images": 3, "spectra": 2, "rows": 2, "loops": 4, "moves": 4, "large": 2}
_THEMES |= {"ways": 8, "reuse": 4, "rounding": 3}
_LARGE = (33, 128), (260, 12), (2, 1100), (1, 2500), (4100,), (40, 70), (600, 4)
"""Enough for several blocks, and for each size of team."""
_NARROWER = {value: key for key, value in _WIDER.items()}


class Chains:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.dice = operands, operands.dice
        dice = self.dice
        self.dtype = dice.weighted(
            {"float32": 9, "int32": 4, "float64": 2, "float16": 1, "int64": 1, "uint8": 1, "complex64": 1}
        )
        self.shape: Shape = self._extent(), self._extent()
        if dice.chance(0.15):
            self.shape = dice.pick([(3, 1030), (300, 5), (33, 64), (2, 257), (64, 64), (1025, 4)])
        self.libraries = dice.pick([0, 0, 0.25, 0.5])
        self.blunder = dice.weighted({"": 50, "overlap": 4, "read-only": 1, "unwritten": 1, "declarations": 2})
        """What it may do that must be refused. One kind at a time, so that none hides another."""
        self.fusible = dice.chance(0.4)
        """Nearly every result goes to a new temporary."""
        self.in_place = dice.pick([0, 0.15, 0.4])
        self.reuses = dice.pick([0, 0, 0.5])
        """How often a result takes the place of an earlier one."""
        self.pins = dice.pick([0, 0, 0, 0.15])
        self.mixes = functools.partial(dice.chance, dice.pick([0, 0, 0.25]))
        self.theme = dice.weighted(_THEMES)
        self.batch = 0
        self._liked: tuple[str, ...] = _LIKED.get(self.theme, ())
        self._follow_theme()
        self._apt = False
        """The next tasks are to suit the optimiser: no pin, no change of dtype, and a temporary for each result."""
        self._spare: list[Ref] = []
        self._wholes: dict[Ref, Ref] = {}
        """By the half of each that is still to be written."""
        self.live: list[Ref] = []
        """Views that can be read here, the newest last."""
        self._names = itertools.count()

    def _follow_theme(self) -> None:
        """Each brings together what one part of the optimiser needs, which chance alone seldom does."""
        dice, operands = self.dice, self.operands
        if self.theme:
            self.blunder, self.fusible, operands.untidy = "", dice.chance(0.8), dice.pick([0, 0, 0.2, 0.5])
        if self.theme in _LIKED:
            self.libraries, self.dtype = 0.6, dice.weighted({"float32": 3, "float16": 2})
            self.shape = dice.pick([(8, 8), (16, 24), (1, 32), (4, 40), (self._extent(), self._extent())])
        if self.theme == "images":
            self.shape = dice.pick([1, 2]), dice.pick([1, 3, 8, 8]), dice.pick([1, 3, 4]), dice.pick([2, 4, 5])
        elif self.theme == "spectra":
            self.dtype = dice.pick(["float32", "complex64", "complex64", "complex128"])
        elif self.theme == "rows":
            self.shape, operands.untidy = (dice.pick([64, 67, 100]), dice.pick([2, 4, 5])), 0
            self.batch = math.prod(self.shape) * np.dtype(self.dtype).itemsize // 2
        elif self.theme == "loops":
            self.libraries, self.dtype = 0, dice.pick(["int32", "int32", "uint8", "int64", "float32"])
            self.shape = self._extent(), dice.pick([1, 2, 4, 5, 8])
        elif self.theme == "moves":
            self.shape = (1 + self._extent(), 1 + self._extent())[: dice.pick([1, 2, 2])]
        elif self.theme == "ways":
            form = dice.weighted({f: forms.WAYS[f.function] for f in forms.LIBRARIES if f.function in forms.WAYS})
            self.libraries, self._liked, self.dtype = 0.6, (form.function,), dice.pick(form.dtypes)
            self.shape = (*(1 + dice.below(2), 3)[: max(form.rank - 2, 0)], 1 + self._extent(), 1 + self._extent())
            self.shape, operands.untidy = self.shape[form.rank == 1 :], dice.pick([0, 0.5, 0.9])
        elif self.theme == "reuse":
            self.reuses, self.in_place, self.libraries = 0.9, 0.05, dice.pick([0, 0.3])
            self.shape, operands.untidy = (1 + self._extent(),) * 2, dice.pick([0, 0, 0.2])
        elif self.theme == "rounding":
            self.libraries, self.dtype, operands.inexact = 0, dice.pick(INEXACT), True
        elif self.theme == "large":
            self.shape = dice.pick(_LARGE)
        calm = self.theme in ("spectra", "ways") or (self.libraries and not self.theme) or self.dtype not in INEXACT
        operands.poisonous = not calm and dice.chance(0.45 if self.theme in _LIKED else 0.15)

    def _extent(self) -> int:
        return self.dice.weighted({0: 1, 1: 3, 2: 4, 3: 6, 4: 6, 5: 4, 7: 3, 8: 5, 16: 2, 19: 3, 35: 2})

    def _blunders(self, how: str) -> bool:
        return self.blunder == how and self.dice.chance(0.4)

    def _existing(self, shape: Shape, dtype: str, *, to_read: bool) -> Ref | None:
        dice, operands = self.dice, self.operands
        if self.theme == "rows" or dice.chance(0.85 if self.reuses else 0.6):
            alike = [ref for ref in self.live if (ref.shape, ref.dtype) == (shape, dtype)]
            alike = [ref for ref in alike if to_read or not ref.broadcast]
            return dice.pick(alike) if alike else None
        bases = [ref.base for ref in self.live if ref.dtype == dtype and not (to_read and operands.kind(ref) == "temp")]
        whole = operands.whole(dice.pick(bases)) if bases else None
        return operands.window(whole, shape) if whole and all(whole.shape) else None

    def _input(self, shape: Shape, dtype: str) -> Ref:
        if self._blunders("unwritten"):
            return self.operands.fresh(shape, dtype, "temp")
        if self.dice.chance(0.65) and (ref := self._existing(shape, dtype, to_read=True)):
            return ref
        make = self.operands.broadcast if self.dice.chance(0.08) else self.operands.outside
        self.live.insert(0, ref := make(shape, dtype))
        return ref

    def _source(self) -> Ref:
        dice = self.dice
        if not self.live or dice.chance(0.08):
            return self._input(self.shape if dice.chance(0.85) else self.shape[-1:], self.dtype)
        ref = self.live[-1] if dice.chance(0.7) else dice.pick(self.live)
        if math.prod(ref.shape) <= 1 and dice.chance(0.6):
            return self._input(self.shape, self.dtype)
        if self.theme == "rows":
            return ref
        return self.operands.part(ref) if dice.chance(self.operands.untidy / 3 + 0.05) else ref

    def _output(self, function: str, shape: Shape, dtype: str, others: Sequence[Ref], updates: bool) -> Ref:
        dice, operands, library = self.dice, self.operands, "." in function
        if self._blunders("read-only"):
            return operands.broadcast(shape, dtype)
        alike = [other for other in others if other.dtype == dtype and not other.broadcast and all(other.shape)]
        if alike and (self._blunders("overlap") or (library and dice.chance(0.15))):
            other = dice.pick(alike)
            if other.shape == shape and dice.chance(0.5):
                return replace(other, suffix=f"{other.suffix}[::-1]")
            if not (updates and operands.kind(other) == "temp"):
                if ref := operands.window(operands.whole(other.base), shape):
                    return ref
        if self._apt and not updates:
            return operands.fresh(shape, dtype, "temp") if dice.chance(0.3) else operands.buffer("temp", shape, dtype)
        if spare := [ref for ref in self._spare if (ref.shape, ref.dtype) == (shape, dtype) and not updates]:
            self._spare.remove(spare[0])
            return spare[0]
        for _ in range(3 if dice.chance(0.7 if updates else self.reuses or (0.1 if self.fusible else 0.45)) else 0):
            ref = self._existing(shape, dtype, to_read=updates)
            if ref:
                met = [other for other in others if operands.meet(ref, other)]
                if library or all(other == ref and function in IN_PLACE for other in met):
                    return ref
        if not updates and dice.chance(0.9 if self.fusible else 0.5):
            if not all(shape) or not dice.chance(operands.untidy / 4):
                return operands.fresh(shape, dtype, "temp")
            first, second, self._wholes[second] = operands.halves(shape, dtype)
            self._spare.append(second)
            return first
        return operands.outside(shape, dtype)

    def _beside(self, function: str, dtype: str) -> str:
        """The dtype of another of a task's arrays."""
        mixes = dtype in INEXACT and "." not in function and not self._apt and self.mixes()
        return self.dice.pick(INEXACT) if mixes else dtype

    def _result_dtype(self, function: str, dtype: str) -> str:
        if function in ("real", "cufft.irfft"):
            return _NARROWER[dtype]
        if function.startswith("cufft"):
            return _WIDER.get(dtype, dtype)
        if function == "copy" and dtype in REAL and self.dice.chance(0.4):
            return self.dice.pick([*FLOATS, *(INTEGERS if dtype in INTEGERS else ["float16"])])
        return dtype if function in UPDATES else self._beside(function, dtype)

    def _keywords(self, form: Form, shape: Shape, dtype: str) -> dict[str, Argument]:
        dice, function, keywords = self.dice, form.function, dict[str, Argument]()
        odds = 0.1 if self._apt else 0.3
        if function.endswith(("gemm", "gemv", "spmv", "spmm")):
            keywords |= {key: self.operands.scalar(dtype) for key in ("alpha", "beta") if dice.chance(odds)}
        elif function.endswith(("matmul", "conv2d")):
            shapes = {"bias": shape[1:2]} | ({"residual": shape} if function.endswith("matmul") else {})
            keywords |= {key: self._input(shapes[key], dtype) for key in shapes if dice.chance(odds)}
            keywords |= {"activation": '"relu"'} if dice.chance(odds) else {}
            keywords |= {"padding": str(int("33" in form.operands))} if function.endswith("conv2d") else {}
        elif function.endswith("pool2d"):
            padding = dice.pick([1, 1, 3])
            keywords |= {"window": str(2 * padding + 1), "stride": "1", "padding": str(padding)}
        elif function.endswith("sdpa"):
            keywords |= {"causal": "True"} if dice.chance(0.4) else {}
            keywords |= {"kv_lengths": self._input(shape[:1], "int32")} if dice.chance(0.3) else {}
        elif function.endswith("_norm"):
            keywords["eps"] = "1.0"
        return keywords

    def _form(self, x: Ref, among: Mapping[str, int] | None) -> Form:
        library = not among and self.dice.chance(self.libraries)
        for table in (forms.LIBRARIES, forms.KERNELS)[not library :]:
            suited = [f for f in table if x.dtype in f.dtypes and f.rank in (0, len(x.shape))]
            suited = [f for f in suited if f.empty or all(x.shape)]
            if self.theme == "rows":
                suited = [f for f in suited if f.function in forms.BY_ROWS]
            elif self._liked and table is forms.LIBRARIES and self.dice.chance(0.85):
                suited = [f for f in suited if f.function.endswith(self._liked)]
            if weights := {f: among[f.function] for f in suited if among and f.function in among}:
                return self.dice.weighted(weights)
            if suited:
                return self.dice.weighted({f: f.weight for f in suited})
        raise AssertionError

    def task(self, among: Mapping[str, int] | None = None, x: Ref | None = None) -> Call:
        """One from `among` carries on from the last result, unless it is given another."""
        dice, operands, x = self.dice, self.operands, x or (self.live[-1] if among else self._source())
        form, longest = self._form(x, among), max(*x.shape, math.prod(x.shape[:-1]), 1)
        k = dice.pick([*self.shape[self.theme == "rows" :], self._extent()])
        k = max(min(k, _MOST_ELEMENTS // longest, 8 if len(x.shape) == 4 else k), int(not form.empty))
        extents = {"m": x.shape[:1], "n": x.shape[-1:], "c": x.shape[1:2], "k": (k,), "1": (1,), "3": (3,)}
        extents |= {"x": x.shape, "h": (*x.shape[:-1], x.shape[-1] // 2 + 1), "l": (*x.shape[:-1], k)}
        extents |= {"o": (x.shape[0], k, *x.shape[2:]), "p": tuple(n + 2 for n in x.shape)}
        extents |= {"s": (*x.shape[:2], 5 * k, x.shape[-1])}
        words, function = form.operands.split(), form.function
        shapes = [tuple(n for letter in word for n in extents.get(letter, ())) for word in words]
        count = len(words) - 1 - (function == "split")
        args: list[Argument] = []
        for place, (word, shape) in enumerate(zip(words[:count], shapes, strict=False)):
            if word == "@" or (word, place) == ("x", 0):
                args.append(x)
            elif word in "$!":
                args.append(operands.scalar(x.dtype if word == "$" else "int64"))
            elif word[0] == "%":
                data = self._input((1 + dice.below(min(math.prod(shape), 300)),), x.dtype)
                args.append(Matrix(data, shape, dice.below(1000)))
            else:
                args.append(self._input(shape, "int32" if word[0] == "#" else self._beside(function, x.dtype)))
        keywords = self._keywords(form, shapes[-1], x.dtype)
        updates = function in UPDATES or function.endswith(("axpy", "scal")) or "beta" in keywords
        dtype = self._result_dtype(function, x.dtype)
        for shape in shapes[count:]:
            others = [ref for ref in parts(args, Ref) if ref.shape]
            free = not x.broadcast and all(ref == x or not operands.meet(ref, x) for ref in others)
            in_place = function in IN_PLACE and function != "split" and dtype == x.dtype and dice.chance(self.in_place)
            if free and (in_place or function in ("clamp", "bump")):
                args.append(x)
            else:
                args.append(self._output(function, shape, dtype, others, updates))
        self.live += parts(args[count:], Ref)
        if args[-1] in self._wholes:
            self.live.append(self._wholes.pop(self.live[-1]))
        return self._call(function, *args, **keywords)

    def _tasks(self) -> list[Call]:
        """One, or a few that the optimiser may well make one of."""
        dice = self.dice
        self._apt = self.theme in ("layers", "images", "moves") and dice.chance(0.7)
        if self._apt and self.theme == "moves":
            calls = [self.task(forms.PRODUCERS, self._source())]
            calls += [self.task(forms.MOVES, self.operands.part(self.live[-1]) if dice.chance(0.5) else None)]
        elif self.theme == "rounding":
            calls = [self.task(forms.PRODUCTS, self._source()), self.task(forms.SUMS)]
        elif (calls := [self.task()])[0].function.endswith(_LIKED["layers"]):
            stages = forms.EPILOGUE if self._apt else [(forms.TAILS, 0.6)] * 3
            calls += [self.task(among) for among, odds in stages if dice.chance(odds)]
        self._apt = False
        return calls

    def _call(self, function: str, *args: Argument, **keywords: Argument) -> Call:
        name = f"{function.rpartition('.')[2]}{next(self._names)}"
        return Call(name, function, args, tuple(keywords.items()), pinned=not self._apt and self.dice.chance(self.pins))

    def _carry(self, body: Sequence[Call], before: Sequence[Ref]) -> list[Call]:
        """A task that leaves the body's last result where its next pass, or what follows it, reads."""
        last, reads = self.live[-1], parts([call.args[:1] for call in body], Ref)
        alike = [ref for ref in reads if ref in before and (ref.shape, ref.dtype) == (last.shape, last.dtype)]
        alike = [ref for ref in alike if not ref.broadcast and not self.operands.meet(ref, last)]
        return [self._call("copy", last, ref) for ref in alike[:1]]

    def _control(self, depth: int) -> list[Call]:
        dice, operands = self.dice, self.operands
        long = self.theme == "loops" and not depth and dice.chance(0.8)
        loops, calls = long or dice.chance(0.55), []
        counted = loops and dice.chance(0.6)
        integers = [ref for ref in self.live if ref.dtype == "int32"]
        if dice.chance(0.5):
            flag = operands.outside((1,), "int32")
        else:
            flag = operands.fresh((1,), "int32", dice.pick(["temp", "temp", "host", "device"]))
            source = dice.pick(integers) if integers and dice.chance(0.7) else None
            start = str(dice.below(17)) if long else operands.scalar("int32")
            calls.append(self._call("total", source, flag) if source else self._call("fill", start, flag))
        bodies = []
        for _ in range(1 if loops else 1 + dice.below(2)):
            before, spare, self._spare = list(self.live), self._spare, []
            body = self.sequence(1 + dice.below(3), depth + 1 + long)
            body += self._carry(body, before) if dice.chance(0.6) else []
            body.insert(
                dice.pick([len(body), dice.below(len(body))]), self._call("tick" if long else "countdown", flag)
            )
            bodies.append(tuple(call for call in body if counted or call.function not in ("tick", "countdown")))
            self._spare = spare
            self.live = before + [ref for ref in self.live if ref not in before and operands.kind(ref) != "temp"]
        call = replace(self._call("loop_while" if loops else "branch", flag), bodies=tuple(bodies))
        if loops:
            count = str(dice.below(20 if long else 4))
            most = operands.param(count, (), "int") if dice.chance(0.2) else count
            iterations = operands.outside((1,), dice.pick(INTEGERS)) if dice.chance(0.4) else "None"
            unbounded = counted and dice.chance(0.5)
            call = replace(
                call, keywords=(("max_iterations", "None" if unbounded else most), ("iterations", iterations))
            )
        return [*calls, call]

    def sequence(self, length: int, depth: int = 0) -> list[Call]:
        """Tasks, and then copies that bring out most of the new temporaries that nothing has read."""
        length += 3 * (self.theme == "reuse" and not depth)
        calls: list[Call] = []
        before = list(self.live)
        if self.theme == "rows":  # some work on a row, which runs before the chunks
            self._input(self.shape[1:], self.dtype)
            calls += [self.task(forms.TAILS) for _ in range(self.dice.below(3))]
            self.live.append(self.operands.fresh(self.shape, self.dtype, "host"))
        odds = {"rows": 0, "loops": 0.35}.get(self.theme, 0.07) * (depth < 2)
        while length > 0:
            calls += (new := self._control(depth) if self.dice.chance(odds) else self._tasks())
            length -= len(new)
        last_calls = {ref.base: call for call in calls for ref in parts(call, Ref)}
        for ref in dict.fromkeys(self.live):
            written = ref.base in last_calls and ref.base in [r.base for r in parts(last_calls[ref.base].args[-1], Ref)]
            unread = ref not in before and self.operands.kind(ref) == "temp" and written
            if unread and (ref == self.live[-1] or self.dice.chance(0.8)):
                self.live.append(out := self.operands.outside(ref.shape, ref.dtype))
                calls.append(self._call("copy", ref, out))
        return calls

    def end_graph(self) -> None:
        self._spare = []
        self.live = [ref for ref in self.live if self.operands.kind(ref) != "temp"]
