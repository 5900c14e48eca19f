"""A config's `[dp_sgd]` section, whose noise may follow from the target epsilon."""

from collections.abc import Callable
from typing import Any

from fedtypes.algorithms import DPSGD
from fedtypes.algorithms.privacy.dp_sgd import example_mechanism_of
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.experiments.config.parts import blaming
from fedtypes.simulation.experiments.config.sections import Config, DPSGDSection, Privacy
from fedtypes.simulation.experiments.config.toml import config_error
from fedtypes.simulation.training.example_budget import calibrate_dp_sgd


def with_dp_sgd(config: Config, selection: ClientSelection, build_algorithm: Callable[..., Any]) -> Any:
    """What `build_algorithm` gives, with the option `dp_sgd` if the config has that section."""
    if config.dp_sgd is None:
        return build_algorithm()
    section, privacy = DPSGDSection(**config.dp_sgd), Privacy(**config.privacy or {})

    def with_noise(noise: float) -> Any:
        process = build_algorithm(dp_sgd=DPSGD(noise, section.clip_norm, config.client["batch_size"]))
        if example_mechanism_of(process) is None:
            raise config_error(f"the algorithm {config.algorithm['kind']!r} did not use its `dp_sgd`")
        return process

    if section.noise_multiplier is not None:
        return with_noise(section.noise_multiplier)
    if privacy.target_epsilon is None:
        raise config_error("[dp_sgd] needs a `noise_multiplier`, or else `privacy.target_epsilon`")
    passes = with_noise(1.0)._example_mechanism.passes  # Only the built algorithm tells.
    with blaming("privacy"):
        noise = calibrate_dp_sgd(
            privacy.target_epsilon,
            privacy.delta,
            selection,
            max(config.rounds, 1),
            passes=max(passes, 1),
            accountant=privacy.accountant,
        )
    return with_noise(noise)
