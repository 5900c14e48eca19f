"""What to write for the arguments and the names of Keras that layers, losses and the like lack."""

from types import ModuleType

from fedtypes.core.porting import explain_attributes, explain_module
from fedtypes.learning import layers, losses, metrics, models, optimizers
from fedtypes.learning.model import Model

_INPUT = "a model's `input_type` gives the shape, as in `from_layers(layers, input_type, loss)`"
_OWN_LAYER = "subclass `layers.Layer`, or write the model in Keras and use `from_keras_model`"
_WEIGHTS = "the weights are values: start from `model.initial_weights`, and see `model.weights_by_name`"
_TRAINING = "train with a process, such as that of `ft.algorithms.build_weighted_fed_avg(model, optimizer)`"
_SETTINGS = {"get_config from_config": "its settings are its attributes"}

_LAYER_ARGUMENTS = {
    "input_shape input_dim input_length batch_input_shape batch_shape batch_size": _INPUT,
    "dtype autocast": "weights take the float dtype of the layer's input, so set that in `input_type`",
    "kernel_regularizer bias_regularizer recurrent_regularizer embeddings_regularizer depthwise_regularizer "
    "beta_regularizer gamma_regularizer activity_regularizer": (
        "give the optimizer a `weight_decay`, or return a `penalty` in the `ForwardOutput` of a model"
    ),
    "kernel_constraint bias_constraint recurrent_constraint embeddings_constraint depthwise_constraint "
    "beta_constraint gamma_constraint": "project the weights in the `next` of an `Optimizer` of yours",
    "weights": "give an initializer, which may be a function of a key, a shape and a dtype",
    "seed": "leave it out: weights come from the model's `seed`, and draws from the process's",
    "dropout recurrent_dropout": "put a `Dropout` layer before it",
    "stateful": "a layer keeps no state between batches",
    "unroll implementation use_cudnn fused synchronized": "leave it out: the compiler chooses how it runs",
}
_LAYER_NAMES = {
    "Input InputLayer": f"leave it out: {_INPUT}",
    "ReLU LeakyReLU ELU": "write `Activation`, with a name or a function",
    "Add Concatenate Multiply Average": "write `Residual`, or join the branches in a `Composite`",
    "Lambda": "write `Activation(function)`, or subclass `Layer`",
    "Convolution1D Convolution2D": "write `Conv1D` or `Conv2D`",
    "TimeDistributed": "leave it out for `Dense`, which works on the last axis",
    "Conv3D Conv1DTranspose Conv2DTranspose SeparableConv2D MaxPool1D MaxPooling1D AveragePooling1D "
    "GlobalMaxPooling1D GlobalMaxPooling2D UpSampling2D SimpleRNN Bidirectional PReLU Permute": _OWN_LAYER,
}
_LAYER_ATTRIBUTES = {
    "weights trainable_weights non_trainable_weights variables trainable_variables get_weights set_weights "
    "count_params kernel bias": f"a layer holds no weights. In a model, {_WEIGHTS}",
    "build add_weight": "a layer gives its weights from `initialize(key, input_type)`",
    "input_shape compute_output_shape": "`model.summary()` shows each layer's output type",
    "add_loss": "return a `penalty` in the `ForwardOutput` of a model",
    **_SETTINGS,
}

_SCORE_ARGUMENTS = {
    "name": "leave it out: a model reports its loss as `loss`",
    "dtype": "leave it out: the dtype follows that of the predictions",
    "axis": "the classes must be on the last axis",
    "sample_weight": "give each batch a field `sample_weight`",
}
_OWN_LOSS = "a function of labels and predictions that gives each example's loss serves as a loss"
_LOSS_NAMES = {"Huber Hinge SquaredHinge KLDivergence LogCosh Poisson CosineSimilarity": _OWN_LOSS}
_METRIC_NAMES = {
    "Accuracy": "write `SparseCategoricalAccuracy`, `CategoricalAccuracy` or `BinaryAccuracy`",
    "Mean Sum": "write `MeanMetricWrapper(function)`, or subclass `Metric`",
}
_METRIC_ATTRIBUTES = {
    "update_state result reset_state reset_states merge_state variables": (
        "a metric keeps no state: add up the `sums` of batches, and give the total to `finalize`"
    ),
    **_SETTINGS,
}

_OPTIMIZER_ARGUMENTS = {
    "clipnorm global_clipnorm clipvalue": "write `clip_norm`, which bounds the global norm of the gradients",
    "rho": "write `decay`",
    "initial_accumulator_value": "write `initial_preconditioner_value`",
    "weight_decay": "`build_sgdm` and `build_adamw` have it",
    "decay": "give the optimizer and a schedule to `schedule_learning_rate`",
    "name jit_compile": "leave it out",
}
_OPTIMIZER_NAMES = {
    "SGD": "write `build_sgdm`",
    **{name: f"write `build_{name.lower()}`" for name in ("Adagrad", "Adam", "AdamW", "RMSprop")},
    "schedules": "give `schedule_learning_rate` a function of the step, such as a `cosine_schedule`",
}
_OPTIMIZER_ATTRIBUTES = {
    "apply_gradients minimize": "write `state, weights = optimizer.next(state, weights, gradients)`",
    "variables iterations": "an optimizer's state is a value, which `initialize` and `next` give",
    **_SETTINGS,
}

_MODEL_ARGUMENTS = {
    "input_spec dummy_batch": "write `input_type`, which comes before the loss",
    "keras_model": "write `model`",
    "loss_weights": "give one loss function that weighs the outputs",
    "optimizer": _TRAINING,
}
_MODEL_ATTRIBUTES = {
    "compile fit train_on_batch": _TRAINING,
    "weights trainable_weights non_trainable_weights variables trainable_variables non_trainable_variables "
    "get_weights set_weights count_params": _WEIGHTS,
    "save save_weights load_weights": "store the arrays of `weights_by_name`, for `weights_from_names`",
    "add": "give all layers to `from_layers` at once",
    "layers get_layer": "`model.summary()` lists them, and `model.features` gives a layer's input",
    "input_spec": "write `input_type`",
    "forward_pass test_on_batch": "write `model.evaluate(weights, batch)`",
    "predict_on_batch": "write `model.predict(weights, x)`",
    "report_local_outputs report_local_unfinalized_metrics metric_finalizers reset_metrics": (
        "add up the `metrics` of `model.evaluate`, and give the total to `model.finalize_metrics`"
    ),
}


def add_hints(learning: ModuleType) -> None:
    """Adds all hints to the package `learning`."""
    explain_module(layers, _LAYER_NAMES, _LAYER_ARGUMENTS)
    explain_module(losses, _LOSS_NAMES, _SCORE_ARGUMENTS)
    explain_module(metrics, _METRIC_NAMES, _SCORE_ARGUMENTS)
    explain_module(optimizers, _OPTIMIZER_NAMES, _OPTIMIZER_ARGUMENTS)
    explain_module(models, {}, _MODEL_ARGUMENTS)
    explain_module(learning, {"Sequential": "write `from_layers`"}, _MODEL_ARGUMENTS)
    explain_attributes(layers.Layer, _LAYER_ATTRIBUTES)
    explain_attributes(layers.Sequential, {"add pop": "give it all its layers at once"})
    explain_attributes(losses.Loss, _SETTINGS)
    explain_attributes(metrics.Metric, _METRIC_ATTRIBUTES)
    explain_attributes(optimizers.Optimizer, _OPTIMIZER_ATTRIBUTES)
    explain_attributes(Model, _MODEL_ATTRIBUTES)
