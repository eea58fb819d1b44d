"""The CUDA dialect. It includes no header, so NVRTC needs no toolkit and compiles it quickly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import ClassVar

from hybrid.jit import ir, ops
from hybrid.jit.codegen.cfamily import Entry, Printer
from hybrid.jit.codegen.numbers import TYPES
from hybrid.jit.types import BF16, F32, F64, I64, is_integer, kind

_INTEGER_ATOMICS = {
    "add": "Add",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "bitwise_xor": "Xor",
    **dict.fromkeys(("fmin", "minimum"), "Min"),
    **dict.fromkeys(("fmax", "maximum"), "Max"),
}


def _negated(op: ir.Op) -> ir.Expr | None:
    """What `op` is the negation of, however it is written."""
    if op.name == "negative" or (op.name == "subtract" and op.args[0] == ops.constant(0, op.dtype)):
        return op.args[-1]
    if op.name == "multiply" and (minus_one := ops.constant(-1, op.dtype)) in op.args:
        return op.args[op.args[0] == minus_one]
    return None


class CudaPrinter(Printer):
    HEADERS: ClassVar[tuple[str, ...]] = "numbers.h", "narrow.h", "complex.h", "cuda.h"
    _cold: frozenset[ir.Buffer] = frozenset()

    def module(self, helpers_: str, kernels: str) -> str:
        macros = "#define HY_INLINE __device__ __forceinline__\n#define HY_SHARED __shared__\n#define HY_COPY memcpy"
        return f"{macros}\n{helpers_}\n\n{kernels}"

    @contextlib.contextmanager
    def signature(self, entry: Entry) -> Iterator[None]:
        written = ir.touched(entry.launch.body)[1]
        # With restrict, a compiler may carry a value across a barrier or a lock at which another thread changed it.
        shared = {stmt.buffer for stmt in ir.walk(entry.launch.body) if isinstance(stmt, ir.Atomic)}
        shared = written if ir.contains(entry.launch.body, ir.Barrier, ir.Primitive, ir.Addressed) else shared
        # NVRTC (13.0 at least) joins loads that meet, as in `x[i] if c else y[i]`, into one through either
        # pointer. If x is const and restrict it takes the read-only cache, which does not see the kernel's stores to y.
        accesses = (stmt for stmt in ir.walk(entry.launch.body) if isinstance(stmt, (ir.Load, ir.Addressed)))
        reloaded = written.intersection(access.buffer for access in accesses if not access.writes)
        if entry.may_choose and any(buffer.space in ("argument", "state") for buffer in reloaded):
            shared = shared | (set(self.parameters) - written)
        if entry.launch.steady is not None:  # the assembler moves read-only loads across the wait, either way
            shared = shared | (set(self.parameters) - entry.launch.steady)
        pointers = [
            f"const {TYPES[buffer.type.dtype]} {self.array(buffer)}"
            if buffer.by_value
            else f"{'const ' * (buffer not in written)}{TYPES[buffer.type.dtype]}* "
            f"{'__restrict__ ' * (buffer not in shared)}{self.array(buffer)}"
            for buffer in (self.parameters[k] for k in entry.arguments)
        ]
        self._cold = entry.launch.cold
        self.line(f'extern "C" __global__ void __launch_bounds__({entry.launch.threads})')
        with self.braces(f"{entry.name}({', '.join([*pointers, 'char* state'])})"):
            yield

    def wide_load(self, load: ir.Load) -> str:
        cold = load.buffer in self._cold and len(load.targets) * load.buffer.type.dtype.itemsize == 16
        return "hy_load_cold" if cold else super().wide_load(load)

    def moves_whole(self, buffer: ir.Buffer) -> bool:
        """A complex number is only as aligned as its parts, and would take two instructions."""
        array = buffer.type
        in_memory = buffer.space == "argument" and not buffer.by_value
        return in_memory and kind(array.dtype) == "c" and array.alignment >= array.dtype.itemsize

    def _element(self, access: ir.Access) -> str:
        return self.array(access.buffer) if access.buffer.by_value else super()._element(access)

    def atomic(self, stmt: ir.Atomic, address: str) -> str:
        dtype = stmt.buffer.type.dtype
        native = {"add": "Add"} if dtype in (F32, F64) else _INTEGER_ATOMICS if is_integer(dtype) else {}
        if stmt.operand.dtype != dtype or dtype.itemsize < 4 or stmt.op not in native:
            return super().atomic(stmt, address)
        if dtype == I64 and stmt.op == "add":
            return f"atomicAdd(reinterpret_cast<u64*>({address}), u64({self.exact(stmt.operand)}))"
        return f"atomic{native[stmt.op]}({address}, {self.exact(stmt.operand)})"

    def folds(self, expr: ir.Expr) -> bool:
        """Whether NVRTC will find `expr` to be a constant."""
        return False

    def operand(self, expr: ir.Expr) -> str:
        """Integer negations and extrema go through `hy_opaque`, which says why."""
        if (
            not isinstance(expr, ir.Op)
            or not is_integer(expr.dtype)
            or self.type(expr) in ("i64", "u64")
            or self.folds(expr)
        ):
            return super().operand(expr)
        if negated := _negated(expr):
            return f"{self.type(expr)}(hy_opaque(0u - u32({self.text(negated)})))"
        if expr.name in ("absolute", "min", "max", "minimum", "maximum", "fmin", "fmax"):
            return f"{self.type(expr)}(hy_opaque({super().operand(expr)}))"
        return super().operand(expr)

    def _cast(self, op: ir.Op) -> str:
        value = op.args[0]
        short = value.dtype == BF16 or (is_integer(value.dtype) and value.dtype.itemsize == 1)
        if short and op.dtype == F32 and isinstance(value, ir.Var) and value in self.packed:
            pack, place = self.packed[value]
            return f"hy_{'half' if value.dtype == BF16 else 'byte'}_to_float<{place}>({pack})"
        return super()._cast(op)

    def stored(self, value: ir.Expr) -> str:
        return self.call("hy_stored", value)

    def real(self, op: ir.Op) -> str:
        exponent = op.args[-1]
        if op.name == "power" and isinstance(exponent, ir.Const) and exponent.value in (3, 4):
            # CUDA's pow is some fifty instructions, and no more accurate than this.
            return self.call(f"hy_raise<{int(exponent.value)}>", op.args[0])
        return super().real(op)


class InlinePrinter(CudaPrinter):
    """Prints one thread's work as a device function, which takes every array and no state."""

    @contextlib.contextmanager
    def signature(self, entry: Entry) -> Iterator[None]:
        pointers = (f"{TYPES[b.type.dtype]}{'*' * (not b.by_value)} {self.array(b)}" for b in self.parameters)
        with self.braces(f"HY_INLINE void {entry.name}({', '.join(pointers)})"):
            yield
