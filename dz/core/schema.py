"""What is known of a column without its values."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

from dz.core.arrays import TEXT as TEXT
from dz.core.arrays import Array as Array
from dz.core.column_types import BYTES, DENSE, DICTIONARY, LIST_OF, SPARSE, ColumnType

Batch: TypeAlias = dict[str, Array]

# What a value of varying size counts for where nothing is measured. The loader's order and `flat_map`'s rest on it.
_NOMINAL_BYTES = 16
_NOMINAL_ROW_BYTES = 1024  # The same for a row of a list, bytes or sparse column.
_SHOWN_LABELS = 8


class LazyList(ABC):
    """A long list that is read when it is first needed."""

    @abstractmethod
    def load(self) -> list[Any]: ...

    @abstractmethod
    def reference(self) -> Any:
        """What stands for it in JSON."""

    def __len__(self) -> int:
        return len(self.load())

    def first(self, count: int) -> list[Any]:
        return self.load()[:count]


Labels: TypeAlias = list[Any] | LazyList


class _Labels:
    """An attribute that may be set to a `LazyList`, and then gives its list."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, field: "Field | None", owner: type | None = None) -> list[Any] | None:
        value = None if field is None else vars(field)[self.name]
        return value.load() if isinstance(value, LazyList) else value

    def __set__(self, field: "Field", value: Labels | None) -> None:
        vars(field)[self.name] = value


class FieldRecord(TypedDict):
    """A `Field` as a store keeps it."""

    dtype: str
    shape: list[int | None]
    names: NotRequired[Any]
    categories: NotRequired[Any]
    cardinalities: NotRequired[list[int]]


