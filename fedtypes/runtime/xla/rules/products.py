"""Ops that combine the elements along axes: reductions, products, convolutions and pools."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph.dims import Poly, Shape
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.tensor.primitives.reductions import identity_of
from fedtypes.runtime.xla.frame import Frame, Rule
from fedtypes.runtime.xla.sizes import bounds_of, fit, masked

Ints = tuple[int, ...]
# Without these, recent GPUs would round the factors of every float32 product to TF32.
_PRECISIONS = {"highest": lax.Precision.HIGHEST, "tf32": lax.Precision.HIGH, "bfloat16": None}
_COMBINE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
_COMBINE_BOOLEANS = {"max": lax.bitwise_or, "min": lax.bitwise_and}


def _reduce(frame: Frame, node: Node, x: Any, *, kind: str, axes: Ints) -> Any:
    if x.dtype.kind == "f" and (pooled := _pooled(frame, node.inputs[0], kind, axes)) is not None:
        return lax.expand_dims(pooled, axes)
    dtype, combine = x.dtype, (_COMBINE_BOOLEANS if x.dtype == bool else _COMBINE)[kind]
    x = x.astype(np.float32) if dtype == np.float16 else x
    neutral = identity_of(kind, x.dtype)
    reduced = lax.reduce(masked(x, frame.extent(node.inputs[0]), axes, neutral), neutral, combine, axes)
    return lax.expand_dims(reduced, axes).astype(dtype)


def _cumsum(frame: Frame, node: Node, x: Any) -> Any:
    """Padding comes last, so no true element's sum has any."""
    return lax.cumsum(x, x.ndim - 1)


def _factors(frame: Frame, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """The factors of a product in the dtype that it reads, and its precision."""
    if a.dtype != np.float32:
        return a, b, lax.Precision.HIGHEST
    if frame.translation.precision == "bfloat16":
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return a, b, _PRECISIONS[frame.translation.precision]


def _contract(frame: Frame, node: Node, a: Any, b: Any, *, batch: int, summed: int) -> Any:
    shared, inner = range(batch), (range(a.ndim - summed, a.ndim), range(batch, batch + summed))
    a, b = (masked(x, frame.extent(var), axes, 0) for x, var, axes in zip((a, b), node.inputs, inner))
    a, b, precision = _factors(frame, a, b)
    return lax.dot_general(a, b, (inner, (shared, shared)), precision, node.outputs[0].type.dtype)


# Convolutions


def is_native_convolution(node: Node) -> bool:
    """Whether XLA's own op takes it: it has floats, no empty array, and no unknown size but the batch's."""
    shapes = [var.type.shape for var in (*node.inputs, *node.outputs)]
    sizes = [*node.params["before"], *node.params["after"], *(size for x in shapes for size in x[1:])]
    is_known = not any(isinstance(size, Poly) for size in sizes)
    return is_known and node.outputs[0].type.dtype.kind == "f" and not any(0 in shape for shape in shapes)


def _convolve(
    x: Any,
    kernel: Any,
    precision: Any,
    *,
    steps: Ints,
    dilation: Ints,
    before: Ints,
    after: Ints,
    groups: int,
) -> Any:
    rank = len(steps)
    images = (0, rank + 1, *range(1, rank + 1))
    layouts = lax.ConvDimensionNumbers(images, (rank + 1, rank, *range(rank)), images)
    return lax.conv_general_dilated(
        x, kernel, steps, [*zip(before, after)], None, dilation, layouts, groups, precision=precision
    )


def _transposed(linear: Callable[[Any], Any], shape: Ints, cotangent: Any) -> Any:
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, cotangent.dtype))(cotangent)[0]


def _conv(frame: Frame, node: Node, x: Any, kernel: Any, **params: Any) -> Any:
    return _convolve(*_factors(frame, x, kernel), **params).astype(x.dtype)


def _input_gradient(frame: Frame, node: Node, g: Any, kernel: Any, *, shape: Shape, **params: Any) -> Any:
    cotangent, kernel, precision = _factors(frame, g, kernel)
    bounds = bounds_of(frame.extent(node.outputs[0]))
    return _transposed(lambda x: _convolve(x, kernel, precision, **params), bounds, cotangent).astype(g.dtype)


def _kernel_gradient(frame: Frame, node: Node, x: Any, g: Any, *, shape: Ints, **params: Any) -> Any:
    x, g = (masked(factor, frame.extent(var), [0], 0) for factor, var in zip((x, g), node.inputs))
    x, cotangent, precision = _factors(frame, x, g)
    return _transposed(lambda k: _convolve(x, k, precision, **params), shape, cotangent).astype(g.dtype)


# Windows. A pool reads the array that they were taken from, and XLA then drops them.


def _slide(x: Any, sizes: Ints, steps: Ints) -> Any:
    """Splits one spatial axis after the other into windows and their cells."""
    rank = len(sizes)
    counts = [max(0, (n - size) // step + 1) for n, size, step in zip(x.shape[1:], sizes, steps)]
    if 0 in (*counts, *x.shape):
        return jnp.zeros((len(x), *counts, *sizes, x.shape[-1]), x.dtype)
    for axis, count, size, step in reversed([*zip(range(1, rank + 1), counts, sizes, steps)]):
        if size == step:
            x = lax.slice_in_dim(x, 0, count * size, 1, axis)
            x = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        else:
            cells = [lax.slice_in_dim(x, i, i + (count - 1) * step + 1, step, axis) for i in range(size)]
            x = jnp.stack(cells, axis + 1)
    return x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)


def _overlap_add(frame: Frame, node: Node, x: Any, *, shape: Shape, sizes: Ints, steps: Ints) -> Any:
    slide, bounds = (
        functools.partial(_slide, sizes=sizes, steps=steps),
        bounds_of(frame.extent(node.outputs[0])),
    )
    if 0 in x.shape:
        return jnp.zeros(bounds, x.dtype)
    x = masked(x, frame.extent(node.inputs[0]), range(1, len(sizes) + 1), 0)
    return _transposed(
        slide, bounds, fit(x, jax.eval_shape(slide, jax.ShapeDtypeStruct(bounds, x.dtype)).shape)
    )


def _pooled(frame: Frame, var: Var, kind: str, axes: Ints) -> Any:
    """XLA's own pool, if `var` is windows and `axes` are those of their cells."""
    windows = frame.maker(var, "windows")
    if windows is None or kind == "prod" or 0 in frame.value(var).shape:
        return None
    x, sizes, steps = frame.value(windows.inputs[0]), windows.params["sizes"], windows.params["steps"]
    if tuple(axes) != tuple(range(len(sizes) + 1, 2 * len(sizes) + 1)):
        return None
    neutral = identity_of(kind, x.dtype)
    return lax.reduce_window(x, neutral, _COMBINE[kind], (1, *sizes, 1), (1, *steps, 1), "VALID")


def _max_window(frame: Frame, node: Node, x: Any) -> Any:
    pooled = _pooled(frame, node.inputs[0], "max", (3, 4))
    return x.max((3, 4)) if pooled is None else pooled


CONVOLUTIONS: dict[str, Rule] = {
    "conv": _conv,
    "conv_input_gradient": _input_gradient,
    "conv_kernel_gradient": _kernel_gradient,
}
RULES: dict[str, Rule] = CONVOLUTIONS | {
    "contract": _contract,
    "cumsum": _cumsum,
    "max_window": _max_window,
    "overlap_add": _overlap_add,
    "reduce": _reduce,
    "windows": lambda frame, node, x, *, sizes, steps: _slide(x, sizes, steps),
}
