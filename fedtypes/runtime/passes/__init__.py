"""Rewrites of a local graph that every back end gains from."""
