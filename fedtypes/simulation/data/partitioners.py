"""Partitioners divide examples among clients.

Each gives one array of example numbers for each client. The arrays are disjoint, and unless their sizes are
given they hold every example. No partitioner draws again until it is lucky, so each ends in bounded time.
"""

import numpy as np
from numpy.typing import ArrayLike

from fedtypes.core.checks import check_integer, check_number
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.simulation.data.common import data_error, generator

Partition = list[np.ndarray]


def partition_iid(labels: ArrayLike, num_clients: int, *, seed: int = 0) -> Partition:
    """Random parts whose sizes differ by at most one. `labels` may also be just the number of examples."""
    total = count_examples(labels)
    check_enough(total, num_clients, 1)
    return np.array_split(generator(seed, "iid").permutation(total), num_clients)


def partition_dirichlet(
    labels: ArrayLike,
    num_clients: int,
    alpha: float = 0.5,
    *,
    min_size: int = 1,
    balance: bool = False,
    seed: int = 0,
) -> Partition:
    """Shares out each label by a draw from Dirichlet(`alpha`): the smaller `alpha`, the more clients differ.

    Args:
        min_size: A client that draws fewer examples gets the rest from clients that can spare them.
        balance: A client that has reached the mean size gets none of the later labels, as in NIID-Bench.
    """
    by_label = examples_by_label(labels)
    total = sum(map(len, by_label))
    check_enough(total, num_clients, check_integer("min_size", min_size, 0))
    alpha = check_number("alpha", alpha, "(0, inf)")
    random = generator(seed, "dirichlet")
    owners, sizes = np.empty(total, np.int64), np.zeros(num_clients, np.int64)
    for examples in by_label:
        takers = np.flatnonzero(sizes * num_clients < total) if balance else np.arange(num_clients)
        counts = _apportion(len(examples), random.dirichlet(np.full(len(takers), alpha)), random)
        owners[random.permutation(examples)] = np.repeat(takers, counts)
        sizes[takers] += counts
    _top_up(owners, sizes, min_size, np.concatenate(by_label), random)
    return parts_by_owner(owners, num_clients, random)


def partition_by_labels(
    labels: ArrayLike, num_clients: int, labels_per_client: int = 2, *, seed: int = 0
) -> Partition:
    """Gives each client exactly `labels_per_client` labels. Those who hold a label share it evenly."""
    by_label = examples_by_label(labels)
    random = generator(seed, "labels")
    counts = np.array([len(examples) for examples in by_label])
    wanted = _count_holders(
        counts,
        check_integer("num_clients", num_clients, 1),
        check_integer("labels_per_client", labels_per_client, 1),
    )
    held = _deal_labels(wanted, num_clients, labels_per_client, random)
    owners = np.empty(counts.sum(), np.int64)
    for examples, places in zip(by_label, _group(held.ravel(), len(counts))):
        holders = random.permutation(places // labels_per_client)
        owners[random.permutation(examples)] = np.resize(holders, len(examples))
    return parts_by_owner(owners, num_clients, random)


def partition_shards(
    labels: ArrayLike, num_clients: int, shards_per_client: int = 2, *, seed: int = 0
) -> Partition:
    """Sorts by label, cuts into even shards, and deals them out at random, as in the FedAvg paper."""
    random = generator(seed, "shards")
    in_order = np.concatenate([random.permutation(examples) for examples in examples_by_label(labels)])
    total = len(in_order)
    check_enough(total, num_clients, check_integer("shards_per_client", shards_per_client, 1))
    shard_owners = random.permutation(np.repeat(np.arange(num_clients), shards_per_client))
    owners = np.empty(total, np.int64)
    owners[in_order] = shard_owners[np.arange(total) * len(shard_owners) // total]
    return parts_by_owner(owners, num_clients, random)


def partition_power_law(
    labels: ArrayLike, num_clients: int, exponent: float = 1.0, *, min_size: int = 1, seed: int = 0
) -> Partition:
    """Random parts. The client of rank `r` gets `min_size`, and `r ** -exponent` shares of what is left.

    Ranks are random too. `labels` may also be just the number of examples.
    """
    total = count_examples(labels)
    check_enough(total, num_clients, check_integer("min_size", min_size, 0))
    random = generator(seed, "power law")
    shares = np.arange(1.0, num_clients + 1) ** -check_number("exponent", exponent, "(0, inf)")
    sizes = min_size + _apportion(total - min_size * num_clients, shares, random)
    return np.split(random.permutation(total), np.cumsum(random.permutation(sizes))[:-1])


def count_examples(labels: ArrayLike) -> int:
    """How many labels there are, or else the number that stands in their place."""
    array = np.asarray(labels)
    return len(array) if array.ndim else check_integer("labels", labels, 1)


def check_enough(total: int, num_clients: int, each: int) -> None:
    """Raises unless every client can have `each` examples."""
    if total < check_integer("num_clients", num_clients, 1) * each:
        raise data_error(
            f"{total} examples are too few for {num_clients} clients with at least {each} each",
            f"use at most {total // each} clients",
        )


def examples_by_label(labels: ArrayLike) -> Partition:
    """The positions of each class, in the order of the classes."""
    check_unmasked(labels, "`labels`")
    array = np.asarray(labels)
    if array.ndim == 0 or array.size != len(array) or not array.size:
        raise data_error(
            f"a partition by label needs examples with one label each, found labels of shape {array.shape}",
            "for one-hot labels, give `labels.argmax(axis=1)`",
        )
    if array.dtype.kind == "f" and np.any(array != np.floor(array)):
        raise data_error(
            "a partition by label needs classes, and these labels are not whole numbers",
            "put them into bins with `np.digitize`",
        )
    try:
        classes, numbers = np.unique(array.ravel(), return_inverse=True)
    except TypeError as error:
        raise data_error(f"the labels must be of one kind, and none missing: {error}") from error
    return _group(numbers, len(classes))


def _group(keys: np.ndarray, num_keys: int) -> Partition:
    """The positions at which each key stands."""
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=num_keys))[:-1])


