"""From the arrays that an input holds to named columns of one length."""

import collections
import datetime
import decimal
import enum
import unicodedata
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Array, Values, objects
from dz.core.ragged import Ragged
from dz.core.schema import Schema
from dz.core.table import Table
from dz.errors import ArgumentError, DzWarning, SourceError, listed, quoted, suggest
from dz.steps.selectors import Selector

MAX_EXACT_INTEGER = 2**53  # float64 holds every whole number up to this one.

# What Python holds as objects, and NumPy has a dtype for.
_OBJECT_DTYPES: dict[str, tuple[type, ...]] = {
    "datetime64": (datetime.date, np.datetime64),
    "timedelta64": (datetime.timedelta, np.timedelta64),
    "float64": (decimal.Decimal,),
    "object": (uuid.UUID,),
}


class Missing(enum.Enum):
    """How missing values have hidden a column's own type."""

    ALL = "all"  # Every value is missing, or every list empty, so these rows have no say in the type.
    AMONG_INTEGERS = "among integers"  # The rest are whole numbers: float64 here, or text if that would change one.


@dataclass(frozen=True)
class InputTable:
    """Some rows of an input before its types are unified, and the warnings that they gave rise to."""

    table: Table
    missing: Mapping[str, Missing] = field(default_factory=dict)
    warnings: Sequence[DzWarning] = ()

    def __post_init__(self) -> None:
        itemless = [name for name, rows in self.table.items() if isinstance(rows, Ragged) and not len(rows.values)]
        object.__setattr__(self, "missing", {**self.missing, **dict.fromkeys(itemless, Missing.ALL)})


def check_name_list(names: str | Sequence[str] | None, argument: str) -> tuple[str, ...] | None:
    """Check an argument that is a name or a list of names."""
    if names is None:
        return None
    labels = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    texts = tuple(map(column_name, labels))
    if not texts or len(set(texts)) < len(texts) or any(isinstance(label, Selector) for label in labels):
        raise ArgumentError(f"{argument}={names!r} cannot work. Pass one or more names, each of them once.")
    return texts


def column_name(label: object) -> str:
    """Any label as text. The levels of a pandas column label are joined with dots."""
    if isinstance(label, tuple):
        return ".".join(name for name in map(column_name, label) if name)
    name = label.decode("latin-1") if isinstance(label, bytes) else str(label)
    return "\\x00" + name[1:] if name.startswith("\0") else name


def by_column_name(items: Iterable[tuple[object, Any]], place: object) -> dict[str, Any]:
    """A mapping from column names, none of which may come twice."""
    pairs = [(column_name(label), value) for label, value in items]
    named = dict(pairs)
    if len(named) < len(pairs):
        repeated = [name for name, count in collections.Counter(name for name, _ in pairs).items() if count > 1]
        raise SourceError(f"{place}: more than one column is named {listed(repeated)}. Give each a name of its own.")
    return named


