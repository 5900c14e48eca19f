"""TrieHH (Zhu et al. 2020): frequent words, found character by character, and private by sampling alone."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.algorithms.analytics.counting import ALL, budget_of, count_keys
from fedtypes.algorithms.placement import initializer
from fedtypes.core.checks import check_integer
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError

# A character is its code point. These two follow them.
_END = sys.maxunicode + 1
_PADDING = _END + 1
_SYMBOLS = _PADDING + 1
_NONE = -1
_MOST_ROUNDS = 1000


class Trie(NamedTuple):
    """The server's state.

    Attributes:
        nodes: A row for each round. A prefix is `parent * _SYMBOLS + last character`, where `parent` is a
            position in the row before. The rest of a row is `_NONE`.
    """

    nodes: Any
    round_num: Any


class TrieHHProcess(ft.IterativeProcess):
    """`next(state, {int32[max_rounds]}@CLIENTS)` is a round of votes on encoded words. `run` runs them all.

    `build_trie_hh` makes it.

    Attributes:
        max_rounds: A word needs one for each character, and one for its end.
        threshold: The votes with which a prefix joins the trie.
        clients_per_round: The size of each cohort. `next` refuses any other.
        population: The number of clients for which `epsilon` holds, or None.
        epsilon: What the whole trie spends, if each cohort is a fresh uniform sample of the population. It is
            infinite if the threshold was given.
        delta: Its delta.
    """

    def __init__(
        self,
        max_rounds: int,
        threshold: int,
        clients_per_round: int,
        *,
        population: int | None,
        epsilon: float,
        delta: float,
    ) -> None:
        self.max_rounds, self.threshold, self.clients_per_round = max_rounds, threshold, clients_per_round
        self.population, self.epsilon, self.delta = population, epsilon, delta
        width = max(clients_per_round // threshold, 1)  # No more prefixes can have enough votes.
        initialize = initializer(lambda: Trie(ft.ops.full([max_rounds, width], _NONE, np.int64), np.int32(0)))

        def trie_hh(state: Any, words: Any) -> Any:
            votes = ft.federated_map(_vote, (ft.federated_broadcast(state), words))
            return ft.federated_map(self._grow, (state, ft.federated_collect(votes)))

        words_type = ft.type_at_clients(ft.TensorType(np.int32, [max_rounds]))
        super().__init__(
            initialize, ft.federated_computation(trie_hh, initialize.type_signature.result, words_type)
        )

    def _grow(self, trie: Trie, votes: Any) -> Trie:
        empty = ft.ops.full(trie.nodes.shape[1:], _NONE, np.int64)

        def winners(_: Any, votes: Any) -> Any:
            order, counts = count_keys(votes, votes != _NONE)
            # They are sorted by prefix, as the order of their counts must not show.
            prefixes = np.where(counts >= self.threshold, votes[order], _NONE)
            places = np.minimum(np.arange(empty.shape[0]), votes.shape[0] - 1)
            return np.sort(prefixes)[::-1][places], ft.ops.asarray(votes.shape[0], np.int32)

        level, count = votes.batch(ALL).reduce((empty, np.int32(0)), winners)
        wanted = self.clients_per_round
        ft.ops.check(count == wanted, f"each round of this TrieHH needs exactly {wanted} clients")
        ft.ops.check(trie.round_num < self.max_rounds, f"this TrieHH has had its {self.max_rounds} rounds")
        is_new = np.arange(self.max_rounds)[:, None] == trie.round_num
        return Trie(np.where(is_new, level, trie.nodes), trie.round_num + 1)

    def encode(self, word: str) -> np.ndarray:
        """What a client that has `word` gives to `next`. A word that is too long loses its end."""
        if not isinstance(word, str):
            raise FedtypesTypeError(f"each client must have one word, found {word!r}")
        symbols = [*map(ord, word[: self.max_rounds]), _END, *[_PADDING] * self.max_rounds]
        return np.array(symbols[: self.max_rounds], np.int32)

    def decode(self, state: Any) -> list[str]:
        """The whole words in a state's trie, sorted."""
        words, prefixes = [], [""]
        for level in np.asarray(state.nodes):
            nodes = [divmod(node, _SYMBOLS) for node in level.tolist() if node != _NONE]
            words += [prefixes[parent] for parent, symbol in nodes if symbol == _END]
            prefixes = [prefixes[parent] + (chr(symbol) if symbol < _END else "") for parent, symbol in nodes]
        return sorted(words)

    def run(self, words: Sequence[str], *, seed: int = 0) -> list[str]:
        """The frequent words, sorted, from one word for each client. Each round samples its cohort afresh.

        The sampling is seeded, so it serves simulation and protects nobody.
        """
        if isinstance(words, str):
            raise FedtypesTypeError("`words` must be a list with one word for each client, found one string")
        if len(words) < (least := self.population or self.clients_per_round):
            raise FedtypesValueError(f"this TrieHH needs {least} clients, found {len(words)}", Code.COHORT)
        rng = np.random.default_rng(check_integer("seed", seed, 0))
        state = self.initialize()
        for round_num in range(self.max_rounds):
            cohort = rng.choice(len(words), self.clients_per_round, replace=False)
            state = self.next(state, [self.encode(words[client]) for client in cohort.tolist()])
            if np.all(np.asarray(state.nodes)[round_num] == _NONE):
                break
        return self.decode(state)


