"""The columns as a user sees them between two steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from dz.core.schema import Field, Labels, Schema, bare
from dz.errors import UnknownColumnError, quoted, suggest
from dz.steps.expressions import Expr, Slot
from dz.steps.op import Inverse, Irreversible
from dz.steps.statistics import Moment


@dataclass(frozen=True)
class Column:
    """One column between two steps: its expression over slots, and what later steps need to know of it."""

    expr: Expr
    names: list[str] | None = None
    categories: Labels | None = None
    role: Literal["value", "code", "one_hot"] = "value"
    target: bool = False
    key: bool = False  # Whether it is the `by` of a split or a window.
    holds_other_labels: bool = False  # Whether it comes from `target_encode`, which averages other rows' labels.
    window_axes: int = 0  # How many of its first axes `window` added.
    largest_code: int | None = None  # If it holds codes.
    part_cardinalities: list[int] | None = None  # For each index of the last axis, if those codes were joined.
    inverses: tuple[Inverse, ...] = ()  # In the order to apply them.
    made_by: str | None = None  # The function step that made it, if any of that step's input was scaled or encoded.
    moments: list[Moment] | None = None  # Of its values in the fitted split, where an earlier step has left them known.
    source: str | None = None  # The source's column that it alone was made from.

    @property
    def field(self) -> Field:
        return replace(self.expr.type, names=self.names, categories=self.categories, cardinalities=self.cardinalities)

    @property
    def cardinalities(self) -> list[int] | None:
        """How many codes each column in it has."""
        return None if self.largest_code is None else self.part_cardinalities or [self.largest_code + 1]

    @property
    def holds_codes(self) -> bool:
        return self.role == "code" or self.largest_code is not None

    @property
    def is_scalar(self) -> bool:
        """Whether it has no axis but those that `window` added."""
        return len(self.expr.type.shape) == self.window_axes

    @property
    def hidden_by(self) -> str | None:
        """The function step that leaves dz with no way back from this column's values to the source's."""
        undoable = self.inverses and not any(isinstance(inverse, Irreversible) for inverse in self.inverses)
        return None if undoable else self.made_by

    def all_inverses(self) -> tuple[Inverse, ...]:
        return self.inverses or ((Irreversible(self.made_by),) if self.made_by else ())

    @property
    def kind(self) -> str:
        """NumPy's letter for the dtype, or that of `Field.kind` for a list, bytes or sparse rows."""
        return self.expr.type.kind


@dataclass(frozen=True)
class View:
    """Columns by name, in order, and what steps must know of those before and after them."""

    columns: Mapping[str, Column]
    splits: tuple[str, ...] = ("train",)
    serial: int = 0  # Counts the steps so far, which keeps the names of slots apart.
    reserved: Mapping[str, str] = field(default_factory=dict)  # Columns that a later step makes a "target" or "key".
    labels: frozenset[str] = frozenset()  # The source's columns that became targets.
    retired: Mapping[str, Column] = field(default_factory=dict)  # Columns from before `select`, for `inverse`.

    @staticmethod
    def of(schema: Schema) -> "View":
        return View(
            {name: Column(Slot(name, bare(f)), f.names, f.categories, source=name) for name, f in schema.items()}
        )

    def column(self, name: str, step: str) -> Column:
        if name not in self.columns:
            raise UnknownColumnError(f"{step}: there is no column {quoted(name)}. {suggest(name, self.columns)}")
        return self.columns[name]

    def is_target(self, name: str) -> bool:
        return (name in self.columns and self.columns[name].target) or self.reserved.get(name) == "target"

    def new_slot(self, name: str, type: Field) -> Slot:
        return Slot(f"{name}\0{self.serial}", bare(type))

    def slots(self) -> Schema:
        """The slots that the columns are made from."""
        return {slot.name: slot.field for column in self.columns.values() for slot in column.expr.leaves()}

    def updated(self, columns: Mapping[str, Column]) -> "View":
        """With these columns in place of their namesakes, or at the end."""
        return replace(self, columns={**self.columns, **columns})

    def with_other_rows(self) -> "View":
        """After a step that adds or removes rows, which outdates what was known of the values."""
        return self.updated({name: replace(column, moments=None) for name, column in self.columns.items()})
