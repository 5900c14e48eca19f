"""Federated analytics: what is frequent among the clients, with differential privacy for each of them."""

from fedtypes.algorithms.analytics.histogram import HistogramProcess, build_histogram
from fedtypes.algorithms.analytics.trie_hh import TrieHHProcess, build_trie_hh

__all__ = ["HistogramProcess", "TrieHHProcess", "build_histogram", "build_trie_hh"]
