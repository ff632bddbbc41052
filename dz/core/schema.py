"""What is known of a column without its values."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

from dz.core.column_types import DENSE, DICTIONARY, ColumnType
from dz.core.column_types import TEXT as TEXT
from dz.core.column_types import Array as Array

Batch: TypeAlias = dict[str, Array]

# What a value of varying size counts for where nothing is measured. The loader's order and `flat_map`'s rest on it.
_NOMINAL_BYTES = 16
_SHOWN_LABELS = 8


class LazyList(ABC):
    """A long list that is read when it is first needed."""

    @abstractmethod
    def load(self) -> list[Any]: ...

    @abstractmethod
    def reference(self) -> Any:
        """What stands for it in JSON."""


class _Labels:
    """An attribute that may be set to a `LazyList`, and then gives its list."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, field: "Field | None", owner: type | None = None) -> list[Any] | None:
        value = None if field is None else vars(field)[self.name]
        return value.load() if isinstance(value, LazyList) else value

    def __set__(self, field: "Field", value: list[Any] | LazyList | None) -> None:
        vars(field)[self.name] = value


class FieldRecord(TypedDict):
    """A `Field` as a store keeps it."""

    dtype: str
    shape: list[int]
    names: NotRequired[Any]
    categories: NotRequired[Any]


@dataclass(frozen=True, repr=False)
class Field:
    """The type of one row's value.

    Attributes
    ----------
    dtype
        Native byte order: bool, integer, float, complex, `datetime64`, `timedelta64`, or `object` for text.
    shape
        The shape of one row; `()` for a scalar.
    names
        What each index of the last axis holds, for joined and expanded columns.
    categories
        What each code stands for, for encoded columns.

    Examples
    --------
    >>> store = dz.from_numpy({"city": np.array(["Oslo", "Rome"])}).one_hot("city").write("cities.zarr")
    >>> field = store.fields["city"]
    >>> field.dtype, field.shape, field.names
    (dtype('float32'), (2,), ['city=Oslo', 'city=Rome'])
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    names: _Labels = _Labels()
    categories: _Labels = _Labels()

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        labels = f"names={_abridged(self.names)}, categories={_abridged(self.categories)}"
        return f"Field(dtype={self.dtype!r}, shape={self.shape}, {labels})"

    def __str__(self) -> str:
        return f"{self.type_name} {self.shape}" if self.shape else self.type_name

    @property
    def column_type(self) -> ColumnType[Any]:
        """How dz holds the values."""
        return DICTIONARY if self.is_text else DENSE

    @property
    def is_text(self) -> bool:
        return bool(self.dtype.kind == "O")

    @property
    def size(self) -> int:
        """Values in one row."""
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        """Bytes of one row. Where rows vary in size this is nominal, and a build measures them."""
        return self.size * (self.dtype.itemsize if self.column_type.fixed_size else _NOMINAL_BYTES)

    @property
    def type_name(self) -> str:
        return "text" if self.is_text else str(self.dtype)

    def to_json(self) -> FieldRecord:
        """The field as a store keeps it."""
        record = FieldRecord(dtype=self.type_name, shape=list(self.shape))
        if self.names is not None:
            record["names"] = self.names
        if self.categories is not None:
            record["categories"] = self.categories
        return record

    @staticmethod
    def from_json(record: FieldRecord) -> "Field":
        return Field(
            dtype_named(record["dtype"]), tuple(record["shape"]), record.get("names"), record.get("categories")
        )


def labels_or_references(field: Field) -> dict[str, Any]:
    """A field's names and categories, where it has them. A `LazyList` is not read, and gives its reference."""
    held = {key: vars(field)[key] for key in ("names", "categories") if vars(field)[key] is not None}
    return {key: labels.reference() if isinstance(labels, LazyList) else labels for key, labels in held.items()}


def dtype_named(type_name: str) -> np.dtype[Any]:
    return TEXT if type_name == "text" else np.dtype(type_name)


def _abridged(labels: list[Any] | None) -> str:
    if labels is None or len(labels) <= _SHOWN_LABELS:
        return repr(labels)
    return f"[{', '.join(map(repr, labels[:_SHOWN_LABELS]))}, … {len(labels):,} in all]"


Schema: TypeAlias = dict[str, Field]
# Pairs, since the order of an object's keys need not survive other tools.
SchemaRecord: TypeAlias = list[tuple[str, FieldRecord]]


def row_bytes(schema: Schema) -> int:
    """Bytes of one row of all columns, and at least 1."""
    return max(1, sum(field.row_bytes for field in schema.values()))


def schema_to_json(schema: Schema) -> SchemaRecord:
    return [(name, field.to_json()) for name, field in schema.items()]


def schema_from_json(record: SchemaRecord) -> Schema:
    return {name: Field.from_json(field) for name, field in record}
