"""A model's weights as a file that other tools read."""

from os import PathLike
from typing import Any

from fedtypes.core.checks import check_path
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.learning import Model, ModelWeights
from fedtypes.program.state.tensor_files import read_tensors, write_tensors


def save_weights(path: str | PathLike[str], model: Model, weights: ModelWeights) -> None:
    """Writes a safetensors file, atomically, with each weight under its name."""
    write_tensors(check_path("path", path), model.weights_by_name(weights))


def load_weights(path: str | PathLike[str], model: Model) -> Any:
    """The `ModelWeights` in a file that `save_weights` or `fedtypes run` wrote."""
    file = check_path("path", path)
    if not file.is_file():
        raise FedtypesValueError(f"there is no file {file}", Code.STORAGE)
    return model.weights_from_names(read_tensors(file)[0])
