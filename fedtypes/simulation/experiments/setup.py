"""What a run is made of, apart from its algorithm."""

from typing import Any

import attrs

from fedtypes.learning import Model
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.experiments.config.sections import Config
from fedtypes.simulation.experiments.population import Population


@attrs.frozen
class Setup:
    """What every kind of run has before its algorithm is built."""

    config: Config
    population: Population
    selection: ClientSelection
    model: Model
    clock: VirtualClock | None
    attack: Any
