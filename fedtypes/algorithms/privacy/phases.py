"""Runs of rounds with one mechanism and one sampling, and the noisy sums that they release."""

from typing import NamedTuple

import attrs

from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism
from fedtypes.algorithms.privacy.sampling import DisjointSampling, FixedSizeSampling, Sampling
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError


class Queries(NamedTuple):
    """`times` sums with Gaussian noise. `noise` is its standard deviation over what one client can change."""

    noise: float
    sampling: Sampling
    times: int


@attrs.frozen
class Phase:
    """The rounds after the first `start`, up to and including round `stop`."""

    mechanism: PrivacyMechanism
    sampling: Sampling
    start: int
    stop: int

    def check(self) -> None:
        """Raises unless the analysis holds for these rounds."""
        if self.mechanism.flaws:
            raise no_epsilon("; ".join(self.mechanism.flaws))
        if not isinstance(self.sampling, Sampling):
            kinds = "PoissonSampling, FixedSizeSampling or DisjointSampling"
            raise FedtypesTypeError(f"`sampling` must be a {kinds}, found {self.sampling!r}")
        if isinstance(self.sampling, DisjointSampling):
            self._check_trees(self.sampling.rounds_per_epoch)
        elif self.mechanism.is_tree:
            reason = f"under {self.sampling} a client may take part twice in one tree"
            raise no_epsilon(reason, "draw cohorts that do not overlap within a tree")

    def queries(self) -> Queries:
        """The sums in which one client can have a part."""
        noise, sampling = float(self.mechanism.noise_multiplier), self.sampling
        if isinstance(sampling, DisjointSampling):
            return Queries(noise, DisjointSampling(), self._nodes_of_a_client(sampling.rounds_per_epoch))
        # Replacing a client moves the sum by twice the bound.
        sensitivity = 2 if isinstance(sampling, FixedSizeSampling) else 1
        return Queries(noise / sensitivity, sampling, self.stop - self.start)

    def _check_trees(self, epoch: int | None) -> None:
        size = self.mechanism.restart_every
        if not self.mechanism.is_tree:
            reason = "independent noise is accounted for only with cohorts drawn afresh each round"
            raise no_epsilon(reason, "sample at random, or use `tree_aggregation`")
        if self.start and (size is None or self.start % size):
            reason = f"the kind of noise or the sampler changes inside a tree, after round {self.start}"
            raise no_epsilon(reason, "keep both as they were, or change them where a tree restarts")
        if epoch and self.start // epoch < (self.stop - 1) // epoch and (size is None or epoch % size):
            reason = f"a client may take part twice in one tree, since an epoch ends after {epoch} rounds"
            raise no_epsilon(reason, f"use tree aggregation with `restart_every={epoch}`")

    def _nodes_of_a_client(self, epoch: int | None) -> int:
        """In each epoch a client is in one tree, at worst the deepest, and there in a node of each level."""
        if self.stop == self.start:
            return 0
        size = int(self.mechanism.restart_every or self.stop)
        epoch = int(epoch or size)
        first, last = self.start // epoch, (self.stop - 1) // epoch
        last_size = min(size, self.stop - max(self.start, last * epoch))
        return (last - first) * size.bit_length() + last_size.bit_length()


def no_epsilon(reason: str, hint: str | None = None) -> FedtypesValueError:
    return FedtypesValueError(f"no epsilon holds: {reason}", Code.PRIVACY, hint=hint)
