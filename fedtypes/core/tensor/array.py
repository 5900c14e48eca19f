"""The array that a traced function sees. NumPy hands its own functions over to it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, FieldError
from fedtypes.core.graph.builder import check_visible, emit, is_tracing
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Op, Shaped, Var, public_type
from fedtypes.core.tensor.refusals import format_traced, refusal, untraceable
from fedtypes.core.types import TensorType

Array = Any  # A traced array, an ordinary one, or a Python number.
F = TypeVar("F", bound=Callable[..., Any])

# The keys are functions, ufuncs, and pairs such as `(np.add, "reduce")`.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

# NumPy's options about memory, with the values that can be ignored, since a traced array has no memory.
_IGNORED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "order": (None, "C", "K", "A"),
    "copy": (None, True, False),
    "subok": (True, False),
    "overwrite_input": (True, False),
    "device": (None, "cpu"),
}
_COMPOSE_IT = "compose it from the supported functions and `ft.ops`, or run it in an `ft.python_computation`"


def implements(*functions: Any) -> Callable[[F], F]:
    """Makes the decorated function what these NumPy functions do on traced arrays."""

    def register(implementation: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@functools.cache
def _position_of_out(function: Any) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names.index("out") if "out" in names else None


def _without_memory_options(function: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments as implementations take them: NumPy's own, less `out` and the ignored options."""
    kwargs = {k: v for k, v in kwargs.items() if k not in _IGNORED_OPTIONS or v not in _IGNORED_OPTIONS[k]}
    out, at = kwargs.pop("out", None), _position_of_out(function)
    if at is not None and at < len(args):
        out, args = args[at], (*args[:at], *args[at + 1 :])
    if out is not None:
        raise untraceable(
            f"{name} cannot write a traced value into an array",
            "use its result: write `x = x + y` for `x += y`, and choose elements with `np.where`",
        )
    return args, kwargs


