"""The training clients and the test data that a config describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import describe, tree_map
from fedtypes.core.types.relations import check_assignable
from fedtypes.simulation.data.census import count_classes, labels_of
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.readers.files import read_bytes
from fedtypes.simulation.data.sources import Rows, columns_of, offsets_of
from fedtypes.simulation.data.tables.schema import TableSchema
from fedtypes.simulation.experiments.config.imports import keywords_of
from fedtypes.simulation.experiments.config.parts import blaming, build, maker
from fedtypes.simulation.experiments.config.sections import Config, HeldOut
from fedtypes.simulation.experiments.config.toml import Table, config_error

_TEST_FRACTION = 0.2
_LOSSES_OF_CLASSES = ("SparseCategoricalCrossentropy", "CrossEntropyLoss", "NLLLoss")


@attrs.frozen
class Population:
    """The data of a run, and the schema that was fitted to its training part if it is a table."""

    train: ClientData
    test: ClientData
    schema: TableSchema | None
    is_fitted: bool
    """Whether the schema was computed from the rows, and not supplied."""
    tests_each_client: bool
    """Whether the test data belongs to the training clients, as personal models need."""
    num_classes: int | None = attrs.field()

    @num_classes.default
    def _count_classes(self) -> int | None:
        if self.schema is not None and self.schema.num_classes is not None:
            return self.schema.num_classes
        return max(filter(None, map(count_classes, (self.train, self.test))), default=None)


def load_population(config: Config) -> Population:
    """Reads the data, holds out the test part, and partitions the rest; or partitions first."""
    if config.data["kind"] == "leaf" and _takes_classes(config.model):
        config = attrs.evolve(config, data={"label_dtype": "int32", **config.data})
    train, test = _load(config.data, config.seed)
    held_out, is_fitted = HeldOut(**config.test), train._has_fitted_schema
    if partitions_first := _partitions_first(config, held_out):
        train, test = _hold_out(_partition(_joined(train, test), config), held_out, config)
    else:
        if test is None:
            train, test = _hold_out(train, held_out, config)
        elif (held_out.fraction, held_out.clients, held_out.path) != (None, None, None):
            raise config_error(
                f"the data {config.data['kind']!r} has its own test part, so [test] cannot choose one",
                "to join the two parts and hold out some of each client's, set `test.per_client = true`"
                if config.partition is not None and held_out.fraction is not None
                else None,
            )
        train = _partition(train, config)
    tests_each_client = partitions_first or _share_clients(train, test, config)
    if held_out.per_client and not tests_each_client:
        raise config_error(
            "`test.per_client` needs test data that belongs to the training clients",
            "hold out a `test.fraction`",
        )
    population = Population(train, test, train.schema, is_fitted, tests_each_client)
    return (
        population if config.max_examples is None else _limited(population, config.max_examples, config.seed)
    )


def _partitions_first(config: Config, held_out: HeldOut) -> bool:
    takes_fraction = (held_out.clients, held_out.path) == (None, None)
    return config.partition is not None and takes_fraction and bool(held_out.per_client)


def _share_clients(train: ClientData, test: ClientData, config: Config) -> bool:
    """A partition's ids are new, and TFF's CIFAR-100 numbers each part from 0: equal ids are then chance."""
    if config.partition is not None or config.data["kind"] == "federated_cifar100":
        return False
    return set(test.client_ids) <= set(train.client_ids)


def _joined(train: ClientData, test: ClientData | None) -> ClientData:
    """The examples of both parts."""
    if test is None:
        return train
    with blaming("test"):
        check_assignable(
            train.element_type, test.element_type, "the test part differs from the training part"
        )
        arrays = tree_map(lambda *parts: np.concatenate(parts), train.to_arrays(), test.to_arrays())
    rows = Rows(
        *columns_of(arrays),
        offsets_of([train.client_sizes.sum() + test.client_sizes.sum()]),
        schema=train.schema,
    )
    return ClientData(("0",), rows)


def _partition(data: ClientData, config: Config) -> ClientData:
    if config.partition is None:
        if len(data.client_ids) == 1:
            hint = "give `data.client_column`, or a [partition] section"
            raise config_error("nothing divides the data among clients", hint)
        return data
    data._rows("a partition")
    if (labels := labels_of(data)) is None:
        raise config_error(
            f"a partition needs examples of `x` and `y`, found {data.element_type}", "give `data.label`"
        )
    return data._partitioned(build(config.partition, "partition", {"labels": labels, "seed": config.seed}))


def _limited(whole: Population, max_examples: int, seed: int) -> Population:
    """The same clients and classes with fewer examples, so that a trial run builds what the real one does."""
    with blaming("max_examples"):
        train = whole.train.limit(max_examples, seed=seed)
        test = whole.test.limit(max(max_examples, len(whole.test.client_ids)), seed=seed)
    return attrs.evolve(whole, train=train, test=test)


def _takes_classes(model: Table) -> bool:
    """Whether its labels must be integers, as those of a ready-made model with its own loss must."""
    if (loss := model.get("loss")) is None:
        return ":" not in model["kind"]
    return str(loss["kind"] if isinstance(loss, dict) else loss).endswith(_LOSSES_OF_CLASSES)


def _load(source: Table, seed: int) -> tuple[ClientData, ClientData | None]:
    if isinstance(source.get("schema"), str):
        text = read_bytes(Path(source["schema"])).decode(errors="replace")
        source = source | {"schema": TableSchema.from_json(text)}
    loaded = build(source, "data", {"seed": seed})
    if isinstance(loaded, tuple) and len(loaded) == 2:
        return _as_client_data(loaded[0]), None if loaded[1] is None else _as_client_data(loaded[1])
    return _as_client_data(loaded), None


def _as_client_data(loaded: Any) -> ClientData:
    if isinstance(loaded, ClientData):
        return loaded
    if not isinstance(loaded, Mapping):
        wanted = "ClientData, a dict of arrays, or a pair of those for training and test"
        raise config_error(f"`data` must give {wanted}, found {describe(loaded)}")
    return ClientData.from_arrays(loaded)


def _hold_out(data: ClientData, how: HeldOut, config: Config) -> tuple[ClientData, ClientData]:
    if how.path is not None:
        takes, _ = keywords_of(maker(config.data["kind"], "data"))
        if "path" not in takes:
            raise config_error(
                f"the data {config.data['kind']!r} is not read from a path, so `test.path` cannot be"
            )
        schema = {"schema": data.schema} if data.schema is not None and "schema" in takes else {}
        return data, _load(config.data | {"path": how.path} | schema, config.seed)[0]
    with blaming("test"):
        if how.clients is not None:
            return data.train_test_client_split(how.clients, seed=config.seed)
        return data.train_test_split(how.fraction or _TEST_FRACTION, shuffle=how.shuffle, seed=config.seed)
