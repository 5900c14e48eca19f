"""The loop itself, for any kind of trainer.

A round's metrics are released, and made durable, before its checkpoint is saved. On resuming, the managers
rewind to the checkpoint. So wherever a run is killed, each round ends up released exactly once.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fedtypes.core.checks import check_integer
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.program import GroupingReleaseManager, ProgramStateManager, ReleaseManager
from fedtypes.program.release.managers import named_leaves
from fedtypes.simulation.training.divergence import Watch
from fedtypes.simulation.training.memory import MemoryMeter
from fedtypes.simulation.training.progress import progress_display
from fedtypes.simulation.training.stopping import EarlyStopping, Streak
from fedtypes.simulation.training.trainers.trainer import Trainer, as_dict
from fedtypes.simulation.training.waiting import Wait, waiter

WALL_CLOCK = "wall_clock_time_in_seconds"


class Outcome(NamedTuple):
    """How a loop has ended.

    Attributes:
        first_round: The round at which it took up its work.
        reason: Why it ended early, if so.
        model_round: The round whose model the trainer holds: the last, unless the best was restored.
        has_diverged: Whether the last round that had any data diverged.
    """

    first_round: int
    last_round: int
    reason: str | None
    model_round: int
    has_diverged: bool


@attrs.frozen(kw_only=True)
class Plan:
    """How many rounds to run, and what to do between them. `evaluate` gets the round's number."""

    total_rounds: int
    evaluate: Callable[[int], Any] | None = None
    evaluation_name: str = "evaluation"
    rounds_per_evaluation: int = 1
    state_manager: ProgramStateManager | None = None
    rounds_per_checkpoint: int = 1
    release_managers: Sequence[ReleaseManager] = ()
    early_stopping: EarlyStopping | None = None
    most_diverged_rounds: int | None = None  # So many in a row end the run.
    track_memory: bool = False
    progress: bool = False

    def __attrs_post_init__(self) -> None:
        check_integer("total_rounds", self.total_rounds, 0)
        check_integer("rounds_per_evaluation", self.rounds_per_evaluation, 1)
        check_integer("rounds_per_saving_program_state", self.rounds_per_checkpoint, 1)
        for given, kind in ((self.state_manager, ProgramStateManager), (self.early_stopping, EarlyStopping)):
            if given is not None and not isinstance(given, kind):
                raise FedtypesTypeError(f"expected a {kind.__name__}, found {describe(given)}")


def run_rounds(trainer: Trainer, plan: Plan) -> Outcome:
    """Advances `trainer` to the end of the plan, from the newest checkpoint if there is one."""
    with waiter() as wait, contextlib.closing(MemoryMeter()) as meter:
        return _Loop(trainer, plan, wait, meter).run()


