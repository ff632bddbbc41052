"""The orders of steps that would leak between splits, and are refused as soon as they are written."""

from collections.abc import Sequence

from dz.errors import StepError, listed, quoted
from dz.steps.apply import Apply
from dz.steps.base import Step
from dz.steps.calls import FlatMap
from dz.steps.columns import Rename, Select
from dz.steps.expressions import Slot
from dz.steps.functions import FilterStep, FlatMapStep, FunctionStep
from dz.steps.lags import Lag, SeriesColumnsOp
from dz.steps.random_splits import RandomSplitStep
from dz.steps.series import SeriesStep
from dz.steps.splits import SplitAt, SplitBy, SplitStep
from dz.steps.window import Window, WindowOp

_NO_COLUMN = "\0"


def check_next(earlier: Sequence[Step], step: Step) -> None:
    """Raise if `step` may not follow `earlier`."""
    before = [inner for each in earlier for inner in _written_out(each)]
    if isinstance(step, Window) and step.lookback and not any(isinstance(other, SplitAt) for other in before):
        raise StepError(
            "window: lookback=True reaches into the splits that come earlier in time, so it needs split_at ahead of it."
        )
    for new in _written_out(step):
        for index, other in enumerate(before):
            between = before[index + 1 :]
            if isinstance(new, SplitStep):
                _check_split(other, between, new)
            elif isinstance(new, SeriesStep):
                _check_series(other, between, new)


def _written_out(step: Step) -> list[Step]:
    """The step; or for `apply`, those of its steps that make rows from other rows."""
    if not isinstance(step, Apply):
        return [step]
    inner: list[Step] = []
    for op in step.preprocessor.program.ops:
        if isinstance(op, WindowOp) and op.columns:
            *by, order = op.columns
            inner.append(Window((), op.size, by=tuple(map(str, by)), order=order))
        elif isinstance(op, SeriesColumnsOp):
            *by, order = op.columns
            inner.append(Lag((), (1,), tuple(map(str, by)), order))
        elif isinstance(op, FlatMap):
            inner.append(FlatMapStep(dict, op.function.name, None))
    # The program's fields that are a column as it was, under their new names.
    exprs = step.preprocessor.program.exprs
    kept = {name: expr.name.partition("\0")[0] for name, expr in exprs.items() if isinstance(expr, Slot)}
    return [*inner, Rename({column: name for name, column in kept.items() if column not in kept})]


def _check_split(other: Step, between: Sequence[Step], step: SplitStep) -> None:
    if isinstance(other, SplitStep):
        raise StepError(f"{step.kind}: the rows are split already. Name all the splits in one step.")
    if other.fitted:
        raise StepError(
            f"{other.kind} comes before {step.kind}, so it would be fitted on the validation rows too, and leak them "
            f"into training. Put {step.kind} first."
        )
    if other.kind == "pack":
        raise StepError(
            f"{step.kind} comes after pack, so one list's parts would leak across splits. Put {step.kind} first."
        )
    if other.kind in ("augment", "flat_map") and isinstance(step, RandomSplitStep) and step.by is None:
        raise StepError(
            f"{step.kind} without by comes after {other.kind}, so rows made from one source row would leak into "
            f"different splits. Put {step.kind} first, or pass by= a column that such rows share."
        )
    if isinstance(other, SeriesStep) and not isinstance(other, Window) and isinstance(step, SplitAt):
        _check_split_follows_order(other, between, step)
    elif isinstance(other, SeriesStep):
        groups = [_renamed(name, between) for name in other.by]
        if isinstance(step, RandomSplitStep):
            if step.by not in groups:
                raise _not_by_group(step, other)
        elif not (isinstance(step, SplitBy) and step.column in groups):
            raise StepError(
                f"{step.kind} comes after {other.kind}, which would leak rows across splits. Put {step.kind} first."
            )


def _check_split_follows_order(other: SeriesStep, between: Sequence[Step], step: SplitAt) -> None:
    """A lag looks only back along its order and within its group, so the rows may be cut by either afterwards."""
    if step.column not in [_renamed(name, between) for name in other.key_names]:
        doubt = f"{quoted(step.column)} is not its order"
    elif changing := next(filter(_may_reorder_values, between), None):
        doubt = f"{changing.kind} may have changed {quoted(step.column)} since"
    else:
        return
    raise StepError(
        f"split_at comes after {other.kind}, and {doubt}, so rows of a later split could leak into train. Put split_at "
        f"ahead of {other.kind}: the values are the same, and the build checks that no row sees a later split."
    )


def _may_reorder_values(step: Step) -> bool:
    return isinstance(step, FunctionStep) and not isinstance(step, FilterStep)


def _check_series(other: Step, between: Sequence[Step], step: SeriesStep) -> None:
    if isinstance(other, RandomSplitStep) and (other.by is None or _renamed(other.by, between) not in step.by):
        raise _not_by_group(other, step)
    if other.kind == "shuffle" and step.order is None:
        raise StepError(
            f"{step.kind} comes after shuffle and has no order, so its rows would not be neighbours. Put shuffle after "
            f"{step.kind}, or pass order=."
        )


def _not_by_group(split: RandomSplitStep, step: SeriesStep) -> StepError:
    how = "row by row" if split.by is None else f"by {quoted(split.by)}"
    group = f"{split.kind}(by={listed(step.by[:1])})" if step.by else f"the same by= in {split.kind} and {step.kind}"
    return StepError(
        f"{step.kind} needs a split by its own group, but this split is {how}: rows of one series would leak into "
        f"different splits. Use {group}, or split_at to split by time."
    )


def _renamed(name: str, steps: Sequence[Step]) -> str:
    """A column's name after the steps. If another column has taken it, one that no column can have."""
    for step in steps:
        if isinstance(step, Rename):
            name = step.mapping.get(name, _NO_COLUMN if name in step.mapping.values() else name)
        elif isinstance(step, Select):
            otherwise = _NO_COLUMN if isinstance(step.fields.get(name), str) else name
            name = next((field for field, cols in step.fields.items() if cols == name), otherwise)
    return name
