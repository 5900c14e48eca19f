"""Compiles the user's own functions with Numba. Only a graph with a `numba_computation` imports this."""
