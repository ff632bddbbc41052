"""Arrow arrays as columns. What is missing is treated as in a CSV file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import Array, BytesArray, DictionaryArray, Values, code_dtype, objects
from dz.core.column_types import type_of
from dz.core.ragged import Ragged
from dz.core.schema import TEXT, Field
from dz.core.text import TextArray
from dz.errors import DzWarning, SourceError, printable, quoted
from dz.sources.columns import MAX_EXACT_INTEGER, InputTable, Missing

_LIST_TYPES = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
# The types whose values need no conversion, by their ids, which are quicker to compare.
_FLOAT_IDS = frozenset(kind.id for kind in (pa.float32(), pa.float64()))
_NUMBER_IDS = _FLOAT_IDS | {pa.from_numpy_dtype(f"{sign}{size}").id for sign in "iu" for size in (1, 2, 4, 8)}


class ConvertedColumn(NamedTuple):
    values: Values
    missing: Missing | None = None


def to_input_table(columns: Mapping[str, ConvertedColumn], warnings: Sequence[DzWarning], place: object) -> InputTable:
    if not columns:
        raise SourceError(f"{place} has no columns.")
    missing = {name: column.missing for name, column in columns.items() if column.missing}
    return InputTable({name: column.values for name, column in columns.items()}, missing, warnings)


def unusable(kind: object, name: str, place: object) -> SourceError:
    return SourceError(
        f"{place}: the column {quoted(name)} holds {printable(kind)}, which is neither numbers, text nor times. "
        "Convert it, or leave it out."
    )


def from_arrow(array: Any, name: str, place: object) -> ConvertedColumn:
    """An array that is not a struct. Lists of one length give an array column, and others a list column."""
    column = _convert(array, name, place)
    return column._replace(missing=Missing.ALL) if 0 < len(array) == array.null_count else column


def possible_fields(kind: Any) -> list[Field | None]:
    """What a column of this Arrow type may become, whatever its shape. None stands for what dz cannot hold."""
    if is_list(kind):
        items = possible_fields(kind.value_type)
        return [*items, *(field and replace(field, shape=(None,)) for field in items)]
    if hasattr(kind, "value_type"):
        return possible_fields(kind.value_type)
    if _is_binary(kind):
        return [Field(TEXT), Field(TEXT, is_bytes=True)]
    try:
        field = tables.field_of(_convert(pa.nulls(0, kind), "", "").values)
    except SourceError:
        return [None]
    if field.dtype in (np.int64, np.uint64):
        return [field, Field(TEXT)]
    return [field, Field(np.dtype(np.float64))] if field.dtype == bool else [field]


def with_missing_integers(present: Array, is_missing: Array) -> ConvertedColumn:
    """Whole numbers or bools, of which some are missing, as float64; or as text if that would change one."""
    if int(present.max(initial=0)) > MAX_EXACT_INTEGER or int(present.min(initial=0)) < -MAX_EXACT_INTEGER:
        digits = np.full(len(is_missing), "", object)
        digits[~is_missing] = objects(map(str, present.tolist()))
        return ConvertedColumn(tables.as_values(digits), Missing.AMONG_INTEGERS)
    numbers = np.full(len(is_missing), np.nan)
    numbers[~is_missing] = present
    return ConvertedColumn(numbers, Missing.AMONG_INTEGERS)


def _convert(array: Any, name: str, place: object) -> ConvertedColumn:
    kind, types = array.type, pa.types
    if kind.id in (_FLOAT_IDS if array.null_count else _NUMBER_IDS):
        return ConvertedColumn(to_numpy(array))
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(array, name, place)
    if types.is_dictionary(kind):
        if _is_text(kind.value_type):
            return ConvertedColumn(_text(array))
        return _convert(array.dictionary_decode(), name, place)
    if _is_text(kind):
        return ConvertedColumn(_text(array.cast(pa.large_string()).dictionary_encode()))
    if _is_binary(kind):
        return _binary(array, name, place)
    if is_list(kind):
        return _lists(array, name, place)
    if types.is_null(kind):
        return ConvertedColumn(np.full(len(array), np.nan))
    if types.is_decimal(kind):
        # Through text, which rounds correctly; Arrow's own cast to float64 does not.
        digits = array.cast(pa.string())
        try:
            return _convert(digits.cast(pa.int64() if kind.scale == 0 else pa.float64()), name, place)
        except pa.ArrowInvalid:
            return _convert(digits, name, place)._replace(missing=Missing.AMONG_INTEGERS)
    if types.is_time(kind):
        count = array.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        return _convert(count.cast(pa.duration(kind.unit)), name, place)
    if types.is_date(kind):
        return _convert(array.cast(pa.timestamp("s")), name, place)
    if (types.is_integer(kind) or types.is_boolean(kind)) and array.null_count:
        return with_missing_integers(to_numpy(array.drop_null()), to_numpy(array.is_null()))
    if types.is_primitive(kind) and not types.is_interval(kind):
        return ConvertedColumn(to_numpy(array))
    raise unusable(kind, name, place)


def is_number(kind: Any) -> bool:
    return kind.id in _NUMBER_IDS


def to_numpy(array: Any) -> Array:
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(kind: Any) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(pa.types.is_fixed_size_binary(kind))


def _text(array: Any) -> DictionaryArray:
    dictionary = array.dictionary
    codes = to_numpy(array.indices.cast(pa.int64()).fill_null(len(dictionary)))
    if len(dictionary) > len(array):
        # The dictionary of a whole row group: only what these rows use is worth keeping.
        used, codes = np.unique(codes, return_inverse=True)
        dictionary = dictionary.cast(pa.large_string()).take(used[used < len(dictionary)])
    strings = pa.concat_arrays([dictionary.cast(pa.large_string()).fill_null(""), pa.array([""], pa.large_string())])
    strings.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
    _, offsets, data = strings.buffers()
    values = TextArray(np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(strings) + 1))
    return DictionaryArray(codes.astype(code_dtype(len(values))), values)


def _binary(array: Any, name: str, place: object) -> ConvertedColumn:
    array = array.cast(pa.large_binary())
    try:
        return _convert(array.cast(pa.large_string()), name, place)
    except pa.ArrowInvalid:
        return ConvertedColumn(BytesArray(to_numpy(array.fill_null(b""))))


def is_list(kind: Any) -> bool:
    """Whether it is any of Arrow's list types, other than a map."""
    return isinstance(kind, _LIST_TYPES) and not pa.types.is_map(kind)


