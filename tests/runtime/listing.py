"""Coarse questions about the printed loop IR."""

import re

import fedtypes as ft


def ir_of(function, *types, mesh=1):
    with ft.LocalExecutor(mesh, server_mesh=ft.Mesh(mesh)):
        return ft.explain(ft.numpy_computation(function, *types)).ir()


def inside(ir, header=r"for \w+ in|while"):
    """The lines that stand, at any depth, under one that starts with `header`: by default, a loop's step."""
    found, depth = [], None
    for line in ir.splitlines():
        indent = len(line) - len(line.lstrip())
        if depth is not None and indent > depth:
            found.append(line)
        else:
            depth = indent if re.match(header, line.lstrip()) else None
    return "\n".join(found)


def count(ir, pattern):
    return len(re.findall(pattern, ir))


def kernel_sizes(ir):
    """The number of elements of each loop and commit whose size is known."""
    return [int(size) for size in re.findall(r"\b(?:loop|commit) (\d+):", ir)]


def updated_modes(ir):
    """The size and the stride of each mode of the first matrix that a step updates with a product."""
    (modes, *_) = re.findall(r"(b\d+)\[([\d:, ]+)\] [-+]?= .*\1\[.*product\(", inside(ir)) or [("", "")]
    return [(int(size), int(stride or 1)) for size, stride in re.findall(r"(\d+)(?::(\d+))?", modes[1])]
