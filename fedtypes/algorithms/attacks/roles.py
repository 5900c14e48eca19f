"""How an attack reaches the clients whose setting `hostile` is true, and leaves the others alone."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.attacks.attack import Attack, CohortAttack
from fedtypes.core.checks import check_instance
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.learning import Model
from fedtypes.learning.batches import as_type

HOSTILE = "hostile"


def with_role(settings: dict[str, ft.Type], attack: Attack | None) -> dict[str, ft.Type]:
    """The types of the clients' settings under `attack`. Neither it nor `hostile` may come alone."""
    if attack is None:
        if HOSTILE in settings:
            hint = "give the builder an `attack`; `attacks.Attack()` itself does nothing, for a control"
            raise FedtypesValueError(
                f"clients have the setting {HOSTILE!r}, and there is no attack", hint=hint
            )
        return settings
    check_instance("attack", attack, Attack, "write `attacks.SignFlip()` or the like")
    does_something = (
        isinstance(attack, CohortAttack) or _defines(attack, "poison") or _defines(attack, "forge")
    )
    if not does_something and type(attack) is not Attack:
        raise FedtypesTypeError(f"{type(attack).__name__} defines neither `poison` nor `forge`")
    role = ft.TensorType(np.bool_)
    if settings.get(HOSTILE, role) != role:
        raise FedtypesTypeError(f"the setting {HOSTILE!r} must be true or false, found {settings[HOSTILE]}")
    return {**settings, HOSTILE: role}


def poisoned(attack: Attack, is_hostile: Any, model: Model, dataset: ft.Dataset) -> ft.Dataset:
    """The data that a client trains on."""

    def poison(batch: Any) -> Any:
        changed = as_type(
            attack.poison(model, batch), model.input_type, "`poison` must keep the batch's type"
        )
        return trees.where(is_hostile, changed, batch)

    return dataset.map(poison) if _defines(attack, "poison") else dataset


def forged(attack: Attack, is_hostile: Any, update: Any, client_key: Any) -> Any:
    """The update that a client sends, unless the attack goes on to look at the cohort."""

    def forge() -> Any:
        key = ft.ops.random.fold_in(client_key, int.from_bytes(b"attack"))
        type_ = ft.type_from_tensors(update)
        return as_type(attack.forge(update, key), type_, "`forge` must keep the update's type")

    return ft.ops.cond(is_hostile, forge, lambda: update) if _defines(attack, "forge") else update


def check_reach(attack: Attack, upload: Any) -> None:
    """Raises if the attack changes only the update, of which clients upload nothing."""
    if not (ft.tree_leaves(upload) or _defines(attack, "poison") or type(attack) is Attack):
        message = f"{type(attack).__name__} forges updates, and under this algorithm clients send none"
        raise FedtypesValueError(message)


def _defines(attack: Attack, method: str) -> bool:
    return getattr(type(attack), method) is not getattr(Attack, method)
