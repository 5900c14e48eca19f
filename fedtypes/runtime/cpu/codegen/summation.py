"""Keeps long sums of floats accurate.

Once a running sum is large, each further term loses its low bits. So the registers hold the sum of one block
of terms only, and a full block moves to a second sum in memory. What that addition rounds off stays in the
register, and starts the next block (Kahan's compensation). The order depends on the sizes alone.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from fedtypes.runtime.cpu.codegen.writer import Index, Value, Variable, Writer, index


class BlockedSums:
    """Call `step` after each term has been added to `sums`, and `finish` after the last."""

    def __init__(self, writer: Writer, sums: Sequence[Variable], block: int) -> None:
        self._w, self._block = writer, block
        self._sums = [(low, writer.stack_slot(low.like.type)) for low in sums if low.like.element[0] != "i"]
        self.is_needed = bool(self._sums)
        if self.is_needed:
            self._left, self._blocks = Variable(writer, index(block)), Variable(writer, index(0))

    def step(self) -> None:
        if not self.is_needed:
            return
        self._left.set(left := index(self._w.add(self._left.get(), -1)))
        self._end_block(self._w.compare("eq", left, 0))

    @contextlib.contextmanager
    def loop(self, count: Index) -> Iterator[Index]:
        """Loops over all `count` terms, which then need no `step`."""
        w = self._w
        with w.loop(0, count, self._block) as start:
            end = w.add(start, self._block)
            with w.loop(start, w.min(end, count)) as term:
                yield term
            self._end_block(w.compare("sle", index(end), index(count)))

    def _end_block(self, is_full: Value) -> None:
        w = self._w
        with w.when(is_full, is_rare=True):
            is_first = w.compare("eq", self._blocks.get(), 0)
            for low, slot in self._sums:
                old = w.select(is_first, 0, self._high(low, slot))
                new = w.binary("fadd", old, low.get())
                w.line(f"store volatile {new}, ptr {slot}")
                lost = w.binary("fsub", low.get(), w.binary("fsub", new, old))
                low.set(w.select(w.compare("olt", w.intrinsic("fabs", lost), math.inf), lost, 0))
            self._left.set(index(self._block))
            self._blocks.set(index(1))

    def finish(self) -> None:
        if self.is_needed:
            with self._w.when(self._w.compare("ne", self._blocks.get(), 0)):
                for low, slot in self._sums:
                    low.set(self._w.binary("fadd", self._high(low, slot), low.get()))

    def _high(self, low: Variable, slot: str) -> Value:
        """`volatile` keeps it in memory, where it takes no register from the inner loop."""
        return self._w.emit(low.like, f"load volatile {low.like.type}, ptr {slot}")
