"""Bugs in the planner and the runtime, which the graphs phase must find, and faults that only a sanitizer shows."""

from tests.fuzz.plants import Bug

BUGS = [
    Bug(
        "no upload before a partial write",
        "graphs",
        "planning/transfers.py",
        "if use.usage.reads or (use.usage.writes and not use.usage.overwrites):",
        "if use.usage.reads:",
    ),
    Bug(
        "a write in a branch counts as certain",
        "graphs",
        "planning/transfers.py",
        "replace(use.usage, overwrites=False, reads_first=first)",
        "replace(use.usage, reads_first=first)",
    ),
    Bug(
        "an upload over what an earlier graph left",
        "graphs",
        "planning/transfers.py",
        "rules[Rule.CONSUME] | ((needed & newer) - once - rules[Rule.UPLOAD_EVERY])",
        "rules[Rule.CONSUME]",
    ),
    Bug(
        "a download fills a view's gaps",
        "graphs",
        "loading.py",
        "transfers.pieces(t.mirror, t.download)",
        "transfers.pieces(t.mirror, t.download, t.download)",
    ),
    Bug(
        "a launch does not wait for the one that writes its input",
        "graphs",
        "launches.py",
        "elif writers := self._writers(piece):",
        "elif writers := {}:",
    ),
    Bug(
        "overlapping views get separate copies",
        "graphs",
        "planning/placement.py",
        "reach = max(reach, high)",
        "reach = high",
    ),
    Bug(
        "overlapping arguments are accepted",
        "graphs",
        "planning/steps.py",
        "[use.usage.writes for use in uses]",
        "[False for use in uses]",
    ),
    Bug(
        "a Param does not alias the plan's arrays",
        "graphs",
        "binding.py",
        "(self._fixed if key in written else self._fixed_written).overlap(view)",
        "False",
    ),
    Bug(
        "a stale Param on a repeated call",
        "graphs",
        "binding.py",
        "if value != current[name]:",
        "if current[name] is None:",
    ),
    Bug(
        "temporaries share memory while both are live",
        "graphs",
        "planning/lifetimes.py",
        "span = [*entered, first.step][0].first, [*left, last.step][0].last",
        "span = ([*entered, first.step][0].first,) * 2",
    ),
    Bug(
        "a library's staging lies over the graph's temporaries",
        "graphs",
        "planning/memory.py",
        "    offsets |= {storage: mirror_bytes",
        "    places |= dict.fromkeys(staging, (block, 0))\n    offsets |= {storage: mirror_bytes",
    ),
    Bug(
        "a loop runs once too often",
        "graphs",
        "devices/queue.py",
        "count < most",
        "count <= most",
    ),
]

SHORT_TEMPORARY = Bug(
    "a temporary is an element short",
    "graphs",
    "view.py",
    "Temp(Scratch(nbytes), 0,",
    "Temp(Scratch(max(nbytes - checked.itemsize, 0)), 0,",
    ("--sanitize",),
)
MISALIGNED = Bug(
    "kernels get misaligned arrays",
    "graphs",
    "planning/memory.py",
    "offsets, mirror_bytes = {}, 0",
    "offsets, mirror_bytes = {}, 1",
    ("--sanitize",),
)
BUGS += [SHORT_TEMPORARY, MISALIGNED]
