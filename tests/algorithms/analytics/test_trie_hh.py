"""TrieHH, against a trie of Python strings."""

import collections
import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.analytics import build_trie_hh

WORDS = ["sun", "sun", "sum", "star", "moon", "moon"]


def plain_trie_hh(cohorts, threshold):
    trie = {()}
    for i, cohort in enumerate(cohorts, 1):
        marked = [(*word, None) for word in cohort]
        votes = collections.Counter(w[:i] for w in marked if len(w) >= i and w[: i - 1] in trie)
        trie |= {prefix for prefix, count in votes.items() if count >= threshold}
    return sorted("".join(prefix[:-1]) for prefix in trie if prefix[-1:] == (None,))


def test_worked_values():
    process = build_trie_hh(threshold=2, clients_per_round=6)
    assert (process.run(WORDS), process.epsilon) == (["moon", "sun"], math.inf)
    private = build_trie_hh(10, epsilon=4, delta=2.3e-12, population=10**6)
    assert (private.threshold, private.clients_per_round, private.epsilon) == (15, 21978, 4)


def test_cohorts_that_take_turns(backend):
    vocabulary = ["", "a", "ab", "abc", "abd", "b$", "\0", "字😀", "abcd", "abcde"]
    cohorts = [[vocabulary[i] for i in row] for row in np.random.default_rng(0).integers(10, size=(4, 40))]
    process = build_trie_hh(4, threshold=3, clients_per_round=40)
    state = process.initialize()
    for cohort in cohorts:
        state = process.next(state, [process.encode(word) for word in cohort])
    assert process.decode(state) == plain_trie_hh(cohorts, 3)
    assert 3 < len(process.decode(state)) < 8


def test_a_private_run_samples():
    process = build_trie_hh(3, epsilon=4, delta=1e-3, population=500)
    assert (process.threshold, process.clients_per_round) == (7, 52)
    assert process.run(["hi"] * 480 + ["no"] * 20) == ["hi"]
    with pytest.raises(ValueError, match="needs 500 clients, found 499"):
        process.run(["hi"] * 499)


def test_the_state_does_not_show_the_counts():
    process = build_trie_hh(2, threshold=1, clients_per_round=3)
    first, second = (process.next(process.initialize(), list(map(process.encode, x))) for x in ("aab", "bba"))
    np.testing.assert_array_equal(first.nodes, second.nodes)


def test_a_round_refuses_what_would_void_epsilon():
    process = build_trie_hh(1, threshold=2, clients_per_round=3)
    word = process.encode("")
    for count in (0, 2, 4):
        with pytest.raises(ValueError, match="exactly 3 clients"):
            process.next(process.initialize(), [word] * count)
    with pytest.raises(ValueError, match="has had its 1 rounds"):
        process.next(process.next(process.initialize(), [word] * 3), [word] * 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"epsilon": 1, "delta": 1e-9, "population": 1000}, "allows 7 of 1000 clients.*needs 32"),
        ({"epsilon": 1e6, "delta": 1e-9, "population": 1000}, "of 1000 clients"),
        ({"epsilon": 1, "delta": 1e-9}, "`population` goes with"),
        (
            {"epsilon": 4, "delta": 1e-9, "population": 10**6, "clients_per_round": 9},
            "`population` goes with",
        ),
        ({"threshold": 5, "clients_per_round": 4}, "`clients_per_round` must"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ft.FedtypesError, match=words):
        build_trie_hh(**options)
