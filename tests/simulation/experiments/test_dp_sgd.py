"""The `[dp_sgd]` section of a config."""

import pytest

pytest.importorskip("dp_accounting")
RUN = ("run", "small.toml", "--out", "run")
PRIVATE = ["partition.num_clients=1", "client.batch_size=50", "dp_sgd.clip_norm=1"]


def test_the_noise_follows_from_the_target_and_then_the_rounds_are_fixed(shell):
    settings = [*PRIVATE, "privacy.target_epsilon=2"]
    assert "for each example" in shell.ok(*RUN, set=settings)
    epsilons = [float(row["privacy/epsilon"]) for row in shell.rows("run")]
    assert epsilons == sorted(set(epsilons)) and len(epsilons) == 4 and 1.99 < epsilons[-1] <= 2
    assert "calibrated to its rounds" in shell.fails(*RUN, set=[*settings, "rounds=4"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "needs a `noise_multiplier`"),
        (["dp_sgd.noise_multiplier=-1"], "noise_multiplier"),
        (["dp_sgd.noise_multiplier=1", "algorithm={kind='fed_async'}"], "takes no [dp_sgd]"),
    ],
)
def test_mistakes_name_their_key(shell, settings, message):
    assert message in shell.fails(*RUN, set=[*PRIVATE, *settings])
