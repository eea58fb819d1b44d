"""Plants a bug in a copy of the package, and runs the fuzzer from that copy. The product has no hook for it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Bug:
    name: str
    phase: str
    """The phase that must find it, or `emulated` for graphs on the emulator."""
    file: str
    """From the package's folder: `jit/ops.py`, `planning/memory.py`, or a header."""
    old: str
    """Text that stands exactly once in the file."""
    new: str
    options: tuple[str, ...] = ()
    """More for the command, such as `--sanitize`."""

    def text(self):
        """The file, with the bug."""
        text = (ROOT / "hybrid" / self.file).read_text()
        assert text.count(self.old) == 1, f"{self.name}: {self.file} has its text {text.count(self.old)} times"
        return text.replace(self.old, self.new)


def package(folder, files):
    """A folder for PYTHONPATH, with a copy of the package in which `files` have other texts."""
    shutil.copytree(ROOT / "hybrid", Path(folder, "hybrid"))
    for name, text in files.items():
        Path(folder, "hybrid", name).write_text(text)
    return Path(folder)


def plant(bug, folder):
    return package(folder, {bug.file: bug.text()})


def environment(root):
    path = os.pathsep.join([str(root), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    compiled = {} if root == ROOT else {"PYTHONDONTWRITEBYTECODE": ""}  # or each child compiles the copy again
    return os.environ | compiled | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}


def python(root, *args):
    """Runs Python on the package in `root`."""
    command = [sys.executable, "-P", *map(str, args)]
    return subprocess.run(command, env=environment(root), capture_output=True, text=True)


def fuzz(root, out, *options):
    return python(root, "-m", "hybrid", "fuzz", "--out", out, *options)


def findings(out):
    """Each finding's configuration, by its folder."""
    return {path.parent: json.loads(path.read_text()) for path in sorted(Path(out).glob("findings/*/config.json"))}


def hunt(bug, folder, *options):
    """Runs the bug's phase up to its first failure. Gives the planted package, the process and the findings."""
    root, out = plant(bug, Path(folder, "planted")), Path(folder, "out")
    done = fuzz(root, out, "--phase", bug.phase, "--max-failures", 1, *bug.options, *options)
    return root, done, findings(out)


def passes(root, finding):
    """Whether a finding's pytest file passes on the package in `root`."""
    (test,) = Path(finding).glob("test_*.py")
    done = python(root, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--rootdir", finding, test)
    assert done.returncode not in (2, 3, 4, 5), done.stdout + done.stderr
    return done.returncode == 0
