"""The one typed graph, and what builds, replays and evaluates it."""
