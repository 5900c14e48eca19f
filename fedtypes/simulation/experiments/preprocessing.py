"""The layers that a config puts between its data and its model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedtypes.learning import Model, layers, with_preprocessing
from fedtypes.simulation.experiments.config.catalogue import DATA_OF_BYTES
from fedtypes.simulation.experiments.config.parts import build
from fedtypes.simulation.experiments.config.sections import Config

_LARGEST_SCALE_OF_BYTES = 0.01  # Above 1/255 and 1/127.5, and far below any that suits pixels from 0 to 1.


def preprocessed_model(
    config: Config, supplied: Mapping[str, Any], make_model: Callable[[Any], Model]
) -> Model:
    """The model that `make_model` makes from a batch's type, after the layers of [preprocessing].

    Images that are held as bytes reach those as floats from 0 to 1, as MNIST's do, so that one config serves
    for both. A config that scales the bytes itself gets them as they are.
    """
    given = (config.preprocessing or {}).get("layers", [])
    stack = build(given, "preprocessing.layers", supplied)
    scales = _scales_in([given, config.model])
    if config.data["kind"] in DATA_OF_BYTES and not any(abs(x) <= _LARGEST_SCALE_OF_BYTES for x in scales):
        stack = [layers.Rescaling(1 / 255, name="bytes_to_floats"), *stack]
    if not stack:
        return make_model(supplied["input_type"])
    return with_preprocessing(stack, supplied["input_type"], make_model)


def _scales_in(value: Any) -> Iterator[float]:
    """Those of all `Rescaling` layers in a part of a config."""
    if isinstance(value, dict) and value.get("kind") == "Rescaling":
        scale = value.get("scale")
        yield from (x for x in (scale if isinstance(scale, list) else [scale]) if isinstance(x, int | float))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scales_in(item)
