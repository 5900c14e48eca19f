"""What types alone say of each process in `examples/algorithms.py`: its signature, traffic and flow."""

import runpy
from pathlib import Path

import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.cli import main

SOURCE = Path(__file__).parents[2] / "examples" / "algorithms.py"
EXAMPLES = runpy.run_path(str(SOURCE))

TRAINABLE = "<float32[64,10],float32[10]>"
WEIGHTS = f"<trainable={TRAINABLE},non_trainable=<>>"
BATCHES = "<x=float32[?,64],y=int32[?]>*"
SCORES = "loss=float32,accuracy=float32,num_examples=int64"
TRAIN = f"{SCORES},non_finite_clients=int32"
HOSTILE = f"<dataset={BATCHES},settings=<hostile=bool>>"
ATTACKED = f"{SCORES},hostile_clients=int32,non_finite_clients=int32"
MEAN_STATE, MEAN_MEASURES = "<value_sum_process=<>,weight_sum_process=<>>", "<mean_value=<>,mean_weight=<>>"
QUANTILE = "<estimate=float32,key=uint64>"
NOISE_MEASURES = "<clipping_norm=float32,noise_stddev=float32>"
CENTER_MEASURES = "<last_step_norm=float32,non_finite_count=int32,too_few_clients=int32>"
TRIE = "<nodes=int64[10,1465],round_num=int32>@SERVER"
MOMENTUM = f"<accumulator={TRAINABLE}>"
ADAM = f"<step=int32,accumulator={TRAINABLE},preconditioner={TRAINABLE}>"
CONTROL = f"<variate={TRAINABLE},num_clients=int32>"
PLATEAU = (
    "<learning_rate=float32,monitor=str,decay_factor=float32,minimize=bool,min_delta=float32,min_lr=float32,"
    "patience=int32,cooldown=int32,metrics_window=float32[5],best=float32,wait=int32,cooldown_counter=int32>"
)
OBSERVER = f"<global_model_weights={WEIGHTS},key=uint64,round_num=int32>@SERVER"
RESEARCH = ("server_state", "federated_dataset")


def learning(
    *,
    rule="<>",
    work=None,
    aggregator=(MEAN_STATE, MEAN_MEASURES),
    finalizer="<>",
    train=TRAIN,
    metrics=None,
    kept=None,
    names=("state", "client_data"),
    weights=WEIGHTS,
    data=BATCHES,
):
    work = work or f"<rule={rule},key=uint64,metrics_aggregator=<>>"
    state = (
        f"<global_model_weights={weights},distributor=<>,client_work={work},aggregator={aggregator[0]},"
        f"finalizer={finalizer},round_num=int32>@SERVER"
    )
    verdict = "<skipped=int32,update_non_finite=int32>"
    metrics = metrics or f"<train=<{train}>,aggregator={aggregator[1]},finalizer={verdict}>@SERVER"
    last = f",client_states={{{kept}}}@CLIENTS" if kept else ""
    parameter = f"<{names[0]}={state},{names[1]}={{{data}}}@CLIENTS{last}>"
    return f"({parameter} -> <state={state},metrics={metrics}{last}>)"


def stepping(report, rule="<>"):
    return f"<rule={rule},key=uint64,metrics_aggregator=<>,report={report}>"


def aggregation(state="<>", measures="<>", more="", value="float32[1000]", name="value"):
    return (
        f"(<state={state}@SERVER,{name}={{{value}}}@CLIENTS{more}>"
        f" -> <state={state}@SERVER,result={value}@SERVER,measurements={measures}@SERVER>)"
    )


