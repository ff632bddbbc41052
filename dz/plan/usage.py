"""Which of a source's columns the steps name, and which they need."""

from collections.abc import Sequence
from dataclasses import dataclass

from dz.core.schema import Field
from dz.steps.base import Step
from dz.steps.columns import Drop, Rename
from dz.steps.functions import FilterStep, FunctionStep
from dz.steps.selectors import may_select, mentioned


@dataclass(frozen=True)
class StepUsage:
    """The `ColumnUsage` of a pipeline's steps."""

    steps: Sequence[Step]

    def preceded_by(self, steps: Sequence[Step]) -> "StepUsage":
        return StepUsage([*steps, *self.steps])

    def names(self, column: str) -> bool:
        for step in self.steps:
            if any(column in mentioned(cols) for cols in step.column_arguments()):
                return True
            is_new_name = isinstance(step, Rename) and column in step.mapping.values()
            may_make_it = isinstance(step, FunctionStep) and not isinstance(step, FilterStep)
            if is_new_name or may_make_it or not step.keeps_other_columns:
                return False
        return False

    def needs(self, column: str, field: Field | None) -> bool:
        kind = field.kind if field else "V"
        for index, step in enumerate(self.steps):
            if isinstance(step, FunctionStep):
                return True
            if isinstance(step, Rename):
                column = step.mapping.get(column, column)
            elif any(may_select(cols, column, kind) for cols in step.column_arguments()):
                # A selector does not drop a column that a later step makes a target or a key.
                return not isinstance(step, Drop) or StepUsage(self.steps[index + 1 :]).names(column)
            elif not step.keeps_other_columns:
                return False
        return True
