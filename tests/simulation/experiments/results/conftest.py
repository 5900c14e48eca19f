import json
from pathlib import Path

import pytest

CONFIG = {
    "data": {"kind": "digits"},
    "model": {"layers": ["Dense"], "loss": "MeanSquaredError"},
    "client_optimizer": {"learning_rate": 0.1},
}


@pytest.fixture
def write_run(shell):
    """Writes the folder of a run by hand. Each round has 4 uploads of 10 bytes, and downloads of 25."""

    def write(folder, accuracies, *, status="finished", clients=None, record=None, **config):
        last = len(accuracies) - 1
        whole = {
            "format_version": 1,
            "versions": [{"fedtypes": "1"}],
            "data": ["a", "b"],
            "config": CONFIG | {"seed": 0, "rounds": last} | config,
            "traffic": {"upload": 10, "download": 25, "between_peers": []},
        }
        if status != "unfinished":
            ending = {"last_round": last, "model_round": last, "scores": {}}
            whole["result"] = ending | {"diverged": status == "diverged"}
        Path(folder).mkdir(parents=True)
        Path(folder, "run.json").write_text(json.dumps(whole | (record or {})))
        rows = "".join(f"{n},{x},{1 - x},{4 * n}\n" for n, x in enumerate(accuracies))
        Path(folder, "metrics.csv").write_text(f"round_number,test/accuracy,test/loss,uploads\n{rows}")
        if clients:
            rows = "".join(f"c{n},{x},{1 - x},{size}\n" for n, (x, size) in enumerate(clients))
            header = "client_id,test/accuracy,test/loss,test/num_examples\n"
            Path(folder, "client_metrics.csv").write_text(header + rows)

    return write
