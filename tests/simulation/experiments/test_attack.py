"""The [attack] section of a config."""

import pytest

FLIP = ["rounds=1", "attack.kind=sign_flip"]


def last(shell, folder, *settings):
    shell.ok("run", "small.toml", "--out", folder, set=settings)
    return shell.rows(folder)[-1]


def test_the_hostile_clients_are_a_share_or_a_list_and_a_share_of_none_is_the_clean_run(shell):
    clean = last(shell, "clean", "rounds=1")
    for folder, who, count in [
        ("none", "share=0", "0"),
        ("half", "share=0.5", "2"),
        ("one", "clients=[3]", "1"),
    ]:
        row = last(shell, folder, *FLIP, f"attack.{who}")
        assert row["train/hostile_clients"] == count
        assert (row["test/loss"] == clean["test/loss"]) == (count == "0")
    shell.ok("run", "half/config.toml", "--out", "again")
    assert shell.weights("again") == shell.weights("half")


def test_a_backdoor_succeeds_unless_it_is_clipped(shell):
    attack = ["rounds=2", 'attack={kind="model_replacement", target=7, share=0.25, poison_fraction=1.0}']
    clipped = 'aggregator={kind="clipping", clipping_norm=0.05, inner="mean"}'
    assert float(last(shell, "open", *attack)["test/backdoor_success_rate"]) > 0.9
    assert float(last(shell, "clipped", *attack, clipped)["test/backdoor_success_rate"]) < 0.5


def test_personal_models_show_a_backdoor_only_if_it_reaches_the_honest_clients(shell):
    attack = ["rounds=2", 'attack={kind="backdoor", target=7, share=0.25, poison_fraction=1.0, boost=20}']
    shared = last(shell, "shared", *attack, 'algorithm.local_weights=["dense/bias"]')
    alone = last(shell, "alone", *attack, "algorithm.kind=local_training")
    assert float(shared["test/backdoor_success_rate"]) > 0.9
    assert float(alone["test/backdoor_success_rate"]) < 0.2


def test_fed_lc_counts_each_example_once_however_many_epochs_there_are(shell):
    lc = ["rounds=1", "algorithm.kind=fed_lc", "client.shuffle=false"]
    repeated, own = (
        last(shell, "a", *lc, "client.epochs=3"),
        last(shell, "b", *lc, "client.settings.epochs=3"),
    )
    assert float(repeated["test/loss"]) == pytest.approx(float(own["test/loss"]), rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (FLIP, "must say, in one way, which clients are hostile"),
        ([*FLIP, "attack.share=0.5", "attack.clients=[0]"], "in one way"),
        ([*FLIP, "attack.share=0.01"], "makes none of the 4 clients hostile"),
        ([*FLIP, "attack.share=20"], "`share` must be a number in [0, 1]"),
        ([*FLIP, "attack.clients=[9]"], "there is no client '9'"),
        (["attack.share=0.5"], "`attack` needs a `kind`"),
        (["client.settings.hostile=true"], "there is no attack"),
        (["algorithm.attack=sign_flip"], "there is no key `algorithm.attack`"),
    ],
)
def test_no_run_ignores_its_attack(shell, settings, words):
    assert words in shell.fails("run", "small.toml", "--out", "run", set=settings)