@dataclass(frozen=True, repr=False)
class Field:
    """The type of one row's value.

    Attributes
    ----------
    dtype
        Native byte order: bool, integer, float, complex, `datetime64`, `timedelta64`, or `object` for text and
        bytes.
    shape
        The shape of one row; `()` for a scalar. That of a list starts with None.
    names
        What each index of the last axis holds, for joined and expanded columns.
    categories
        What each code stands for, for encoded columns.
    is_bytes
        Whether the values are `bytes`, such as encoded files.
    is_sparse
        Whether a batch holds the rows as a `scipy.sparse.csr_array`.
    cardinalities
        For a field of codes: the size of each column's embedding table, the code of the unknown included.

    Examples
    --------
    >>> store = dz.from_numpy({"city": np.array(["Oslo", "Rome"])}).one_hot("city").write("cities.zarr")
    >>> field = store.fields["city"]
    >>> field.dtype, field.shape, field.names
    (dtype('float32'), (2,), ['city=Oslo', 'city=Rome'])
    """

    dtype: np.dtype[Any]
    shape: tuple[Any, ...] = ()
    names: _Labels = _Labels()
    categories: _Labels = _Labels()
    is_bytes: bool = False
    is_sparse: bool = False
    cardinalities: list[int] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.cardinalities is None and vars(self)["categories"] is not None:
            object.__setattr__(self, "cardinalities", self._implied_cardinalities)

    @property
    def _implied_cardinalities(self) -> list[int] | None:
        """Those that follow from the categories, and so are not stored."""
        names, categories = held_labels(self)
        return [len(categories) + 1] if categories is not None and names is None and self.dtype.kind in "iu" else None

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        names, categories = held_labels(self)
        labels = f"names={_abridged(names)}, categories={_abridged(categories)}"
        flags = "".join(f", {flag}=True" for flag in ("is_bytes", "is_sparse") if getattr(self, flag))
        return f"Field(dtype={self.dtype!r}, shape={self.shape}, {labels}{flags})"

    def __str__(self) -> str:
        return f"{self.type_name} {self.shape}" if self.shape else self.type_name

    @property
    def column_type(self) -> ColumnType[Any]:
        """How dz holds the values."""
        if self.is_sparse:
            return SPARSE
        item_type = BYTES if self.is_bytes else DICTIONARY if self.dtype.kind == "O" else DENSE
        return LIST_OF[item_type] if self.is_list else item_type

    @property
    def is_text(self) -> bool:
        """Whether the values, or a list's items, are text."""
        return self.dtype.kind == "O" and not self.is_bytes

    @property
    def is_list(self) -> bool:
        """Whether each row has its own length, so that a batch holds a `Ragged`."""
        return bool(self.shape) and self.shape[0] is None

    @property
    def kind(self) -> str:
        """NumPy's letter for the dtype; or `L` for a list, `S` for bytes and `C` for sparse rows."""
        return "L" if self.is_list else "S" if self.is_bytes else "C" if self.is_sparse else str(self.dtype.kind)

    @property
    def item(self) -> "Field":
        """The bare type of a list's items. Any other field is its own item."""
        return Field(self.dtype, self.shape[1:], is_bytes=self.is_bytes) if self.is_list else bare(self)

    @property
    def size(self) -> int:
        """Values in one row, or in one item of a list."""
        return int(math.prod(self.shape[1:] if self.is_list else self.shape))

    @property
    def row_bytes(self) -> int:
        """Bytes of one row. Where rows vary in size this is nominal, and a build measures them."""
        kind = self.kind
        if kind in "LSC":
            return _NOMINAL_ROW_BYTES
        return self.size * (_NOMINAL_BYTES if kind == "O" else int(self.dtype.itemsize))

    @property
    def type_name(self) -> str:
        if self.is_sparse:
            return f"sparse {self.dtype}"
        return "bytes" if self.is_bytes else "text" if self.is_text else _dtype_name(self.dtype)

    def to_json(self, *, lazy: bool = False) -> FieldRecord:
        """The field as a store keeps it. With `lazy`, long lists that have not been read stay so, for the manifest."""
        record = FieldRecord(dtype=self.type_name, shape=list(self.shape))
        names, categories = held_labels(self) if lazy else (self.names, self.categories)
        if names is not None:
            record["names"] = names
        if categories is not None:
            record["categories"] = categories
        if self.cardinalities is not None and self.cardinalities != self._implied_cardinalities:
            record["cardinalities"] = self.cardinalities
        return record

    @staticmethod
    def from_json(record: FieldRecord) -> "Field":
        labels = {key: record.get(key) for key in ("names", "categories", "cardinalities")}
        return field_named(record["dtype"], tuple(record["shape"]), **labels)


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes tens of microseconds to spell one, and a wide table asks for each of its columns."""
    return str(dtype)


def field_named(type_name: str, shape: tuple[int | None, ...], **labels: Any) -> Field:
    """The field that has this `type_name`."""
    is_sparse = type_name.startswith("sparse ")
    if None in shape[1:] or (is_sparse and (len(shape) != 1 or None in shape)):
        raise ValueError(f"no field is {type_name} {shape}")
    dtype = dtype_named(type_name.removeprefix("sparse "))
    return Field(dtype, shape, is_bytes=type_name == "bytes", is_sparse=is_sparse, **labels)


def bare(field: Field) -> Field:
    """The type alone, without names and categories."""
    return Field(field.dtype, field.shape, is_bytes=field.is_bytes, is_sparse=field.is_sparse)


def held_labels(field: Field) -> tuple[Labels | None, Labels | None]:
    """A field's names and categories as it holds them: a `LazyList` is not read."""
    return vars(field)["names"], vars(field)["categories"]


def first_labels(labels: Labels, count: int) -> list[Any]:
    return labels.first(count) if isinstance(labels, LazyList) else labels[:count]


def labels_or_references(field: Field) -> dict[str, Any]:
    """A field's names and categories, where it has them. A `LazyList` is not read, and gives its reference."""
    held = {key: vars(field)[key] for key in ("names", "categories") if vars(field)[key] is not None}
    return {key: labels.reference() if isinstance(labels, LazyList) else labels for key, labels in held.items()}


def dtype_named(type_name: str) -> np.dtype[Any]:
    return TEXT if type_name in ("text", "bytes") else np.dtype(type_name)


def _abridged(labels: Labels | None) -> str:
    if labels is None:
        return "None"
    rest = f", … {len(labels):,} in all" if len(labels) > _SHOWN_LABELS else ""
    return f"[{', '.join(map(repr, first_labels(labels, _SHOWN_LABELS)))}{rest}]"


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
