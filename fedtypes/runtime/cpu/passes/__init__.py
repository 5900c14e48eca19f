"""Rewrites of the loop IR."""
