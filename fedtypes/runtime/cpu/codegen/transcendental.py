"""Vectorised float32 `exp`, `log`, `tanh` and `sigmoid`, each within 3 ULP, with NaN and infinities right."""

import math
from collections.abc import Sequence

from fedtypes.runtime.cpu.codegen.writer import Value, Writer, constant

# The high part has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small float's nearest integer in the low bits.

# A minimax fit of erf(x) / x by a ratio of polynomials in x**2, up to where erf rounds to 1.
_ERF_NUMERATOR = (1.1283791, 0.19040741, 0.052748855, 0.0037656592, 0.00028488392, 2.0500831e-06)
_ERF_DENOMINATOR = (1.0, 0.5020769, 0.11410951, 0.0149693005, 0.0011625462, 3.8091737e-05)
_ERF_IS_ONE = 3.92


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


FUNCTIONS = {"erf": erf, "exp": exp, "log": log, "tanh": tanh, "sigmoid": sigmoid}
