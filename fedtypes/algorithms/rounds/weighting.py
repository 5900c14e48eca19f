"""How much each client counts in the mean."""

import enum
from collections.abc import Callable
from typing import Any

from fedtypes.core.errors import FedtypesValueError


class ClientWeighting(enum.StrEnum):
    """How much a client counts. One without examples never does."""

    NUM_EXAMPLES = "num_examples"
    UNIFORM = "uniform"

    @classmethod
    def _missing_(cls, value: object) -> Any:
        raise FedtypesValueError(f'`client_weighting` must be "num_examples" or "uniform", found {value!r}')


Weighting = ClientWeighting | str | Callable[[dict[str, Any]], Any]