def _dispatch(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    implementation = IMPLEMENTATIONS.get(function)
    if implementation is None:
        raise untraceable(f"{name} is not supported on traced arrays", _COMPOSE_IT)
    if not is_tracing():
        check_visible(x._var for x in args if isinstance(x, TracedArray))
    args, kwargs = _without_memory_options(function, name, args, kwargs)
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        signature = inspect.signature(implementation)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = f"on traced arrays it takes {', '.join(signature.parameters)}"
            raise untraceable(f"{name}: {error}", hint) from None
        raise


def _forward(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _dispatch(function, function.__name__, (self, *args), kwargs)


def _operators(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(function), lambda self, other: _dispatch(function, function.__name__, (other, self), {})


class TracedArray:
    """Stands for an array whose dtype and shape are known, and whose values are not."""

    __slots__ = ("_var", "weak")

    def __init__(self, var: Var, weak: bool = False) -> None:
        self._var = var
        self.weak = weak  # Like a Python number, it takes the dtype of the arrays that it meets.

    @property
    def variable(self) -> Var:
        """What holds its value in the graph."""
        return self._var

    @property
    def spec(self) -> Shaped:
        """Its type in the graph, where unknown sizes have names."""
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
        """Its shape as the graph has it. Users see `shape`."""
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

    def __deepcopy__(self, memo: object) -> TracedArray:
        return self

    __format__ = format_traced

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return _dispatch((ufunc, method), f"np.{ufunc.__name__}.{method}", args, kwargs)
        return _dispatch(ufunc, f"np.{ufunc.__name__}", args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch(
            function, f"{function.__module__.replace('numpy', 'np')}.{function.__name__}", args, kwargs
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise FieldError(f"`.{name}` is not supported on traced arrays", Code.UNTRACEABLE, hint=_COMPOSE_IT)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return _dispatch(np.reshape, "reshape", (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return _dispatch(np.transpose, "transpose", (self, axes[0] if len(axes) == 1 else axes or None), {})

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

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
    __divmod__, __rdivmod__ = _operators(np.divmod)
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
    cumprod, diagonal, trace = map(_forward, (np.cumprod, np.diagonal, np.trace))
    argpartition, searchsorted, nonzero = map(_forward, (np.argpartition, np.searchsorted, np.nonzero))

    __bool__ = refusal(
        "`if`, `while`, `and`, `or` and `not` need a value, and this one is unknown while tracing",
        "choose with `np.where(condition, a, b)` or `ft.ops.cond`, loop with `ft.ops.while_loop`, "
        "and combine conditions with `&`, `|` and `~`",
    )
    __float__ = __int__ = __complex__ = __round__ = __trunc__ = item = tolist = refusal(
        "a traced array cannot become a Python or NumPy number",
        "keep it as an array: `x.astype(np.float32)` changes its dtype, and NumPy has what `math` has",
    )
    __index__ = refusal(
        "a traced value cannot be a Python int: an index into a list or an ordinary array, a size or a count",
        "write `ft.ops.asarray(table)[x]` for `table[x]`; `ft.ops` has `zeros`, `ones`, `full` and `arange`",
    )
    __array__ = refusal(
        "a traced array cannot become an ordinary one",
        "write `x.astype(np.float32)` for `np.float32(x)`, `ft.ops.asarray([x])` for `np.array([x])`, "
        "`ft.ops.asarray(table)[x]` for `table[x]`, and `table @ x` for `table.dot(x)`",
    )
    __setitem__ = fill = put = refusal(
        "traced arrays are immutable", "write `x = ft.ops.index_update(x, index, value)`"
    )
    sort = partition = refusal("traced arrays are immutable", "write `x = np.sort(x)`")


def _size_op_type(*, size: Dim) -> Shaped:
    return Shaped(np.dtype(np.int64), ())


SIZE = Op("size", _size_op_type, lambda *, size: np.int64(size))


class Size(TracedArray):
    """An unknown size, as in `x.shape[0]`. It serves in shapes, and as a weakly typed integer."""

    __slots__ = ("dim",)

    def __init__(self, dim: Dim, origin: Var) -> None:
        super().__init__(origin, weak=True)
        self.dim = dim

    @property
    def origin(self) -> Var:
        """An array that has this size."""
        return self._var

    @property
    def variable(self) -> Var:
        check_visible([self._var])
        return emit(SIZE, [], size=self.dim)[0]

    @property
    def spec(self) -> Shaped:
        return _size_op_type(size=self.dim)

    def __repr__(self) -> str:
        return "?"

    __index__ = __array__ = refusal(
        "this size is unknown while tracing, so it cannot be a Python int or part of an ordinary array",
        "`ft.ops` has `zeros`, `ones`, `full`, `arange`, `asarray` and `scan`, which take unknown sizes; "
        "`x.size` counts elements, and `ft.ops.asarray(n, np.float32)` is `np.float32(n)`",
    )


def as_size(dim: Dim, origin: Var) -> Any:
    """A size as users see it. `origin` is an array that has it."""
    return dim if isinstance(dim, int) else Size(dim, origin)


def as_dim(size: Any) -> Dim:
    """The inverse of `as_size`."""
    if isinstance(size, Size):
        check_visible([size.origin])
        return size.dim
    if isinstance(size, TracedArray):
        raise untraceable("a shape cannot depend on the values in an array", "use an int, or `x.shape[i]`")
    try:
        return operator.index(size)
    except TypeError:
        raise FedtypesTypeError(f"a size must be an integer, found {size!r}", Code.SHAPE) from None


def as_shape(shape: Any) -> Shape:
    """The sizes in a user's `shape`, which may also be one size alone."""
    is_sequence = isinstance(shape, tuple | list) or (isinstance(shape, np.ndarray) and shape.ndim > 0)
    return tuple(map(as_dim, shape)) if is_sequence else (as_dim(shape),)
