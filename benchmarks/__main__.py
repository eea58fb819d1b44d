"""Runs each workload in a process of its own, with a time limit, and prints a table."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import hybrid as hy
from benchmarks import workloads

NAMES = [module.name for module in pkgutil.iter_modules(workloads.__path__)]


def _child(name: str, scale: float) -> None:
    device = hy.empty(0).device
    for result in importlib.import_module(f"benchmarks.workloads.{name}").measure(scale):
        print(json.dumps({"workload": name, "device": device.name, **dataclasses.asdict(result)}), flush=True)


def _run(name: str, scale: float, limit: float) -> tuple[list[dict[str, Any]], str | None]:
    command = [sys.executable, "-m", "benchmarks", "--child", name, "--scale", str(scale)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit, cwd=Path(__file__).parent.parent)
        output, failure = done.stdout, f"exited with status {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"ran past {limit:g} s"
    return [json.loads(line) for line in output.splitlines() if line.startswith(b'{"workload"')], failure


def _show(row: dict[str, Any]) -> None:
    verdict = "" if row["met"] is None else f" (target {row['target']}: {'met' if row['met'] else 'MISSED'})"
    print(f"{row['workload']} {row['case']}: {row['figure']}{verdict}")
    for name, timing in row["times"].items():
        print("    {:<26}{median:>12,.1f} us  [{low:,.1f} to {high:,.1f}]".format(name, **timing), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Hybrid against its peers.")
    parser.add_argument("names", nargs="*", metavar="workload", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the large sizes by this")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each workload")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no workload is named {min(unknown)!r}; choose from {', '.join(NAMES)}")
    if args.child:
        _child(args.names[0], args.scale)
        return 0
    rows, failed = [], False
    for name in args.names or NAMES:
        results, failure = _run(name, args.scale, args.limit)
        for row in results:
            _show(row)
        if failure:
            print(f"{name}: FAILED, {failure}", flush=True)
        rows += results
        failed |= failure is not None
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    cards = ", ".join(sorted({row["device"] for row in rows}))
    print(f"On {cards}. Times are medians, with the 10th and 90th percentiles.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
