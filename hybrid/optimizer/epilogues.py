"""Describes the elementwise tasks after a library call as an `Epilogue`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybrid.jit import ir, ops
from hybrid.jit.fusion import Refused
from hybrid.jit.fusion.pointwise import Element, Parts, Pointwise, bounded
from hybrid.jit.types import kind
from hybrid.optimizer.kernels import flat_function
from hybrid.optimizer.liveness import Liveness
from hybrid.planning.steps import KernelCall, Step
from hybrid.provider import Access, Epilogue
from hybrid.scalar import ScalarFunction
from hybrid.view import Scratch, Storage, View, identity, overlaps, same_view


@dataclass(frozen=True)
class _Chain:
    """`out` holds `value`, a function of the library's result and of the operands."""

    out: View
    value: ir.Expr
    operands: dict[ir.Var, View]
    written: tuple[View, ...]


def epilogues(step: Step, tail: Sequence[Step], liveness: Liveness) -> Iterator[Epilogue | str]:
    """For the first of `tail`, the first two, and so on: what they amount to, or why they are no epilogue."""
    operation = step._operation
    assert operation
    outputs = [name for name, argument in operation.arguments.items() if argument.access is not Access.READ]
    if outputs != ["out"] or kind(operation["out"].dtype) != "f":
        return
    result = ir.Var("result", operation["out"].dtype)
    chain = _Chain(operation["out"], result, {}, (operation["out"],))
    for count, task in enumerate(tail, 1):
        try:
            chain = _extended(chain, task)
        except Refused as refusal:
            yield str(refusal)
            return
        try:
            yield _epilogue(chain, result, liveness.after([step, *tail[:count]]))
        except Refused as refusal:
            yield str(refusal)


def _extended(chain: _Chain, step: Step) -> _Chain:
    (call,) = step._calls
    assert isinstance(call, KernelCall)
    function = flat_function(call, step._name)
    found, source = Pointwise.of(function.body), chain.out
    views = {buffer: use.view for buffer, use in zip(function.parameters, call.uses, strict=True)}
    if call.options:
        raise Refused("it has compiler options of its own")

    def start(element: Element) -> int:
        view = views[element.buffer]
        return view._offset + element.offset.constant * view.dtype.itemsize

    def is_source(element: Element) -> bool:
        view = views[element.buffer]
        return (view._storage.space, start(element), view.dtype) == (
            source._storage.space,
            source._offset,
            source.dtype,
        )

    link = next(filter(is_source, found.inputs.values()), None)
    if link is None:
        raise Refused("it does not take each element of the result once")
    steps = [stride // source.dtype.itemsize for stride in source.strides]

    def aligned(element: Element) -> View:
        view = views[element.buffer]
        strides = [stride * view.dtype.itemsize for stride in found.strides(link, source.shape, steps, element)]
        return View(view._storage, start(element), source.shape, strides, view.dtype, view.writeable)

    operands = dict(chain.operands)
    known = {identity(view): var for var, view in operands.items()}
    values: dict[ir.Var, ir.Expr] = {}
    for var, element in found.inputs.items():
        if same_view(view := aligned(element), source):
            values[var] = chain.value
        elif any(overlaps(view, other) for other in chain.written):
            raise Refused("it reads more of the result than one element")
        else:
            values[var] = same = known.setdefault(identity(view), var)
            operands[same] = view
    out = aligned(found.output)
    return _Chain(out, bounded(ops.substitute(found.value, values)), operands, (*chain.written, out))


def _epilogue(chain: _Chain, result: ir.Var, live: set[Storage]) -> Epilogue:
    out = chain.out
    for view in chain.written:
        if not same_view(view, out) and (not isinstance(view._storage, Scratch) or view._storage in live):
            raise Refused("the library's own result is needed as well. If it is not, make it a hy.temp")
    if kind(out.dtype) != "f" or any(n > 1 and not stride for n, stride in zip(out.shape, out.strides, strict=True)):
        raise Refused("it does not store a float for each element of the result")
    used = set(ir.variables(chain.value))
    operands = {var: view for var, view in chain.operands.items() if var in used}
    parts = Parts.of(chain.value, result, operands)
    if parts.function is parts.argument:
        return Epilogue(out, parts.scale, tuple(operands.values()))
    function = ScalarFunction._of(parts.function, parts.argument)
    return Epilogue(out, parts.scale, tuple(operands.values()), function, parts.activation(result.dtype))
