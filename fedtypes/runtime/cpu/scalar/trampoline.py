"""Reaches code that is compiled anew in each process, and so cannot be in the disk cache."""

from fedtypes.runtime.cpu.scalar.numba_support import Pointer, address_of, call


def jump(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Calls the kernel whose address is the first operand, with the other operands."""
    return int(call(r[o[0]], address_of(r, 0), address_of(o, 1), part, parts))
