"""The benchmarks run, and pass their own checks of the result. Their times are not judged here."""

import json
import subprocess
import sys
from pathlib import Path


def test_workloads_at_a_small_scale(tmp_path, device):
    names, results = ["chain", "gemv", "saxpy", "softmax", "sum", "transfer"], tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", *names, "--scale", "0.001", "--json", str(results)]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(results.read_text())
    assert [(row["workload"], row["device"]) for row in rows] == [(name, device.name) for name in names]
