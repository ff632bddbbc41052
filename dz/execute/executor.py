"""The one executor: it runs a plan's stages in order, and binds the steps to ops on the way."""

import collections
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from dz.core.garbage import without_garbage_collection
from dz.core.rows import HIDDEN, Rows
from dz.core.schema import Schema
from dz.errors import StepError, quoted
from dz.execute import fit, staging
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.match import match, with_table_in_storage
from dz.execute.pack import pack
from dz.execute.series_stage import ReadHistory, StageOutcome, run_series_op
from dz.execute.shuffle import Exchange
from dz.execute.skipping import skip_rows
from dz.execute.split import split
from dz.execute.stratify import stratify
from dz.plan.stages import Stage, StageKind
from dz.sources.base import Listing
from dz.steps.base import Findings, Step
from dz.steps.calls import Augment, Filter, FlatMap
from dz.steps.expressions import Expr, slots_of
from dz.steps.files import SkipOp
from dz.steps.fit_map import FitMapStep
from dz.steps.functions import FunctionStep
from dz.steps.join import JoinStep, MatchOp
from dz.steps.op import Op, RowOp, SeriesOp, prune
from dz.steps.pack import PackOp
from dz.steps.program import Program
from dz.steps.random_splits import StratifyOp
from dz.steps.scaling import FillOp
from dz.steps.shuffle import ShuffleOp
from dz.steps.splits import AssignOp
from dz.steps.statistics import Statistic
from dz.steps.trial import Trial
from dz.steps.view import View

_log = logging.getLogger(__name__)

SomeOp = TypeVar("SomeOp", bound=Op)


