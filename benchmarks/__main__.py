"""The command: runs the workloads, and reports them."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from pathlib import Path

import hybrid as hy
from benchmarks import child, report, runner, suite

CPU_SCALE = 0.001


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Hybrid against its peers.")
    choices = ", ".join([*suite.GROUPS, *suite.NAMES])
    parser.add_argument("names", nargs="*", metavar="workload", help=f"any of {choices}; all by default")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--scale", type=float, help=f"multiply the large sizes by this (1; with no GPU, {CPU_SCALE})")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each workload (%(default)s)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="peers compiled at once (%(default)s)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--in-turns", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--compile", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - {*suite.GROUPS, *suite.NAMES}:
        parser.error(f"no workload is named {min(unknown)!r}; choose from {choices}")
    for flag in ("scale", "limit", "jobs"):
        if (value := getattr(args, flag)) is not None and not 0 < value < math.inf:
            parser.error(f"--{flag} must be a positive number")
    names = [name for given in args.names for name in suite.GROUPS.get(given, [given])]
    args.names = list(dict.fromkeys(names)) if args.names else suite.NAMES
    return args


def _measure(args: argparse.Namespace) -> int:
    device = hy.empty(0).device
    scale = args.scale or (1 if device.kind == "cuda" else CPU_SCALE)
    settings = runner.Settings(device, scale, args.limit, args.jobs)
    settings.say(f"on {device.name}, at scale {settings.scale:g}")
    rows = []
    for row in runner.run(args.names, settings):
        print(*report.lines(row), sep="\n", flush=True)
        rows.append(row)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    settings.say("finished")
    if headline := report.headline(rows):
        print(headline)
    print(f"On {device.name}. Times are medians, with the 10th and 90th percentiles.")
    return int(any(row["failed"] for row in rows))


def main() -> int:
    args = _arguments()
    if not args.child:
        return _measure(args)
    if args.compile is None:
        child.measure(args.names[0], args.scale or 1, args.in_turns)
    else:
        child.compile_peers(args.names[0], args.scale or 1, args.compile)
    return 0


if __name__ == "__main__":
    sys.exit(main())
