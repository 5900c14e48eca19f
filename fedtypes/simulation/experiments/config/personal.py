"""Only its own client can test a personal model, so such models change the default of `test.per_client`."""

from fedtypes.simulation.experiments.config.catalogue import PERSONAL_ALGORITHMS
from fedtypes.simulation.experiments.config.toml import Table


def has_personal_models(given: Table) -> bool:
    """Whether the algorithm of a config, which need not be whole or checked, is known to have them."""
    algorithm = given.get("algorithm")
    part = algorithm if isinstance(algorithm, dict) else {"kind": algorithm}
    return bool(part.get("local_weights")) or str(part.get("kind")) in PERSONAL_ALGORITHMS


def with_tests_per_client(given: Table) -> Table:
    """A copy in which each client of a partition has test data, unless `[test]` says where that is."""
    test = given.get("test", {})
    is_open = isinstance(test, dict) and test.keys().isdisjoint(("per_client", "clients", "path"))
    return given | {"test": test | {"per_client": True}} if is_open and "partition" in given else given
