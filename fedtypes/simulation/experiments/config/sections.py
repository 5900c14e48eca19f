"""The keys of a config."""

import fnmatch
import os
from pathlib import Path
from typing import Any

import attrs

from fedtypes.core.checks import check_instance, check_integer, check_number, number_in
from fedtypes.runtime.backend import BACKENDS
from fedtypes.simulation.experiments.config.attack import resolve_attack
from fedtypes.simulation.experiments.config.catalogue import PRIVATE_AGGREGATORS, kinds_for
from fedtypes.simulation.experiments.config.imports import keywords_of
from fedtypes.simulation.experiments.config.keys import join
from fedtypes.simulation.experiments.config.parts import blaming, maker, nested_parts, resolve_arguments
from fedtypes.simulation.experiments.config.personal import has_personal_models, with_tests_per_client
from fedtypes.simulation.experiments.config.schedules import with_shared_rates
from fedtypes.simulation.experiments.config.settings import build_settings
from fedtypes.simulation.experiments.config.toml import Table, config_error, inline
from fedtypes.simulation.training.stopping import EarlyStopping

VERSION = 1
_PATHS = ("data.path", "data.folder", "data.schema", "test.path", "clock.*.path")
# The keywords by which an algorithm may take each of these sections.
ALGORITHM_KEYWORDS = {
    "client_optimizer": ("client_optimizer", "base_optimizer"),
    "server_optimizer": ("server_optimizer",),
    "aggregator": ("model_aggregator",),
}


def _count(default: int | None, least: int = 1) -> Any:
    def check(_: object, field: Any, value: Any) -> None:
        if value is not None:
            check_integer(field.name, value, least)

    return attrs.field(default=default, validator=check)


def _backend(name: str) -> str:
    if name not in BACKENDS:
        raise config_error(f"`backend` must be one of {', '.join(BACKENDS)}, found {inline(name)}")
    return name


@attrs.frozen(kw_only=True)
class Client:
    """How a client goes through its data in a round."""

    batch_size: int = _count(20)
    epochs: int = _count(1)
    shuffle: bool = True
    drop_remainder: bool | None = None
    settings: Table | None = None

    def __attrs_post_init__(self) -> None:
        if self.drop_remainder is not None:
            check_instance("drop_remainder", self.drop_remainder, bool)


@attrs.frozen(kw_only=True)
class HeldOut:
    """Where the test data comes from, if the source has none of its own: at most one of the first three.

    With `per_client`, all examples are partitioned, those of a source's own test part too, and then each
    client holds out the `fraction`. That is the default if any algorithm of the sweep has personal models.
    """

    fraction: float | None = None
    clients: int | None = _count(None)
    path: str | None = None
    per_client: bool | None = None
    shuffle: bool = True
    batch_size: int = _count(500)

    def __attrs_post_init__(self) -> None:
        if sum(way is not None for way in (self.fraction, self.clients, self.path)) > 1:
            raise config_error("give only one of `fraction`, `clients` and `path`")
        if self.per_client is not None:
            check_instance("per_client", self.per_client, bool)
        if self.fraction is not None:
            check_number("fraction", self.fraction, "(0, 1)")


@attrs.frozen(kw_only=True)
class Preprocessing:
    """The layers without weights through which inputs pass on their way to the model."""

    layers: list[Table] = attrs.field(
        factory=list, validator=lambda _, __, x: check_instance("layers", x, list)
    )


@attrs.frozen(kw_only=True)
class Privacy:
    """The budget. Without a `noise_multiplier` in the aggregator, the one that meets the target is found."""

    delta: float = 1e-5
    target_epsilon: float | None = None
    accountant: str = "rdp"


@attrs.frozen(kw_only=True)
class DPSGDSection:
    """Without a `noise_multiplier`, the one that meets the target of `[privacy]` is found."""

    clip_norm: float = attrs.field(validator=number_in("(0, inf)"))
    noise_multiplier: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(number_in("[0, inf)"))
    )


@attrs.frozen(kw_only=True)
class Config:
    """A resolved config. Its sections are tables, and None if they were left out."""

    version: int = VERSION
    seed: int = _count(0, least=0)
    rounds: int = _count(100, least=0)
    rounds_per_evaluation: int = _count(1)
    rounds_per_checkpoint: int = _count(10)
    max_examples: int | None = _count(None)
    track_memory: bool = False
    backend: str | None = attrs.field(default=None, converter=attrs.converters.optional(_backend))
    data: Table
    test: Table
    partition: Table | None = None
    sampler: Table | None = None
    client: Table
    preprocessing: Table | None = None
    model: Table
    algorithm: Table
    client_optimizer: Table | None = None
    server_optimizer: Table | None = None
    aggregator: Table | None = None
    attack: Table | None = None
    clock: Table | None = None
    dp_sgd: Table | None = None
    privacy: Table | None = None
    early_stopping: Table | None = None

    def as_table(self) -> Table:
        return attrs.asdict(self, filter=lambda _, value: value is not None)

    def calibrates_noise(self) -> bool:
        """Whether some noise follows from the target epsilon and the rounds."""
        leaves_noise_open = self.dp_sgd is not None and "noise_multiplier" not in self.dp_sgd
        return leaves_noise_open or self.uncalibrated_aggregator() is not None

    def uncalibrated_aggregator(self) -> Table | None:
        """The private aggregator whose noise is to follow from the target epsilon and the rounds, if any."""
        if "target_epsilon" not in (self.privacy or {}):
            return None
        parts = (part for section in (self.aggregator, self.algorithm) for part in nested_parts(section))
        return next(
            (p for p in parts if p["kind"] in PRIVATE_AGGREGATORS and "noise_multiplier" not in p), None
        )


