"""Configs: their text, their keys, and the parts that they can name."""
