"""The elementwise primitives on vectors, as NumPy defines them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.tensor.primitives.elementwise import THREEFRY_PARITY, THREEFRY_ROTATIONS
from fedtypes.runtime.cpu.codegen import transcendental
from fedtypes.runtime.cpu.codegen.transcendental import c_library
from fedtypes.runtime.cpu.codegen.writer import Value, Writer, constant, element_of

Emitter = Callable[..., Value]  # From a writer and the operands.


def _instruction(name: str) -> Emitter:
    return lambda w, a, b: w.binary(name, a, b)


def _intrinsic(name: str) -> Emitter:
    return lambda w, *args: w.intrinsic(name, *args)


def _comparisons(predicates: str) -> dict[str, Emitter]:
    def emitter(predicate: str) -> Emitter:
        return lambda w, a, b: w.compare(predicate, a, b)

    names = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    return {name: emitter(predicate) for name, predicate in zip(names, predicates.split())}


def _is_true(w: Writer, x: Value) -> Value:
    return x if x.element == "i1" else w.compare("une" if x.element[0] != "i" else "ne", x, 0)


def _logical(name: str) -> Emitter:
    return lambda w, a, b: w.binary(name, _is_true(w, a), _is_true(w, b))


def _float_extreme(predicate: str, w: Writer, a: Value, b: Value) -> Value:
    return w.select(w.compare("uno", a, a), a, w.select(w.compare(predicate, a, b), a, b))


def _number_extreme(predicate: str, w: Writer, a: Value, b: Value) -> Value:
    return w.select(w.compare("uno", b, b), a, w.select(w.compare(predicate, a, b), a, b))


def _float_sign(w: Writer, x: Value) -> Value:
    return w.select(w.compare("ogt", x, 0), 1, w.select(w.compare("olt", x, 0), -1, w.intrinsic("fabs", x)))


def _float_divmod(w: Writer, a: Value, b: Value) -> tuple[Value, Value]:
    rest = c_library("fmod")(w, a, b)
    crosses = w.binary(
        "and", w.compare("une", rest, 0), w.binary("xor", w.compare("olt", b, 0), w.compare("olt", rest, 0))
    )
    exact = w.binary("fdiv", w.binary("fsub", a, rest), b)
    quotient = w.intrinsic("rint", w.select(crosses, w.binary("fsub", exact, 1), exact))
    rest = w.intrinsic("copysign", w.select(crosses, w.binary("fadd", rest, b), rest), b)
    return w.select(w.compare("oeq", b, 0), w.binary("fdiv", a, b), quotient), rest


def _signed_divmod(w: Writer, a: Value, b: Value) -> tuple[Value, Value]:
    # Dividing by 0, or the smallest integer by -1, would stop the processor.
    is_trap = w.compare("ule", w.binary("add", b, 1), 1)
    safe = w.select(is_trap, 1, b)
    quotient, rest = w.binary("sdiv", a, safe), w.binary("srem", a, safe)
    crosses = w.binary("and", w.compare("ne", rest, 0), w.compare("slt", w.binary("xor", rest, b), 0))
    quotient = w.select(crosses, w.binary("sub", quotient, 1), quotient)
    return w.select(is_trap, w.binary("mul", a, b), quotient), w.select(
        crosses, w.binary("add", rest, b), rest
    )


def _unsigned_divmod(w: Writer, a: Value, b: Value) -> tuple[Value, Value]:
    safe = w.intrinsic("umax", b, 1)
    return w.select(w.compare("eq", b, 0), 0, w.binary("udiv", a, safe)), w.binary("urem", a, safe)


def _divisions(divmod_: Callable[[Writer, Value, Value], tuple[Value, Value]]) -> dict[str, Emitter]:
    return {"floor_divide": lambda *args: divmod_(*args)[0], "remainder": lambda *args: divmod_(*args)[1]}


def _bits(x: Value) -> int:
    return int(x.element[1:])


def _shift(name: str) -> Emitter:
    return lambda w, a, b: w.select(w.compare("ult", b, _bits(a)), w.binary(name, a, b), 0)


def _threefry(w: Writer, key: Value, counter: Value) -> Value:
    def halves(x: Value) -> list[Value]:
        return [w.convert("trunc", part, "i32") for part in (x, w.binary("lshr", x, 32))]

    keys = halves(key)
    keys.append(w.binary("xor", w.binary("xor", *keys), THREEFRY_PARITY))
    a, b = (w.binary("add", half, own) for half, own in zip(halves(counter), keys))
    for group in range(1, 6):
        for bits in THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = w.binary("add", a, b)
            b = w.binary("xor", w.intrinsic("fshl", b, b, bits), a)
        a = w.binary("add", a, keys[group % 3])
        b = w.binary("add", b, w.binary("add", keys[(group + 1) % 3], group))
    return w.binary("or", w.convert("zext", a, "i64"), w.binary("shl", w.convert("zext", b, "i64"), 32))


def _double_sigmoid(w: Writer, x: Value) -> Value:
    small = c_library("exp")(w, w.intrinsic("copysign", x, -1))
    return w.binary("fdiv", w.select(w.compare("olt", x, 0), small, 1), w.binary("fadd", small, 1))


_C_NAMES = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "fmod")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
}
# These take so long that fusing them into a product saves nothing, and only grows its code.
COSTLY = {*_C_NAMES, "rsqrt", "sigmoid", "threefry", "floor_divide", "remainder", "logaddexp", "hypot"}


def _logaddexp(w: Writer, a: Value, b: Value) -> Value:
    gap = w.select(w.compare("oeq", a, b), 0, w.intrinsic("copysign", w.binary("fsub", a, b), -1))
    return w.binary("fadd", _float_extreme("ogt", w, a, b), c_library("log1p")(w, c_library("exp")(w, gap)))


def _hypot(w: Writer, a: Value, b: Value) -> Value:
    """Always in float64, since Microsoft's C library exports no `hypotf`."""
    wide = (w.convert("fpext", x, "double") for x in (a, b))
    return w.convert("fptrunc", c_library("hypot")(w, *wide), a.element)


