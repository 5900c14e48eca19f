"""Samplers choose each round's cohort.

A cohort is a pure function of the seed and the round's number, so a resumed run draws the same ones.
"""

from typing import Any, ClassVar

import attrs
import numpy as np

from fedtypes.core.checks import check_integer, integer_in, number_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import generator


def _within_population(sampler: Any, _: object, size: int) -> None:
    if size > sampler.population:
        raise FedtypesValueError(f"cannot sample {size} different clients from {sampler.population}")


def _draw(random: np.random.Generator, population: int, size: int) -> np.ndarray:
    return np.sort(random.choice(population, size, replace=False))


@attrs.frozen
class UniformSampler:
    """Draws `size` different clients out of `population`, afresh in each round."""

    kind: ClassVar[str] = "uniform"
    population: int = attrs.field(validator=integer_in(1))
    size: int = attrs.field(validator=[integer_in(1), _within_population])
    seed: int = attrs.field(default=0, kw_only=True, validator=integer_in(0))

    def sample(self, round_num: int) -> np.ndarray:
        """The positions of the round's clients, in rising order."""
        random = generator(self.seed, self.kind, check_integer("round_num", round_num, 0))
        return _draw(random, self.population, self.size)


@attrs.frozen
class PoissonSampler:
    """Takes each of `population` clients with probability `rate`, so a cohort may be empty."""

    kind: ClassVar[str] = "poisson"
    population: int = attrs.field(validator=integer_in(1))
    rate: float = attrs.field(validator=number_in("(0, 1]"))
    seed: int = attrs.field(default=0, kw_only=True, validator=integer_in(0))

    def sample(self, round_num: int) -> np.ndarray:
        """The positions of the round's clients, in rising order."""
        random = generator(self.seed, self.kind, check_integer("round_num", round_num, 0))
        # The same distribution as a coin for each client, at a cost that follows the cohort.
        return _draw(random, self.population, int(random.binomial(self.population, self.rate)))


@attrs.frozen
class EpochSampler:
    """Takes `size` clients a round, and none twice in an epoch, as private tree aggregation requires.

    An epoch is `population // size` rounds, and the first starts with round 1. Each has a new order.
    """

    kind: ClassVar[str] = "epoch"
    population: int = attrs.field(validator=integer_in(1))
    size: int = attrs.field(validator=[integer_in(1), _within_population])
    seed: int = attrs.field(default=0, kw_only=True, validator=integer_in(0))

    def sample(self, round_num: int) -> np.ndarray:
        """The positions of the round's clients, in rising order."""
        epoch, turn = divmod(check_integer("round_num", round_num, 1) - 1, self.population // self.size)
        order = generator(self.seed, self.kind, epoch).permutation(self.population)
        return np.sort(order[turn * self.size : (turn + 1) * self.size])
