import pytest

jax = pytest.importorskip("jax", reason="needs the extra `jax`")


@pytest.fixture
def compilations(monkeypatch):
    """The text of each program that is lowered, whether or not a cache then has it."""
    texts, original = [], jax.stages.Traced.lower

    def lower(traced, *args, **options):
        lowered = original(traced, *args, **options)
        texts.append(lowered.as_text())
        return lowered

    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    return texts
