"""FedLC (Zhang et al. 2022): logits that are calibrated to each client's label counts."""

from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    LearningProcess,
    LocalResult,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, ModelWeights, losses
from fedtypes.learning.optimizers import Optimizer


@attrs.frozen
class _FedLcRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    tau: float = attrs.field(validator=checks.number_in("[0, inf)"))
    dataset_epochs: int = attrs.field(validator=checks.integer_in(1))

    def run(self, task: ClientTask) -> LocalResult:
        model = task.model
        margins = self.tau * np.maximum(_class_counts(task) / self.dataset_epochs, 1e-8) ** -0.25

        def forward(weights: ModelWeights, batch: Any, *, training: bool, key: Any) -> Any:
            output = model.forward(weights, batch, training=training, key=key)
            return output._replace(predictions=output.predictions - margins.astype(output.predictions.dtype))

        parts = model.initial_weights, model.input_type, forward, model.loss, model.metrics
        calibrated = Model(*parts, weight_names=model.weight_names)
        return attrs.evolve(task, model=calibrated).train(self.client_optimizer)[0]


def _num_classes(model: Model) -> int:
    def predict(weights: ModelWeights, batch: Any) -> Any:
        return model.forward(weights, batch).predictions

    types = ft.learning.weights_type_from_model(model), model.input_type
    logits, loss = ft.numpy_computation(predict, *types).type_signature.result, model.loss
    shape: Any = getattr(logits, "shape", ())
    takes_logits = getattr(loss, "from_logits", False) and not isinstance(loss, losses.BinaryCrossentropy)
    message = "FedLC needs one row of logits for each example, and a categorical cross-entropy from logits"
    checks.require(takes_logits and len(shape) == 2, f"{message}: found {logits} and {loss}")
    return int(shape[1])


def _class_counts(task: ClientTask) -> Any:
    classes = np.arange(_num_classes(task.model))

    def add(counts: Any, batch: Any) -> Any:
        y = task.model.labels(batch)
        is_one_hot = y.ndim == 2 and y.shape[1] > 1
        return counts + np.sum(y if is_one_hot else y.reshape(-1, 1) == classes, axis=0, dtype=np.float32)

    return task.dataset.reduce(np.zeros(len(classes), np.float32), add)


@takes_options
def build_fed_lc(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    tau: float = 1.0,
    dataset_epochs: int = 1,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Federated averaging in which a client with `n` examples of a class takes `tau·n^(-1/4)` from its logit.

    For a class that it lacks, `n` is 1e-8. The `train` metrics are those of the calibrated logits, and
    evaluation has the plain ones. `build_algorithm` describes the options.

    Args:
        dataset_epochs: How often a client's dataset holds each example: a `ClientSelection`'s `epochs`.
            A config fills it in.
    """
    message = "FedLC changes the logits, so it needs a model that is converted to native kernels"
    checks.require(getattr(model, "converted", True), message)
    rule = _FedLcRule(client_optimizer, tau, dataset_epochs)
    return build_algorithm(model, rule, server_optimizer, **options)
