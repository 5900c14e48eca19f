"""A table as it stands in its file, whatever the format."""

from typing import Any

import attrs

from fedtypes.core.checks import choices
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.values import Places

pa = require("pyarrow", "data")
pc = require("pyarrow.compute", "data")

Arrow = Any  # A PyArrow array, which may be in chunks.


@attrs.frozen(eq=False)
class Cells:
    """Named columns of PyArrow arrays.

    Attributes:
        delimiter: That of a text file, whose cells have no types. Other tables have None.
        sections: In a folder, each run of files with one delimiter: that, and the number of their rows.
        lacking: In a folder, a file that lacks the column, by the position of each column that one lacks.
        clients: In a folder whose files may each be a client, their ids.
    """

    names: list[str]
    columns: list[Arrow]
    places: Places
    delimiter: str | None = None
    sections: tuple[tuple[str | None, int], ...] = ()
    lacking: dict[int, str] = attrs.field(factory=dict)
    clients: tuple[str, ...] = ()

    def find(self, name: str) -> int:
        """The position of a column. Letter case and spacing matter only if they tell columns apart."""
        found = [i for i, other in enumerate(self.names) if other == name]
        found = found or [i for i, other in enumerate(self.names) if plain(other) == plain(name)]
        if not found:
            hint = choices(name, filter(None, self.names))
            raise data_error(f"{self.places.source} has no column {name!r}", hint)
        if len(found) > 1:
            numbers = " and ".join(str(i + 1) for i in found)
            raise data_error(
                f"{self.places.source}: the columns {numbers} are all named {name!r}", "rename them"
            )
        return found[0]


def as_mask(flags: Arrow) -> Any:
    """Arrow's booleans as NumPy's. A null is false."""
    return pc.fill_null(flags, False).to_numpy(zero_copy_only=False)
