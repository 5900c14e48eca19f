"""A model's weights as a file that other tools read."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.algorithms.rounds.local_weights import PersonalWeights
from fedtypes.algorithms.rounds.process import field_names
from fedtypes.core.checks import check_instance, check_path
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.shared import same_bits
from fedtypes.learning import Model, ModelWeights
from fedtypes.program.state.tensor_files import read_tensors, write_tensors
from fedtypes.simulation.client_states import ClientStateStore


def save_weights(
    path: str | PathLike[str],
    model: Model,
    weights: ModelWeights,
    *,
    client_states: ClientStateStore | None = None,
) -> None:
    """Writes a safetensors file, atomically, with each weight under its name.

    The local weights in `client_states` go beside `NAME.safetensors` into `NAME.personal.safetensors`, each
    under the name `CLIENT/WEIGHT`. `PersonalModels.save` does so for any kind of personal model.
    """
    file = check_path("path", path)
    if client_states is not None:
        write_tensors(personal_path(file), _personal_weights(client_states))
    write_tensors(file, model.weights_by_name(weights))


def save_personal_weights(
    file: Path, model: Model, shared: ModelWeights, personal: Iterable[tuple[str, ModelWeights]]
) -> None:
    """Writes the shared weights, and beside them each client's weights that differ from those."""
    named, own, ids = model.weights_by_name(shared), {}, []
    for client_id, weights in personal:
        ids.append(client_id)
        for name, weight in model.weights_by_name(weights).items():
            if not same_bits(np.asarray(weight), np.asarray(named[name])):
                own[f"{client_id}/{name}"] = weight
    write_tensors(personal_path(file), own, clients=ids)
    write_tensors(file, named)


def load_weights(
    path: str | PathLike[str], model: Model, *, client_id: str | int | None = None
) -> ModelWeights:
    """The `ModelWeights` in a safetensors file that has them by name, with a client's own if one is named."""
    file = check_path("path", path)
    named, _ = _read(file)
    if client_id is not None:
        personal, header = _read(personal_path(file))
        own = {name: personal[key] for name in named if (key := f"{client_id}/{name}") in personal}
        if not own and str(client_id) not in header.get("clients", ()):
            hint = "a client that has never trained uses the shared weights: leave `client_id` out"
            raise FedtypesValueError(f"{personal_path(file)} has no client {client_id!r}", hint=hint)
        named |= own
    return model.weights_from_names(named)


def personal_path(path: Path) -> Path:
    """Where the clients' own weights lie beside the shared ones."""
    return path.with_suffix(f".personal{path.suffix}")


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not file.is_file():
        raise FedtypesValueError(f"there is no file {file}", Code.STORAGE)
    return read_tensors(file)


def _personal_weights(store: ClientStateStore) -> dict[str, Any]:
    check_instance("client_states", store, ClientStateStore)
    if field_names(store.state_type) != list(PersonalWeights._fields):
        hint = "for the personal models of other algorithms, use `PersonalModels.save`"
        raise FedtypesTypeError(
            f"these client states hold no local weights, but {store.state_type}", hint=hint
        )
    return {
        f"{client_id}/{name}": weight
        for client_id, state in store.items()
        if state.has_trained
        for name, weight in state.local_weights.items()
    }
