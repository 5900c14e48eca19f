"""The few ops that everything else is composed of. Each has a type rule, a reference and a gradient.

Primitives are strict: operands already have the dtypes and shapes that they need. Promotion and
broadcasting are the job of `numpy_api`.
"""
