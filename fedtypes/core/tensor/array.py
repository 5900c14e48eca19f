"""The array that a traced function sees. NumPy hands its own functions over to it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.builder import check_visible, emit
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Op, Shaped, Var, public_type
from fedtypes.core.types import TensorType

Array = Any  # A traced array, an ordinary one, or a Python number.
F = TypeVar("F", bound=Callable[..., Any])

_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Makes the decorated function what these NumPy functions do on traced arrays."""

    def register(implementation: F) -> F:
        _IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def untraceable(message: str, hint: str) -> FedtypesTypeError:
    return FedtypesTypeError(message, Code.UNTRACEABLE, hint=hint)


def _dispatch(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    implementation = _IMPLEMENTATIONS.get(function)
    if implementation is None:
        raise untraceable(
            f"{name} is not supported on traced arrays",
            "compose it from the supported functions and `ft.ops`, or run it in an `ft.python_computation`",
        )
    if kwargs.get("out") is not None:
        raise untraceable(
            f"{name} cannot write a traced value into an array", "write `x = x + y` for `x += y`"
        )
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as error:
            hint = f"on traced arrays it takes {', '.join(inspect.signature(implementation).parameters)}"
            raise untraceable(f"{name}: {error}", hint) from None
        raise


def _forward(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _dispatch(function, function.__name__, (self, *args), kwargs)


def _operators(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(function), lambda self, other: _dispatch(function, function.__name__, (other, self), {})


def _refuse(message: str, hint: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise untraceable(message, hint)

    return refuse


class TracedArray:
    """Stands for an array whose dtype and shape are known, and whose values are not."""

    __slots__ = ("_var", "weak")

    def __init__(self, var: Var, weak: bool = False) -> None:
        self._var = var
        self.weak = weak  # Like a Python number, it takes the dtype of the arrays that it meets.

    @property
    def variable(self) -> Var:
        return self._var

    @property
    def spec(self) -> Shaped:
        spec: Shaped = self._var.type
        return spec

    @property
    def type_signature(self) -> TensorType:
        signature: TensorType = public_type(self.spec)
        return signature

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def dims(self) -> Shape:
        if not self.spec.ranked:
            raise FedtypesTypeError(
                f"this needs the rank of a {self.spec}, which is unknown",
                Code.SHAPE,
                hint="declare a shape such as [None, None], or flatten it with `np.ravel`",
            )
        return self.spec.shape

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(as_size(dim, self._var) for dim in self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def __len__(self) -> int:
        if not self.dims:
            raise FedtypesTypeError("a scalar has no length", Code.SHAPE)
        if not isinstance(self.dims[0], int):
            raise untraceable(
                "the length of this array is unknown while tracing",
                "write `x.shape[0]` for `len(x)`, and loop over rows with `ft.ops.scan`",
            )
        return self.dims[0]

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))])

    def __repr__(self) -> str:
        return f"Traced({self.spec})"

    def __format__(self, spec: str) -> str:
        if spec:
            raise untraceable("a traced value cannot be formatted", "show it with `ft.ops.debug_print`")
        return repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return _dispatch((ufunc, method), f"np.{ufunc.__name__}.{method}", args, kwargs)
        return _dispatch(ufunc, f"np.{ufunc.__name__}", args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch(
            function, f"{function.__module__.replace('numpy', 'np')}.{function.__name__}", args, kwargs
        )

    def reshape(self, *shape: Any) -> Any:
        return _dispatch(np.reshape, "reshape", (self, shape[0] if len(shape) == 1 else shape), {})

    def transpose(self, *axes: Any) -> Any:
        is_packed = len(axes) == 1 and not isinstance(axes[0], int)
        return _dispatch(np.transpose, "transpose", (self, axes[0] if is_packed else axes or None), {})

    def __divmod__(self, other: Array) -> tuple[Any, Any]:
        return self // other, self % other

    __getitem__ = _forward(operator.getitem)
    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __lt__, __gt__ = _forward(np.less), _forward(np.greater)
    __le__, __ge__ = _forward(np.less_equal), _forward(np.greater_equal)
    __eq__, __ne__ = _forward(np.equal), _forward(np.not_equal)
    __neg__, __pos__ = _forward(np.negative), _forward(np.positive)
    __abs__, __invert__ = _forward(np.absolute), _forward(np.invert)

    T, mT = property(_forward(np.transpose)), property(_forward(np.matrix_transpose))
    size = property(_forward(np.size))
    all, any, sum, prod = map(_forward, (np.all, np.any, np.sum, np.prod))
    min, max, argmin, argmax = map(_forward, (np.min, np.max, np.argmin, np.argmax))
    mean, var, std, cumsum = map(_forward, (np.mean, np.var, np.std, np.cumsum))
    astype, clip, round, copy = map(_forward, (np.astype, np.clip, np.round, np.copy))
    ravel, flatten, squeeze, swapaxes = map(_forward, (np.ravel, np.ravel, np.squeeze, np.swapaxes))
    dot, take, repeat, argsort = map(_forward, (np.dot, np.take, np.repeat, np.argsort))

    __bool__ = _refuse(
        "`if`, `while`, `and`, `or` and `not` need a value, and this one is unknown while tracing",
        "choose with `np.where(condition, a, b)` or `ft.ops.cond`, and combine conditions with `&`, `|` and `~`",
    )
    __float__ = __int__ = __complex__ = item = tolist = _refuse(
        "a traced array cannot become a Python or NumPy number",
        "keep it as an array: `x.astype(np.float32)` changes its dtype",
    )
    __index__ = _refuse(
        "a traced value cannot be a Python int: an index into a list or an ordinary array, a size or a count",
        "write `ft.ops.asarray(table)[x]` for `table[x]`; `ft.ops` has `zeros`, `ones`, `full` and `arange`",
    )
    __array__ = _refuse(
        "a traced array cannot become an ordinary one",
        "write `x.astype(np.float32)` for `np.float32(x)`, `ft.ops.asarray([x])` for `np.array([x])`, "
        "and `ft.ops.asarray(table)[x]` for `table[x]`",
    )
    __setitem__ = _refuse("traced arrays are immutable", "write `x = ft.ops.index_update(x, index, value)`")


def _size_op_type(*, size: Dim) -> Shaped:
    return Shaped(np.dtype(np.int64), ())


SIZE = Op("size", _size_op_type, lambda *, size: np.int64(size))


def _size_operators(function: Callable[[Any, Any], Any], name: str) -> tuple[Any, Any]:
    def method(reflected: bool) -> Callable[[Size, Any], Any]:
        def apply(self: Size, other: Any) -> Any:
            if not isinstance(other, Size | int):
                return getattr(TracedArray, f"__r{name}__" if reflected else f"__{name}__")(self, other)
            pair = (self.dim, other.dim if isinstance(other, Size) else other)
            return as_size(function(*(pair[::-1] if reflected else pair)), self._var)

        return apply

    return method(False), method(True)


class Size(TracedArray):
    """An unknown size, as in `x.shape[0]`. It serves in shapes, and as a weakly typed integer."""

    __slots__ = ("dim",)

    def __init__(self, dim: Dim, origin: Var) -> None:
        super().__init__(origin, weak=True)
        self.dim = dim

    @property
    def variable(self) -> Var:
        check_visible([self._var])
        return emit(SIZE, [], size=self.dim)[0]

    @property
    def spec(self) -> Shaped:
        return _size_op_type(size=self.dim)

    def __repr__(self) -> str:
        return "?"

    __add__, __radd__ = _size_operators(operator.add, "add")
    __sub__, __rsub__ = _size_operators(operator.sub, "sub")
    __mul__, __rmul__ = _size_operators(operator.mul, "mul")
    __floordiv__, __rfloordiv__ = _size_operators(operator.floordiv, "floordiv")
    __mod__, __rmod__ = _size_operators(lambda a, b: a - a // b * b, "mod")

    def __neg__(self) -> Any:
        return self * -1


def as_size(dim: Dim, origin: Var) -> Any:
    """A size as users see it. `origin` is an array that has it."""
    return dim if isinstance(dim, int) else Size(dim, origin)


def as_dim(size: Any) -> Dim:
    """The inverse of `as_size`."""
    if isinstance(size, Size):
        check_visible([size._var])
        return size.dim
    if isinstance(size, TracedArray):
        raise untraceable("a shape cannot depend on the values in an array", "use an int, or `x.shape[i]`")
    try:
        return operator.index(size)
    except TypeError:
        raise FedtypesTypeError(f"a size must be an integer, found {size!r}", Code.SHAPE) from None


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_dim, shape)) if isinstance(shape, tuple | list | np.ndarray) else (as_dim(shape),)
