"""The table of IR operations, and the constructors that fold them and track integer bounds.

An operation means what the NumPy ufunc of its name means, on operands of one type, with the
departures that docs/kernels.md states. The frontend has already promoted the operands.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hybrid.jit import ir
from hybrid.jit.ir import Const, Expr, Op, Var, bounds, is_integral
from hybrid.jit.types import (
    BOOL,
    C64,
    C128,
    F32,
    F64,
    I64,
    U8,
    Bounds,
    DType,
    component,
    is_integer,
    is_narrow,
    kind,
    limits,
    within,
)


@dataclass(frozen=True)
class Spec:
    kinds: str
    """The kinds of operand that it takes, as `types.kind` names them."""
    evaluate: Callable[..., Any]
    result: Literal["same", "bool", "real", "complex", "uint8"] = "same"


def _guarded(function: Callable[[float], float]) -> Callable[[Any], float]:
    def evaluate(x: Any) -> float:
        try:
            return function(float(x))
        except OverflowError:
            return math.inf
        except ValueError:  # a pole, where C's answer is not Python's
            return math.inf if function is math.lgamma else math.copysign(math.inf, x) if x == 0 else math.nan

    return evaluate


def _power(base: Any, exponent: Any) -> Any:
    if is_integer(base.dtype) and exponent < 0:
        return base ** (exponent & 1) if base in (1, -1) else 0
    return base**exponent  # np.power takes a square root for 0.5, which differs at -0.0 and -inf


def _table() -> dict[str, Spec]:
    ufuncs = {
        "biufc": "add multiply",
        "iufc": "subtract negative sign",
        "biuf": "minimum maximum fmin fmax",
        "iuf": "floor_divide remainder fmod",
        "biu": "bitwise_and bitwise_or bitwise_xor invert",
        "iu": "left_shift right_shift gcd lcm",
        "fc": "divide sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh rint "
        "arcsin arccos arctan arcsinh arccosh arctanh",
        "f": "cbrt arctan2 hypot floor ceil trunc copysign nextafter logaddexp logaddexp2 heaviside",
        "c": "conjugate",
    }
    tests = {"biufc": "equal not_equal", "biuf": "less less_equal greater greater_equal", "fc": "isnan isinf isfinite"}
    table = {name: Spec(kinds, getattr(np, name)) for kinds, names in ufuncs.items() for name in names.split()}
    table |= {name: Spec(kinds, getattr(np, name), "bool") for kinds, names in tests.items() for name in names.split()}
    table |= {name: Spec("f", _guarded(getattr(math, name))) for name in ("erf", "erfc", "gamma", "lgamma")}
    return table | {
        "power": Spec("iufc", _power),
        "absolute": Spec("iufc", np.absolute, "real"),
        "signbit": Spec("f", np.signbit, "bool"),
        "bitwise_count": Spec("iu", np.bitwise_count, "uint8"),
        "min": Spec("biuf", min),  # the builtins: the first operand, unless the second beats it
        "max": Spec("biuf", max),
        "stored": Spec("fc", lambda x: x),  # the operand, which is rounded before anything uses it
        "real": Spec("c", np.real, "real"),
        "imag": Spec("c", np.imag, "real"),
        "complex": Spec("f", complex, "complex"),
        "ldexp": Spec("f", lambda x, n: np.ldexp(x, int(n))),  # exponents are whole floats
        "exponent": Spec("f", lambda x: np.frexp(x)[1]),
    }


TABLE = _table()
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def index(value: int | Expr) -> Expr:
    return Const(value, I64) if isinstance(value, int) else value


def constant(value: Any, dtype: DType) -> Const:
    """A Python number converted to `dtype`: integers wrap, and floats saturate into integers."""
    if kind(dtype) == "b":
        return Const(bool(value), dtype)
    if kind(dtype) != "c":
        value = value.real
    if is_integer(dtype):
        low, high = limits(dtype)
        if isinstance(value, float):
            value = 0 if math.isnan(value) else int(min(max(value, low), high))
        return Const((int(value) - low) % (high - low + 1) + low, dtype)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        value = float(value) if abs(value) < 2**1023 else math.inf if value > 0 else -math.inf
    with np.errstate(all="ignore"):
        if is_narrow(dtype) and isinstance(value, float):
            value = _round_to_odd(value)  # some versions of ml_dtypes round to float32 first
        elif is_narrow(dtype):
            value = np.array(value).astype(F32)  # as at run time; some versions do not
        return Const(np.array(value).astype(dtype).item(), dtype)


def _round_to_odd(value: float) -> float:
    """To float32's bits, of which the last is set if any was lost, so that rounding again is like rounding once."""
    step = max(math.frexp(value)[1] - 24, -149)  # a subnormal has fewer
    if not math.isfinite(value) or (bits := math.ldexp(value, -step)).is_integer():
        return value
    return math.ldexp(math.copysign(int(abs(bits)) | 1, value), step)


