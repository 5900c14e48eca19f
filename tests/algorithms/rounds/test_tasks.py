"""What `task.train` takes, a rule's own server step, per-client settings, and schedules by round."""

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import layers, losses, optimizers
from tests.algorithms import linear
from tests.algorithms.linear import CLIENTS, MODEL, SIZES, START, assert_weights, iterates, run

SGD = optimizers.build_sgdm(0.1)


@attrs.frozen
class Calling(algorithms.ClientRule):
    function: object

    def run(self, task):
        return self.function(task)


def training(model=MODEL, **arguments):
    return algorithms.build_algorithm(model, Calling(lambda task: task.train(SGD, **arguments)[0]))


def mean_of(results, weights=SIZES):
    return np.average([each[-1] for each in results], 0, weights)


def test_training_starts_from_other_weights():
    process = training(weights=ft.trees.scale(MODEL.initial_weights, 2))
    assert_weights(process, run(process, CLIENTS)[0], mean_of(iterates(2 * START, c, 0.1) for c in CLIENTS))


@pytest.mark.parametrize("subset", [{"trainable": ["*/bias"]}, {"frozen": "dense/kernel"}])
def test_only_a_subset_trains(subset):
    def biases(batches):
        w = START
        for batch in batches:
            w = w - 0.1 * linear.gradient(w, batch) * (np.arange(8) >= 6)
        return [w]

    process = training(**subset)
    assert_weights(process, run(process, CLIENTS)[0], mean_of(map(biases, CLIENTS)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frozen": ["dense"]}, "no weight is left"),
        ({"trainable": ["head"]}, "no weight is called 'head'"),
        ({"passes": 2, "steps": 3}, "not both"),
        ({"extra_loss": lambda weights, batch, forward: forward.predictions}, "one float"),
    ],
)
def test_wrong_arguments_of_train_are_named(arguments, message):
    with pytest.raises(ft.FedtypesError, match=message):
        training(**arguments)


def test_steps_go_round_the_data_and_leave_the_weight(backend):
    process = training(steps=4)
    expected = mean_of(iterates(START, (4 * batches)[:4], 0.1) for batches in CLIENTS)
    assert_weights(process, run(process, [*CLIENTS, []])[0], expected)


def test_an_extra_loss_counts_in_the_gradient_alone():
    def ridge(weights, batch, forward):
        return 0.25 * ft.trees.dot(weights.trainable, weights.trainable)

    process = training(extra_loss=ridge)
    state, _ = run(process, CLIENTS)
    assert_weights(process, state, mean_of(iterates(START, c, 0.1, lambda w: 0.5 * w) for c in CLIENTS))
    alone = run(process, CLIENTS[1:2])[1]["train"]["loss"]
    assert alone == pytest.approx(np.mean(linear.errors(START, CLIENTS[1][0]) ** 2))


def test_an_extra_loss_has_a_gradient_through_the_features():
    model, batch = linear.build_model(layers.Dense(3)), CLIENTS[1][0]
    weights = model.initial_weights
    _, plain = model.loss_and_gradients(weights, batch)
    _, found = model.loss_and_gradients(weights, batch, extra_loss=lambda w, b, f: np.sum(f.features()))
    added = [batch["x"].sum(0)[:, None] * np.ones(3), np.full(3, 3), 0, 0]
    for got, base, term in zip(found, plain, added):
        np.testing.assert_allclose(got, base + term, atol=1e-5)


class Halving(algorithms.ClientRule):
    """Uploads a struct of its own, and takes a step that depends on the reports."""

    def initial_server_state(self, model):
        return np.float32(0)

    def run(self, task):
        result, _ = task.train(SGD)
        fall = ft.trees.subtract(task.weights.trainable, result.weights.trainable)
        return result._replace(update={"twice": ft.trees.scale(fall, 2)}, report=task.weight_of(result))

    def server_step(self, model, server_state, update, report, weights):
        return server_state + report + 1, ft.trees.scale(update["twice"], 0.5)


def test_a_rule_decides_the_servers_step_and_a_skipped_round_undoes_it():
    process = algorithms.build_algorithm(MODEL, Halving())
    state, metrics = run(process, CLIENTS, [[], linear.DIVERGING])
    assert_weights(process, state, linear.fed_avg_round(START, 0.1))
    assert (state.client_work.rule, metrics["finalizer"]["skipped"]) == (19, 1)
    with pytest.raises(ft.FedtypesError, match="synchronous rounds"):
        algorithms.build_fed_buff(MODEL, Halving())


class HeteroFL(algorithms.ClientRule):
    """A client holds the first `width` entries, and each entry moves by the mean of its holders."""

    def run(self, task):
        holds = (np.arange(4) < task.settings["width"]).astype(np.float32)
        result, _ = task.train(lambda state, w, g: (state, (w[0] - 2 * holds * g[0],)))
        fall = task.weights.trainable[0] - result.weights.trainable[0]
        return result._replace(update=(fall, holds))

    def server_step(self, model, server_state, update, report, weights):
        return server_state, (ft.ops.divide_no_nan(*update),)


def test_clients_of_different_widths():
    def forward(weights, batch, *, training, key):
        return batch["x"] * weights.trainable[0]

    batch_type = {"x": "float32[?,4]", "y": "float32[?,4]"}
    model = ft.learning.Model((np.full(4, 9, "f4"),), batch_type, forward, losses.MeanSquaredError())
    process = algorithms.build_algorithm(model, HeteroFL(), client_settings={"width": np.int32})
    ones = np.ones((1, 4), "f4")
    cohort = [
        ([{"x": ones, "y": ones * np.float32(y)}], {"width": n}) for y, n in (([1, 2, 3, 4], 3), (5, 1))
    ]
    assert_weights(process, run(process, cohort)[0], [3, 2, 3, 9])


