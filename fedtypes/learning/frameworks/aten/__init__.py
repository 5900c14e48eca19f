"""Converts a PyTorch module by way of ATen, the set of operators in which `torch.export` records it.

`conversion` is the way in. `export` gets the graph from PyTorch, `reader` turns it into a `program`, and the
program's steps are the functions of `rules`. `guards` finds the sizes for which the graph may not hold.
"""
