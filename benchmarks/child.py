"""What a workload's own process does. It writes a line of JSON for each result."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator

import hybrid as hy
from benchmarks import harness, peers, saved, suite
from benchmarks.cases import Trial
from benchmarks.harness import Result

BUILT = "the plans are built"


def _turn(in_turns: bool) -> dict[str, str]:
    """Waits for the parent's word, which says by number the cases whose peers did not compile, and why."""
    line = sys.stdin.readline() if in_turns else "{}"
    return json.loads(line) if line else sys.exit("the benchmarks were stopped")


def _trials(name: str, scale: float, in_turns: bool) -> Iterator[Result]:
    trials = [Trial(make()) for make in suite.load(name).cases(scale)]
    for peer in trials[0].case.peers:
        peers.preload(peer)
    _turn(in_turns)
    for trial in trials:
        trial.build()
    if in_turns:
        print(f"\n{BUILT}", flush=True)
    uncompiled = _turn(in_turns)
    for number, trial in enumerate(trials):
        try:
            yield trial.run(uncompiled.get(str(number)))
        except Exception as error:
            yield Result(trial.case.title, f"FAILED, {harness.reason(error)}", failed=True)


def measure(name: str, scale: float, in_turns: bool) -> None:
    device = hy.empty(0).device.name
    for result in suite.load(name).measure(scale) if name in suite.OTHERS else _trials(name, scale, in_turns):
        print("\n" + json.dumps(saved.row(name, device, scale, result, harness.left_out)), flush=True)
        harness.left_out.clear()


def compile_peers(name: str, scale: float, number: int) -> None:
    """An error is only shown here. It comes again when the peer is prepared, and is reported then."""
    for peer in suite.load(name).cases(scale)[number]().peers:
        if peer.compile:
            with harness.optional(peer.name):
                peer.compile()
