"""Counts, from `explain()`, the graph cases that reach each part of the optimiser.

python -m tests.fuzz.reach [COUNT] [DEVICE]
"""

import collections
import contextlib
import re
import sys

from hybrid.fuzz import graphs
from hybrid.fuzz.bundle import bundling
from hybrid.fuzz.graphs import labs

SIGNS = {
    "any fusion of kernels": r"fused .* with ",
    "one loop": r": one loop(;|$)",
    "one loop over rows": r": one loop over rows",
    "values computed where they are read": r": each value is computed",
    "code that runs once": r": the code that runs once",
    "a temporary vanishes": r"never reach",
    "a provider's kernel with a user's": r"fused (a kernel of '\w+' with '|'\w+' with a kernel of)",
    "an FFT's kernel with a neighbour": r"fused (a kernel of '\w*fft\d+' with '|'\w+' with a kernel of '\w*fft)",
    "fusion in a loop or a branch": r"^ {8,}fused ",
    "refused for a dependence": r"that other iterations may",
    "refused for a pin": r"is pinned",
    "an epilogue of cuBLASLt": r"fused .*: an epilogue of nvidia/cublaslt",
    "an epilogue of CUTLASS": r"fused .*: an epilogue of nvidia/cutlass",
    "an epilogue of cuDNN": r"fused .*: an epilogue of nvidia/cudnn",
    "an epilogue refused": r"into the library of",
    "a kernel in place of a library": r"a kernel.* runs in place of",
    "another library": r"cuBLASLt runs in place of",
    "fusion in chunks": r"(?s)chunks.*fused ",
    "ways timed (GPU)": r"^ *timed ",
    "unrolled loops (GPU)": r"iterations in each pass",
    "early starts (GPU)": r"may start early",
}


def reached(seed, device, where):
    """Only a plan that the model goes on to judge counts."""
    case = graphs.generate(seed)
    scenario, found = case.scenario(device), set()
    if len(labs.expect(scenario)) < 2:
        return found
    for options in case.variants(device):
        if options.get("optimize"):
            with contextlib.closing(labs.Real(device=where, **options)) as lab:
                labs.proceed(lab, scenario(lab), 1)
                text = lab.plan.explain() if lab.plan else ""
            found |= {name for name, sign in SIGNS.items() if re.search(sign, text, re.MULTILINE)}
    return found | {"executed and judged"}


def count(seeds, device):
    with contextlib.ExitStack() as resources:
        where = bundling(device, resources)
        return collections.Counter(name for seed in seeds for name in reached(seed, device, where))


if __name__ == "__main__":
    total, device = [*sys.argv[1:], *["300", "cpu"][len(sys.argv) - 1 :]]
    counts = count(range(int(total)), device)
    for name in ("executed and judged", *SIGNS):
        print(f"{counts[name]:6}  {name}")
