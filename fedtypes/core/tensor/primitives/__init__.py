"""The few ops that everything else is composed of.

Each has a type rule, a reference, a gradient and a batching rule.
Primitives are strict: operands already have the dtypes and shapes that they need. Promotion and
broadcasting are the job of `numpy_api`.
"""
