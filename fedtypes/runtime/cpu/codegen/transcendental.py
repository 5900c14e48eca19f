"""Vectorised float32 functions, with NaN, infinities, subnormals and signed zeros right.

`exp`, `log`, `tanh` and `sigmoid` are within 3 ULP, and `erf` within 7. `sin`, `cos` and `power` work in
float64 inside, and are within 1.
"""

import functools
import math
from collections.abc import Callable, Sequence

import attrs

from fedtypes.runtime.cpu.codegen.writer import Value, Variable, Writer, constant, suffix

# The high part has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small float's nearest integer in the low bits.
_DOUBLE_ROUNDER = 1.5 * 2**52  # The same for float64.
_ROOT_HALF = 0x3FE6A09E667F3BCD  # The bits of sqrt(1/2) as a float64.

# Pi in two parts. The first has 31 bits, so its multiples up to the largest angle are exact.
_PI_HIGH = math.floor(math.pi * 2**29) / 2**29
_PI_LOW = (math.pi - _PI_HIGH) + math.sin(math.pi)  # The sine is what the float `math.pi` lacks of pi.
_LARGEST_ANGLE = 2.0**20

# A minimax fit of erf(x) / x by a ratio of polynomials in x**2, up to where erf rounds to 1.
_ERF_NUMERATOR = (1.1283791, 0.19040741, 0.052748855, 0.0037656592, 0.00028488392, 2.0500831e-06)
_ERF_DENOMINATOR = (1.0, 0.5020769, 0.11410951, 0.0149693005, 0.0011625462, 3.8091737e-05)
_ERF_IS_ONE = 3.92


def c_library(name: str) -> Callable[..., Value]:
    """Calls the C library for each lane."""

    def emitter(w: Writer, *args: Value) -> Value:
        result, scalar = attrs.evolve(args[0], name="poison"), attrs.evolve(args[0], lanes=None)
        for lane in range(result.lanes or 0):
            lanes = [w.emit(scalar, f"extractelement {arg}, i32 {lane}") for arg in args]
            value = w.call(name + "f" * (scalar.element == "float"), scalar, *lanes)
            result = w.emit(result, f"insertelement {result}, {value}, i32 {lane}")
        return result

    return emitter


