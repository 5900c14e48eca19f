"""Sequences: their values, their ops, and `Dataset`."""