def _make(name: str, args: tuple[Expr, ...], dtype: DType, known: Bounds | None = None) -> Expr:
    if known is not None and not within(known, limits(dtype)):
        known = None
    if known is not None and known[0] == known[1]:
        return constant(known[0], dtype)
    return Op(name, args, dtype, known, 1 + sum(arg.size for arg in args))


def apply(name: str, *args: Expr) -> Expr:
    """The operation `name` on operands of one type."""
    spec, source = TABLE[name], args[0].dtype
    dtype = {
        "same": source,
        "bool": BOOL,
        "real": component(source),
        "complex": C64 if source == F32 else C128,
        "uint8": U8,
    }[spec.result]
    if all(isinstance(arg, Const) for arg in args):
        working = F32 if is_narrow(source) and name != "nextafter" else source
        with np.errstate(all="ignore"):
            value = spec.evaluate(*(working.type(arg.value) for arg in args if isinstance(arg, Const)))
        return constant(value.item() if isinstance(value, np.generic) else value, dtype)
    if is_integral(args[0]):
        return _simplify(name, args) or _make(name, args, dtype, _interval(name, [bounds(arg) for arg in args]))
    return _make(name, args, dtype)


def _simplify(name: str, args: tuple[Expr, ...]) -> Expr | None:
    """Integer identities."""
    if name == "invert" and isinstance(args[0], Op) and args[0].name == "invert":
        return args[0].args[0]
    if len(args) != 2:
        return None
    (a, b), (left, right) = args, map(bounds, args)
    neutral = {"add": 0, "multiply": 1, "bitwise_or": 0, "bitwise_and": 1 if a.dtype == BOOL else -1}.get(name)
    if left == (neutral, neutral):
        return b
    neutral = {"subtract": 0, "floor_divide": 1, "left_shift": 0, "right_shift": 0}.get(name, neutral)
    if right == (neutral, neutral) or (name == "remainder" and left[0] >= 0 and left[1] < right[0]):
        return a
    if name in ("max", "min"):
        low, high = (a, b) if left[1] <= right[0] else (b, a) if right[1] <= left[0] else (None, None)
        return high if name == "max" else low
    return None


def _interval(name: str, args: Sequence[Bounds]) -> Bounds | None:
    """Bounds of the exact, unwrapped result."""
    if name == "negative":
        return -args[0][1], -args[0][0]
    if name == "absolute":
        return max(args[0][0], -args[0][1], 0), max(-args[0][0], args[0][1])
    if len(args) != 2:
        return None
    a, b = args
    if name in ("equal", "not_equal"):
        return (int(name == "not_equal"),) * 2 if a[1] < b[0] or b[1] < a[0] else None
    if name == "remainder":
        return (0, b[1] - 1) if b[0] >= 0 and b[1] > 0 else None
    if name == "bitwise_and":
        tops = [high for low, high in args if low >= 0]
        return (0, min(tops)) if tops else None
    if name in ("bitwise_or", "bitwise_xor") and a[0] >= 0 and b[0] >= 0:
        return max(a[0], b[0]) if name == "bitwise_or" else 0, (1 << max(a[1], b[1]).bit_length()) - 1
    monotonic: dict[str, Callable[[int, int], int]] = {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        **dict.fromkeys(("min", "minimum", "fmin"), min),
        **dict.fromkeys(("max", "maximum", "fmax"), max),
        **COMPARISONS,
    }
    if b[0] > 0:
        monotonic["floor_divide"] = operator.floordiv
    if within(b, (0, 63)):
        monotonic |= {"left_shift": operator.lshift, "right_shift": operator.rshift}
    if name not in monotonic:
        return None
    corners = [int(monotonic[name](x, y)) for x, y in itertools.product(a, b)]
    return min(corners), max(corners)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if then == otherwise:
        return then
    if then.dtype == BOOL and otherwise == FALSE:
        return apply("bitwise_and", condition, then)
    if then.dtype == BOOL and then == TRUE:
        return apply("bitwise_or", condition, otherwise)
    known = hull(then, otherwise) if is_integral(then) else None
    return _make("select", (condition, then, otherwise), then.dtype, known)