class _Loop:
    def __init__(self, trainer: Trainer, plan: Plan, wait: Wait, meter: MemoryMeter) -> None:
        self.trainer, self.plan, self.wait, self.meter = trainer, plan, wait, meter
        self.managers = GroupingReleaseManager(plan.release_managers) if plan.release_managers else None
        self.round, self.saved_round, self.releases = 0, -1, 0
        self.seconds, self.streak = 0.0, Streak()
        self.watch = Watch()
        self.keeps_best = plan.early_stopping is not None and plan.early_stopping.restore_best_weights
        self.best: dict[str, Any] = {"round": 0, **trainer.model()} if self.keeps_best else {}

    def run(self) -> Outcome:
        if not self.resume():
            if self.plan.evaluate is not None:
                self.release(self.evaluation())
            self.save()
        first, total, reason = self.round, self.plan.total_rounds, None
        silent = contextlib.nullcontext(lambda *_: None)
        with progress_display(first, total) if self.plan.progress and first < total else silent as show:
            origin = time.perf_counter() - self.seconds
            while self.round < total and not (reason := self.reason_to_stop()):
                metrics = self.step(origin)
                show(self.round, metrics, self.watch.summary())
        self.save()
        return Outcome(first, self.round, reason, self.restore_best(), self.watch.streak > 0)

    def restore_best(self) -> int:
        """Gives the round whose model the trainer then holds."""
        if self.keeps_best and self.best["round"]:
            self.trainer.set_model(self.best)
            return int(self.best["round"])
        if self.keeps_best and self.streak.waited and self.streak.best < math.inf:
            message = (
                "the checkpoint has no copy of the best round, so the run ends with the last one's weights"
            )
            warn(message, Code.INCOMPLETE)
        return self.round

    def step(self, origin: float) -> Mapping[str, Any]:
        """Runs the next round, and gives its metrics by name."""
        self.round += 1
        start = time.perf_counter()
        metrics = self.trainer.step(self.round)
        self.seconds = time.perf_counter() - origin
        metrics["training_time_in_seconds"] = origin + self.seconds - start
        is_due = self.round % self.plan.rounds_per_evaluation == 0
        named = self.release(metrics | self.evaluation() if is_due else metrics)
        self.watch.observe(self.round, named, self.trainer.dropped_clients)
        if self.plan.early_stopping is not None:
            best = self.streak.best
            self.streak = self.plan.early_stopping._advance(self.streak, named, is_complete=is_due)
            if self.keeps_best and self.streak.best < best:
                self.best = {"round": self.round, **self.trainer.model()}
        if self.round % self.plan.rounds_per_checkpoint == 0:
            self.save()
        if self.plan.track_memory:
            self.meter.start()
        return named

    def reason_to_stop(self) -> str | None:
        if self.watch.streak >= (self.plan.most_diverged_rounds or math.inf):
            return f"{self.watch.streak} rounds in a row have diverged"
        rule = self.plan.early_stopping
        if rule is not None and self.streak.waited >= rule.patience:
            return f"{rule.monitor} has not improved in {self.streak.waited} measurements"
        return self.trainer.reason_to_stop(self.round + 1)

    def evaluation(self) -> dict[str, Any]:
        measured = {} if self.plan.evaluate is None else as_dict(self.plan.evaluate(self.round))
        return {f"{self.plan.evaluation_name}/{name}": value for name, value in measured.items()}

    def release(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        totals = {"round_number": self.round, WALL_CLOCK: self.seconds, **self.trainer.totals(self.round)}
        whole = {**metrics, **totals, **({"memory": self.meter.measure()} if self.plan.track_memory else {})}
        self.releases += 1
        if self.managers is not None:
            self.wait(self.managers.release(whole, self.round))
        return dict(named_leaves(whole))

    def snapshot(self) -> dict[str, Any]:
        loop: dict[str, Any] = {"releases": self.releases, "seconds": self.seconds, "streak": self.streak}
        if self.plan.most_diverged_rounds is not None:
            loop["diverged"] = self.watch.streak
        if self.keeps_best:
            loop["best"] = self.best
        return {"trainer": self.trainer.snapshot(), "loop": loop}

    def save(self) -> None:
        if self.plan.state_manager is not None and self.saved_round != self.round:
            if self.managers is not None:
                self.wait(self.managers.flush())
            self.wait(self.plan.state_manager.save(self.snapshot(), self.round))
            self.saved_round = self.round

    def resume(self) -> bool:
        """Whether there was a checkpoint."""
        if self.plan.state_manager is None:
            return False
        saved, version = self.wait(self.plan.state_manager.load_latest(self.snapshot()))
        if version > self.plan.total_rounds:
            raise FedtypesValueError(
                f"cannot end at round {self.plan.total_rounds}: there is a checkpoint of round {version}"
            )
        if saved is not None:
            loop = saved["loop"]
            if self.keeps_best:  # It is copied now, since the checkpoint's files make way for later ones.
                self.trainer.set_model(loop["best"])
                self.best = {"round": loop["best"]["round"], **self.trainer.model()}
            self.trainer.restore(saved["trainer"])
            self.round = self.saved_round = version
            self.releases, self.seconds, self.streak = loop["releases"], loop["seconds"], loop["streak"]
            self.watch.streak = loop.get("diverged", 0)
        if self.managers is not None:
            self.wait(self.managers.rewind(self.saved_round, self.releases))
        return saved is not None
