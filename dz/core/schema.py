"""What is known of a column without its values."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dz.core.column_types import DENSE, DICTIONARY, ColumnType
from dz.core.column_types import TEXT as TEXT
from dz.core.column_types import Array as Array

Batch: TypeAlias = dict[str, Array]
Json: TypeAlias = Any

# What a text value is taken to weigh when work is sized before its values are seen.
_TEXT_BYTES = 16


@dataclass(frozen=True)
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
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    names: list[str] | None = None
    categories: list[Any] | None = None

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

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
        """Bytes of one row; a guess for text."""
        return self.size * (_TEXT_BYTES if self.is_text else self.dtype.itemsize)

    @property
    def type_name(self) -> str:
        return "text" if self.is_text else str(self.dtype)

    def __str__(self) -> str:
        return f"{self.type_name} {self.shape}" if self.shape else self.type_name

    def to_json(self) -> Json:
        optional = {"names": self.names, "categories": self.categories}
        known = {key: value for key, value in optional.items() if value is not None}
        return {"dtype": self.type_name, "shape": list(self.shape), **known}

    @staticmethod
    def from_json(data: Json) -> "Field":
        dtype = TEXT if data["dtype"] == "text" else np.dtype(data["dtype"])
        return Field(dtype, tuple(data["shape"]), data.get("names"), data.get("categories"))


Schema: TypeAlias = dict[str, Field]


def row_bytes(schema: Schema) -> int:
    """Bytes of one row of all columns, and at least 1."""
    return max(1, sum(field.row_bytes for field in schema.values()))


def schema_to_json(schema: Schema) -> Json:
    """A list of pairs, since the order of an object's keys need not survive other tools."""
    return [[name, field.to_json()] for name, field in schema.items()]


def schema_from_json(data: Json) -> Schema:
    return {name: Field.from_json(field) for name, field in data}
