"""Makes a kernel of a `numba_computation`.

Its operands are a pointer for each leaf of the result, and then a pointer and the sizes for each leaf of the
argument. For a leaf with an unknown size it writes a pointer and the sizes there, and that memory must
be released. It returns 1 if the function raises or its result does not fit.
"""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numba
import numpy as np

from fedtypes.core.containers import Struct, describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.binding import Parameters
from fedtypes.core.language.opaque import jitted
from fedtypes.core.spans import definition_span
from fedtypes.core.tensor.primitives.effects import Opaque
from fedtypes.core.types import StructType
from fedtypes.core.types.leaves import count_leaves, tensor_types
from fedtypes.runtime.cpu.jit.marshalling import Mismatch, Source, free, is_fixed
from fedtypes.runtime.cpu.scalar.numba_support import SIGNATURE, Pointer

_HINT = "compile the functions that it calls with `numba.njit`, or make it an `ft.python_computation`"
_kernels: weakref.WeakKeyDictionary[Opaque, tuple[Any, str]] = weakref.WeakKeyDictionary()


@attrs.frozen
class Compiled:
    """`kernel` is Numba's C function, and `returns` the type that Numba finds for the result."""

    code: Opaque
    kernel: Any
    returns: str

    @property
    def is_fixed(self) -> list[bool]:
        """Whether each leaf of the result has a known size."""
        return list(map(is_fixed, tensor_types(self.code.result)))

    def raise_failure(self, leaves: Sequence[np.ndarray]) -> NoReturn:
        """Runs the function again in Python, where it fails with a traceback and a message."""
        code = self.code
        code.run(*leaves)
        raise FedtypesValueError(
            f"`{code.name}` fails when Numba compiles it, though not in Python",
            Code.VALUE,
            details=[f"for Numba it returns {self.returns}, and it declares {code.result}"],
        )


def compiled(code: Opaque) -> Compiled:
    if code not in _kernels:
        try:
            _kernels[code] = _compile(code)
        except Exception as error:  # Not all that Numba raises for code that it cannot take is its own.
            raise _cannot_compile(code, re.sub(r"\x1b\[\d*m", "", str(error)).strip()) from None
    return Compiled(code, *_kernels[code])


@functools.cache
def release_kernel() -> Any:
    """Frees the memory of a result whose size was unknown."""

    def release(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        free(r[o[0]])
        return 0

    return numba.cfunc(SIGNATURE)(release)


def _native(function: Callable[..., Any]) -> Any:
    """Compiled with its bounds checked, to be called from native code alone."""
    return numba.njit(function, boundscheck=True, error_model="numpy", no_cpython_wrapper=True)


def _cannot_compile(code: Opaque, reason: str) -> FedtypesTypeError:
    # What follows the first "During" retraces the way from the adapter to the fault.
    lines = reason.partition("During: ")[0].splitlines()
    return FedtypesTypeError(
        f"Numba cannot compile `{code.name}`",
        Code.UNTRACEABLE,
        details=[line for line in lines if line.strip() and not line.startswith("Failed in nopython")],
        hint=_HINT,
        span=definition_span(getattr(code.function, "py_func", code.function)),
    )


def _compile(code: Opaque) -> tuple[Any, str]:
    """The call is compiled first, since the way to store its result depends on that one's type."""
    call = _native(_call(code))
    call.compile(SIGNATURE.args[:2])
    found, source = call.nopython_signatures[0].return_type, Source(0, call=call)
    try:
        lines = ["result = call(r, o)", *source.store("result", found, code.result), "return 0"]
    except Mismatch:
        lines = ["return 1"]
    work = _native(source.function(lines))

    def kernel(r: Pointer, o: Pointer, part: int, parts: int) -> int:
        try:
            return int(work(r, o))
        except Exception:
            return 1

    return numba.cfunc(SIGNATURE)(kernel), str(found)


def _call(code: Opaque) -> Any:
    function: Any = code.function
    if not jitted.is_function(function):
        raise TypeError(f"it is {describe(function)}, and no plain function")
    source = Source(count_leaves(code.result), function=jitted.rebuilt(function, _native))
    if code.unpack:
        assert isinstance(code.parameter, StructType)
        fields = Struct((name, source.argument(field)) for name, field in code.parameter.items())
        arguments = Parameters.of(function).spread(fields)
    else:
        arguments = [] if code.parameter is None else [source.argument(code.parameter)]
    return source.function([f"return function({', '.join(arguments)})"])
