"""From declared steps to a program: bind each step in turn, measuring on the way whatever it must know."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from dz.core.rows import Rows
from dz.core.schema import Json, Schema
from dz.errors import StepError
from dz.execute import fitting
from dz.execute.flow import Flow
from dz.execute.origin import HIDDEN, placing
from dz.execute.stored import check_shuffle
from dz.steps.base import ColumnStep, Step
from dz.steps.functions import PROBE_ROWS, ProducingStep
from dz.steps.ops import Op, Permute, RowOp, Windows
from dz.steps.program import Program
from dz.steps.selectors import resolve
from dz.steps.statistics import Statistic
from dz.steps.view import View


def compile_steps(steps: Sequence[Step], schema: Schema, flow: Flow, *, compact: bool = False) -> View:
    """Take `flow` through the steps, and return the columns that they leave."""
    reserved = reservations(steps)
    view = View.of(schema)
    known: dict[Statistic, Json] = {}
    for index, step in enumerate(steps):
        view = replace(view, serial=index, reserved=reserved[index])
        if isinstance(step, ProducingStep):
            found = flow.rounds.remember(f"step-{index}", partial(_probe, flow, step, view))
        else:
            wanted = step.statistics(view)
            if any(statistic not in known for statistic in wanted.values()):
                shared = [each for each in _sharing_a_pass(steps[index:], reserved[index:], view) if each not in known]
                work = partial(fitting.measure, flow.rounds, flow.fitted_rows(), shared)
                known |= zip(shared, flow.rounds.remember(f"step-{index}", work), strict=True)
            found = {name: known[statistic] for name, statistic in wanted.items()}
        ops, view = step.bind(view, found)
        for at, op in enumerate(ops):
            if isinstance(op, Permute) and compact:
                check_shuffle(flow, steps[index + 1 :])
            flow.apply(op, () if isinstance(op, RowOp) else _live(ops[at + 1 :], view.slots()))
            if not isinstance(op, RowOp | Permute):
                known, view = {}, view.with_other_rows()
    return view


def replay(program: Program, flow: Flow) -> None:
    """Take `flow` through ops that are fitted already."""
    fields = {name: field for expr in program.exprs.values() for name, field in expr.slots().items()}
    for index, op in enumerate(program.ops):
        flow.apply(op, () if isinstance(op, RowOp) else _live(program.ops[index + 1 :], fields))


def reservations(steps: Sequence[Step]) -> list[Mapping[str, str]]:
    """For each step: the columns that it or a later one makes a target or a key, which no selector may match."""
    reserved: list[Mapping[str, str]] = [{}]
    for step in reversed(steps):
        reserved.append(step.reserve(reserved[-1]))
    return reserved[:0:-1]


def _live(later: Sequence[Op], slots: Schema) -> list[str]:
    live = dict.fromkeys(slots)
    for op in reversed(later):
        made = op.writes()
        live = {} if isinstance(op, Windows) else {name: None for name in live if name not in made}
        live |= dict.fromkeys(op.reads())
    return list(live)


def _sharing_a_pass(steps: Sequence[Step], reserved: Sequence[Mapping[str, str]], view: View) -> list[Statistic]:
    """The first step's statistics, and those of the steps that follow on columns that nothing changes before them."""
    shared = dict.fromkeys(steps[0].statistics(view).values())
    changed: set[str] = set()
    for step, marks in zip(steps, reserved, strict=True):
        if not isinstance(step, ColumnStep):
            break
        ahead = replace(view, reserved=marks)
        # A step that cannot take the columns as they are now gets a pass of its own.
        with contextlib.suppress(StepError):
            shared |= {each: None for name, each in step.statistics(ahead).items() if name not in changed}
        try:
            changed.update(resolve(step.cols, ahead, step.kind))
        except StepError:
            break
    return list(shared)


def _probe(flow: Flow, step: ProducingStep, view: View) -> Json:
    """On a worker, like every other call of a user's function. More rows are sent only if the first made none."""
    rows, count = flow.fitted_rows(), PROBE_ROWS
    while True:
        (found,) = flow.rounds.map("", partial(try_function, step, view), [rows.slice(0, min(count, len(rows)))])
        if found:
            return found
        if count >= len(rows):
            raise StepError(f"{step} returned no rows at all. Check its condition.")
        count *= 16


def try_function(step: ProducingStep, view: View, rows: Rows) -> Json:
    columns = [*view.slots(), *HIDDEN]
    size = step.probe_rows(view)
    for start in range(0, len(rows), size):
        stop = min(start + size, len(rows))
        table = rows.read(start, stop, columns)
        with placing(rows, start, stop - start):
            if found := step.probe(view, table):
                return found
    return None
