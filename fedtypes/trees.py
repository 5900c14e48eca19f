"""Arithmetic on whole structs of tensors, such as a model's weights. They may be traced or ordinary."""

from fedtypes.core.language.trees import (
    add,
    add_scaled,
    all_finite,
    divide_no_nan,
    dot,
    from_vector,
    norm,
    scale,
    split_key,
    subtract,
    to_vector,
    where,
    zero_unless,
    zeros_like,
)

__all__ = [
    "add",
    "add_scaled",
    "all_finite",
    "divide_no_nan",
    "dot",
    "from_vector",
    "norm",
    "scale",
    "split_key",
    "subtract",
    "to_vector",
    "where",
    "zero_unless",
    "zeros_like",
]
