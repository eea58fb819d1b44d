"""Plants each bug in turn, and shows that the fuzzer finds it within its default count.

python -m tests.fuzz.prove [WORD...]    only the bugs whose names or phases hold one of the words
"""

import importlib
import re
import sys
import tempfile
from pathlib import Path

from tests.fuzz import plants


def bugs():
    lists = (
        importlib.import_module(f"tests.fuzz.{path.stem}") for path in sorted(Path(__file__).parent.glob("*_bugs.py"))
    )
    return [bug for module in lists for bug in module.BUGS]


def prove(bug):
    """Whether all went well, and how."""
    with tempfile.TemporaryDirectory() as folder:
        if bug.phase == "emulated":
            return _emulate(bug, folder)
        root, done, found = plants.hunt(bug, folder, "--device", "cpu", "--jobs", 1, "--shrink", 3)
        if done.returncode != 1 or not found:
            return False, f"NOT FOUND (exit status {done.returncode}) {done.stderr[-500:] * (done.returncode != 0)}"
        finding, config = next(iter(found.items()))
        report = f"{finding.name}: {config['signature']}"
        if config["kind"] != "sanitizer" and plants.passes(root, finding):
            return False, f"{report}, BUT ITS TEST PASSES WITH THE BUG"
        if not plants.passes(plants.ROOT, finding):
            return False, f"{report}, BUT ITS TEST FAILS WITHOUT THE BUG"
        return True, report


def _emulate(bug, folder):
    done = plants.python(plants.plant(bug, folder), "-m", "tests.fuzz.emulated")
    if not (found := re.match(r"Seed (\d+), \w+", done.stdout)):
        return False, f"NOT FOUND {done.stderr[-500:]}"
    if plants.python(plants.ROOT, "-m", "tests.fuzz.emulated", found[1], 1).returncode:
        return False, f"{found[0]}, BUT IT FAILS WITHOUT THE BUG"
    return True, found[0]


def main(words):
    failed = False
    for bug in bugs():
        if not words or any(word in f"{bug.phase} {bug.name}" for word in words):
            proved, report = prove(bug)
            print(f"{bug.phase:10}{bug.name:58}{report}", flush=True)
            failed |= not proved
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
