"""Random plans: graphs, their declarations, and what the host does with them."""

from __future__ import annotations

from dataclasses import replace

from hybrid.fuzz.graphs.chains import Chains
from hybrid.fuzz.graphs.operands import HOSTED, Operands
from hybrid.fuzz.graphs.script import (
    Action,
    Argument,
    Call,
    Declaration,
    Edit,
    Fetch,
    Graph,
    Ref,
    Run,
    Script,
    parts,
    tidied,
)
from hybrid.jit.fuzz.dice import Dice

_RULES = {
    ("transfer_to_device", ""): 2,
    ("transfer_to_device", "FIRST_EXECUTION"): 4,
    ("transfer_to_host", ""): 2,
    ("transfer_to_host", "ON_DEMAND"): 4,
    ("persist_on_device", ""): 4,
    ("consume_from_device", ""): 4,
}


class _Plan:
    def __init__(self, seed: int) -> None:
        self.dice = dice = Dice(seed)
        self.operands = Operands(dice)
        self.chains = Chains(self.operands)
        self.graphs: list[Graph] = []
        self.held: list[Ref] = []
        """Views that the device keeps between executions."""
        count = 1 if self.chains.theme == "rows" else dice.weighted({1: 5, 2: 3, 3: 1})
        for k in range(count):
            self.graphs.append(Graph(f"g{k}", tuple(self.chains.sequence(1 + dice.below(9 // count)))))
            self.chains.end_graph()
        for k in range(count - 1):
            if dice.chance(0.5):
                self._hand_over(k)
        for _ in range(dice.pick([0, 0, 1, 2, 3, 5]) * (self.chains.theme != "rows")):
            self._declare()

    def _arrays(self, graphs: list[Graph]) -> list[Ref]:
        found = (ref for ref in parts(graphs, Ref) if self.operands.kind(ref) in (*HOSTED, "device"))
        return [self.operands.whole(ref.base) if ref.broadcast else ref for ref in found]

    def _vary(self, ref: Ref) -> Ref:
        return self.dice.pick([ref, ref, self.operands.whole(ref.base), self.operands.part(ref)])

    def _undeclared(self, arrays: list[Ref]) -> list[Ref]:
        """Most second declarations conflict, and the model cannot judge one on an array of a task that does nothing."""
        calls = [call for call in parts(self.graphs, Call) if not call.bodies]
        idle = [c for c in calls if not all(n for ref in parts(c, Ref) for n in ref.shape) or c.args == c.args[:1] * 2]
        mixed = self.chains.blunder == "declarations" or self.dice.chance(0.15)
        avoided = {ref.base for ref in parts([idle, [] if mixed else [g.declarations for g in self.graphs]], Ref)}
        return [ref for ref in arrays if ref.base not in avoided]

    def _add(self, k: int, method: str, ref: Ref, mode: str = "") -> None:
        declarations = *self.graphs[k].declarations, Declaration(method, ref, mode)
        self.graphs[k] = replace(self.graphs[k], declarations=declarations)
        if (mode or not method.startswith("transfer")) and self.operands.kind(ref) in HOSTED and all(ref.shape):
            self.held.append(ref)

    def _hand_over(self, k: int) -> None:
        """Leaves something on the device that the next graph uses."""
        later = self._arrays(self.graphs[k + 1 : k + 2])
        written = [ref for ref in _outputs(self.graphs[k]) if self.operands.kind(ref) in HOSTED and not ref.broadcast]
        if arrays := self._undeclared([ref for ref in written if any(self.operands.meet(ref, x) for x in later)]):
            self._add(k, "transfer_to_host", self._vary(ref := self.dice.pick(arrays)), "ON_DEMAND")
            if self.dice.chance(0.3):
                self._add(k + 1, "consume_from_device", ref)

    def _declare(self) -> None:
        dice, k = self.dice, self.dice.below(len(self.graphs))
        (method, mode), arrays = dice.weighted(_RULES), self._arrays(self.graphs[k : k + 1])
        if method == "consume_from_device" and self.chains.blunder != "declarations":
            earlier = self._arrays(self.graphs[:k])
            arrays = [ref for ref in arrays if ref in earlier]
        elif (mode == "ON_DEMAND" or method == "persist_on_device") and dice.chance(0.8):
            outputs = _outputs(self.graphs[k])
            arrays = [ref for ref in arrays if ref in outputs]
        if arrays := self._undeclared(arrays):
            ref = dice.pick(arrays)
            self._add(k, method, ref if method == "consume_from_device" else self._vary(ref), mode)

    def _given(self, default: Ref, earlier: list[Ref]) -> Ref:
        """Another array for a Param: a new one in any layout, one given before, or one that aliases the plan's."""
        dice, operands = self.dice, self.operands
        kept = {ref.base for ref in self.held}
        known = [*earlier, *parts([s.default for s in operands.settings.values()], Ref)]
        known += self._arrays(self.graphs) if dice.chance(0.5) else []
        known = [ref for ref in known if ref.dtype == default.dtype and ref.base not in kept]
        alike = [ref for ref in known if ref.shape == default.shape]
        if alike and dice.chance(0.3):
            return dice.pick(alike)
        if known and dice.chance(0.2) and all((whole := operands.whole(dice.pick(known).base)).shape):
            return operands.window(whole, default.shape) or default
        if dice.chance(0.5):
            twin = operands.buffers[default.base]
            return replace(default, base=operands.buffer(twin.kind, twin.shape, twin.dtype).base)
        return (operands.broadcast if dice.chance(0.08) else operands.fresh)(default.shape, default.dtype)

    def _run(self, earlier: list[Run], launch: bool) -> Run:
        dice, operands = self.dice, self.operands
        graph = dice.pick(self.graphs).name if len(self.graphs) > 1 and dice.chance(0.3) else ""
        if earlier and dice.chance(0.15):
            return replace(dice.pick(earlier), launch=launch)
        names = [name for name in operands.settings if dice.chance(0.5)]
        if earlier and earlier[-1].params and dice.chance(0.4):  # the same names again take a shorter path
            names = [name for name, _ in earlier[-1].params]
        params: list[tuple[str, Argument]] = []
        for setting in map(operands.settings.__getitem__, names):
            if isinstance(setting.default, Ref):
                params.append((setting.name, self._given(setting.default, list(parts([earlier, params], Ref)))))
            else:
                params.append((setting.name, operands.another(setting)))
        return Run(graph, launch, tuple(params))

    def _edits(self, among: list[Ref]) -> list[Action]:
        count = self.dice.below(4) if among else 0
        return [Edit(self._vary(self.dice.pick(among)), self.dice.below(1000)) for _ in range(count)]

    def steps(self) -> tuple[tuple[Action, ...], ...]:
        dice, operands = self.dice, self.operands
        defaults = list(parts([setting.default for setting in operands.settings.values()], Ref))
        arrays = [*self._arrays(self.graphs), *defaults, *self.held * 2]
        outputs = {ref.base for graph in self.graphs for ref in _outputs(graph)}
        inputs = [ref for ref in self._arrays(self.graphs) if ref.base not in outputs]
        runs: list[Run] = []
        steps: list[list[Action]] = []
        for k in range(2 + dice.below(3)):
            step, launches = self._edits(arrays) if k or dice.chance(0.3) else [], dice.pick([0, 0, 0, 1, 2, 3])
            for number in range(launches or 1):
                runs.append(self._run(runs, launch=bool(launches) and (number < 2 or dice.chance(0.5))))
                step += [runs[-1], *(self._edits(inputs) if launches and not defaults else ())]
            steps.append(step)
            if self.held and dice.chance(0.4) and any(not run.graph for run in runs):
                ref = dice.pick(self.held)
                part = operands.part(ref)
                steps.append([Fetch(part if all(part.shape) and dice.chance(0.5) else ref)])
        return (*map(tuple, steps), (Run(),), *((Fetch(ref),) for ref in self.held))


def _outputs(graph: Graph) -> list[Ref]:
    """All that it may download, and a little more."""
    calls = parts(graph, Call)
    written = [call if call.bodies else call.args[-1 - (call.function == "split") :] for call in calls]
    return list(parts([written, graph.declarations], Ref))


def draw(seed: int) -> Script:
    plan = _Plan(seed)
    steps, operands = plan.steps(), plan.operands
    buffers, settings = tuple(operands.buffers.values()), tuple(operands.settings.values())
    return tidied(Script(buffers, settings, tuple(plan.graphs), steps, plan.chains.batch))
