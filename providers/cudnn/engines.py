"""cuDNN offers many engines for one operation. This picks one, and builds as few as it can."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hybrid as hy
from hybrid.provider import Operation, Session
from hybrid.providers import tuning

_MOST_TIMED = 16
_MOST_COMPILED = {"sdpa": 3, "conv2d": 2}
"""Elsewhere the heuristics' first choice is as fast as the rest."""
_FEW_PRODUCTS = 1 << 32
"""Attention with fewer takes some tens of microseconds, which is too little to compile a second engine for."""


class Refused(Exception):
    """cuDNN will not do this. The text is its reason."""


@dataclass(frozen=True)
class Engine:
    workspace_bytes: int
    launch: Callable[[Mapping[str, int], int], None]
    """Takes the arguments' addresses and the workspace's."""
    serialize: Callable[[], str] | None = None
    """For an engine that was compiled: its machine code, as text."""


@dataclass(frozen=True)
class Offer:
    """An engine that is not built yet."""

    build: Callable[[], Engine]
    compiles: bool
    """Building it runs a compiler."""


def choose(session: Session, key: str, operation: Operation, offers: Mapping[str, Offer]) -> Engine:
    """The fastest of the first few offers, which come in the order of the library's heuristics."""
    if (remembered := session.recall(key)) is not None and remembered in offers:
        with contextlib.suppress(Refused):
            return offers[remembered].build()
    engines = _shortlist(offers, _most_compiled(operation), 1 if session.deterministic else _MOST_TIMED)
    if len(engines) == 1:
        return next(iter(engines.values()))
    with contextlib.ExitStack() as stack:
        lengths = _full_lengths(operation)
        known = {name: _upload(session, stack, values) for name, values in lengths.items()}
        views = {name: argument.array for name, argument in operation.arguments.items() if name not in known}

        def run(engine: Engine, addresses: Mapping[str, int], workspace: int) -> None:
            engine.launch({**addresses, **known}, workspace)

        winner = tuning.fastest(session, key, engines, views, run, lambda engine: engine.workspace_bytes)
    if winner is None:
        raise Refused("none of its engines runs")
    return winner


def _most_compiled(operation: Operation) -> int:
    if operation.function == "sdpa" and operation["q"].shape[2] > 1:
        if (operation["q"].size + operation["out"].size) * operation["k"].shape[2] < _FEW_PRODUCTS:
            return 1
    return _MOST_COMPILED.get(operation.function, 1)


def _shortlist(offers: Mapping[str, Offer], most_compiled: int, most: int) -> dict[str, Engine]:
    engines: dict[str, Engine] = {}
    refusal = Refused("its heuristics offer none")
    for name, offer in offers.items():
        # One that ranks below a precompiled engine is not worth the wait.
        if offer.compiles and (len(engines) >= most_compiled or not all(offers[k].compiles for k in engines)):
            continue
        try:
            engines[name] = offer.build()
        except Refused as error:
            refusal = error
        if len(engines) == most:
            break
    if not engines:
        raise refusal
    return engines


def _full_lengths(operation: Operation) -> dict[str, NDArray[Any]]:
    """To time attention with. Random lengths and offsets would be out of range."""
    if "kv_lengths" not in operation:
        return {}
    q, k, v = (operation[name] for name in "qkv")
    starts = np.arange(len(q) + 1)
    values = {
        "q_lengths": np.full(len(q), q.shape[2]),
        "kv_lengths": np.full(len(q), k.shape[2]),
        "k_offsets": starts * k.strides[0] // k.dtype.itemsize,
        "v_offsets": starts * v.strides[0] // v.dtype.itemsize,
    }
    return {name: array.astype(operation[name].dtype) for name, array in values.items()}


def _upload(session: Session, stack: contextlib.ExitStack, values: NDArray[Any]) -> int:
    address = stack.enter_context(session.scratch(values.nbytes))
    driver = importlib.import_module("cuda.bindings.driver")
    (status,) = driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, session.stream)
    if status:
        raise hy.DeviceError(f"could not copy to the device: {status.name}")
    return address