def test_a_server_step_that_reads_reports_voids_epsilon():
    private = algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    process = algorithms.build_algorithm(
        MODEL, Halving(), model_aggregator=private, client_weighting="uniform"
    )
    with pytest.raises(ft.FedtypesError, match="without noise"):
        algorithms.privacy_spent(process, algorithms.PoissonSampling(0.1), 1, 1e-5)


@pytest.mark.parametrize("name", ["epochs", "steps"])
def test_clients_do_their_own_amounts_at_the_weight_of_their_data(name, backend):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, client_settings={name: np.int32})
    amounts = [1, 5, 2]
    cohort = [(batches, {name: n}) for batches, n in zip([*CLIENTS, CLIENTS[0]], [*amounts, 0])]
    seen = [(n * batches)[: n if name == "steps" else None] for batches, n in zip(CLIENTS, amounts)]
    assert_weights(process, run(process, cohort)[0], mean_of(iterates(START, each, 0.1) for each in seen))


def test_a_setting_that_is_not_declared_is_named():
    with pytest.raises(ft.FedtypesError, match="no setting 'rank'"):
        algorithms.build_algorithm(MODEL, Calling(lambda task: task.settings["rank"]))


def population():
    rows = ft.tree_map(lambda *parts: np.concatenate(parts), *(b for batches in CLIENTS for b in batches))
    return simulation.ClientData.from_arrays(rows, np.repeat([0, 1, 2], SIZES))


def test_a_rule_reads_the_settings_that_a_selection_fills():
    def weighted_by_rank(task):
        is_hostile = task.settings["role"] == "hostile"
        return task.train(SGD)[0]._replace(num_examples=np.where(is_hostile, 0, task.settings["rank"]))

    settings = {"rank": lambda name: int(name) + 1, "role": simulation.ById({1: "hostile"}, "honest")}
    selection = simulation.ClientSelection(population(), batch_size=4, settings=settings)
    process = algorithms.build_algorithm(
        MODEL, Calling(weighted_by_rank), client_settings=selection.settings_type
    )
    state = simulation.run_training_process(process, selection, 1)
    assert_weights(process, state, linear.fed_avg_round(START, 0.1, [1, 0, 3]))


BUILDERS = {
    "fed_avg": lambda sgd, **options: algorithms.build_weighted_fed_avg(MODEL, sgd, **options),
    "fed_prox": lambda sgd, **options: algorithms.build_weighted_fed_prox(MODEL, 0.5, sgd, **options),
    "mime_lite": lambda sgd, **options: algorithms.build_weighted_mime_lite(MODEL, sgd, **options),
    "fed_pa": lambda sgd, **options: algorithms.build_fed_pa(MODEL, sgd, num_epochs=2, **options),
    "scaffold": lambda sgd, **options: algorithms.build_scaffold(MODEL, sgd, **options),
    "fed_buff": lambda sgd, **options: algorithms.build_fed_buff(MODEL, sgd, buffer_size=3, **options),
    "gossip": lambda sgd, **options: algorithms.build_decentralized_sgd(
        MODEL, sgd, algorithms.topologies.ring(3), **options
    ),
}


def trained(process, rounds, **options):
    selection = simulation.ClientSelection(population(), batch_size=4, **options)
    return linear.flat(process.get_model_weights(simulation.run_training_process(process, selection, rounds)))


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_every_builder_takes_a_schedule_and_settings(build):
    process = build(
        optimizers.build_sgdm(7.0),
        client_learning_rate_fn=lambda round_num: np.where(round_num < 1, 0.1, 7.0),
        client_settings={"epochs": np.int32},
    )
    expected = trained(build(SGD), 1, epochs=2)
    np.testing.assert_allclose(trained(process, 1, settings={"epochs": 2}), expected, rtol=1e-5)


def test_the_schedule_follows_the_round():
    process = BUILDERS["fed_avg"](SGD, client_learning_rate_fn=optimizers.step_schedule(0.2, 1, 0.25))
    expected = linear.fed_avg_round(linear.fed_avg_round(START, 0.2), 0.05)
    assert_weights(process, run(process, CLIENTS, CLIENTS)[0], expected)
    with pytest.raises(ft.FedtypesError, match="no client's rate"):
        algorithms.build_fed_sgd(MODEL, client_learning_rate_fn=lambda round_num: 0.1)


@pytest.mark.parametrize("name", ["fed_avg", "fed_buff"])
def test_the_loop_ignores_no_setting(name):
    with pytest.raises(ft.FedtypesError, match="does not take the clients' setting 'epochs'"):
        trained(BUILDERS[name](SGD), 1, settings={"epochs": 2})
    with pytest.raises(ft.FedtypesError, match="needs the setting 'rank'"):
        trained(BUILDERS[name](SGD, client_settings={"rank": np.int32}), 1)


def test_settings_do_not_void_epsilon():
    private = algorithms.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    settings = {"epochs": simulation.ByShare([1, 3])}
    sampler, log = simulation.PoissonSampler(3, 0.5), ft.program.MemoryReleaseManager()
    selection = simulation.ClientSelection(population(), sampler, batch_size=4, settings=settings)
    process = algorithms.build_unweighted_fed_avg(
        MODEL, SGD, model_aggregator=private, client_settings=selection.settings_type
    )
    simulation.run_training_process(process, selection, 2, delta=1e-5, metrics_managers=[log])
    expected = algorithms.privacy_spent(process, algorithms.PoissonSampling(0.5), 2, 1e-5).epsilon
    assert log.values()[2]["privacy"]["epsilon"] == pytest.approx(expected)
