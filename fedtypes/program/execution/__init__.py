"""Calls that return references at once, and run when one is awaited."""
