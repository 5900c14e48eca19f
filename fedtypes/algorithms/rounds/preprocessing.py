"""A builder's `dataset_preprocess_comp`, with which each client makes its batches inside the round."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_instance
from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.language.values import from_vars, to_vars
from fedtypes.learning import Model

_KEY = ft.TensorType(np.uint64)
_OWN_KEY = 2**33  # Above what batches and passes fold into a client's key.


@attrs.frozen
class Preprocessing:
    """From what a cohort holds for a client, of type `data_type`, to the model's batches."""

    data_type: ft.Type
    computation: ft.Computation | None = None
    takes_key: bool = False

    @staticmethod
    def of(computation: ft.Computation | None, model: Model) -> "Preprocessing":
        batches = ft.SequenceType(model.input_type)
        if computation is None:
            return Preprocessing(batches)
        hint = "decorate it with `ft.numpy_computation(type)`, for the type of a client's data"
        check_instance("dataset_preprocess_comp", computation, ft.Computation, hint)
        parameter, result = computation.type_signature.parameter, computation.type_signature.result
        if parameter is None or not isinstance(result, ft.SequenceType):
            found = computation.type_signature
            raise FedtypesTypeError(
                f"`dataset_preprocess_comp` must turn a value into a sequence, found {found}"
            )
        message = "`dataset_preprocess_comp` does not give the model's batches"

        def preprocess(argument: Any) -> Any:
            return from_vars(batches, to_vars(computation(argument), batches, message))

        typed = ft.numpy_computation(preprocess, parameter)  # Its dicts are in the model's order.
        if isinstance(parameter, ft.StructType) and len(parameter) == 2 and parameter[1] == _KEY:
            return Preprocessing(parameter[0], typed, takes_key=True)
        return Preprocessing(parameter, typed)

    def batches(self, data: Any, key: Any) -> Any:
        """`key` is that of the client and the round."""
        if self.computation is None:
            return data
        return self.computation((data, ft.ops.random.fold_in(key, _OWN_KEY)) if self.takes_key else data)
