"""The settings that layers over images and sequences share."""

from typing import Any

import numpy as np

from fedtypes.core.checks import check_choice
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.convolution import per_axis


def to_single(value: Any) -> tuple[int, ...]:
    return per_axis(value, 1, "a size or stride")


def to_pair(value: Any) -> tuple[int, ...]:
    return per_axis(value, 2, "a size or stride")


def _one_of(value: Any, what: str, *known: str) -> str:
    return check_choice(str(value).lower(), known, what)


def to_padding(padding: Any) -> str:
    return _one_of(padding, "padding", "valid", "same")


def to_sequence_padding(padding: Any) -> str:
    return _one_of(padding, "padding", "valid", "same", "causal")


def to_data_format(data_format: Any) -> str:
    return _one_of(data_format or "channels_last", "data_format", "channels_last", "channels_first")


def channel_axis(data_format: str) -> int:
    return 1 if data_format == "channels_first" else -1


def to_channels_last(x: Array, data_format: str) -> Array:
    """`x` as the ops take it."""
    return np.moveaxis(x, 1, -1) if data_format == "channels_first" and x.ndim > 2 else x


def from_channels_last(x: Array, data_format: str) -> Array:
    """The inverse of `to_channels_last`."""
    return np.moveaxis(x, -1, 1) if data_format == "channels_first" and x.ndim > 2 else x