def parts_by_owner(owners: np.ndarray, num_clients: int, random: np.random.Generator) -> Partition:
    """Each client's examples in random order, where example `i` belongs to `owners[i]`."""
    order = random.permutation(len(owners))
    return [order[positions] for positions in _group(owners[order], num_clients)]


def _apportion(total: int, shares: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers that sum to `total`, each within one of its share. Rounding favours no position."""
    cuts = np.cumsum(shares)[:-1] * (total / shares.sum()) + random.random()
    counts: np.ndarray = np.diff(np.minimum(cuts.astype(np.int64), total), prepend=0, append=total)
    return counts


def _top_up(
    owners: np.ndarray, sizes: np.ndarray, min_size: int, by_label: np.ndarray, random: np.random.Generator
) -> None:
    """Changes `owners` so that each client has `min_size` examples."""
    lacking = np.maximum(min_size - sizes, 0)
    if lacking.any():
        spare = np.concatenate([part[min_size:] for part in parts_by_owner(owners, len(sizes), random)])
        moved = np.isin(by_label, random.choice(spare, lacking.sum(), replace=False))
        # Handed out in order of label, so that the clients who take them stay skewed.
        takers = random.permutation(len(sizes))
        owners[by_label[moved]] = np.repeat(takers, lacking[takers])


def _count_holders(counts: np.ndarray, num_clients: int, each: int) -> np.ndarray:
    """How many clients hold each label: as even as the labels' `counts` of examples allow."""
    places, room = num_clients * each, np.minimum(counts, num_clients)
    asked = f"{num_clients} clients with {each} labels each"
    if each > len(counts):
        raise data_error(f"cannot make {asked}: there are only {len(counts)} labels")
    if places < len(counts):
        raise data_error(
            f"{asked} cannot hold all {len(counts)} labels", "use more clients or more labels each"
        )
    if room.sum() < places:
        raise data_error(f"cannot make {asked}: the labels have too few examples", "use fewer clients")
    holders = np.zeros(len(room), np.int64)
    for done, label in enumerate(np.argsort(room, kind="stable")):
        holders[label] = min(room[label], places // (len(room) - done))
        places -= holders[label]
    return holders


def _deal_labels(wanted: np.ndarray, num_clients: int, each: int, random: np.random.Generator) -> np.ndarray:
    """A row of `each` different labels for each client, in which label `i` stands `wanted[i]` times."""
    left, held = wanted.copy(), np.empty((num_clients, each), np.int64)
    with np.errstate(divide="ignore"):
        for client in range(num_clients):
            # A race that labels win in proportion to their places left. One that needs everyone must win.
            times = random.exponential(size=len(left)) / left
            times[left == num_clients - client] = -1
            held[client] = np.argsort(times)[:each]
            left[held[client]] -= 1
    return random.permutation(held)
