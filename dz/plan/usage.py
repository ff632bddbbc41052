"""Which of a source's columns the steps name, and which they need."""

from collections.abc import Sequence
from dataclasses import dataclass

from dz.core.schema import Field
from dz.steps.base import Step
from dz.steps.columns import Drop, Rename, Select, Target
from dz.steps.functions import FunctionStep
from dz.steps.order import Split, SplitAt, Window
from dz.steps.selectors import Cols, may_select, mentioned
from dz.steps.serving import Apply


def _columns_of(step: Step) -> list[Cols]:
    if isinstance(step, Target):
        return [step.names]
    if isinstance(step, Rename):
        return [list(step.mapping)]
    if isinstance(step, Select):
        return list(step.fields.values())
    if isinstance(step, Apply):
        return [list(step.preprocessor.columns)]
    keys: list[str | None] = []
    if isinstance(step, Split):
        keys = [step.by]
    elif isinstance(step, SplitAt):
        keys = [step.column]
    elif isinstance(step, Window):
        keys = [*step.by, step.order, step.target]
    return [getattr(step, "cols", ()), [key for key in keys if key is not None]]


@dataclass(frozen=True)
class StepUsage:
    """The `ColumnUsage` of a pipeline's steps."""

    steps: Sequence[Step]

    def preceded_by(self, steps: Sequence[Step]) -> "StepUsage":
        return StepUsage([*steps, *self.steps])

    def names(self, column: str) -> bool:
        for step in self.steps:
            if any(column in mentioned(cols) for cols in _columns_of(step)):
                return True
            made_here = isinstance(step, Rename) and column in step.mapping.values()
            if (
                made_here
                or isinstance(step, Select | Apply)
                or (isinstance(step, FunctionStep) and step.kind != "filter")
            ):
                return False
        return False

    def needs(self, column: str, field: Field | None) -> bool:
        kind = field.dtype.kind if field else "V"
        for index, step in enumerate(self.steps):
            if isinstance(step, FunctionStep):
                return True
            if isinstance(step, Rename):
                column = step.mapping.get(column, column)
            elif any(may_select(cols, column, kind) for cols in _columns_of(step)):
                # A selector does not drop a column that a later step makes a target or a key.
                return not isinstance(step, Drop) or StepUsage(self.steps[index + 1 :]).names(column)
            elif isinstance(step, Select | Apply):
                return False
        return True
