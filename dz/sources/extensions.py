"""Arrow columns whose metadata says that the stored values stand for something else.

Whether pyarrow hands over an extension type, or its storage with the name in the field's metadata, depends on what
the process has imported. Both are read alike here.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dz.core.ragged import Ragged
from dz.errors import DzWarning, SourceError, printable, quoted
from dz.sources.arrow import ConvertedColumn, from_arrow, is_list, list_lengths, to_numpy

SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
_SPARK_SPARSE = 0
_MOST_VECTOR_VALUES = 1 << 24
# Their storage means what it seems to: text, and the two ends of an interval.
_PLAIN = ("arrow.json", "pandas.interval")


@dataclass
class ExtensionReader:
    """Turns a table's columns into plain arrays with no structs, and keeps count of those that it left as stored."""

    place: str
    decode: bool
    undecoded: dict[str, str] = field(default_factory=dict)  # What each column stands for, if `decode` would give it.
    unknown: dict[str, str] = field(default_factory=dict)  # The name of each column's type, if dz does not know it.

    def columns(self, name: str, declared: Any, array: Any) -> Iterator[tuple[str, Any]]:
        """The arrays that one column gives: a struct gives one for each member, named `a.b`.

        So a list of structs gives a list for each member, and a map the lists `a.key` and `a.value`.
        """
        array = self._applied(name, declared, array)
        if pa.types.is_map(array.type):
            entries = [array.type.key_field.with_name("key"), array.type.item_field.with_name("value")]
            array = array.cast(pa.list_(pa.struct(entries)))
        if pa.types.is_struct(array.type):
            for member, child in zip(array.type, array.flatten(), strict=True):
                yield from self.columns(f"{name}.{member.name}", member, child)
        elif is_list(array.type) and not _is_plain(array.type):
            offsets = pa.array(np.concatenate([[0], list_lengths(array).cumsum(dtype=np.int64)]))
            for member, items in self.columns(name, array.type.value_field, array.flatten()):
                yield member, pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
        else:
            yield name, array

    def warnings(self, read: Iterable[str]) -> list[DzWarning]:
        """About those of the columns so far that were read."""
        prefixes = [f"{name}." for name in read]

        def described(columns: dict[str, str]) -> str:
            names = [name for name in columns if any(prefix.startswith(f"{name}.") for prefix in prefixes)]
            return ", ".join(f"{quoted(name)} ({printable(columns[name])})" for name in names)

        warnings = []
        if columns := described(self.undecoded):
            message = (
                f"{self.place}: dz reads {columns} as stored, which is not what the values mean. Pass decode=True."
            )
            warnings.append(DzWarning(message, hint={"decode": True}))
        if columns := described(self.unknown):
            message = f"{self.place}: dz does not know the extension type of {columns}, and reads the stored values."
            warnings.append(DzWarning(f"{message} Convert them with map, or leave the column out."))
        return warnings

    def convert(self, array: Any, name: str) -> ConvertedColumn:
        """One of the arrays from `columns`."""
        column, owner = from_arrow(array, name, self.place), name.rpartition(".")[0]
        if owner in self.undecoded and isinstance(column.values, Ragged):
            raise SourceError(
                f"{self.place}, column {quoted(owner)}: some of its vectors are sparse or missing. To read Spark's "
                "vectors, pass decode=True.",
                hint={"decode": True},
            )
        return column

    def _applied(self, name: str, declared: Any, array: Any) -> Any:
        if isinstance(array.type, pa.FixedShapeTensorType):
            return array
        metadata = declared.metadata or {}
        extension = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        if isinstance(array.type, pa.BaseExtensionType):
            extension, array = array.type.extension_name, array.storage
        if extension == "arrow.uuid":
            return pa.array([item and str(uuid.UUID(bytes=item)) for item in array.to_pylist()], pa.large_string())
        if extension == "arrow.bool8":
            return pc.not_equal(array, 0)
        if is_spark_vector(array.type):
            if self.decode:
                return _dense_vectors(array, name, self.place)
            self.undecoded[name] = "Spark vectors, which may be sparse"
        elif extension == "pandas.period":
            frequency = (
                getattr(declared.type, "freq", None) or json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
            )
            if self.decode:
                return _period_starts(array, frequency)
            self.undecoded[name] = f"pandas periods of {frequency}, counted from 1970"
        elif extension and extension not in _PLAIN:
            self.unknown[name] = extension
        return array


def _is_plain(kind: Any) -> bool:
    """Whether a list's innermost items are neither structs, maps nor of an extension type."""
    while is_list(kind):
        kind = kind.value_type
    return not (pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))


def is_spark_vector(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) and kind.names == SPARK_VECTOR.names)


def decoded_row_bytes(array: Any) -> int:
    """What `decode` adds to a row at most: a sparse vector becomes dense."""
    if is_spark_vector(array.type):
        return 8 * (pc.max(array.flatten()[1]).as_py() or 0)
    return sum(map(decoded_row_bytes, array.flatten())) if pa.types.is_struct(array.type) else 0


def _period_starts(ordinals: Any, frequency: str) -> Any:
    import pandas as pd

    counts = to_numpy(ordinals.fill_null(pd.NaT.value))
    return pa.array(pd.PeriodIndex.from_ordinals(counts, freq=frequency).to_timestamp(), from_pandas=True)


def _dense_vectors(array: Any, name: str, place: str) -> Any:
    """Spark's vectors as lists of one length. A missing vector is all NaN."""
    if array.null_count == len(array):
        return pa.nulls(len(array))
    kinds, sizes, indices, values = array.flatten()
    present = to_numpy(array.is_valid())
    sparse = to_numpy(pc.equal(kinds, _SPARK_SPARSE).fill_null(False))
    counts = to_numpy(pc.list_value_length(values).fill_null(0))
    widths = np.where(sparse, to_numpy(sizes.fill_null(0)), counts)[present]
    width = int(widths.max())
    if widths.min() != width or not 0 < width <= _MOST_VECTOR_VALUES:
        raise SourceError(
            f"{place}, column {quoted(name)}: expected vectors of one size, from 1 to {_MOST_VECTOR_VALUES:,}, found "
            f"{widths.min():,} to {width:,}. Save them with one size, or leave the column out."
        )
    rows = np.repeat(np.arange(len(array)), counts)
    positions = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    indices = indices.filter(pa.array(sparse))
    given = to_numpy(indices.flatten().fill_null(-1))
    paired = np.array_equal(to_numpy(pc.list_value_length(indices).fill_null(0)), counts[sparse])
    if not paired or given.min(initial=0) < 0 or given.max(initial=0) >= width:
        raise SourceError(f"{place}, column {quoted(name)}: a sparse vector's indices do not fit it. Save it again.")
    positions[sparse[rows]] = given
    dense = np.zeros((len(array), width))
    dense[rows, positions] = to_numpy(values.flatten())
    dense[~present] = np.nan
    return pa.FixedSizeListArray.from_arrays(dense.ravel(), width)
