"""The command: runs the workloads, and reports them."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import hybrid as hy
from benchmarks import child, report, runner, saved, suite
from benchmarks.saved import Row

CPU_SCALE = 0.001


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Hybrid against its peers.")
    choices = ", ".join([*suite.GROUPS, *suite.NAMES])
    parser.add_argument("names", nargs="*", metavar="workload", help=f"any of {choices}; all by default")
    parser.add_argument("--out", type=Path, default="benchmark-results", help="the folder to write to (%(default)s)")
    parser.add_argument("--redraw", type=Path, nargs="+", metavar="JSON", help="measure nothing, and report these")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--scale", type=float, help=f"multiply the large sizes by this (1; with no GPU, {CPU_SCALE})")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each workload (%(default)s)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="peers compiled at once (%(default)s)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--in-turns", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--compile", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if unknown := set(args.names) - {*suite.GROUPS, *suite.NAMES}:
        parser.error(f"no workload is named {min(unknown)!r}; choose from {choices}")
    if args.redraw and args.names:
        parser.error("--redraw reports all that its files hold, and takes no workloads")
    for flag in ("scale", "limit", "jobs"):
        if (value := getattr(args, flag)) is not None and not 0 < value < math.inf:
            parser.error(f"--{flag} must be a positive number")
    names = [name for given in args.names for name in suite.GROUPS.get(given, [given])]
    args.names = list(dict.fromkeys(names)) if args.names else suite.NAMES
    return args


def _measure(args: argparse.Namespace) -> list[Row]:
    device = hy.empty(0).device
    scale = args.scale or (1 if device.kind == "cuda" else CPU_SCALE)
    settings, rows = runner.Settings(device, scale, args.limit, args.jobs), []
    settings.say(f"on {device.name}, at scale {scale:g}")
    for row in runner.run(args.names, settings):
        print(*report.lines(row), sep="\n", flush=True)
        rows.append(row)
        for path in filter(None, [args.out / "results.json", args.json]):  # so that a run cut short keeps them
            saved.write(rows, path)
    settings.say("finished")
    return rows


def _report(rows: Sequence[Row], folder: Path) -> None:
    table, picture = folder / "table.md", folder / "chart.png"
    table.write_text(report.markdown(rows), encoding="utf-8")
    picture.unlink(missing_ok=True)  # an earlier run's would pass for this one's
    if headline := report.headline(rows):
        print(headline)
    print(f"On {report.setting(rows)}. Times are medians, with the 10th and 90th percentiles.\nWrote {table}")
    if not importlib.util.find_spec("matplotlib"):
        print("Left out the chart, which needs matplotlib: pip install matplotlib")
    elif importlib.import_module("benchmarks.chart").draw(rows, picture):
        print(f"Wrote {picture}")
    else:
        print("Left out the chart, which needs a ladder, or a target with a peer")


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    if args.compile is not None:
        child.compile_peers(args.names[0], args.scale or 1, args.compile)
        return 0
    if args.child:
        child.measure(args.names[0], args.scale or 1, args.in_turns)
        return 0
    try:
        rows = saved.read(args.redraw or [])
        if args.redraw and not rows:
            raise ValueError(f"there are no results in {' or '.join(map(str, args.redraw))}")
        args.out.mkdir(parents=True, exist_ok=True)
        if not args.redraw:
            rows = _measure(args)
        elif args.json:
            saved.write(rows, args.json)
        _report(rows, args.out)
    except (OSError, ValueError, hy.DeviceError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(not args.redraw and any(row["failed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
