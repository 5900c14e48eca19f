"""Computations: tracing Python functions, and binding their arguments."""
