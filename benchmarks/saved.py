"""Results as JSON: a list with a row for each case, which is a `Result` and where it came from."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Result, Timing

Row = dict[str, Any]


def row(workload: str, device: str, scale: float, result: Result, left_out: Mapping[str, str]) -> Row:
    about = {"workload": workload, "device": device, "scale": scale}
    return {**about, **dataclasses.asdict(result), "left_out": dict(left_out)}


def write(rows: Sequence[Row], path: Path) -> None:
    path.write_text(json.dumps(rows, indent=1))


def _restored(
    workload: str, device: str, times: Mapping[str, Any], scale: float = 1, left_out: Any = (), **rest: Any
) -> Row:
    timings = {
        name: Timing(*(float(timing[key]) for key in ("median", "low", "high"))) for name, timing in times.items()
    }
    return row(str(workload), str(device), float(scale), Result(times=timings, **rest), left_out)


def read(paths: Sequence[Path]) -> list[Row]:
    """Where several files have a workload, the last one's rows stand."""
    found: dict[str, list[Row]] = {}
    for path in paths:
        try:
            rows = [_restored(**each) for each in json.loads(path.read_bytes())]
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"{path} is not a results.json that the benchmarks wrote: {error}") from None
        found |= {name: [r for r in rows if r["workload"] == name] for name in (r["workload"] for r in rows)}
    return [each for rows in found.values() for each in rows]