SIGNATURES = {
    **dict.fromkeys(["fed_avg", "unweighted_fed_avg", "fed_prox", "fed_sgd"], learning()),
    "fed_avg_m": learning(finalizer=MOMENTUM),
    **dict.fromkeys(["fed_adam", "fed_yogi"], learning(finalizer=ADAM)),
    "fed_per": learning(kept="<local_weights=<dense/bias=float32[10]>,has_trained=bool>"),
    "scheduled_fed_avg": learning(names=RESEARCH),
    "adaptive_fed_avg": learning(
        rule=PLATEAU,
        finalizer=f"<optimizer=<>,lr_callback={PLATEAU}>",
        metrics=f"<before_training=<{TRAIN}>@SERVER,during_training=<{TRAIN}>@SERVER>",
        names=RESEARCH,
    ),
    "mime_lite": learning(rule=MOMENTUM),
    "fed_pa": learning(
        train=f"{TRAIN},model_delta_zeros_percent=float32,model_delta_correction_l2_norm=float32",
        names=RESEARCH,
    ),
    "scaffold": learning(rule=CONTROL, kept=CONTROL),
    "fed_nova": learning(
        work=stepping("<float32,float32>"), data=f"<dataset={BATCHES},settings=<epochs=int32>>"
    ),
    "fed_dyn": learning(work=stepping("int32", TRAINABLE), kept=TRAINABLE),
    "q_fed_avg": learning(work=stepping("float64[3]", "float64")),
    **dict.fromkeys(["moon", "ditto"], learning(kept=WEIGHTS)),
    "fed_rep": learning(kept="<local_weights=<dense/bias=float32[10]>,has_trained=bool>"),
    **dict.fromkeys(["fed_recon", "per_fed_avg", "fine_tuning"], learning()),
    "pfedme": learning(kept=f"<weights={WEIGHTS},has_trained=bool>"),
    "ifca": learning(
        work=stepping("<sizes=int32[2],weights=float32[2]>", f"<models=<{TRAINABLE}>,optimizer=<>>"),
        train=f"{TRAIN},cluster_sizes=int32[2]",
    ),
    "local_training": learning(
        kept="<local_weights=<dense/kernel=float32[64,10],dense/bias=float32[10]>,has_trained=bool>"
    ),
    **dict.fromkeys(["fed_sam", "fed_lc"], learning()),
    "top_k_fed_avg": learning(kept=TRAINABLE),
    "hierarchical": learning(data=f"<dataset={BATCHES},settings=<edge=int32>>"),
    "backdoored": learning(data=HOSTILE, train=ATTACKED),
    "colluded": learning(data=HOSTILE, train=f"{ATTACKED},attack_skipped=int32"),
    "fed_kmeans": learning(
        weights="float32[10,64]",
        data="float32[64]*",
        work="<>",
        aggregator=("<>", "<>"),
        finalizer="float32[10]",
        train="inertia=float32,num_examples=int64,non_finite_clients=int32",
    ),
    "dp_fed_avg": learning(aggregator=(f"<clip={QUANTILE},key=uint64,round_num=int32>", NOISE_MEASURES)),
    "fed_eval": (
        f"(<state={WEIGHTS}@SERVER,client_data={{{BATCHES}}}@CLIENTS>"
        f" -> <state={WEIGHTS}@SERVER,metrics=<eval=<{SCORES}>>@SERVER>)"
    ),
    "decentralized_sgd": (
        f"(<state={OBSERVER},client_data={{{BATCHES}}}@CLIENTS,client_states={{{WEIGHTS}}}@CLIENTS,"
        "mixing={<neighbors=int32[?],weights=float64[?]>}@CLIENTS>"
        f" -> <state={OBSERVER},metrics=<train=<{TRAIN}>>@SERVER,client_states={{{WEIGHTS}}}@CLIENTS>)"
    ),
    **dict.fromkeys(["plain_sum", "top_k", "median", "trimmed_mean"], aggregation()),
    "krum": aggregation(measures="<selected=int32[1],too_few_clients=int32>"),
    **dict.fromkeys(["bulyan", "mixed_median"], aggregation(measures="<too_few_clients=int32>")),
    "geometric_median": aggregation(measures=CENTER_MEASURES),
    "centered_clipping": aggregation("float32[1000]", CENTER_MEASURES),
    "histogram": (
        "(<state=uint64@SERVER,client_keys={str*}@CLIENTS>"
        " -> <state=uint64@SERVER,result=<key=str,clients=float64>*@SERVER,measurements=<>@SERVER>)"
    ),
    "trie_hh": f"(<state={TRIE},words={{int32[10]}}@CLIENTS> -> {TRIE})",
    "mean": aggregation(MEAN_STATE, MEAN_MEASURES, ",weight={float32}@CLIENTS"),
    "unweighted_mean": aggregation(MEAN_STATE, "<mean_value=<>,mean_count=<>>"),
    "clipping": aggregation(
        f"<clipping_norm={QUANTILE},inner_agg=<>>", "<clipping=<>,clipping_norm=float32,clipped_count=int32>"
    ),
    "zeroing": aggregation(
        "<zeroing_norm=<>,inner_agg=<>>", "<zeroing=<>,zeroing_norm=float32,zeroed_count=int32>"
    ),
    "fixed_clip_mean": aggregation(
        "<>", "<max_global_norm=float32,num_clipped=int32>", ",weights={float32}@CLIENTS", name="deltas"
    ),
    "secure_sum": aggregation(
        "<>",
        "<secure_upper_clipped_count=int32,secure_lower_clipped_count=int32,"
        "secure_upper_threshold=float32,secure_lower_threshold=float32>",
    ),
    "modular_sum": aggregation("<>", "<agg_process=<>>", value="int32[1000]"),
    **dict.fromkeys(
        ["gaussian", "tree"], aggregation("<clip=<>,key=uint64,round_num=int32>", NOISE_MEASURES)
    ),
    "quantized": aggregation("uint64"),
    "rotated": aggregation("<key=uint64,inner_agg=uint64>", "<hadamard=<>>"),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert str(EXAMPLES[name].next.type_signature) == SIGNATURES[name]


def test_every_process_has_its_signature_asserted():
    processes = {name for name, value in EXAMPLES.items() if isinstance(value, ft.IterativeProcess)}
    assert processes - SIGNATURES.keys() == {"simple_fedavg", "median_norm"}


def test_the_lock_file_is_current():
    assert main(["check", str(SOURCE), "--lock", str(SOURCE.with_name("fedtypes.lock"))]) == 0


MODELS_DOWN_AND_UP = {
    "fed_avg": 1,
    "fed_prox": 1,
    "fed_sgd": 1,
    "fed_pa": 1,
    "fed_sam": 1,
    "fed_lc": 1,
    "backdoored": 1,
    "adaptive_fed_avg": 1,
    "dp_fed_avg": 1,
    **dict.fromkeys(["fed_nova", "fed_dyn", "q_fed_avg", "moon", "ditto", "per_fed_avg", "pfedme"], 1),
    "ifca": 2,
    "mime_lite": 2,
    "scaffold": 2,
}


@pytest.mark.parametrize(("name", "models"), MODELS_DOWN_AND_UP.items())
def test_a_round_is_one_trip_of_so_many_models(name, models):
    traffic = ft.analyze_traffic(EXAMPLES[name].next)
    assert traffic.round_trips == 1
    assert 0 <= traffic.download - models * 2600 < 20
    assert 0 <= traffic.upload - models * 2600 < 100


@pytest.mark.parametrize(
    ("name", "upload"),
    [
        ("plain_sum", 4000),
        ("quantized", 508),
        ("rotated", 520),
        ("top_k", 60),
        ("gaussian", 4000),
        ("clipping", 4012),
    ],
)
def test_bytes_uploaded_by_aggregators(name, upload):
    traffic = ft.analyze_traffic(EXAMPLES[name].next)
    assert (traffic.upload, traffic.round_trips) == (upload, 1)


def test_local_weights_are_never_uploaded():
    shared, personal = (ft.analyze_traffic(EXAMPLES[name].next).upload for name in ("fed_avg", "fed_per"))
    assert shared - personal == 40


@pytest.mark.parametrize("name", ["median", "trimmed_mean", "krum", "bulyan", "mixed_median"])
def test_robust_aggregators_show_that_they_collect(name):
    assert [flow.through for flow in ft.analyze_flow(EXAMPLES[name].next)] == ["federated_collect"]


@pytest.mark.parametrize("name", ["scaffold", "fed_per"])
def test_client_states_stay_on_the_client(name):
    assert {flow.destination for flow in ft.analyze_flow(EXAMPLES[name].next)} == {"server", "client"}


def test_a_round_can_use_secure_sums_alone():
    secure = aggregators.SecureSumFactory(1000.0)
    process = ft.algorithms.build_weighted_fed_avg(
        EXAMPLES["model"],
        EXAMPLES["sgd"],
        model_aggregator=aggregators.MeanFactory(secure, secure),
        metrics_aggregator=secure,
    )
    assert {flow.is_secure for flow in ft.analyze_flow(process.next)} == {True}
    assert {flow.is_secure for flow in ft.analyze_flow(EXAMPLES["fed_avg"].next)} == {True, False}