def _polynomial(w: Writer, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = w.intrinsic("fmuladd", total, x, coefficient)
    return total


def _clamp(w: Writer, x: Value, low: float, high: float) -> Value:
    x = w.select(w.compare("olt", x, low), low, x)
    return w.select(w.compare("ogt", x, high), high, x)


def _reduce_exponent(w: Writer, x: Value) -> tuple[Value, Value]:
    """An integer `n` and a small `m` for which `exp(x) = 2**n * (1 + m)`."""
    shifted = w.intrinsic("fmuladd", x, 1 / math.log(2), _ROUNDER)
    whole = w.binary("fsub", shifted, _ROUNDER)
    rest = w.intrinsic("fmuladd", whole, -_LN2_LOW, w.intrinsic("fmuladd", whole, -_LN2_HIGH, x))
    series = _polynomial(w, rest, [1 / math.factorial(k) for k in range(2, 8)])
    n = w.binary("sub", w.convert("bitcast", shifted, "i32"), 0x4B400000)
    return n, w.intrinsic("fmuladd", w.binary("fmul", rest, rest), series, rest)


def _power_of_two(w: Writer, n: Value) -> Value:
    return w.convert("bitcast", w.binary("shl", w.binary("add", n, 127), 23), "float")


def exp(w: Writer, x: Value) -> Value:
    n, m = _reduce_exponent(w, _clamp(w, x, -104, 89))
    half = w.binary("ashr", n, 1)  # In two factors, the scale reaches subnormals and infinity.
    scaled = w.binary("fmul", w.binary("fadd", m, 1), _power_of_two(w, half))
    return w.binary("fmul", scaled, _power_of_two(w, w.binary("sub", n, half)))


def tanh(w: Writer, x: Value) -> Value:
    magnitude = w.intrinsic("fabs", x)
    n, m = _reduce_exponent(w, w.binary("fmul", w.select(w.compare("ogt", magnitude, 10), 10, magnitude), 2))
    scale = _power_of_two(w, n)
    grown = w.intrinsic("fmuladd", scale, m, w.binary("fsub", scale, 1))  # exp(2|x|) - 1, without cancelling.
    return w.intrinsic("copysign", w.binary("fdiv", grown, w.binary("fadd", grown, 2)), x)


def sigmoid(w: Writer, x: Value) -> Value:
    small = exp(w, w.intrinsic("copysign", x, -1))
    return w.binary("fdiv", w.select(w.compare("olt", x, 0), small, 1), w.binary("fadd", small, 1))


def log(w: Writer, x: Value) -> Value:
    is_subnormal = w.compare("olt", x, 2.0**-126)
    bits = w.convert("bitcast", w.select(is_subnormal, w.binary("fmul", x, 2.0**23), x), "i32")
    # x = 2**n * (1 + f), with 1 + f between the roots of 1/2 and of 2.
    n = w.binary("ashr", w.binary("sub", bits, 0x3F3504F3), 23)
    f = w.binary("fsub", w.convert("bitcast", w.binary("sub", bits, w.binary("shl", n, 23)), "float"), 1)
    whole = w.convert("sitofp", w.select(is_subnormal, w.binary("sub", n, 23), n), "float")
    # log(1 + f) = 2 atanh(s) = f - s * (f - tail), since 2s = f - s * f.
    s = w.binary("fdiv", f, w.binary("fadd", f, 2))
    square = w.binary("fmul", s, s)
    tail = w.binary("fmul", square, _polynomial(w, square, [2 / k for k in (3, 5, 7, 9)]))
    small = w.intrinsic("fmuladd", s, w.binary("fsub", tail, f), w.binary("fmul", whole, _LN2_LOW))
    result = w.intrinsic("fmuladd", whole, _LN2_HIGH, w.binary("fadd", small, f))
    result = w.select(w.compare("ueq", x, math.inf), x, result)
    return w.select(w.compare("olt", x, 0), math.nan, w.select(w.compare("oeq", x, 0), -math.inf, result))


def erf(w: Writer, x: Value) -> Value:
    magnitude = w.intrinsic("fabs", x)
    square = w.binary("fmul", x, x)
    numerator = w.binary("fmul", magnitude, _polynomial(w, square, _ERF_NUMERATOR))
    ratio = w.binary("fdiv", numerator, _polynomial(w, square, _ERF_DENOMINATOR))
    is_one = w.compare("oge", magnitude, _ERF_IS_ONE)
    return w.intrinsic("copysign", w.select(is_one, 1, w.select(w.compare("ogt", ratio, 1), 1, ratio)), x)


def _sine(name: str, w: Writer, x: Value) -> Value:
    """`sin` or `cos`, as the sine of what is left after a number of half turns, with their sign."""
    angle, phase = w.convert("fpext", x, "double"), 0.5 * (name == "cos")
    shifted = w.binary("fadd", w.intrinsic("fmuladd", angle, 1 / math.pi, phase), _DOUBLE_ROUNDER)
    turns = w.binary("fsub", w.binary("fsub", shifted, _DOUBLE_ROUNDER), phase)
    rest = w.intrinsic("fmuladd", turns, -_PI_LOW, w.intrinsic("fmuladd", turns, -_PI_HIGH, angle))
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sine = w.binary("fmul", rest, _polynomial(w, w.binary("fmul", rest, rest), taylor))
    sign = w.binary("shl", w.convert("bitcast", shifted, "i64"), 63)
    signed = w.convert("bitcast", w.binary("xor", w.convert("bitcast", sine, "i64"), sign), "double")
    result = Variable(w, w.convert("fptrunc", signed, "float"))
    # Larger angles need hundreds of bits of pi. They are rare, so the C library gets them.
    is_huge = w.compare("ogt", w.intrinsic("fabs", w.emit(x, f"freeze {x}")), _LARGEST_ANGLE)
    with w.when(w.call(f"llvm.vector.reduce.or.{suffix(is_huge)}", Value("i1", None, ""), is_huge)):
        result.set(w.select(is_huge, c_library(name)(w, x), result.get()))
    return result.get()


def _wide_log(w: Writer, x: Value) -> Value:
    """The logarithm of a float64 that was a float32 and is not negative, to 11 digits."""
    bits = w.convert("bitcast", x, "i64")
    # x = 2**n * m, with m between the roots of 1/2 and of 2, and log(m) = 2 atanh(s).
    n = w.binary(
        "ashr", w.convert("trunc", w.binary("lshr", w.binary("sub", bits, _ROOT_HALF), 32), "i32"), 20
    )
    m = w.convert(
        "bitcast", w.binary("sub", bits, w.binary("shl", w.convert("sext", n, "i64"), 52)), "double"
    )
    s = w.binary("fdiv", w.binary("fsub", m, 1), w.binary("fadd", m, 1))
    small = w.binary("fmul", s, _polynomial(w, w.binary("fmul", s, s), [2 / k for k in range(1, 15, 2)]))
    result = w.intrinsic("fmuladd", w.convert("sitofp", n, "double"), math.log(2), small)
    return w.select(w.compare("ueq", x, math.inf), x, w.select(w.compare("oeq", x, 0), -math.inf, result))


def _wide_exp(w: Writer, x: Value) -> Value:
    """The exponential of a float64, to 9 digits within the range of float32."""
    x = _clamp(w, x, -110, 90)
    shifted = w.intrinsic("fmuladd", x, 1 / math.log(2), _DOUBLE_ROUNDER)
    rest = w.intrinsic("fmuladd", w.binary("fsub", shifted, _DOUBLE_ROUNDER), -math.log(2), x)
    scale = w.binary("shl", w.binary("add", w.convert("bitcast", shifted, "i64"), 1023), 52)
    series = _polynomial(w, rest, [1 / math.factorial(k) for k in range(9)])
    return w.binary("fmul", series, w.convert("bitcast", scale, "double"))


def power(w: Writer, x: Value, y: Value) -> Value:
    magnitude = w.intrinsic("fabs", x)
    logarithm = _wide_log(w, w.convert("fpext", magnitude, "double"))
    exponential = _wide_exp(w, w.binary("fmul", w.convert("fpext", y, "double"), logarithm))
    is_one = w.binary("or", w.compare("oeq", y, 0), w.compare("oeq", magnitude, 1))
    result = w.select(is_one, 1, w.convert("fptrunc", exponential, "float"))
    # A negative base keeps its sign under an odd exponent, and a finite one has no fractional power.
    half = w.binary("fmul", y, 0.5)
    is_whole = w.compare("oeq", w.intrinsic("rint", y), y)
    is_odd = w.binary("and", is_whole, w.compare("one", w.intrinsic("rint", half), half))
    is_negative = w.binary("and", w.compare("olt", x, 0), w.compare("ogt", x, -math.inf))
    result = w.select(is_odd, w.intrinsic("copysign", result, x), result)
    return w.select(is_whole, result, w.select(is_negative, math.nan, result))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{function.__name__: function for function in (erf, exp, log, power, sigmoid, tanh)},
    **{name: functools.partial(_sine, name) for name in ("sin", "cos")},
}
