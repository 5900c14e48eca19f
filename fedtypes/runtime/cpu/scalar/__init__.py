"""The kernels that are written in Python, and compiled by Numba."""
