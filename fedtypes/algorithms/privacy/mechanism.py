"""What a differentially private process tells the accountant about itself."""

from typing import Any

import attrs

from fedtypes.core.containers import tree_map
from fedtypes.core.errors import Code
from fedtypes.core.tensor.primitives.effects import warn_on_gradient

_GRADIENT_WARNING = (
    "this gradient passes through a differentially private sum, and has no noise: no epsilon covers it. "
    "To keep it private, take each client's own gradient in a map, and aggregate those privately"
)


@attrs.frozen
class PrivacyMechanism:
    """The Gaussian noise that a process adds to a sum of bounded client values."""

    noise_multiplier: float
    """The noise's standard deviation over the bound, for all of a round's private queries together."""
    is_tree: bool = False
    """Whether the noise is that of tree aggregation, and so correlated between rounds."""
    restart_every: int | None = None
    """The rounds in one tree, or None if there is only one."""
    uncovered: tuple[str, ...] = ()
    """The measurements that come from the clients' data without noise."""
    flaws: tuple[str, ...] = ()
    """Why no epsilon holds in spite of the noise. It is empty if one does."""

    def with_leaks(self, uncovered: tuple[str, ...] = (), flaws: tuple[str, ...] = ()) -> "PrivacyMechanism":
        """The mechanism of a process that wraps this one and releases more."""
        return attrs.evolve(self, uncovered=self.uncovered + uncovered, flaws=self.flaws + flaws)


def before_noise(total: Any) -> Any:
    """Marks the sum that is about to get noise. A gradient would go around the noise, and so warns."""
    return tree_map(lambda x: warn_on_gradient(x, _GRADIENT_WARNING, Code.UNPROTECTED), total)


def mechanism_of(part: Any) -> PrivacyMechanism | None:
    """The mechanism of a factory or process, or None if it claims no privacy."""
    return getattr(part, "mechanism", None)
