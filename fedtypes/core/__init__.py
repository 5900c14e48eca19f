"""The language: types, graph, tracer, ops, intrinsics and the NumPy evaluator. It never imports Numba."""
