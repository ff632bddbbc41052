"""split_text, multi_hot and pad: steps that make lists, or make dense rows of them."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values
from dz.core.ragged import Ragged
from dz.core.schema import TEXT, Array, Field
from dz.core.units import ceil_div
from dz.errors import ArgumentError, StepError, quoted
from dz.steps.base import Bound, ColumnStep, Findings, Step, StepArgumentError, check_choice, check_step_int
from dz.steps.categories import OneHotEncode
from dz.steps.expressions import MultiHot, Slot
from dz.steps.items import Items, split_cells
from dz.steps.op import ColumnOp, Irreversible, Op
from dz.steps.selectors import Cols, resolve
from dz.steps.statistics import Statistic
from dz.steps.view import Column, View

MAX_LENGTH = 1 << 24  # Of the rows that `pad` and `pack` make.
_TEXT_LIST = Field(TEXT, (None,))


def check_one_text(step: str, name: str, column: Column) -> None:
    if column.expr.type != Field(TEXT):
        raise StepError(
            f"{step}: column {quoted(name)} is {column.expr.type}, but {step} takes one text for each row. Leave it "
            "out, or convert it first with cast or map."
        )


def check_length(step: str, length: Any) -> None:
    if check_step_int(step, "length", length, 1) > MAX_LENGTH:
        raise StepArgumentError(f"{step}: length may be {MAX_LENGTH:,} at most, not {length:,}.")


def _check_separator(step: str, separator: Any) -> None:
    if separator is not None and not (isinstance(separator, str) and separator):
        raise StepArgumentError(f'{step}: separator must be some text, such as "|", not {separator!r}.')


def check_lists(step: str, name: str, column: Column) -> None:
    """Refuse a column that has no first axis. Lists that happen to have one length are dense, and are taken too."""
    field = column.expr.type
    if not field.shape or field.is_sparse or field.is_bytes:
        raise StepError(
            f"{step}: column {quoted(name)} is {field}, but {step} takes lists of numbers or text. Make one first with "
            "tokenize, split_text or map."
        )


def filler(step: str, name: str, value: Any, field: Field) -> Any:
    """`value` as a store can keep it, once it is seen to fit the items of `field`."""
    try:
        checked = ragged.fill_value(value, field.dtype)
    except ArgumentError:
        raise StepError(
            f"{step}: column {quoted(name)} is {field}, which cannot hold {value!r}. Choose a value that it can, or "
            "cast it first."
        ) from None
    return checked if field.is_text else value if field.dtype.kind in "mMc" else checked.item()


def with_filler(column: Column, target: Slot, value: Any) -> Column:
    """The column once `value` stands among its items."""
    largest = column.largest_code
    if largest is not None and value is not None:
        largest = max(largest, int(value)) if value >= 0 else None
    return replace(column, expr=target, names=None, largest_code=largest, moments=None)


def check_free_name(step: str, name: str, view: View) -> None:
    if name in view.columns:
        raise StepError(f"{step}: there is a column {quoted(name)} already, which it would replace. Rename it first.")


@dataclass(frozen=True)
class SplitText(ColumnStep):
    separator: str | None
    kind = "split_text"
    kinds = "O"

    def __post_init__(self) -> None:
        _check_separator(self.kind, self.separator)

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        check_one_text(self.kind, name, column)
        target = view.new_slot(name, _TEXT_LIST)
        return SplitTextOp(name, column.expr, target, self.separator), replace(column, expr=target)


@dataclass(frozen=True)
class SplitTextOp(ColumnOp, kind="split_text", stored="column source target separator", since_format=2):
    separator: str | None

    def compute(self, values: Values) -> Values:
        return split_cells(cast(DictionaryArray, values), self.separator)


@dataclass(frozen=True)
class MultiHotEncode(OneHotEncode):
    """Codes the items as `one_hot` does, and keeps each row's codes as bits, so that its size is fixed."""

    separator: str | None = None
    kind = "multi_hot"
    takes_lists = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_separator(self.kind, self.separator)

    def columns(self, view: View) -> dict[str, Column]:
        chosen = super().columns(view)
        for name, column in chosen.items():
            if self.separator:
                check_one_text(self.kind, name, column)
            elif len(column.expr.type.shape) != 1:
                raise StepError(
                    f"multi_hot: column {quoted(name)} is {column.expr.type}, but it takes a list of single values. "
                    'For cells such as "a|b" pass separator="|", and for one value in each row use one_hot.',
                    hint={"separator": ...},
                )
        return chosen

    def statistic(self, name: str, column: Column) -> Statistic:
        items = replace(column, expr=Items(column.expr, self.separator)) if self.separator else column
        return super().statistic(name, items)

    def bind(self, view: View, found: Findings) -> Bound:
        ops: list[Op] = []
        changed = {}
        for name, column in self.columns(view).items():
            if self.separator:
                items = Slot(f"{name}\0{view.serial}items", _TEXT_LIST)
                ops.append(SplitTextOp(name, column.expr, items, self.separator))
                column = replace(column, expr=items)
            encode, result = self.convert(view, name, column, found[name])
            width = result.expr.type.shape[-1]
            bits = Slot(f"{name}\0{view.serial}bits", Field(np.dtype(np.uint8), (max(1, ceil_div(width, 8)),)))
            ops += [encode, BitsOp(name, encode.target, bits)]
            inverses = (Irreversible(self.kind),)
            changed[name] = replace(result, expr=MultiHot(bits, width), inverses=inverses, moments=None)
        return Bound(ops, view.updated(changed))


