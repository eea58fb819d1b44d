"""Bugs in the optimiser, which the graphs phase must find. Those that only a GPU would show go to the emulator."""

from tests.fuzz.plants import Bug

BUGS = [
    Bug(
        "loops fuse with no dependence test",
        "graphs",
        "jit/fusion/loops.py",
        "if found := dependence.crossing(before, after, [axis.index for axis in common]):",
        "if found := None:",
    ),
    Bug(
        "code that runs once passes a loop that it depends on",
        "graphs",
        "jit/fusion/loops.py",
        "if not dependence.commute((first,), early) or not",
        "if not",
    ),
    Bug(
        "aliasing views fuse as separate arrays",
        "graphs",
        "optimizer/kernels.py",
        "[use.usage.writes for use in uses]):",
        "[False for use in uses]):",
    ),
    Bug(
        "an inlined value is that of another iteration",
        "graphs",
        "jit/fusion/inline.py",
        "high.constant // count)",
        "0)",
    ),
    Bug(
        "a store that a loop's next pass reads is dropped",
        "graphs",
        "optimizer/liveness.py",
        "live |= self._needed(steps)",
        "pass",
    ),
    Bug(
        "an update starts a buffer's new life",
        "graphs",
        "optimizer/versions.py",
        "for use in uses if not any(use.usage.inherits for use in uses) else ():",
        "for use in uses:",
    ),
    Bug(
        "an epilogue loses a result that is needed",
        "graphs",
        "optimizer/epilogues.py",
        "(not isinstance(view._storage, Scratch) or view._storage in live)",
        "False",
    ),
    Bug(
        "an epilogue loses its scale",
        "graphs",
        "jit/fusion/pointwise.py",
        "Parts(scales.pop(),",
        "Parts(1,",
    ),
    Bug(
        "a temporary's life ends before a loop's next pass",
        "graphs",
        "planning/lifetimes.py",
        "[*left, last.step][0].last",
        "last.step.last",
    ),
    Bug(
        "a temporary's life ends a call early",
        "graphs",
        "planning/lifetimes.py",
        "[*left, last.step][0].last",
        "max([*left, last.step][0].last - 1, first.moment)",
    ),
    Bug(
        "a concurrent write does not wait for a read",
        "graphs",
        "planning/dependencies.py",
        "(writes or wrote) and region.meets(other)",
        "wrote and region.meets(other)",
    ),
    Bug(
        "a forwarded product is not rounded",
        "emulated",
        "jit/fusion/values.py",
        'ops.apply("stored", value) if rounds else value',
        "value",
    ),
    Bug(
        "an unrolled loop's kernels run on after its end",
        "emulated",
        "jit/passes/overlap.py",
        "ops.negate(ops.equal(stopped, 0))",
        "ops.equal(stopped, 2)",
    ),
]