_ANY: dict[str, Emitter] = {
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": lambda w, x: w.binary("xor", _is_true(w, x), 1),
    "positive": lambda w, x: x,
}
_FLOAT: dict[str, Emitter] = {
    **_ANY,
    **_comparisons("oeq une olt ole ogt oge"),
    **_divisions(_float_divmod),
    **{name: c_library(c_name) for name, c_name in _C_NAMES.items()},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fabs", "copysign")},
    "add": _instruction("fadd"),
    "subtract": _instruction("fsub"),
    "multiply": _instruction("fmul"),
    "divide": _instruction("fdiv"),
    "maximum": functools.partial(_float_extreme, "ogt"),
    "minimum": functools.partial(_float_extreme, "olt"),
    "fmax": functools.partial(_number_extreme, "ogt"),
    "fmin": functools.partial(_number_extreme, "olt"),
    "absolute": _intrinsic("fabs"),
    "negative": lambda w, x: w.emit(x, f"fneg {x}"),
    "square": lambda w, x: w.binary("fmul", x, x),
    "reciprocal": lambda w, x: w.binary("fdiv", constant(x, 1), x),
    "rsqrt": lambda w, x: w.binary("fdiv", constant(x, 1), w.intrinsic("sqrt", x)),
    "sign": _float_sign,
    "sigmoid": _double_sigmoid,
    "logaddexp": _logaddexp,
    "hypot": _hypot,
    "isnan": lambda w, x: w.compare("uno", x, x),
    "isinf": lambda w, x: w.compare("oeq", w.intrinsic("fabs", x), math.inf),
    "isfinite": lambda w, x: w.compare("olt", w.intrinsic("fabs", x), math.inf),
    "signbit": lambda w, x: w.compare("olt", w.intrinsic("copysign", constant(x, 1), x), 0),
}
_WHOLE: dict[str, Emitter] = {
    **_ANY,
    **{f"bitwise_{name}": _instruction(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("floor", "ceil", "trunc"), _ANY["positive"]),
    **dict.fromkeys(("isnan", "isinf"), lambda w, x: w.compare("ne", x, x)),
    "isfinite": lambda w, x: w.compare("eq", x, x),
    "invert": lambda w, x: w.binary("xor", x, -1),
    "add": _instruction("add"),
    "subtract": _instruction("sub"),
    "multiply": _instruction("mul"),
    "negative": lambda w, x: w.binary("sub", constant(x, 0), x),
    "square": lambda w, x: w.binary("mul", x, x),
    "left_shift": _shift("shl"),
}
_SIGNED: dict[str, Emitter] = {
    **_WHOLE,
    **_comparisons("eq ne slt sle sgt sge"),
    **_divisions(_signed_divmod),
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
    "absolute": lambda w, x: w.intrinsic("smax", x, _WHOLE["negative"](w, x)),
    "sign": lambda w, x: w.intrinsic("smax", w.intrinsic("smin", x, 1), -1),
    "right_shift": lambda w, a, b: w.binary("ashr", a, w.intrinsic("umin", b, _bits(a) - 1)),
}
_UNSIGNED: dict[str, Emitter] = {
    **_WHOLE,
    **_comparisons("eq ne ult ule ugt uge"),
    **_divisions(_unsigned_divmod),
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
    "absolute": _ANY["positive"],
    "sign": lambda w, x: w.intrinsic("umin", x, 1),
    "right_shift": _shift("lshr"),
    "threefry": _threefry,
}
_BOOLEAN = {
    **_UNSIGNED,
    **dict.fromkeys(("add", "maximum"), _instruction("or")),
    "minimum": _instruction("and"),
}
_BY_KIND = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _BOOLEAN}


def is_supported(function: str, dtypes: Sequence[np.dtype[Any]]) -> bool:
    return function in ("cast", "where") or (len(set(dtypes)) == 1 and function in _BY_KIND[dtypes[0].kind])


def compute(
    w: Writer, function: str, source: np.dtype[Any], result: np.dtype[Any], args: Sequence[Value]
) -> Value:
    """`source` is the dtype of the first operand."""
    if function == "cast":
        return cast(w, args[0], source, result)
    if function == "where":
        return w.select(*args)
    if source == np.float32 and function in transcendental.FUNCTIONS:
        return transcendental.FUNCTIONS[function](w, *args)
    return _BY_KIND[source.kind][function](w, *args)


def cast(w: Writer, x: Value, source: np.dtype[Any], result: np.dtype[Any]) -> Value:
    element, is_wider = element_of(result), result.itemsize > source.itemsize or source.kind == "b"
    if result.kind == "b":
        return _is_true(w, x)
    if source.kind == "f" and result.kind == "f":
        return w.convert("fpext" if is_wider else "fptrunc", x, element)
    if result.kind == "f":
        return w.convert("sitofp" if source.kind == "i" else "uitofp", x, element)
    if source.kind != "f":
        return w.convert("trunc" if not is_wider else "sext" if source.kind == "i" else "zext", x, element)
    info = np.iinfo(result)
    whole = w.convert("fptosi" if result.kind == "i" else "fptoui", x, element)
    whole = w.select(
        w.compare("oge", x, info.max), info.max, w.select(w.compare("ole", x, info.min), info.min, whole)
    )
    return w.select(w.compare("uno", x, x), 0, whole)
