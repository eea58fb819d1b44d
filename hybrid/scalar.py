"""A user's function of one value, compiled for a library to apply inside its own kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hybrid.devices.select import select
from hybrid.errors import CompileError, GraphError
from hybrid.jit import ir, ops
from hybrid.jit.codegen.numbers import TYPES
from hybrid.jit.errors import Span
from hybrid.jit.language import parallel
from hybrid.jit.passes import simplify
from hybrid.jit.program import Program, Trace, generate, generate_inline, trace
from hybrid.jit.types import F32, F64, I64, ArrayType, DType
from hybrid.view import address_of, checked_dtype

_CHUNK = 1 << 14


def _once(function: Any, value: Any, result: Any) -> None:
    result[0] = function(value[0])


def _each(function: Any, count: Any, values: Any) -> None:
    for i in parallel(count[0]):
        values[i] = function(values[i])


class ScalarFunction:
    """A Python function from a float32 or float64 to the same, in the language of kernels.

    Its globals and closure are read now, so make one in `Provider.expand`. It has one meaning on every device.
    """

    def __init__(self, function: Callable[[Any], Any], dtype: DTypeLike = np.float32) -> None:
        self._dtype = checked_dtype(dtype)
        if self._dtype not in (F32, F64):
            raise GraphError(f"a ScalarFunction works on float32 or float64, not {self._dtype}")
        try:
            once, self._loop = _traces(function, self._dtype)
            self._inline = generate_inline(once, "apply")
        except CompileError as error:
            if error.span and error.span.file == __file__:  # the fault is in how it meets its caller
                name = getattr(function, "__name__", type(function).__name__)
                error.message = f"{name} must take one value and return one real number: {error.message}"
            error.span = _users_part(error.span)
            raise

    @classmethod
    def _of(cls, expr: ir.Expr, argument: ir.Var) -> ScalarFunction:
        """From an expression of one variable, which has its type."""

        def applied(traced: Trace) -> Trace:
            body = ir.transform(traced.function.body, change)
            return replace(traced, function=replace(traced.function, body=body))

        def change(stmt: ir.Stmt) -> list[ir.Stmt]:
            if not isinstance(stmt, ir.Store):
                return [stmt]
            (loaded,) = ir.variables(*stmt.values)
            steps, value = simplify.name_repeats(ops.substitute(expr, {argument: loaded}))
            return [*steps, replace(stmt, values=(value,))]

        made = object.__new__(cls)
        once, each = _placeholders(argument.dtype)
        made._dtype, made._inline, made._loop = argument.dtype, generate_inline(applied(once), "apply"), applied(each)
        return made

    def cuda_source(self, name: str) -> str:
        """CUDA C++ that defines the device function `name`. Put it before any `#include`, whose macros could clash."""
        number = TYPES[self._dtype]
        return (
            f"namespace {name}_in_python {{\n{self._inline}\n}}\n"
            f"__device__ __forceinline__ {number} {name}({number} value) {{\n"
            f"    {number} result;\n    {name}_in_python::apply(&value, &result);\n    return result;\n}}\n"
        )

    @functools.cached_property
    def _compiled(self) -> tuple[Program, bytes]:
        program = generate(self._loop, "apply", "cpu")
        return program, select("cpu").compile(program.source, ())

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        """The function of each element, computed on the CPU."""
        result = np.array(values, self._dtype, order="C")
        flat, cpu, (program, binary) = result.reshape(-1), select("cpu"), self._compiled
        with contextlib.ExitStack() as resources:
            count = np.zeros(2, np.int64)
            address, free = cpu.allocate(_CHUNK * flat.itemsize + program.state_bytes)
            resources.callback(free)
            cpu.zero(state := address + _CHUNK * flat.itemsize, program.state_bytes)
            queue = cpu.open_queue(resources)
            loaded, unload = queue.load(binary)
            resources.callback(unload)
            run = queue.kernel(program, loaded, [address_of(count), address], state)
            for start in range(0, flat.size, _CHUNK):
                chunk = flat[start : start + _CHUNK]
                count[0] = chunk.size
                cpu.copy(address, address_of(chunk), chunk.nbytes)
                run()
                cpu.copy(address_of(chunk), address, chunk.nbytes)
        return result


def _users_part(span: Span | None) -> Span | None:
    return None if span is None or span.file == __file__ else replace(span, caller=_users_part(span.caller))


def _traces(function: Callable[[Any], Any], dtype: DType) -> tuple[Trace, Trace]:
    """Of the function applied to one value, and to many."""
    one, count = ArrayType.dense(dtype, (1,)), ArrayType.dense(I64, (1,))
    once = _trace(_once, function, value=one, result=one)
    return once, _trace(_each, function, count=count, values=ArrayType.dense(dtype, (_CHUNK,)))


@functools.cache
def _placeholders(dtype: DType) -> tuple[Trace, Trace]:
    """Traces whose one store is to be given another function of what was loaded."""
    return _traces(np.negative, dtype)


def _trace(kernel: Callable[..., None], function: Callable[[Any], Any], **arrays: ArrayType) -> Trace:
    buffers = [ir.Buffer(name, array) for name, array in arrays.items()]
    return trace(kernel, (function, *buffers), buffers)
