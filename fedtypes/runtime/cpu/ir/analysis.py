"""Questions about buffers that several passes ask."""

import collections
from collections.abc import Iterable, Sequence

from fedtypes.runtime.cpu.ir.statements import Statement
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.passes.estimates import estimate_size


class Uses:
    """The positions of the statements that read and that write each buffer."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.readers: dict[Buffer | None, list[int]] = collections.defaultdict(list)
        self.writers: dict[Buffer | None, list[int]] = collections.defaultdict(list)
        for i, statement in enumerate(statements):
            for buffer in statement.reads:
                self.readers[buffer].append(i)
            for buffer in statement.writes:
                self.writers[buffer].append(i)

    def last_read(self, buffer: Buffer) -> int:
        return max(self.readers[buffer], default=-1)


def estimate_bytes(buffers: Iterable[Buffer]) -> int:
    """The memory of those that have any of their own."""
    return sum(estimate_size(x.size) * x.dtype.itemsize for x in buffers if x.size is not None)