def _vote(trie: Trie, word: Any) -> Any:
    """The node of the word's next prefix, or `_NONE` if it has none or the trie lacks its parent."""

    def descend(parent: Any, level: Any) -> Any:
        nodes, symbol = level
        node = np.where((parent == _NONE) | (symbol == _PADDING), _NONE, parent * _SYMBOLS + symbol)
        is_node = (nodes == node) & (node != _NONE)
        return np.where(np.any(is_node), np.argmax(is_node), _NONE), node

    ft.ops.check((word >= 0) & (word < _SYMBOLS), "a word must be encoded by `encode`")
    _, path = ft.ops.scan(descend, np.int64(0), (trie.nodes, word))
    return path[np.minimum(trie.round_num, word.shape[0] - 1)]


def build_trie_hh(
    max_rounds: int = 10,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    population: int | None = None,
    threshold: int | None = None,
    clients_per_round: int | None = None,
) -> TrieHHProcess:
    """Finds the frequent words of fewer than `max_rounds` characters.

    In round `i`, each sampled client votes for its word's first `i` characters if the trie has the first
    `i - 1`. Prefixes with `threshold` votes join it. The server sees the votes: privacy holds for the trie,
    and no count is released.

    Give `epsilon`, `delta` and the `population`, for adding or removing a client, and the threshold and the
    cohort's size follow. Or give `threshold` and `clients_per_round`, which claims no privacy.
    """
    max_rounds = check_integer("max_rounds", max_rounds, 1, _MOST_ROUNDS)
    budget = budget_of(threshold, epsilon, delta)
    if (population is None) != (budget is None) or (clients_per_round is None) != (threshold is None):
        message = "`population` goes with `epsilon` and `delta`, and `clients_per_round` with `threshold`"
        raise FedtypesTypeError(message, Code.SIGNATURE)
    if budget is None:
        threshold = check_integer("threshold", threshold, 1)
        cohort = check_integer("clients_per_round", clients_per_round, threshold)
        return TrieHHProcess(max_rounds, threshold, cohort, population=None, epsilon=math.inf, delta=0.0)
    (epsilon, delta), population = budget, check_integer("population", population, 1)
    threshold, cohort = _calibrate(epsilon / max_rounds, delta, population)
    return TrieHHProcess(max_rounds, threshold, cohort, population=population, epsilon=epsilon, delta=delta)


def _calibrate(round_epsilon: float, delta: float, population: int) -> tuple[int, int]:
    """The threshold and the cohort's size at which a round spends `round_epsilon`."""
    # A threshold above the population leaves no cohort anyway, and the exponential would overflow.
    threshold = max(5, math.ceil(math.expm1(min(round_epsilon, math.log1p(population)))))
    while math.log((threshold - 2) / (threshold - 3)) - math.lgamma(threshold + 1) > math.log(delta):
        threshold += 1
    cohort = math.floor(population * -math.expm1(-round_epsilon) / threshold)
    if cohort**2 < population:
        raise FedtypesValueError(
            f"this budget allows {cohort} of {population} clients in a round, and TrieHH's proof needs "
            f"{math.isqrt(population - 1) + 1}, the population's square root",
            Code.PRIVACY,
            hint="a larger population or `delta` helps, and so does an `epsilon / max_rounds` near 2",
        )
    return threshold, cohort
