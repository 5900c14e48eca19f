"""Chooses the algorithm for each convolution. The shapes alone decide, so that all machines round alike."""

from collections.abc import Callable
from typing import Any

from fedtypes.core.graph.nodes import Op
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.primitives.convolution import (
    CONV,
    CONV_INPUT_GRADIENT,
    CONV_KERNEL_GRADIENT,
    Geometry,
)
from fedtypes.runtime.cpu.lowering import unpadded, winograd

_Algorithm = Callable[[Array, Array, Geometry], Array]


def _choice(op: Op, by_winograd: _Algorithm, by_boxes: _Algorithm) -> Callable[..., Array]:
    def expand(a: Array, b: Array, **params: Any) -> Array:
        settings = {name: value for name, value in params.items() if name != "shape"}
        image = params["shape"] if op is CONV_INPUT_GRADIENT else a.dims
        kernel = params["shape"] if op is CONV_KERNEL_GRADIENT else b.dims
        geometry = Geometry(image, kernel, **settings)
        if winograd.is_worth_it(geometry, a.dtype):
            return by_winograd(a, b, geometry)
        if unpadded.is_worth_it(geometry):
            return by_boxes(a, b, geometry)
        assert op.expand is not None
        return op.expand(a, b, **params)

    return expand


EXPANSIONS = {
    CONV: _choice(CONV, winograd.conv, unpadded.conv),
    CONV_INPUT_GRADIENT: _choice(CONV_INPUT_GRADIENT, winograd.input_gradient, unpadded.input_gradient),
    CONV_KERNEL_GRADIENT: _choice(CONV_KERNEL_GRADIENT, winograd.kernel_gradient, unpadded.kernel_gradient),
}
