"""The graphs phase: random plans, compared with a model of the manual in plain Python."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hybrid as hy
from hybrid import doctor, registry
from hybrid.devices.select import select
from hybrid.fuzz.bundle import bundling
from hybrid.fuzz.cases import Failure, gist, raised
from hybrid.fuzz.graphs import arithmetic, kernels, labs, model, plans, shrinking
from hybrid.fuzz.graphs.script import Call, Declaration, Ref, Run, Script, parts
from hybrid.fuzz.listing import listing

BATCH = 8
LIBRARIES = "cublas", "cublaslt", "cudnn", "cufft", "cusparse"

_TEST = """
@pytest.mark.parametrize("options", {variants})
def test_graph(options):
    expected, lab = expect(scenario), Real(device={device!r}, **options)
    with contextlib.closing(lab):
        proceed(lab, scenario(lab), len(expected))
    found = difference(expected, lab.looks)
    assert found is None, found[1]
"""


@functools.cache
def _package(library: str) -> str:
    """The core imports no provider by name, so this is the package that the entry point leads to."""
    return type(registry.find(f"nvidia/{library}")).__module__.rpartition(".")[0]


@functools.cache
def _problem(library: str, device: str) -> str:
    """Why this library cannot be used."""
    try:
        provider = registry.find(f"nvidia/{library}")
    except hy.ProviderError as error:
        return str(error)
    return "" if select(device).uses_host_memory else doctor.probe(registry.Installed(provider.id, "", provider))[1]


def remarks(device: str) -> list[str]:
    return [f"{name}'s tasks are left out: {problem}" for name in LIBRARIES if (problem := _problem(name, device))]


@dataclass(frozen=True)
class GraphCase:
    seed: int
    script: Script

    def smaller(self) -> Iterator[GraphCase]:
        return (replace(self, script=script) for script in shrinking.simpler(self.script))

    def source(self) -> str:
        names = dict.fromkeys(call.function for call in parts(self.script, Call))
        used = [inspect.getsource(vars(kernels)[name]) for name in names if name in vars(kernels)]
        return "\n\n".join([*used, self.script.text()])

    def variants(self, device: str) -> list[dict[str, Any]]:
        """The plans' options. The CPU device has no replay of its own, so it needs only half of the pairs."""
        pairs = [(True, True), (False, False), *[(True, False), (False, True)] * (not select(device).uses_host_memory)]
        found: list[dict[str, Any]] = [{"optimize": optimize, "cuda_graph": replay} for optimize, replay in pairs]
        calls = parts(self.script, Call)
        atomic = any(call.function == "scatter" and "int" not in next(parts(call, Ref)).dtype for call in calls)
        chosen: dict[str, Any] = {"way": self.seed} if self.seed % 23 else {}  # timing compiles every way
        chosen |= {"deterministic": True} if self.seed % 7 == 3 and not atomic else {}
        found = [options | chosen if options["optimize"] else options for options in found]
        found += [found[0] | {"batch": self.script.batch}] if self.script.batch else []
        found += [found[0] | {"concurrent": True}] if self.seed % 3 == 1 else []
        return found + [{"checked": True}] * (self.seed % 8 == 7)

    def runnable(self, device: str) -> Script:
        return shrinking.without(self.script, {name for name in self.script.libraries() if _problem(name, device)})

    def scenario(self, device: str) -> labs.Scenario:
        script = self.runnable(device)
        names: dict[str, Any] = {name: importlib.import_module(_package(name)) for name in script.libraries()}
        names |= vars(kernels)
        exec(compile(script.text(), f"<graph {self.seed}>", "exec"), names)
        return names["scenario"]

    def generated(self, device: str) -> str:
        """That of each plan, as it is built."""

        def build(options: dict[str, Any], where: hy.Device) -> None:
            with contextlib.closing(labs.Real(device=where, **options)) as lab:
                labs.proceed(lab, self.scenario(device)(lab), 1)

        return "\n".join(
            f"// With {options}\n{listing(functools.partial(build, options), device)}"
            for options in self.variants(device)
        )

    def test(self, device: str) -> str:
        script = self.runnable(device)
        imports = {"import pytest", *(f"import {_package(name)} as {name}" for name in script.libraries())}
        texts = []
        for module in (kernels, arithmetic, model, labs):
            tree = ast.parse(text := inspect.getsource(module))
            heads = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
            imports |= {line for line in map(ast.unparse, heads) if not re.search("hybrid.fuzz|__future__", line)}
            texts.append("\n".join(text.split("\n")[heads[-1].end_lineno :]).strip() + "\n")
        title = (
            f'"""Seed {self.seed} of the graphs phase. The scenario comes first, and then the model that judges it."""'
        )
        head = "\n".join([title, "", "from __future__ import annotations", "", *sorted(imports), ""])
        test = _TEST.format(variants=self.variants(device), device=device).lstrip()
        return "\n\n".join([head, script.text(), test, *texts])


def generate(seed: int) -> GraphCase:
    return GraphCase(seed, plans.draw(seed))


def _features(script: Script) -> str:
    """What a wrong result may be due to. Shrinking leaves only those that it needs."""
    runs = list(parts(script, Run))
    found = {
        "declarations": any(parts(script, Declaration)),
        "Params": script.settings,
        "launches": any(run.launch for run in runs),
        "control": any(call.bodies for call in parts(script, Call)),
        "temporaries": any(buffer.kind == "temp" for buffer in script.buffers),
    }
    return ", ".join([*(name for name, there in found.items() if there), *script.libraries()]) or "kernels alone"


def _judge(case: GraphCase, device: str, target: hy.Device) -> Iterator[Failure | None]:
    """It pauses with None once its plans are built."""
    options: Any = "the model"
    try:
        scenario = case.scenario(device)
        expected = labs.expect(scenario)
        with contextlib.ExitStack() as stack:
            runs = []
            for options in case.variants(device):
                lab = stack.enter_context(contextlib.closing(labs.Real(device=target, **options)))
                labs.proceed(lab, run := scenario(lab), min(len(expected), 1))
                runs.append((options, lab, run))
            yield None
            for options, lab, run in runs:
                labs.proceed(lab, run, len(expected))
                if found := labs.difference(expected, lab.looks):
                    kind, text = found
                    like = f"wrong values with {_features(case.script)}" if kind == "mismatch" else gist(text)
                    failure = Failure(kind, like, f"With {options}, {text}")
                    break
            else:
                return
        yield failure
    except Exception as error:
        yield raised(error, f"With {options}:\n")


def check(cases: Sequence[GraphCase], device: str) -> list[Failure | None]:
    with contextlib.ExitStack() as resources:
        target = bundling(device, resources)
        judges = [_judge(case, device, target) for case in cases]
        built = [next(judge) for judge in judges]
        return [failure or next(judge, None) for judge, failure in zip(judges, built, strict=True)]
