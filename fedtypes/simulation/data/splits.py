"""Chooses some of each client's examples. Examples are numbered client after client."""

import numpy as np

from fedtypes.core.checks import check_number
from fedtypes.simulation.data.common import data_error, generator
from fedtypes.simulation.data.sources import offsets_of


def held_out_examples(
    sizes: np.ndarray, test_fraction: float, shuffle: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each example is held out, and how many of each client's are."""
    # Rounding the running total keeps the overall fraction right even if all clients are tiny.
    held = np.diff(np.round(offsets_of(sizes) * check_number("test_fraction", test_fraction, "(0, 1)")))
    held = np.minimum(held, np.maximum(sizes - 1, 0)).astype(np.int64)
    if not held.any():
        raise data_error(
            f"the clients have too few examples to hold out {test_fraction} of them",
            "hold out whole clients with `train_test_client_split`",
        )
    return _choose(sizes, held, generator(seed, "split") if shuffle else None), held


def sampled_examples(sizes: np.ndarray, total: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of `total` random examples, and how many are each client's. No client loses all."""
    first = np.minimum(sizes, 1)
    if total < first.sum():
        raise data_error(
            f"{total} examples are too few for {first.sum()} clients", "allow at least one for each client"
        )
    others = offsets_of(sizes - first)
    kept = first + np.diff(others * (total - first.sum()) // others[-1])
    return np.flatnonzero(_choose(sizes, kept, generator(seed, "limit"))), kept


def _choose(sizes: np.ndarray, counts: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
    """A mask of `counts` examples of each client: random ones, or without a generator the last."""
    chosen: np.ndarray = np.arange(sizes.sum()) >= np.repeat(np.cumsum(sizes) - counts, sizes)
    if random is not None:
        owners = np.repeat(np.arange(len(sizes)), sizes)
        chosen = chosen[np.argsort(owners + random.random(len(owners)) / 2)]
    return chosen
