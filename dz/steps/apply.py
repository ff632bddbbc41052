"""apply, which puts another store's fitted steps into a pipeline."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dz.core.packed import digest_by_arrays, digest_by_items
from dz.core.rows import HIDDEN
from dz.core.schema import held_labels
from dz.errors import StepError, quoted
from dz.steps import codec
from dz.steps.base import Bound, Findings, Step, StepArgumentError
from dz.steps.derived import ConformOp
from dz.steps.expressions import OneHot, Slot
from dz.steps.identity import identify
from dz.steps.op import Effect, Op
from dz.steps.program import Program, value_formats_of, with_value_formats
from dz.steps.selectors import Cols
from dz.steps.serving import Preprocessor
from dz.steps.view import Column, View


@dataclass(frozen=True)
class Apply(Step):
    preprocessor: Preprocessor
    version: str | None = None
    new_names: dict[str, str] = field(default_factory=dict)  # For functions whose names the pipeline has used already.
    kind = "apply"
    keeps_other_columns = False

    def __post_init__(self) -> None:
        if not isinstance(self.preprocessor, Preprocessor):
            raise StepArgumentError(f"apply: expected store.preprocessor(), found {type(self.preprocessor).__name__}.")

    def describe(self) -> dict[str, str]:
        program = self.preprocessor.program
        # A vocabulary that one store keeps in its root, another may keep in a side array. It is still the same fit.
        digest = digest_by_items if program.oldest_format == 1 else digest_by_arrays
        if self.version is not None:
            return {"step": self.kind, "fit": digest([program.to_json(), []]), "version": self.version}
        code = [identify(function.call) for function in program.functions]
        return {"step": self.kind, "fit": digest([program.to_json(), code])}

    def __str__(self) -> str:
        return f"apply({self.preprocessor!r})"

    def effects(self) -> list[Effect]:
        ops = [served for op in self.preprocessor.program.ops for served in op.for_new_rows()]
        return [op.effect for op in ops if op.effect]

    def column_arguments(self) -> list[Cols]:
        return [list(self.preprocessor.columns)]

    def functions(self) -> codec.Functions:
        given = (function for function in self.preprocessor.program.functions if function.call)
        return {self.new_names.get(function.name, function.name): function.call for function in given if function.call}

    def bind(self, view: View, found: Findings) -> Bound:
        program = self.preprocessor.program.for_new_rows(view.columns, in_build=True)
        suffix = f"\0applied{view.serial}"
        dumped = codec.dump([[Slot(*pair) for pair in program.schema.items()], program.ops, [*program.exprs.values()]])
        inputs, ops, exprs = codec.load(self._renamed(dumped, suffix, self._widened(program, view)), self.functions())
        inner_formats = {slot + suffix: each for slot, each in value_formats_of(program.ops).items()}
        conform = [self._conform(view, name, slot) for name, slot in zip(program.schema, inputs, strict=True)]
        columns = {}
        for name, expr in zip(program.exprs, exprs, strict=True):
            labels = self.preprocessor.fields[name]
            _, categories = held_labels(labels)
            role: Literal["value", "code", "one_hot"] = "code" if categories else "value"
            columns[name] = Column(
                expr,
                labels.names,
                categories,
                role="one_hot" if isinstance(expr, OneHot) else role,
                target=name in program.targets,
                largest_code=max(labels.cardinalities) - 1 if labels.cardinalities else None,
                part_cardinalities=labels.cardinalities,
                inverses=program.undo[name],
            )
        new_labels = {label for name in program.labels if name in view.columns and (label := view.columns[name].source)}
        after = replace(view, columns=columns, labels=view.labels | new_labels)
        return Bound([*conform, *with_value_formats(ops, inner_formats)], after)

    def _widened(self, program: Program, view: View) -> set[str]:
        """The slots of imputed integers that may have missing values now. As floats, they keep the fitted value."""
        slots = set()
        for name, filled in program.imputed().items():
            value_format = self.preprocessor.value_formats.get(name)
            if view.columns[name].kind == "f" or (value_format and value_format.missing):
                slots |= {name, filled}
        return slots

    def _conform(self, view: View, name: str, slot: Slot) -> Op:
        source = view.columns[name].expr
        is_even_list = slot.field.is_list and source.type.shape and source.type.shape[1:] == slot.field.shape[1:]
        is_other_type = source.type.kind in "SC" and source.type.kind != slot.field.kind
        if is_other_type or not (is_even_list or source.type.shape == slot.field.shape):
            raise StepError(f"apply: column {quoted(name)} is {source.type}, but was {slot.field} when fitted.")
        return ConformOp(name, source, slot, self.preprocessor.value_formats.get(name))

    def _renamed(self, data: Any, suffix: str, widened: Collection[str]) -> Any:
        """Dumped ops with `suffix` after each slot's name, so that they do not meet the pipeline's own slots."""
        if isinstance(data, list):
            return [self._renamed(item, suffix, widened) for item in data]
        if not isinstance(data, dict):
            return data
        if data.keys() == {"function"}:
            return {"function": self.new_names.get(data["function"], data["function"])}
        key = {"slot": "name", "gather": "source"}.get(data.get("kind", "").partition("_")[0])
        data = {name: self._renamed(value, suffix, widened) for name, value in data.items()}
        if key and data[key] not in HIDDEN:
            if key == "name" and data[key] in widened:
                data["field"]["field"]["dtype"] = "float64"
            data[key] += suffix
        return data
