"""Names a choice by all that decides it, in a way that holds in any process."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import hybrid
from hybrid import registry
from hybrid.errors import ProviderError
from hybrid.jit import ir
from hybrid.planning.steps import KernelCall, Step
from hybrid.view import Storage, View, identity


def key(
    step: Step, tail: Sequence[Step], live: Collection[Storage], ways: Sequence[str], providers: Iterable[str]
) -> str:
    """The layers of a network, which differ only in their names and addresses, have the same key."""
    operation, numbers = step._operation, dict[Hashable, int]()
    assert operation

    def form(view: View) -> object:
        number = numbers.setdefault(identity(view), len(numbers))
        return number, view.shape, view.strides, str(view.dtype), min(view.alignment, 16), view._storage in live

    parts: list[object] = [
        hybrid.__version__,
        [_versions(provider) for provider in sorted({operation.provider, *providers})],
        (operation.provider, operation.function, *ways),
        [(name, argument.access.name, form(argument.array)) for name, argument in sorted(operation.arguments.items())],
        [(name, _described(value)) for name, value in sorted(operation.options.items())],
    ]
    for call in (call for task in tail for call in task._calls):
        assert isinstance(call, KernelCall)
        parts += [[form(use.view) for use in call.uses], call.options, *_outline(call.traced.function)]
    return "way " + hashlib.sha256(repr(parts).encode()).hexdigest()


def _versions(provider: str) -> object:
    """Where a library is missing, a way that won with it must not be remembered."""
    try:
        return [(library.name, library.version) for library in registry.find(provider).libraries()]
    except ProviderError:
        return None


def _described(option: object) -> str:
    text = repr(option)
    return type(option).__name__ if " at 0x" in text else text


def _outline(function: ir.Function) -> Iterator[object]:
    """Its statements and operations. Which variable goes where makes no odds to its speed."""
    for stmt in ir.walk(function.body):
        nodes = ir.nodes(*ir.operands(stmt))
        yield type(stmt).__name__, [(node.name, str(node.dtype)) for node in nodes if isinstance(node, ir.Op)]
