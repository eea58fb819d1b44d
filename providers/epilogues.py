"""What any library's epilogue must keep: fusing one skips a rounding, and changes nothing else."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from hybrid.provider import Epilogue, Kernel, Operation, View, overlaps
from hybrid.providers.bindings import BF16, F16, F32, F64, DType

_HOLDS = {F64: (F64, F32, F16, BF16), F32: (F32, F16, BF16)}


class Unfit(Exception):
    """The text says why a library cannot take an epilogue."""


def attempt(fuse: Callable[[], Operation]) -> Operation | str:
    try:
        return fuse()
    except Unfit as reason:
        return str(reason)


def activation_for(library: str, epilogue: Epilogue, known: Container[str | None]) -> str | None:
    if epilogue.function is not None and epilogue.activation not in known:
        raise Unfit(f"{library} has no epilogue for {epilogue.activation or 'this function'}")
    return epilogue.activation


def require_exact(library: str, addends: Iterable[View], dtype: DType) -> None:
    """The library holds its addends in `dtype`."""
    for addend in addends:
        if addend.dtype not in _HOLDS.get(dtype, (dtype,)):
            raise Unfit(f"{library} would round a {addend.dtype} addend to {dtype}")


def share_out(
    library: str, epilogue: Epilogue, axis: int, bias: View | None, residual: View | None
) -> tuple[View | None, View | None]:
    """The bias, which runs along `axis`, and the residual, once the addends have taken those that were free."""
    for addend in epilogue.addends:
        others = [k for k in range(addend.ndim) if k != axis % addend.ndim]
        is_vector = all(addend.shape[k] == 1 or addend.strides[k] == 0 for k in others)
        if bias is None and is_vector and not overlaps(addend, epilogue.out):
            bias = addend[tuple(0 if k in others else slice(None) for k in range(addend.ndim))]
        elif residual is None:
            residual = addend
        else:
            raise Unfit(f"{library} adds one bias and one residual, and no more")
    return bias, residual


def require_no_new_pass(
    library: str, size: int, plain: Iterable[Operation | Kernel], fused: Iterable[Operation | Kernel]
) -> None:
    """A staging copy of `size` elements, as many as the result has, costs what the fusion would save."""

    def passes(steps: Iterable[Operation | Kernel]) -> list[str]:
        kernels = (step for step in steps if isinstance(step, Kernel))
        return [k.purpose for k in kernels if any(isinstance(arg, View) and arg.size >= size for arg in k.args)]

    before, after = passes(plain), passes(fused)
    if len(after) > len(before):
        added = next((purpose for purpose in after if purpose not in before), after[0])
        raise Unfit(f"{library} would need a kernel of its own: {added}")
