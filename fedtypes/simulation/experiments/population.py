"""The training clients and the test data that a config describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from fedtypes.core.containers import describe
from fedtypes.simulation.data.census import count_classes, labels_of
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.readers.files import read_bytes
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

    @property
    def num_classes(self) -> int | None:
        if self.schema is not None and self.schema.num_classes is not None:
            return self.schema.num_classes
        return max(filter(None, map(count_classes, (self.train, self.test))), default=None)


def load_population(config: Config) -> Population:
    """Reads the data, holds out the test part, and partitions the rest."""
    if config.data["kind"] == "leaf" and _takes_classes(config.model):
        config = attrs.evolve(config, data={"label_dtype": "int32", **config.data})
    train, test = _load(config.data, config.seed)
    held_out = HeldOut(**config.test)
    if test is None:
        train, test = _hold_out(train, held_out, config)
    elif (held_out.fraction, held_out.clients, held_out.path) != (None, None, None):
        raise config_error(
            f"the data {config.data['kind']!r} has its own test part, so [test] cannot choose one"
        )
    if config.partition is None:
        if len(train.client_ids) == 1:
            hint = "give `data.client_column`, or a [partition] section"
            raise config_error("nothing divides the data among clients", hint)
        return Population(train, test, train.schema, train._has_fitted_schema)
    arrays, labels = train.to_arrays(), labels_of(train)
    if labels is None:
        raise config_error(
            f"a partition needs examples of `x` and `y`, found {train.element_type}", "give `data.label`"
        )
    parts = build(config.partition, "partition", {"labels": labels, "seed": config.seed})
    return Population(ClientData.from_partition(arrays, parts), test, train.schema, train._has_fitted_schema)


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
        return _as_client_data(loaded[0]), _as_client_data(loaded[1])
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
