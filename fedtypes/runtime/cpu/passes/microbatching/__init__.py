"""Runs consecutive loops on a few rows of a batch at a time, so that their arrays stay in the cache."""