class Executor(ABC):
    """Runs the stages between reading and writing. A subclass says what those two mean: for a build or for a sample.

    Parameters
    ----------
    stored_program
        In an append: the store's program, whose ops take the place of binding `steps`.

    Attributes
    ----------
    copied_bytes
        About what each stage has put into scratch, by its name.
    outcomes
        What each `SeriesOp` left, by its position in the program.
    skipped
        The rows and files that were left out as unreadable.
    warnings
        What to tell the user once the whole job has succeeded.
    """

    listing: Listing
    allows_empty_splits = False
    identity_salt = ""  # Keeps the identities that an append makes apart from earlier ones.
    read_history: ReadHistory | None = None

    def __init__(
        self,
        runner: CheckpointedRunner,
        stages: Sequence[Stage],
        steps: Sequence[Step],
        stored_program: Program | None = None,
    ) -> None:
        self.runner, self.stages, self.steps, self.stored_program = runner, stages, list(steps), stored_program
        self.copied_bytes: dict[str, float] = {}
        self.outcomes: dict[int, StageOutcome] = {}
        self.warnings: list[str] = []
        self.skipped: list[dict[str, Any]] = []
        self._reserved = _reservations(steps)
        self._bound_steps = len(steps) if stored_program else 0
        self._waiting_ops = collections.deque(stored_program.ops if stored_program else ())

    @abstractmethod
    def read(self, stage: Stage) -> Rows:
        """The source's rows, with the hidden columns."""

    @abstractmethod
    def write(self, stage: Stage) -> None:
        """Do what is to be done with the finished `flow`."""

    def commit(self, stage: Stage) -> None:  # noqa: B027
        """Make that visible, if there is anything to see."""

    def run(self) -> None:
        actions = {
            StageKind.READ: self._begin,
            StageKind.TRIAL: self._try_function,
            StageKind.MATERIALIZE: self.materialize,
            StageKind.FIT: self._fit,
            StageKind.SPLIT: self._split,
            StageKind.MATCH: self._match,
            StageKind.REWRITE: self._rewrite,
            StageKind.SHUFFLE: self.shuffle,
            StageKind.SERIES: self._series,
            StageKind.WRITE: self.write,
            StageKind.COMMIT: self.commit,
        }
        for stage in self.stages:
            _log.debug("Stage %s: %s", stage.name, stage)
            self.runner.begin_stage()
            while self._bound_steps < stage.bound_steps:
                self._bind_next({})
            actions[stage.kind](stage)
            self._check_no_split_is_empty()
            self._apply_lazy_ops()

    @property
    def exprs(self) -> dict[str, Expr]:
        """The columns after the steps that are bound."""
        return (
            self.stored_program.exprs
            if self.stored_program
            else {name: column.expr for name, column in self.view.columns.items()}
        )

    @property
    def fields(self) -> Schema:
        return {name: column.field for name, column in self.view.columns.items()}

    def live_slots(self, stage: Stage) -> list[str]:
        """The slots that may still be read after the ops that have been applied."""
        _, slots = prune(self._waiting_ops, slots_of(self.exprs.values()))
        if any(later.kind is StageKind.SERIES for later in self.stages[self.stages.index(stage) :]):
            # That stage counts the labels that were imputed.
            slots += [slot for op in self.flow.ops if isinstance(op, FillOp) for slot in op.reads()]
        present = self.flow.schema
        return [slot for slot in dict.fromkeys([*slots, *HIDDEN]) if slot in present]

    def _begin(self, stage: Stage) -> None:
        rows = self.read(stage)
        self.flow = Flow(rows)
        self.view = View.of({name: field for name, field in rows.schema.items() if name not in HIDDEN})

    def _next_view(self) -> View:
        """The columns as the next step to be bound sees them."""
        return replace(self.view, serial=self._bound_steps, reserved=self._reserved[self._bound_steps])

    @without_garbage_collection()
    def _bind_next(self, found: Findings) -> None:
        step = self.steps[self._bound_steps]
        ops, self.view = step.bind(self._next_view(), found)
        if isinstance(step, JoinStep):
            ops = with_table_in_storage(self.runner, ops)
        self._bound_steps += 1
        self._waiting_ops += ops
        self._apply_lazy_ops()

    def _apply_lazy_ops(self) -> None:
        while self._waiting_ops and isinstance(op := self._waiting_ops[0], RowOp | Augment):
            self.flow.add_lazy(op)
            self._waiting_ops.popleft()

    def _take_op(self, kinds: type[SomeOp] | tuple[type[SomeOp], ...]) -> SomeOp:
        op = self._waiting_ops.popleft()
        if not isinstance(op, kinds):
            raise StepError(f"The store's fitted steps have a {op.kind} where these steps have none. Build it anew.")
        self.flow.ops.append(op)
        return op

    def _check_no_split_is_empty(self) -> None:
        empty = [name for name, rows in self.flow.splits.items() if not len(rows)]
        if empty and self.flow.ops and not self.allows_empty_splits:
            op = self.flow.ops[-1]
            raise StepError(f"{op.kind}: the split {quoted(empty[0])} has no rows. {op.when_empty()}")

    def _try_function(self, stage: Stage) -> None:
        step = self.steps[stage.steps.start]
        if isinstance(step, FunctionStep):
            work = partial(fit.try_function, self.runner, self.flow.fitted_rows(), step, self._next_view())
            trial = self.runner.remember("trial", work, Trial)
            self.warnings += trial.warnings
            self._bind_next(trial)

    def _fit(self, stage: Stage) -> None:
        known: dict[Statistic, Any] = {}
        for index in stage.steps:
            view = self._next_view()
            wanted = self.steps[index].statistics(view)
            if not known.keys() >= set(wanted.values()):
                rest = slice(index, stage.steps.stop)
                shared = fit.statistics_of_one_pass(self.steps[rest], self._reserved[rest], view)
                shared = [statistic for statistic in shared if statistic not in known]
                results = fit.fit_once(self.runner, f"step-{index}", self.flow.fitted_rows(), shared)
                known |= zip(shared, results, strict=True)
            found = {name: known[statistic] for name, statistic in wanted.items()}
            self.warnings += self.steps[index].fit_warnings(found)
            if isinstance(step := self.steps[index], FitMapStep):
                self.steps[index] = step.with_state(found)  # Its trial comes next, and binds it.
            else:
                self._bind_next(found)

    def materialize(self, stage: Stage) -> None:
        slots = self.flow.apply_all_but_expanding(self.live_slots(stage))
        self.copied_bytes[stage.name] = staging.materialize(self.runner, self.flow, slots)

    def _split(self, stage: Stage) -> None:
        op = self._take_op(AssignOp)
        if not self.allows_empty_splits:
            op.check_later_steps(self.steps[stage.steps.stop :])
        if isinstance(op, StratifyOp):
            op, self.outcomes[len(self.flow.ops) - 1] = stratify(self.runner, self.flow, op, self.read_history)
        split(self.runner, self.flow, op)

    def _match(self, stage: Stage) -> None:
        self.warnings += match(self.runner, self.flow, self._take_op(MatchOp))

    def _rewrite(self, stage: Stage) -> None:
        op: Filter | FlatMap | SkipOp | PackOp
        op = self._take_op((Filter, FlatMap, SkipOp, PackOp))  # type: ignore[assignment]
        if isinstance(op, PackOp):
            self.copied_bytes[stage.name] = pack(self.runner, self.flow, op, self.identity_salt)
            return
        slots = self.live_slots(stage)
        if isinstance(op, SkipOp):
            parts = [part.name for part in self.listing.parts]
            self.skipped += skip_rows(self.runner, self.flow, op, slots, parts)
            return
        self.copied_bytes[stage.name] = staging.rewrite(self.runner, self.flow, op, slots, self.identity_salt)

    def shuffle(self, stage: Stage) -> None:
        op = self._take_op(ShuffleOp)
        exchange = Exchange(self.runner, self.flow, self.live_slots(stage))
        exchange.shuffle(op)
        self.copied_bytes[stage.name] = exchange.nbytes

    def _series(self, stage: Stage) -> None:
        op = self._take_op(SeriesOp)
        outcome = run_series_op(self.runner, self.flow, op, self.read_history, self.live_slots(stage))
        self.outcomes[len(self.flow.ops) - 1] = outcome
        self.copied_bytes[stage.name] = outcome.copied_bytes
        self.warnings += outcome.warnings


def _reservations(steps: Sequence[Step]) -> list[Mapping[str, str]]:
    """For each step: the columns that it or a later one makes a target or a key, which no selector may match."""
    reserved: list[Mapping[str, str]] = [{}]
    for step in reversed(steps):
        reserved.append(step.reserve(reserved[-1]))
    return reserved[:0:-1]
