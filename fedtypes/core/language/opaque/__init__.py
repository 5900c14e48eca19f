"""Computations whose code is run and not traced: Python, Numba and JAX."""
