"""Federated algorithms and the parts that they are made of, all written in the public language."""

from fedtypes.algorithms import aggregators, analytics, attacks, checks, simple_fedavg, topologies
from fedtypes.algorithms.asynchronous.discounts import ConstantDiscount, HingeDiscount, PolynomialDiscount
from fedtypes.algorithms.asynchronous.process import AsynchronousProcess
from fedtypes.algorithms.asynchronous.servers import build_fed_async, build_fed_buff, build_semi_sync
from fedtypes.algorithms.baselines.adaptive_fed_avg import build_adaptive_fed_avg
from fedtypes.algorithms.baselines.fed_avg import (
    build_model_delta_client_work,
    build_unweighted_fed_avg,
    build_weighted_fed_avg,
)
from fedtypes.algorithms.baselines.fed_pa import build_fed_pa
from fedtypes.algorithms.baselines.kmeans import build_fed_kmeans
from fedtypes.algorithms.baselines.plateau import ReduceLROnPlateau, create_reduce_lr_on_plateau
from fedtypes.algorithms.baselines.schedules import build_weighted_fed_avg_with_optimizer_schedule
from fedtypes.algorithms.decentralized import DecentralizedProcess, build_decentralized_sgd
from fedtypes.algorithms.evaluation import (
    EvaluationProcess,
    build_centralized_evaluation,
    build_fed_eval,
    build_personal_eval,
)
from fedtypes.algorithms.privacy.accounting import PrivacyReport, calibrate_noise, privacy_spent
from fedtypes.algorithms.privacy.dp_sgd import DPSGD
from fedtypes.algorithms.privacy.sampling import DisjointSampling, FixedSizeSampling, PoissonSampling
from fedtypes.algorithms.rounds.assembly import build_algorithm, takes_options
from fedtypes.algorithms.rounds.client_work import build_client_work
from fedtypes.algorithms.rounds.composition import LearningAlgorithmState, compose_learning_process
from fedtypes.algorithms.rounds.finalizers import build_apply_optimizer_finalizer
from fedtypes.algorithms.rounds.options import BuilderOptions
from fedtypes.algorithms.rounds.parts import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    build_broadcast_process,
)
from fedtypes.algorithms.rounds.process import (
    LearningProcess,
    LearningProcessOutput,
    StatefulLearningProcessOutput,
)
from fedtypes.algorithms.rounds.rules import ClientRule
from fedtypes.algorithms.rounds.settings import ClientInput
from fedtypes.algorithms.rounds.task import ClientTask, LocalResult
from fedtypes.algorithms.rounds.weighting import ClientWeighting

# isort: split
# These are written as a user would write them: they import the names above from this package.
from fedtypes.algorithms.baselines.controls import build_fed_avg_with_fine_tuning, build_local_training
from fedtypes.algorithms.baselines.ditto import build_ditto
from fedtypes.algorithms.baselines.fed_dyn import build_fed_dyn
from fedtypes.algorithms.baselines.fed_lc import build_fed_lc
from fedtypes.algorithms.baselines.fed_nova import build_fed_nova
from fedtypes.algorithms.baselines.fed_prox import build_weighted_fed_prox
from fedtypes.algorithms.baselines.fed_recon import build_fed_recon
from fedtypes.algorithms.baselines.fed_rep import build_fed_rep
from fedtypes.algorithms.baselines.fed_sam import build_fed_sam
from fedtypes.algorithms.baselines.fed_sgd import build_fed_sgd
from fedtypes.algorithms.baselines.hierarchical import build_hierarchical_fed_avg
from fedtypes.algorithms.baselines.ifca import build_ifca
from fedtypes.algorithms.baselines.mime_lite import build_weighted_mime_lite
from fedtypes.algorithms.baselines.moon import build_moon
from fedtypes.algorithms.baselines.per_fed_avg import build_per_fed_avg
from fedtypes.algorithms.baselines.pfedme import build_pfedme
from fedtypes.algorithms.baselines.q_fed_avg import build_q_fed_avg
from fedtypes.algorithms.baselines.scaffold import build_scaffold
from fedtypes.algorithms.baselines.top_k import build_top_k_fed_avg

__all__ = [
    "DPSGD",
    "AsynchronousProcess",
    "BuilderOptions",
    "ClientInput",
    "ClientResult",
    "ClientRule",
    "ClientTask",
    "ClientWeighting",
    "ClientWorkProcess",
    "ConstantDiscount",
    "DecentralizedProcess",
    "DisjointSampling",
    "DistributionProcess",
    "EvaluationProcess",
    "FinalizerProcess",
    "FixedSizeSampling",
    "HingeDiscount",
    "LearningAlgorithmState",
    "LearningProcess",
    "LearningProcessOutput",
    "LocalResult",
    "PoissonSampling",
    "PolynomialDiscount",
    "PrivacyReport",
    "ReduceLROnPlateau",
    "StatefulLearningProcessOutput",
    "aggregators",
    "analytics",
    "attacks",
    "build_adaptive_fed_avg",
    "build_algorithm",
    "build_apply_optimizer_finalizer",
    "build_broadcast_process",
    "build_centralized_evaluation",
    "build_client_work",
    "build_decentralized_sgd",
    "build_ditto",
    "build_fed_async",
    "build_fed_avg_with_fine_tuning",
    "build_fed_buff",
    "build_fed_dyn",
    "build_fed_eval",
    "build_fed_kmeans",
    "build_fed_lc",
    "build_fed_nova",
    "build_fed_pa",
    "build_fed_recon",
    "build_fed_rep",
    "build_fed_sam",
    "build_fed_sgd",
    "build_hierarchical_fed_avg",
    "build_ifca",
    "build_local_training",
    "build_model_delta_client_work",
    "build_moon",
    "build_per_fed_avg",
    "build_personal_eval",
    "build_pfedme",
    "build_q_fed_avg",
    "build_scaffold",
    "build_semi_sync",
    "build_top_k_fed_avg",
    "build_unweighted_fed_avg",
    "build_weighted_fed_avg",
    "build_weighted_fed_avg_with_optimizer_schedule",
    "build_weighted_fed_prox",
    "build_weighted_mime_lite",
    "calibrate_noise",
    "checks",
    "compose_learning_process",
    "create_reduce_lr_on_plateau",
    "privacy_spent",
    "simple_fedavg",
    "takes_options",
    "topologies",
]
