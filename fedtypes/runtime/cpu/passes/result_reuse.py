"""Keeps an intermediate array in the memory of the result that is computed from it.

A server checks that all of an update is finite before it applies any. The update then waits where the new
weights will be, and needs no memory of its own.
"""

from collections.abc import Mapping

from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.assembly.liveness import live_ranges, may_overwrite
from fedtypes.runtime.cpu.ir.statements import Alias, Block, Statement, walk
from fedtypes.runtime.cpu.ir.views import Buffer


def reuse_results(block: Block, results: Mapping[Buffer, Dim]) -> list[Statement]:
    """`results` has the size of each array that the program's caller gets. One statement writes each."""
    if not results:
        return list(block)
    ranges = live_ranges(block, placed={x.owner for x in walk(block) if isinstance(x, Alias)})
    owners: dict[Buffer, Buffer] = {}
    for statement, (born, dead) in zip(block, ranges):
        for result in results.keys() & statement.writes:
            free = (x for x in dead if x not in born and x not in owners and x.size == results[result])
            if (buffer := next((x for x in free if may_overwrite(statement, x, result)), None)) is not None:
                owners[buffer] = result
    return [
        each
        for statement, (born, _) in zip(block, ranges)
        for each in (*(Alias(x, owners[x]) for x in born if x in owners), statement)
    ]