@dataclass(frozen=True)
class BitsOp(ColumnOp, kind="bits", stored="column source target", since_format=2):
    """Sets the bit of each of a row's codes, other than -1."""

    def compute(self, values: Values) -> Values:
        lists = tables.as_lists(values)
        rows, codes = np.repeat(np.arange(len(lists)), lists.lengths), lists.values.astype(np.intp)
        rows, codes = rows[codes >= 0], codes[codes >= 0]
        bits = np.zeros((len(lists), self.target.field.size), np.uint8)
        np.bitwise_or.at(bits.reshape(-1), rows * bits.shape[1] + (codes >> 3), (1 << (codes & 7)).astype(np.uint8))
        return bits


@dataclass(frozen=True)
class Pad(Step):
    cols: Cols
    length: int
    value: Any = 0
    side: str = "right"
    kind = "pad"

    def __post_init__(self) -> None:
        check_length(self.kind, self.length)
        check_choice(self.kind, "side", self.side, ("right", "left"))
        if not isinstance(self.value, str | int | float | np.integer | np.floating | np.bool_):
            raise StepArgumentError(f"pad: value must be a number or text, not {self.value!r}.")

    def column_arguments(self) -> list[Cols]:
        return [self.cols]

    def bind(self, view: View, found: Findings) -> Bound:
        ops: list[Op] = []
        changed, length = {}, int(self.length)
        for name in resolve(self.cols, view, self.kind):
            column, field = view.columns[name], view.columns[name].expr.type
            check_lists(self.kind, name, column)
            check_free_name(self.kind, mask_name := f"{name}_mask", view)
            value = filler(self.kind, name, self.value, field)
            target = view.new_slot(name, Field(field.dtype, (length, *field.shape[1:])))
            mask = view.new_slot(mask_name, Field(np.dtype(bool), (length,)))
            ops += [PadOp(name, column.expr, target, self.side, value), PadMaskOp(name, column.expr, mask, self.side)]
            changed[name] = with_filler(column, target, value)
            changed[mask_name] = Column(mask, target=column.target, key=True)  # No selector takes it for data.
        return Bound(ops, view.updated(changed))


def _mask(lists: Ragged, length: int, side: str) -> Array:
    """Where the items lie in padded rows."""
    places = np.arange(length) if side == "right" else np.arange(length)[::-1]
    return places < lists.lengths[:, None]


@dataclass(frozen=True)
class PadOp(ColumnOp, kind="pad", stored="column source target side value", since_format=2):
    side: str
    value: Any
    expands = True

    def compute(self, values: Values) -> Values:
        field = self.target.field
        lists = ragged.truncated(tables.as_lists(values), field.shape[0], keep_end=self.side == "left")
        padded = np.full((len(lists), *field.shape), self.value, field.dtype)
        padded[_mask(lists, field.shape[0], self.side)] = tables.plain(lists.values)
        result: Values = field.column_type.from_batch(padded)
        return result


@dataclass(frozen=True)
class PadMaskOp(ColumnOp, kind="pad_mask", stored="column source target side", since_format=2):
    side: str
    expands = True

    def made_from(self, slot: str) -> None:
        """The mask is a new column."""

    def compute(self, values: Values) -> Values:
        return _mask(tables.as_lists(values), self.target.field.size, self.side)
