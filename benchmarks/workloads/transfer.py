"""An ordinary NumPy array, uploaded and downloaded at every execution."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import hybrid as hy
from benchmarks import peers
from benchmarks.harness import Call, Result, optional, race, random, require_close


def negate(x: Any) -> None:
    for i in hy.parallel(len(x)):
        x[i] = -x[i]


def _pinned_copies(nbytes: int) -> dict[str, Call]:
    from cuda.bindings import runtime

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise RuntimeError(result[0].name)
        return result[-1]

    host, device = checked(runtime.cudaMallocHost(nbytes)), checked(runtime.cudaMalloc(nbytes))
    kinds = runtime.cudaMemcpyKind

    def copies() -> None:
        checked(runtime.cudaMemcpy(device, host, nbytes, kinds.cudaMemcpyHostToDevice))
        checked(runtime.cudaMemcpy(host, device, nbytes, kinds.cudaMemcpyDeviceToHost))

    return {"pinned cudaMemcpy": copies}


def measure(scale: float) -> Iterator[Result]:
    x = random(int(2**26 * scale))
    with hy.ExecutionPlan(hy.TaskGraph("transfer").task("negate", negate, x)) as plan:

        def check() -> None:
            x[:] = values = random(len(x))
            plan.execute()
            require_close(x, -values, 0)

        theirs: dict[str, Call] = {}
        with optional("pinned cudaMemcpy"):
            peers.require_gpu()
            theirs = _pinned_copies(x.nbytes)
        yield race(f"{x.nbytes / 2**20:,.0f} MiB up and down", plan.execute, check, theirs, 0.8)
