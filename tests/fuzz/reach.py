"""Counts the graph cases that reach each part of the optimiser, in a plan that the model goes on to judge.

python -m tests.fuzz.reach [COUNT] [DEVICE]

It builds plans and runs none. The CPU device is made to plan early starts and unrolled loops as a GPU does.
"""

import collections
import contextlib
import itertools
import re
import sys
from unittest import mock

from hybrid.devices.select import select
from hybrid.fuzz import graphs
from hybrid.fuzz.graphs import labs
from hybrid.jit import ir
from hybrid.jit.fusion import loops, values
from hybrid.jit.passes import overlap
from hybrid.optimizer import gaps, kernels, versions
from hybrid.planning import dependencies, memory
from hybrid.view import identity
from tests.fuzz.emulated import Hopper

SIGNS = {
    "one loop": r": one loop(;|$)",
    "one loop over rows": r": one loop over rows",
    "values computed where they are read": r": each value is computed",
    "code that runs once": r": the code that runs once",
    "a temporary vanishes": r"never reach",
    "a provider's kernel with a user's": r"fused (a kernel of '\w+' with '|'\w+' with a kernel of)",
    "an FFT's kernel with a neighbour": r"fused (a kernel of '\w*fft\d+' with '|'\w+' with a kernel of '\w*fft)",
    "fusion in a loop or a branch": r"^ {8,}fused ",
    "fusion in chunks": r"(?s)chunks.*fused ",
    "refused for a dependence": r"that other iterations may",
    "refused for a pin": r"is pinned",
    "an epilogue of cuBLASLt": r"fused .*: an epilogue of nvidia/cublaslt",
    "an epilogue of CUTLASS": r"fused .*: an epilogue of nvidia/cutlass",
    "an epilogue of cuDNN": r"fused .*: an epilogue of nvidia/cudnn",
    "an epilogue refused": r"into the library of",
    "shared memory": r"share memory, which saves",
    "unrolled loops": r"iterations in each pass",
}
"""What `explain()` shows."""


def _order(loop, offset):
    return sorted(range(len(loop.indices)), key=lambda k: abs(offset.terms.get(loop.indices[k], 0)))


def _merge(made, first, second, a, b, outermost):
    same = first.extents == second.extents
    yield "loops of different shapes", not same and not ir.contains(made.body, ir.Parallel) and len(made.indices) > 1
    yield "transposed loops", len(first.indices) == len(second.indices) and _order(first, a) != _order(second, b)
    yield "a loop with a reduction", made.reductions
    yield "two reductions in a loop", first.reductions and second.reductions


def _join(made, first, second):
    before, after = (ir.contains(group.call.traced.function.body, ir.Parallel) for group in (first, second))
    yield "code that runs once, before a loop", after and not before
    yield "code that runs once, after a loop", before and not after
    yield "four kernels or more in one", made[0].count >= 4


def _loads_early(launch):
    early = itertools.takewhile(lambda stmt: getattr(stmt, "name", "") != "wait_for_earlier", ir.walk(launch.body))
    return launch.steady is not None and any(isinstance(stmt, ir.Load) for stmt in early)


def _branches(waits):
    return any(k - 1 not in after for k, after in enumerate(waits) if k)


PROBES = (
    (loops, "_merge_by", _merge),
    (kernels, "_join", _join),
    (kernels, "_merged", lambda made, uses: [("aliasing views", len({identity(use.view) for use in uses}) > 1)]),
    (values, "_localized", lambda made, loop, buffer: [("a row in local memory", made is not loop)]),
    (versions, "_moved", lambda made, step, moves: [("a reused buffer", True)]),
    (overlap, "apply", lambda made, *args: [("loads before an early start's wait", _loads_early(made))]),
    (dependencies, "order", lambda made, nodes: [("independent calls", _branches(made))]),
    (memory, "successions", lambda made, *args: [("shared memory, side by side", any(group[1:] for group in made))]),
    (gaps, "_meets_in_the_cache", lambda made, call, neighbours: [("kernels that run backwards", made)]),
)
"""What it does not: a function to watch, and what each of its results and arguments show."""


class _Dry(Hopper):
    def compile(self, source, options):
        return b""

    def open_queue(self, resources):
        queue = super().open_queue(resources)
        queue.load, queue.kernel = lambda binary: (None, lambda: None), lambda *args: lambda: None
        return queue


@contextlib.contextmanager
def _watching(found):
    """Notes nothing of a fusion that is then refused."""

    def watch(function, shows):
        def call(*args):
            before = set(found)
            try:
                made = function(*args)
            except loops.Refused:
                found.intersection_update(before)
                raise
            found.update(name for name, there in shows(made, *args) if there)
            return made

        return call

    with contextlib.ExitStack() as stack:
        for module, name, shows in PROBES:
            stack.enter_context(mock.patch.object(module, name, watch(getattr(module, name), shows)))
        yield


def reached(seed, device):
    case, where = graphs.generate(seed), _Dry() if device == "cpu" else select(device)
    scenario, found = case.scenario(device), set()
    if not any(look.refusal is None for look in labs.expect(scenario)[1:]):
        return found
    for options in (options for options in case.variants(device) if options.get("optimize")):
        with contextlib.closing(labs.Real(device=where, **options)) as lab, _watching(found):
            labs.proceed(lab, scenario(lab), 1)
            text = lab.plan.explain() if lab.plan else ""
        found |= {name for name, sign in SIGNS.items() if re.search(sign, text, re.MULTILINE)}
        ways = re.findall(r"^ *(.*) runs in place of nvidia/(\S+)", text, re.MULTILINE)
        found |= {f"way: {function}, {re.sub(r'[0-9]+', 'n', name)}" for name, function in ways}
        found |= {"deterministic"} if text and options.get("deterministic") else set()
    return found | {"executed and judged"}


if __name__ == "__main__":
    total, device = [*sys.argv[1:], *["300", "cpu"][len(sys.argv) - 1 :]]
    counts = collections.Counter(dict.fromkeys(SIGNS, 0))
    counts.update(name for seed in range(int(total)) for name in reached(seed, device))
    for name in sorted(counts):
        print(f"{counts[name]:6}  {name}")
