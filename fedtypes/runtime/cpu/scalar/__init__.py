"""The kernels that are written in Python, and compiled by Numba.

Each takes the registers as `r` and its operands as `o`, so `r[o[0]]` is the value of its first operand.
"""
