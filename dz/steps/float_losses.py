"""Finding the values that do not survive being concatenated into a field of floats, or that spoil it."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dz.core.matrix import as_matrix
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import quoted
from dz.steps.expressions import Concatenation, Expr, Products, Slot

Loss: TypeAlias = Literal["nan", "infinity", "overflow", "rounding", "rounding64"]
Losses: TypeAlias = Counter[tuple[Loss, str]]  # The number of values, by the kind of loss and the column.

_MOST_COLUMNS = 50
_SEPARATE = (
    "Give such a column a field of its own, or join ids with dz.stack, which keeps their type, as in "
    "select(x=[…], ids=dz.stack([…]))"
)
_MESSAGES: dict[Loss, str] = {
    "nan": "NaN was joined into a field from {}, and will spread through a model. Fill it with impute, or leave those "
    "rows out with filter.",
    "infinity": "Infinity was joined into a field from {}, and will spread through a model. Replace it with map, or "
    "leave those rows out with filter.",
    "overflow": "Numbers too large for float32 became infinity when they were joined into a field, from {}. "
    f"{_SEPARATE}, or standardize it first.",
    "rounding": "Whole numbers changed when they were joined into a field, since float32 holds them exactly only up to "
    f"16,777,216: in {{}}. {_SEPARATE}; or, if it is a measurement, standardize it first.",
    "rounding64": "Whole numbers changed when they were stacked with floats, since float64 holds them exactly only up "
    "to 2**53: in {}. Stack whole numbers by themselves, or give such a column a field of its own.",
}


class LossySlot(NamedTuple):
    """A slot whose values, raised to the power `degree` at most, end up in an array of `dtype`."""

    name: str
    dtype: np.dtype[Any]
    degree: int


class LossCount(NamedTuple):
    """One entry of `Losses`, as a checkpoint keeps it."""

    loss: Loss
    column: str
    values: int


def as_list(losses: Losses) -> list[LossCount]:
    return [LossCount(loss, column, count) for (loss, column), count in losses.items()]


def from_list(counts: Iterable[LossCount]) -> Losses:
    return Counter({(each.loss, each.column): each.values for each in counts})


def exact_limit(dtype: np.dtype[Any]) -> int:
    """The whole numbers up to this one are all exact in a type of floats."""
    return int(2 ** (np.finfo(dtype).nmant + 1))


def _can_lose(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.itemsize > 2


def lossy_slots(exprs: Iterable[Expr]) -> list[LossySlot]:
    """The slots of these fields that can hold a value which a concatenation loses."""

    def walk(expr: Expr, dtype: np.dtype[Any] | None, degree: int) -> Iterator[LossySlot]:
        if isinstance(expr, Concatenation):
            floats = [each for each in (expr.type.dtype, dtype) if each is not None and each.kind == "f"]
            narrowest = min(floats, key=lambda each: each.itemsize, default=None)
            for part in expr.parts:
                yield from walk(part, narrowest, degree)
        elif isinstance(expr, Products):
            yield from walk(expr.factors, dtype, degree * expr.degree)
        elif isinstance(expr, Slot) and dtype is not None and _can_lose(expr.field.dtype):
            yield LossySlot(expr.name, dtype, degree)

    return list(dict.fromkeys(slot for expr in exprs for slot in walk(expr, None, 1)))


@functools.cache
def _limits(dtype: np.dtype[Any], degree: int) -> tuple[float, float]:
    """The largest factor of a finite product, and the magnitude up to which nothing at all is lost."""
    largest = float(np.finfo(dtype).max) ** (1 / degree)
    return largest, min(largest, exact_limit(dtype))


def _suspects(slots: Sequence[LossySlot], table: Table) -> Sequence[LossySlot]:
    """The slots, less those that one look at a wide table shows to be safe."""
    names = [slot.name for slot in slots]
    matrix = as_matrix(table, names) if names and all(len(table[name].shape) == 1 for name in names) else None
    if matrix is None or not matrix.size:
        return slots
    safe = min(_limits(dtype, degree)[1] for dtype, degree in {slot[1:] for slot in slots})
    are_safe = (matrix.min(1).astype(float) >= -safe) & (matrix.max(1).astype(float) <= safe)
    return [slots[index] for index in np.flatnonzero(~are_safe).tolist()]


def count_losses(slots: Sequence[LossySlot], table: Table) -> Losses:
    losses: Losses = Counter()
    for slot in _suspects(slots, table):
        values = plain(table[slot.name])
        largest, safe = _limits(slot.dtype, slot.degree)
        # NaN fails both comparisons.
        if not values.size or (-safe <= values.min().item() and values.max().item() <= safe):
            continue
        magnitudes = np.abs(values.astype(np.float64))
        rounding: Loss = "rounding64" if slot.dtype == np.float64 else "rounding"
        counts: dict[Loss, int] = {
            "nan": int(np.isnan(magnitudes).sum()),
            "infinity": int(np.isinf(magnitudes).sum()),
            "overflow": int(((magnitudes > largest) & np.isfinite(magnitudes)).sum()),
            rounding: _count_rounded(values[magnitudes >= safe], slot.dtype) if slot.degree == 1 else 0,
        }
        column = slot.name.partition("\0")[0]
        losses |= Counter({(loss, column): count for loss, count in counts.items() if count})
    return losses


def _count_rounded(large: Array, dtype: np.dtype[Any]) -> int:
    if large.dtype.kind == "f":
        # Ids and times come as floats where some are missing. Among measurements, a whole number is chance.
        large = large[np.abs(large.astype(np.float64)) <= exact_limit(np.dtype(np.float64))]
        whole = large[large == np.trunc(large)]
        large = whole if 2 * len(whole) > len(large) else whole[:0]
    with np.errstate(invalid="ignore"):
        return int((large.astype(dtype).astype(large.dtype) != large).sum())


def loss_warnings(losses: Mapping[tuple[Loss, str], int]) -> list[str]:
    """One message for each kind of loss."""
    messages = []
    for loss, message in _MESSAGES.items():
        counts = {column: count for (kind, column), count in losses.items() if kind == loss}
        if not counts:
            continue
        shown = ", ".join(map(quoted, list(counts)[:_MOST_COLUMNS]))
        more = f" and {len(counts) - _MOST_COLUMNS:,} more" if len(counts) > _MOST_COLUMNS else ""
        numbers = ", ".join(f"{count:,}" for count in list(counts.values())[:_MOST_COLUMNS])
        columns = "columns" if len(counts) > 1 else "column"
        values = "values" if sum(counts.values()) > 1 else "value"
        messages.append(message.replace("{}", f"the {columns} {shown}{more} ({numbers} {values})"))
    return messages
