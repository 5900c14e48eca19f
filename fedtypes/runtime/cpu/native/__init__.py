"""Compiles and loads kernels.

Every kernel is `int64 kernel(int64* registers, int64* operands, int64 part, int64 parts)`.

Its operands are the indices of the registers that hold its pointers and sizes. It computes part `part`
of `parts` of its output. Scalar kernels are Python, compiled by Numba. Vector kernels are written out
for their shapes in LLVM's own language, and compiled by Numba's LLVM binding.
"""
