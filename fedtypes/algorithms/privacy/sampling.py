"""What the accountant may assume of how cohorts are drawn."""

from typing import Any

import attrs

from fedtypes.core.checks import check_integer, integer_in, number_in


@attrs.frozen
class PoissonSampling:
    """Each client joins each round by itself, with `probability`. Neighbours add or remove one client."""

    probability: float = attrs.field(validator=number_in("[0, 1]"))


@attrs.frozen
class FixedSizeSampling:
    """Each round draws a fresh cohort uniformly, without replacement. Neighbours replace one client."""

    population: int = attrs.field(validator=integer_in(1))
    clients_per_round: int = attrs.field()

    @clients_per_round.validator
    def _check_size(self, field: Any, size: int) -> None:
        check_integer(field.name, size, 1, self.population)


@attrs.frozen
class DisjointSampling:
    """No client takes part twice in one tree. Neighbours replace one client's value by zeros.

    With `rounds_per_epoch`, none takes part twice in an epoch either, so all its trees cost as much as one.
    """

    rounds_per_epoch: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(integer_in(1))
    )


Sampling = PoissonSampling | FixedSizeSampling | DisjointSampling
