"""The orders of steps that would leak between splits, and are refused as soon as they are written."""

from collections.abc import Sequence

from dz.errors import StepError, listed, quoted
from dz.steps.base import Step
from dz.steps.columns import Rename, Select
from dz.steps.splits import Split, SplitAt
from dz.steps.window import Window


def check_next(earlier: Sequence[Step], step: Step) -> None:
    """Raise if `step` may not follow `earlier`."""
    for index, other in enumerate(earlier):
        between = earlier[index + 1 :]
        if isinstance(step, Split | SplitAt):
            _check_split(other, between, step)
        elif isinstance(step, Window):
            _check_window(other, between, step)


def _check_split(other: Step, between: Sequence[Step], step: Split | SplitAt) -> None:
    if isinstance(other, Split | SplitAt):
        raise StepError(f"{step.kind}: the rows are split already. Name all the splits in one step.")
    if other.fitted:
        raise StepError(
            f"{other.kind} comes before {step.kind}, so it would be fitted on the validation rows too, and leak them "
            f"into training. Put {step.kind} first."
        )
    if other.kind in ("augment", "flat_map") and isinstance(step, Split) and step.by is None:
        raise StepError(
            f"split without by comes after {other.kind}, so rows made from one source row would leak into different "
            f"splits. Put split first, or pass by= a column that such rows share."
        )
    if isinstance(other, Window):
        if isinstance(step, SplitAt):
            raise StepError(
                "split_at comes after window, so windows would leak rows across splits. Put split_at first."
            )
        if step.by not in [_renamed(name, between) for name in other.by]:
            raise _not_by_group(step, other)


def _check_window(other: Step, between: Sequence[Step], step: Window) -> None:
    if isinstance(other, Split) and (other.by is None or _renamed(other.by, between) not in step.by):
        raise _not_by_group(other, step)
    if other.kind == "shuffle" and step.order is None:
        raise StepError(
            "window comes after shuffle and has no order, so its rows would not be neighbours. Put shuffle after "
            "window, or pass order=."
        )


def _not_by_group(split: Split, window: Window) -> StepError:
    how = "row by row" if split.by is None else f"by {quoted(split.by)}"
    group = f"split(by={listed(window.by[:1])})" if window.by else "the same by= in split and window"
    return StepError(
        f"window needs a split by its own group, but this split is {how}: rows of one series would leak into "
        f"different splits. Use {group}, or split_at to split by time."
    )


def _renamed(name: str, steps: Sequence[Step]) -> str:
    for step in steps:
        if isinstance(step, Rename):
            name = step.mapping.get(name, name)
        elif isinstance(step, Select):
            name = next((field for field, cols in step.fields.items() if cols == name), name)
    return name
