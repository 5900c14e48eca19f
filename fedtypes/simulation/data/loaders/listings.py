"""From lists of image files, with their labels and clients, to client data."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from fedtypes.core.checks import check_instance, choices
from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.pictures import Decoder, Picture
from fedtypes.simulation.data.sources import Rows, columns_of, offsets_of
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.schema import Column, TableSchema

if TYPE_CHECKING:
    from fedtypes.simulation.data.tables.cells import Cells

TRAIN_SPLITS = ("train", "training")
TEST_SPLITS = ("test", "testing", "validation", "valid", "val")
_WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0*)?")
_FRACTION = re.compile(r"-?\d*[.,]\d+|-\d+")


@attrs.frozen
class Listing:
    """The images of one split, not yet decoded.

    Attributes:
        labels: A class's name or number for each, or None.
        are_names: Whether even labels that look like numbers are names, as those of folders are.
    """

    source: str
    pictures: Sequence[Picture]
    labels: Sequence[str | None]
    clients: Sequence[str] | None = None
    are_names: bool = False

    def labelled(self) -> Listing:
        """The images that have a label, with a warning of any others."""
        has_label = [label is not None for label in self.labels]
        if all(has_label):
            return self
        warn(
            f"{self.source}: left out {has_label.count(False)} images that have no label", Code.DOUBTFUL_DATA
        )
        pictures = list(itertools.compress(self.pictures, has_label))
        labels = list(itertools.compress(self.labels, has_label))
        clients = self.clients and list(itertools.compress(self.clients, has_label))
        return attrs.evolve(self, pictures=pictures, labels=labels, clients=clients)


def choose_splits(
    found: Collection[str], train_split: str | None, test_split: str | None, source: object
) -> tuple[str, str | None]:
    """The training split and any test split: those that the user names, or else those of the usual names."""
    by_lower_case = {name.lower(): name for name in found} | {name: name for name in found}

    def choose(given: str | None, usual: Sequence[str]) -> str | None:
        if given is not None and given not in by_lower_case:
            raise data_error(f"{source} has no split {given!r}", choices(str(given), found))
        return next(
            (by_lower_case[x] for x in (usual if given is None else [given]) if x in by_lower_case), None
        )

    train = choose(train_split, TRAIN_SPLITS if len(found) > 1 else list(found))
    if train is None:
        raise data_error(f"{source} has no split 'train'", f"give `train_split`: {choices('', found)}")
    if (test := choose(test_split, [x for x in TEST_SPLITS if x != train.lower()])) == train:
        raise data_error(f"the split {train!r} cannot serve for both training and test")
    return train, test


def labels_in(cells: Cells, column: str) -> list[str | None]:
    """A table's labels. Hugging Face writes -1 for none."""
    return [None if label == "-1" else label for label in _keys(cells, column)]


def clients_in(cells: Cells, column: str | None) -> list[str] | None:
    """A table's client ids, if it has a column of them."""
    if column is None:
        return None
    ids = _keys(cells, column)
    if None in ids:
        raise data_error(f"{cells.places.describe(ids.index(None), column)}: the client id is missing")
    return list(map(str, ids))


def _keys(cells: Cells, column: str) -> list[str | None]:
    from fedtypes.simulation.data.tables.texts import read_keys

    keys = read_keys(cells.columns[cells.find(column)], column, cells.places, marks=True)
    texts = keys.texts or []
    return [None if missing else texts[i] for i, missing in zip(keys.data.tolist(), keys.missing.tolist())]


@attrs.frozen
class Classes:
    """What labels stand for.

    Attributes:
        names: Those of the classes, in order, if they are known.
        are_numbered: Whether labels are the numbers of the classes, and not their names.
    """

    names: Sequence[str] | None
    are_numbered: bool

    @staticmethod
    def of(train: Listing, names: Sequence[str] | None = None) -> Classes:
        """Whole numbers stay as they are, and other labels are numbered in sorted order."""
        labels = sorted({label for label in train.labels if label is not None})
        _warn_of_twins(labels, train.source)
        if train.are_names:
            return Classes(names or labels, False)
        if all(map(_WHOLE_NUMBER.fullmatch, labels)):
            return Classes(names, True)
        if odd := next(filter(_FRACTION.fullmatch, labels), None):
            raise data_error(f"{train.source} has the label {odd}", "a class is a name, or a number from 0")
        return Classes(names or labels, False)

    def numbers(self, listing: Listing) -> np.ndarray:
        """The number of each image's class."""
        numbers = {name: number for number, name in enumerate(self.names or ())}
        if self.are_numbered:
            matches = filter(None, map(_WHOLE_NUMBER.fullmatch, map(str, set(listing.labels))))
            numbers = {x[0]: int(x[1]) for x in matches if self.names is None or int(x[1]) < len(self.names)}
        for picture, label in zip(listing.pictures, listing.labels):
            if label not in numbers:
                raise data_error(
                    f"{picture.place} has the label {label!r}, which is no class of the training data"
                )
        return np.array([numbers[str(label)] for label in listing.labels], np.int32)

    def schema(self) -> TableSchema | None:
        """A schema whose column `label` has the names."""
        return (
            None
            if self.names is None
            else TableSchema((Column("label", "int32", tuple(self.names)),), (), "label", False)
        )


def _warn_of_twins(labels: Sequence[str], source: str) -> None:
    """Single letters are left alone, since their case is a class in handwriting."""
    seen: dict[str, str] = {}
    for label in labels:
        if len(label) > 1 and (twin := seen.setdefault(plain(label).rstrip("."), label)) != label:
            problem = f"{source}: {twin!r} and {label!r} count as two classes"
            warn(problem, Code.DOUBTFUL_DATA, hint="if they are one, spell them alike")


def class_names(schema: TableSchema | None) -> Sequence[str] | None:
    """The names that `Classes.schema` has stored."""
    if schema is None:
        return None
    check_instance("schema", schema, TableSchema)
    return None if schema.label is None else schema[schema.label].vocabulary


def to_client_data(
    train: Listing,
    test: Listing | None,
    classes: Classes,
    decoder: Decoder,
    max_examples: int | None,
    seed: int,
) -> tuple[ClientData, ClientData | None]:
    """Decodes both splits together, so that they have one size and mode."""
    listings = [train.labelled(), *([] if test is None else [test.labelled()])]
    if not listings[0].pictures:
        raise data_error(f"{train.source} has no labelled images")
    # Clients get row numbers first, so that images are decoded in their final order, and only if they stay.
    splits = [_numbered(listing, classes, max_examples, seed) for listing in listings if listing.pictures]
    rows = [split.to_arrays() for split in splits]
    images = decoder.decode([listing.pictures[i] for listing, x in zip(listings, rows) for i in x["row"]])
    parts = []
    for split, arrays, x in zip(splits, rows, np.split(images, [len(rows[0]["row"])])):
        source = Rows(
            *columns_of({"x": x, "y": arrays["y"]}), offsets_of(split.client_sizes), schema=classes.schema()
        )
        parts.append(ClientData(tuple(split.client_ids), source))
    return parts[0], parts[1] if len(parts) > 1 else None


def _numbered(listing: Listing, classes: Classes, max_examples: int | None, seed: int) -> ClientData:
    data = ClientData.from_arrays(
        {"row": np.arange(len(listing.pictures)), "y": classes.numbers(listing)}, listing.clients
    )
    return data if max_examples is None else data.limit(max_examples, seed=seed)
