"""What a run prints before and after its rounds."""

import math
import sys

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.spans import Span
from fedtypes.simulation.data.census import count_examples
from fedtypes.simulation.experiments.assembly import Experiment
from fedtypes.simulation.experiments.records import WEIGHTS
from fedtypes.simulation.experiments.results.runs import Run
from fedtypes.simulation.training.divergence import REMEDY
from fedtypes.simulation.training.export import personal_path
from fedtypes.simulation.training.rounds import Outcome


def introduce(experiment: Experiment) -> None:
    config, train = experiment.setup.config, experiment.setup.population.train
    examples = count_examples(train)
    size = f"{len(train.client_ids):,} clients" + (f" with {examples:,} examples" if examples else "")
    print(f"{config.algorithm['kind']} on {config.data['kind']}: {size}. The type of a round:")
    print(f"\n{experiment.a_round.type_signature.formatted_representation()}\n", flush=True)


def conclude(experiment: Experiment, outcome: Outcome, run: Run) -> None:
    if run.folder is not None and personal_path(path := run.folder / WEIGHTS).exists():
        print(f"The clients' personal weights are in {personal_path(path)}, and the shared ones in {path}.")
    if outcome.first_round:
        print(f"Resumed from the checkpoint of round {outcome.first_round}.")
    if outcome.reason:
        print(f"Stopped after round {outcome.last_round}: {outcome.reason}.")
    if outcome.model_round != outcome.last_round:
        print(f"The weights and the results are those of the best round, {outcome.model_round}.")
    if experiment.budget is not None:
        spent = experiment.budget.totals(outcome.last_round)
        guarantee = f"Epsilon {spent['epsilon']:.4g} at delta {spent['delta']:g}"
        unit = ", for each example" if spent.get("unit") == "example" else ""
        print(f"{guarantee}{unit}. Not covered: {spent['not_covered']}")
    print("", *_scores(run), sep="\n", flush=True)
    if cause := _divergence(run):
        print(FedtypesValueError(cause, Code.NAN, hint=REMEDY, span=Span("", 0)), file=sys.stderr)


def summary(run: Run) -> str:
    """A run's main result in one line."""
    cause = _divergence(run)
    return _scores(run)[-1] + (f" ({cause})" if cause else "")


def _divergence(run: Run) -> str | None:
    result = run._record["result"]
    if result["diverged"]:
        return "training has diverged"
    return "the held-out loss is not finite" if result["scores"]["test/loss"] is None else None


def _scores(run: Run) -> list[str]:
    """A line for each test metric that is a number. The last is the accuracy, if there is one."""
    scores = {name.removeprefix("test/"): x for name, x in run._record["result"]["scores"].items()}
    return [
        f"Held-out {name}: {math.nan if x is None else x:{'.2%' if name == 'accuracy' else '.4g'}}"
        for name, x in sorted(scores.items(), key=lambda item: item[0] == "accuracy")
        if name != "num_examples"
    ]