def list_lengths(array: Any) -> Array:
    """A missing list is empty."""
    return to_numpy(pc.list_value_length(array).fill_null(0))


def _lists(array: Any, name: str, place: object) -> ConvertedColumn:
    if array.null_count == len(array):
        return ConvertedColumn(np.full(len(array), np.nan))
    lengths = list_lengths(array)
    items, missing = _convert(array.flatten(), name, place)
    if isinstance(items, Ragged):
        raise SourceError(
            f"{place}, column {quoted(name)}: its lists hold lists that are missing or differ in length, and dz holds "
            "only one such axis. Save it flattened, with the inner lengths in a second column, or leave it out."
        )
    if not len(items) or lengths.min() != lengths.max():
        return ConvertedColumn(ragged.of_lengths(items, lengths), missing)
    shape = (len(array), int(lengths[0]), *items.shape[1:])
    return ConvertedColumn(type_of(items).map_rows(items, lambda flat: flat.reshape(shape)), missing)


def _tensors(array: Any, name: str, place: object) -> ConvertedColumn:
    values, missing = _lists(array.storage, name, place)
    if 0 < len(array) == array.null_count:
        return ConvertedColumn(values)
    if array.null_count:
        raise SourceError(
            f"{place}, column {quoted(name)}: some tensors are missing. Fill them, or leave the column out."
        )
    shape = array.type.shape
    axes = [0, *(axis + 1 for axis in array.type.permutation or range(len(shape)))]
    arranged = type_of(values).map_rows(values, lambda flat: flat.reshape(len(array), *shape).transpose(axes))
    return ConvertedColumn(arranged, missing)