# The sections that have no `kind`, and the class that each one's keys make.
_PLAIN_SECTIONS = {
    "client": Client,
    "test": HeldOut,
    "preprocessing": Preprocessing,
    "dp_sgd": DPSGDSection,
    "privacy": Privacy,
    "early_stopping": EarlyStopping,
}


def resolve_config(given: Table) -> Config:
    """Checks every key, and fills in the defaults."""
    if given.get("version", VERSION) != VERSION:
        found = inline(given["version"])
        raise config_error(f"this fedtypes reads configs of version {VERSION}, and this one has {found}")
    if has_personal_models(given):
        given = with_tests_per_client(given)
    sections = {name: value for name, value in given.items() if name != "attack"}
    table = resolve_arguments(Config, _with_default_kinds(with_shared_rates(sections)), "")
    for name, value in table.items():
        if (name in _PLAIN_SECTIONS or kinds_for(name)) and not isinstance(value, dict):
            raise config_error(
                f"`{name}` must be a section, found {inline(value)}", f"write `[{name}]` above its keys"
            )
    for name in ("data", "model"):
        if name not in table:
            raise config_error(
                f"the config has no [{name}] section", "examples/configs/digits.toml is a whole one"
            )
    for name, section in _PLAIN_SECTIONS.items():
        if name in table:
            defaults = (
                {"monitor": "test/loss", "restore_best_weights": True} if section is EarlyStopping else {}
            )
            table[name] = resolve_arguments(section, defaults | table[name], name)
            with blaming(name):
                section(**table[name])
    settings = build_settings(table["client"].get("settings", {}))
    if "attack" in given:
        table["attack"] = resolve_attack(given["attack"], settings)
    _check_algorithm_takes_sections(table)
    return Config(**table)


def _with_default_kinds(given: Table) -> Table:
    table = {"test": {}, "client": {}, "algorithm": {}, **given}
    defaults = {"algorithm": "weighted_fed_avg", "sampler": "uniform", "client_optimizer": "sgdm"}
    for name, kind in (defaults | {"server_optimizer": "sgdm", "model": "layers"}).items():
        if isinstance(table.get(name), dict):
            table[name] = {"kind": kind, **table[name]}
    server = table.get("server_optimizer")
    if isinstance(server, dict) and server["kind"] == "sgdm":  # At the server, SGD's neutral rate is 1.
        table["server_optimizer"] = {"learning_rate": 1.0, **server}
    return table


def _check_algorithm_takes_sections(table: Table) -> None:
    algorithm = table["algorithm"]
    takes, _ = keywords_of(maker(algorithm["kind"], "algorithm"))
    if table["client"].get("settings") and "client_settings" not in takes:
        hint = "give it the parameter `client_settings`, and pass that on to the builder"
        raise config_error(f"the algorithm {algorithm['kind']!r} takes no [client.settings]", hint)
    for section, keywords in (ALGORITHM_KEYWORDS | {"dp_sgd": ("dp_sgd",), "attack": ("attack",)}).items():
        if section in table and not any(keyword in takes for keyword in keywords):
            raise config_error(
                f"the algorithm {algorithm['kind']!r} takes no [{section}]", "remove that section"
            )
        if section in table and (twice := [keyword for keyword in keywords if keyword in algorithm]):
            raise config_error(
                f"[{section}] and `algorithm.{twice[0]}` set the same thing", "remove one of them"
            )


def anchor_paths(table: Table, folder: Path, at: str = "") -> Table:
    """A copy in which the paths of data files are absolute, having been relative to `folder`."""

    def anchor(value: Any, key: str) -> Any:
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in _PATHS):
            if not isinstance(value, str):
                raise config_error(f"`{key}` must be a path, found {inline(value)}")
            return os.path.abspath(folder / os.path.expanduser(value))
        if isinstance(value, list):
            return [anchor(item, join(key, str(index))) for index, item in enumerate(value)]
        return anchor_paths(value, folder, key) if isinstance(value, dict) else value

    return {name: anchor(value, join(at, name)) for name, value in table.items()}
