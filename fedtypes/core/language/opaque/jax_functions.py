"""Local computations written in JAX."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_leaves, tree_like, tree_map
from fedtypes.core.errors import user_frames
from fedtypes.core.extras import require
from fedtypes.core.language.binding import Parameters, name_of
from fedtypes.core.language.computation import Computation, define
from fedtypes.core.language.opaque.computations import opaque_computation
from fedtypes.core.language.opaque.probing import probe_result
from fedtypes.core.language.static import defines_local
from fedtypes.core.language.values import check_returned
from fedtypes.core.types import StructType, TensorType, Type, to_type
from fedtypes.core.types.leaves import tensor_types, unflatten
from fedtypes.core.types.relations import check_assignable

# Only shapes are computed, so size costs nothing. The large ones have many divisors, for reshapes.
_PROBE_SIZES = (2, 840, 5040)


@defines_local
def jax_computation(*args: Any, returns: Any = None) -> Any:
    """Runs a JAX function under `jax.jit`. It is called as `numpy_computation` is.

    The result's type is inferred without running the function. JAX's 64-bit mode is on for a function
    whose declared types have 64 bits, so that nothing is narrowed in silence.
    """
    with user_frames:
        return define(_define, args, returns)


def _define(
    function: Callable[..., Any], parameter: Type | None, unpack: bool, returns: Type | None
) -> Computation:
    jax, name = require("jax", "jax"), name_of(function)
    argument_type = StructType([]) if parameter is None else parameter
    declared = [leaf for type_ in (parameter, returns) if type_ is not None for leaf in tensor_types(type_)]
    is_wide = any(leaf.dtype.itemsize == 8 for leaf in declared)

    def arguments(leaves: Any) -> list[Any]:
        value = unflatten(argument_type, leaves)
        return [] if parameter is None else Parameters.of(function).spread(value) if unpack else [value]

    def result_for(concrete: Type) -> Type:
        traced = []

        def flat(*leaves: Any) -> list[Any]:
            traced.append(function(*arguments(leaves)))
            check_returned(traced[0], function)
            return tree_leaves(traced[0])

        with _precision(is_wide):
            shapes = jax.eval_shape(
                flat, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in tensor_types(concrete))
            )
        return to_type(tree_like(traced[0], [TensorType(s.dtype, s.shape) for s in shapes]))

    inferred = probe_result(name, result_for, argument_type, _PROBE_SIZES)
    if returns is not None:
        check_assignable(returns, inferred, f"`{name}` does not return the declared type")

    # JAX sees flat lists, since it would sort the keys of a dict, and knows neither attrs nor dataclasses.
    positions = arguments(range(len(tensor_types(argument_type))))
    compiled = jax.jit(lambda leaves: tree_leaves(function(*tree_like(positions, leaves))))

    @functools.wraps(function)
    def run(*values: Any) -> Any:
        with _precision(is_wide):
            return tree_map(np.asarray, unflatten(inferred, compiled(tree_leaves(values))))

    result = inferred if returns is None else returns
    return opaque_computation(run, parameter, unpack, result, kind="jax", reason="it is written in JAX")


def _precision(is_wide: bool) -> Any:
    if not is_wide:
        return contextlib.nullcontext()
    jax = require("jax", "jax")
    home = jax if hasattr(jax, "enable_x64") else require("jax.experimental", "jax")  # As in older versions.
    return home.enable_x64(True)
