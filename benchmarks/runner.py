"""Runs workloads in processes of their own. Compiling goes on side by side, and timing one workload at a time."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import hybrid as hy
from benchmarks import child, saved, suite
from benchmarks.harness import Result, empty_caches
from benchmarks.saved import Row


@dataclass(frozen=True)
class Settings:
    device: hy.Device
    scale: float
    limit: float
    jobs: int
    start: float = field(default_factory=time.monotonic)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s] {text}", file=sys.stderr, flush=True)


class Process:
    """A child. Its time limit covers each stretch for which it is waited on."""

    def __init__(self, name: str, settings: Settings, *flags: str, threads: int = 1) -> None:
        self._limit, self._late = settings.limit, False
        # With one thread, Inductor starts no pool of workers, which would load the host during the timing.
        environment = os.environ | {
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
            "HYBRID_DEVICE": str(settings.device),
        }
        self._caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        if getattr(suite.load(name), "COLD", False):  # it times the compilers, so Inductor keeps its workers
            environment |= empty_caches(Path(self._caches.name))
            del environment["TORCHINDUCTOR_COMPILE_THREADS"]
        self._popen = subprocess.Popen(
            [sys.executable, "-m", "benchmarks", "--child", name, "--scale", str(settings.scale), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=environment,
        )

    def _expire(self) -> None:
        self._late = True
        self._popen.kill()

    def proceed(self, word: Mapping[int, str], until: str | None = None) -> Iterator[Row]:
        """Gives it its turn, and yields its results up to the line `until`, or else to its end."""
        assert self._popen.stdin and self._popen.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self._popen.stdin.fileno(), f"{json.dumps(word)}\n".encode())
        timer = threading.Timer(self._limit, self._expire)
        timer.start()
        try:
            for line in self._popen.stdout:
                if line.decode(errors="replace").strip() == until:
                    return
                if line.startswith(b'{"workload"') and line.endswith(b"\n"):
                    yield json.loads(line)
            self._popen.wait()
        finally:
            timer.cancel()

    @property
    def failure(self) -> str | None:
        if not (status := self._popen.poll()):
            return None
        return f"ran past {self._limit:g} s" if self._late else f"exited with status {status}"

    def close(self) -> None:
        with self._caches, self._popen:
            self._popen.kill()


def _compile(name: str, number: int, settings: Settings) -> str | None:
    with contextlib.closing(Process(name, settings, "--compile", str(number), threads=4)) as process:
        list(process.proceed({}))
        settings.say(f"torch.compile for {name}, case {number + 1}: {process.failure or 'ended'}")
        return process.failure and f"its compilation {process.failure}"


def _prepare(processes: Mapping[str, Process], settings: Settings) -> dict[str, dict[int, str]]:
    """Plans choose by timing, so they are built one after another. The peers compile meanwhile, on the host."""
    modules = {name: suite.load(name) for name in processes if settings.device.kind == "cuda"}
    work = [
        (name, number)
        for name, module in reversed(modules.items())  # the last ones take longest
        if getattr(module, "COMPILES", True)
        for number in range(len(module.cases(settings.scale)))
    ]
    uncompiled: dict[str, dict[int, str]] = {name: {} for name in processes}
    pool = ThreadPoolExecutor(settings.jobs)
    try:
        futures = {key: pool.submit(_compile, *key, settings) for key in work}
        for name, process in processes.items():
            settings.say(f"building the plans of {name}")
            list(process.proceed({}, until=child.BUILT))
        for (name, number), future in futures.items():
            if failure := future.result():
                uncompiled[name][number] = failure
    finally:
        pool.shutdown(cancel_futures=True)
    return uncompiled


def _waves(names: Sequence[str], jobs: int) -> Iterator[list[str]]:
    """The workloads whose processes start together."""
    for group in suite.GROUPS.values():
        members, size = [name for name in names if name in group], 1 if group is suite.OTHERS else jobs
        for first in range(0, len(members), size):
            yield members[first : first + size]


def run(names: Sequence[str], settings: Settings) -> Iterator[Row]:
    """Each result as it arrives. A process that fails adds a row that says so."""
    done = 0
    for wave in _waves(names, settings.jobs):
        with contextlib.ExitStack() as stack:
            processes = {
                name: stack.enter_context(contextlib.closing(Process(name, settings, "--in-turns"))) for name in wave
            }
            uncompiled = {} if wave[0] in suite.OTHERS else _prepare(processes, settings)
            for name, process in processes.items():
                done += 1
                settings.say(f"timing {name}, {done} of {len(names)}")
                yield from process.proceed(uncompiled.get(name, {}))
                if process.failure:
                    failure = Result("", f"FAILED, {process.failure}", failed=True)
                    yield saved.row(name, settings.device.name, settings.scale, failure, {})
