"""Weights that live on the clients and are never uploaded, as in FedPer and FedBN."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.learning import Model, ModelWeights


class PersonalWeights(NamedTuple):
    """A client's own weights by name. Until it `has_trained`, it uses the server's."""

    local_weights: dict[str, Any]
    has_trained: Any


@attrs.frozen
class LocalWeights:
    """The weights of a model that stay on the clients."""

    model: Model
    names: tuple[str, ...]

    @staticmethod
    def select(model: Model, patterns: Iterable[str]) -> "LocalWeights":
        """Each pattern is a weight's name, a layer's name, or a glob such as `batch_normalization*`."""
        return LocalWeights(model, model._match_weights(patterns, "`local_weights`"))

    def initial_state(self) -> PersonalWeights:
        """The state of a client that has not trained yet."""
        return self.state_of(self.model.initial_weights)._replace(has_trained=np.False_)

    def state_of(self, weights: ModelWeights) -> PersonalWeights:
        """What a client keeps of the weights that it has trained."""
        named = self.model.weights_by_name(weights)
        return PersonalWeights({name: named[name] for name in self.names}, np.True_)

    def personalize(self, weights: ModelWeights, state: PersonalWeights) -> ModelWeights:
        """The server's weights with the client's own put in."""
        own = trees.where(state.has_trained, state.local_weights, self.state_of(weights).local_weights)
        return self.model.weights_from_names({**self.model.weights_by_name(weights), **own})

    def leave_out(self, weights: ModelWeights) -> ModelWeights:
        """`weights` with `()` in place of each local one."""
        shared: ModelWeights = ft.tree_map(
            lambda name, x: () if name in self.names else x, self.model.weight_names, weights
        )
        return shared
