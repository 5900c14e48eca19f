"""Partitioners that give each client a set number of examples. Their rules are those of Flower Datasets."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedtypes.core.checks import check_integer, check_number, look_up
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.simulation.data.common import data_error, generator
from fedtypes.simulation.data.partitioners import (
    Partition,
    check_enough,
    count_examples,
    examples_by_label,
    parts_by_owner,
)

Sizes = str | Sequence[int] | np.ndarray

# The clients' shares, by their numbers from 1.
_GROWTH: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda i: i,
    "square": np.square,
    "exponential": lambda i: np.exp(i - i[-1]),
}


def partition_by_sizes(
    labels: ArrayLike, sizes: Sizes, *, num_clients: int | None = None, shuffle: bool = False, seed: int = 0
) -> Partition:
    """Consecutive examples, or with `shuffle` random ones. `labels` may also be just their number.

    Args:
        sizes: Each client's number of examples; any that are left belong to nobody. Or `"linear"`, `"square"`
            or `"exponential"`: the `i`th of `num_clients` has a share in proportion to `i`, `i²` or `eⁱ`,
            rounded down, and the last gets the rest.
    """
    total = count_examples(labels)
    counts = _to_sizes(sizes, num_clients, total)
    order = generator(seed, "sizes").permutation(total) if shuffle else np.arange(total)
    return np.split(order, np.cumsum(counts))[:-1]


def partition_inner_dirichlet(
    labels: ArrayLike,
    num_clients: int | None = None,
    alpha: float = 0.5,
    *,
    sizes: Sizes | None = None,
    seed: int = 0,
) -> Partition:
    """Each client draws its shares of the classes from Dirichlet(`alpha`), and has a set size.

    A random client with room draws a class and takes an example of it, until all are full. When a class runs
    out, the shares of the others grow in proportion.

    Args:
        alpha: The concentration of each class. The α of Hsu et al. (2019) is `alpha` times the classes.
        sizes: As in `partition_by_sizes`. By default they are even.
    """
    by_label = examples_by_label(labels)
    supply = np.array([len(examples) for examples in by_label])
    counts = _to_sizes(sizes, num_clients, int(supply.sum()))
    alpha, random = check_number("alpha", alpha, "(0, inf)"), generator(seed, "inner dirichlet")
    # Logarithms of Gamma(alpha) draws. For a small alpha, the shares themselves would round to zero.
    shape = len(counts), len(supply)
    log_shares = np.log(random.gamma(alpha + 1, size=shape)) - random.exponential(size=shape) / alpha
    takers = _take_in_turn(log_shares, counts, supply, random)
    nobody = len(counts)
    owners = np.full(supply.sum(), nobody)
    for examples, clients in zip(by_label, takers):
        owners[random.permutation(examples)[: len(clients)]] = clients
    return parts_by_owner(owners, nobody + 1, random)[:nobody]


def _take_in_turn(
    log_shares: np.ndarray, sizes: np.ndarray, supply: np.ndarray, random: np.random.Generator
) -> list[list[int]]:
    """For each class, the client that takes each of its examples."""
    left, room = supply.copy(), sizes.tolist()
    takers: list[list[int]] = [[] for _ in supply]

    def draw(client: int) -> list[int]:
        logits = np.where(left > 0, log_shares[client], -np.inf)
        shares = np.exp(logits - logits.max())
        return list(random.choice(len(shares), room[client], p=shares / shares.sum()).tolist())

    # A client draws all its classes ahead, and again only when it meets one that has run out.
    ahead = [draw(client) for client in range(len(sizes))]
    for client in _turns(sizes, random).tolist():
        if not left[ahead[client][-1]]:
            ahead[client] = draw(client)
        label = ahead[client].pop()
        takers[label].append(client)
        left[label] -= 1
        room[client] -= 1
    return takers


def _turns(sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The client of each turn. With exponential waits, all that have room are equally likely to be next."""
    times = np.concatenate([np.cumsum(random.exponential(size=size)) for size in sizes])
    return np.repeat(np.arange(len(sizes)), sizes)[np.argsort(times)]


def _to_sizes(sizes: Sizes | None, num_clients: int | None, total: int) -> np.ndarray:
    if sizes is not None and not isinstance(sizes, str):
        return _listed_sizes(sizes, num_clients, total)
    if num_clients is None:
        raise FedtypesTypeError("give `num_clients`, or a list of `sizes`")
    check_enough(total, num_clients, 1)
    if sizes is None:
        return total // num_clients + (np.arange(num_clients) < total % num_clients)
    shares = look_up(_GROWTH, sizes, "rule for sizes")(np.arange(1, num_clients + 1))
    counts: np.ndarray = (total * shares // shares.sum()).astype(np.int64)
    counts[-1] += total - counts.sum()
    if not counts.all():
        raise data_error(
            f"{total} examples are too few for {num_clients} clients of {sizes} sizes: the first gets none",
            "use fewer clients",
        )
    return counts


def _listed_sizes(sizes: Sequence[int] | np.ndarray, num_clients: int | None, total: int) -> np.ndarray:
    if not np.iterable(sizes) or not len(sizes):
        raise FedtypesTypeError(f"`sizes` must list each client's number of examples, found {sizes!r}")
    counts = [check_integer("sizes", size, 1) for size in sizes]
    if num_clients not in (None, len(counts)):
        raise FedtypesValueError(f"there are {len(counts)} sizes for {num_clients} clients")
    if sum(counts) > total:
        raise data_error(f"the sizes add up to {sum(counts)}, and there are {total} examples")
    return np.array(counts)