def respell(names: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """Each of `names` as `expected` spells it, where only case or spacing differs and no other name could be meant."""

    def unmatched(own: Collection[str], other: Collection[str]) -> dict[str, list[str]]:
        by_folded = collections.defaultdict(list)
        for name in set(own).difference(other):
            by_folded[" ".join(unicodedata.normalize("NFC", name).casefold().split())].append(name)
        return by_folded

    spelling = {name: name for name in names}
    wanted = unmatched(expected, names)
    for folded, found in unmatched(names, expected).items():
        if len(found) == len(wanted[folded]) == 1:
            spelling[found[0]] = wanted[folded][0]
    return spelling


def split_members(name: str | None, array: Any) -> Iterator[tuple[str, Any]]:
    """An array as columns. A structured one gives a column for each member; a plain one with no name is `x`."""
    members = array.dtype.names if isinstance(array, np.ndarray | np.void) else None
    if members is None:
        yield "x" if name is None else name, array
        return
    for member in members:
        yield from split_members(member if name is None else f"{name}.{member}", array[member])


def values_of(data: Any, name: str, place: object) -> Values:
    """One column's values, or an error that says what it holds instead."""
    # Through an object array, since NumPy would turn a list of numbers and text into text.
    data = objects(data) if isinstance(data, list | tuple) else data
    data = np.array(data, object) if isinstance(data, bytes) else data
    try:
        return tables.as_values(_from_objects(data) if isinstance(data, np.ndarray) and data.dtype == object else data)
    except (TypeError, ValueError, OverflowError, SystemError) as error:
        raise SourceError(f"{place}: the column {quoted(name)} holds {error}.") from None


def _from_objects(array: Array) -> Array:
    first = next((item for item in array.flat if item is not None), None)
    for dtype, classes in _OBJECT_DTYPES.items():
        if isinstance(first, classes) and all(item is None or isinstance(item, classes) for item in array.flat):
            return np.array([_for_numpy(item) for item in array.flat], dtype).reshape(array.shape)
    return array


def _for_numpy(item: Any) -> Any:
    if hasattr(item, "asm8"):  # pandas' times, which are finer than Python's.
        return item.asm8
    if isinstance(item, datetime.datetime) and item.tzinfo:
        return item.astimezone(datetime.UTC).replace(tzinfo=None)
    return str(item) if isinstance(item, uuid.UUID) else item


def table_of(items: Iterable[tuple[str | None, Any]], place: object) -> Table:
    """Named arrays as columns. Their lengths are the caller's to check."""
    columns = by_column_name((pair for name, array in items for pair in split_members(name, array)), place)
    return {name: values_of(data, name, place) for name, data in columns.items()}


def in_schema(table: Table, schema: Schema, place: object) -> Table:
    """Some rows of an array whose types were settled before they were read."""
    table = {name: tables.held_as(values, schema[name]) for name, values in table.items()}
    for name, values in table.items():
        found, expected = tables.field_of(values), schema[name]
        if (found.dtype, found.column_type) != (expected.dtype, expected.column_type):
            problem = "bytes that are not UTF-8 text" if found.is_bytes else f"{found} among {expected}"
            raise SourceError(
                f"{place}: the column {quoted(name)} holds {problem}. Save it as arrays of numbers, or leave it out."
            )
    return table


def schema_for(name: str | None, dtype: np.dtype[Any], row_shape: tuple[int, ...], place: object) -> Schema:
    """The columns that an array of this type gives."""
    schema = tables.schema_of(table_of([(name, np.empty((0, *row_shape), dtype))], place))
    if not schema:
        raise SourceError(f"{place} is a structured array with no members, so it has no columns.")
    return schema


def select_names(available: Iterable[str], keys: Sequence[str] | None, place: object) -> list[str]:
    """The names that were asked for, in that order, or else all."""
    names = dict.fromkeys(available)
    for key in keys or ():
        if key not in names:
            raise SourceError(f"{place} holds nothing named {quoted(key)}. {suggest(key, names)}")
    if not names:
        raise SourceError(f"{place} holds no arrays.")
    return list(keys or names)


def check_row_counts(
    shapes: Mapping[str, tuple[int, ...]], place: object, *, asked: bool, remedy: str | None = None
) -> tuple[list[str], tuple[DzWarning, ...]]:
    """The arrays that have rows, as many each, and a warning about single values that nobody asked for."""
    counts = {name: shape[0] for name, shape in shapes.items() if shape}
    singles = [name for name in shapes if name not in counts]
    if singles and (asked or not counts):
        raise SourceError(
            f"{place}: expected an array with an axis of rows, found a single value under {listed(singles)}. "
            "Use dz.read_files if each file is one sample.",
            hint={"per_file": True},
        )
    if len(set(counts.values())) > 1:
        found = [f"{quoted(name)} has {count:,}" for name, count in counts.items()]
        shown = ", ".join(found if len(found) <= 20 else [*found[:20], "…"])
        problem = f"{place}: columns must have the same number of rows, but {shown}."
        if remedy:
            raise SourceError(f"{problem} {remedy}")
        raise SourceError(f"{problem} Pass keys= to choose among them.", hint={"keys": ...})
    for name, count in counts.items():
        if count and 0 in shapes[name]:
            raise SourceError(f"{place}: {quoted(name)} has the shape {shapes[name]}, so its rows hold no values.")
    if not singles:
        return list(counts), ()
    left_out = f"{place}: left out {listed(singles)}, for being single values. Pass keys= to name what to read."
    return list(counts), (DzWarning(left_out, hint={"keys": ...}),)


def name_items(
    items: Mapping[str, Any] | Sequence[Any], names: Sequence[str] | None, place: object
) -> list[tuple[str | None, Any]]:
    """A file's items under `names`, or else their own. A lone item without one has None."""
    if names is None and isinstance(items, Mapping):
        return list(items.items())
    values = list(items.values() if isinstance(items, Mapping) else items)
    if names is None and len(values) == 1:
        return [(None, values[0])]
    if names is None or len(names) != len(values):
        given = "they have no names" if names is None else f"names= has {len(names):,}"
        raise SourceError(
            f'{place} holds {len(values):,} items, and {given}. Pass a name for each, as in names=["image", "label"].',
            hint={"names": ...},
        )
    return list(zip(names, values, strict=True))