def hull(*exprs: Expr) -> Bounds:
    return min(bounds(expr)[0] for expr in exprs), max(bounds(expr)[1] for expr in exprs)


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    if isinstance(expr, Const):
        return constant(expr.value, dtype)
    if isinstance(expr, Op):
        if expr.name == "cast" and _holds(expr.dtype, expr.args[0]) and kind(expr.dtype) == kind(expr.args[0].dtype):
            return cast(expr.args[0], dtype)
        if expr.name == "select" and any(isinstance(arm, Const) for arm in expr.args[1:]):
            return select(expr.args[0], cast(expr.args[1], dtype), cast(expr.args[2], dtype))
        if expr.dtype == F64 and dtype == F32 and (narrowed := _narrowed(expr)):
            return narrowed
    if kind(expr.dtype) == "c" and kind(dtype) not in "bc":
        return cast(apply("real", expr), dtype)
    if kind(dtype) == "b":
        return apply("not_equal", expr, constant(0, expr.dtype))
    if kind(dtype) == "c" and kind(expr.dtype) != "c":
        return apply("complex", cast(expr, component(dtype)), constant(0, component(dtype)))
    return _make("cast", (expr,), dtype, bounds(expr) if is_integral(expr) and is_integer(dtype) else None)


def _holds(dtype: DType, expr: Expr) -> bool:
    """Whether converting `expr` to `dtype` is exact."""
    if isinstance(expr, Const):
        return bool(constant(expr.value, dtype).value == expr.value)
    if is_integral(expr):
        exact = limits(dtype) if is_integer(dtype) else (-(2**24), 2**24) if dtype in (F32, F64) else (0, 1)
        return within(bounds(expr), exact)
    return kind(expr.dtype) == "f" and dtype in (F32, F64) and expr.dtype.itemsize <= dtype.itemsize


def _narrowed(expr: Op) -> Expr | None:
    """One float64 operation on float32 values, rounded to float32, gives the float32 operation's bits."""
    if expr.name not in ("add", "subtract", "multiply", "divide", "sqrt", "negative", "absolute", "min", "max"):
        return None
    sources = [arg.args[0] if isinstance(arg, Op) and arg.name == "cast" else arg for arg in expr.args]
    if not all(_holds(F32, source) for source in sources):
        return None
    return apply(expr.name, *(cast(source, F32) for source in sources))


def _binary(name: str) -> Callable[[Expr | int, Expr | int], Expr]:
    return lambda a, b: apply(name, index(a), index(b))


add, subtract, multiply, divide, modulo = map(_binary, ("add", "subtract", "multiply", "floor_divide", "remainder"))
less, equal, both, either = map(_binary, ("less", "equal", "bitwise_and", "bitwise_or"))


def negate(condition: Expr) -> Expr:
    return apply("invert", condition)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(expr, Var):
        return values.get(expr, expr)
    if isinstance(expr, Const):
        return expr
    args = [substitute(arg, values) for arg in expr.args]
    if all(new is old for new, old in zip(args, expr.args, strict=True)):
        return expr
    return rebuild(expr, args)


def rebuild(op: Op, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands."""
    if op.name == "cast":
        return cast(args[0], op.dtype)
    return select(*args) if op.name == "select" else apply(op.name, *args)


def rename(stmt: ir.Stmt, values: Mapping[Var, Expr], *, nested: bool = True) -> ir.Stmt:
    """`stmt` with variables replaced, where they are assigned as well as where they are used."""
    changes: dict[str, Any] = {}
    for name in stmt.USES + stmt.DEFS:
        old = getattr(stmt, name)
        changes[name] = tuple(substitute(e, values) for e in old) if isinstance(old, tuple) else substitute(old, values)
    for name in stmt.BLOCKS if nested else ():
        changes[name] = tuple(rename(inner, values) for inner in getattr(stmt, name))
    if isinstance(stmt, ir.Parallel):
        changes["reductions"] = tuple((op, tuple(values.get(t, t) for t in totals)) for op, totals in stmt.reductions)
    return replace(stmt, **changes)
