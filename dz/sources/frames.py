"""Arrow tables and pandas frames as blocks. Both follow the rules of a CSV file for what is missing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dz.core import table as tables
from dz.core.column_types import DictionaryArray, Values, code_dtype, objects
from dz.errors import SourceError, printable, quoted
from dz.sources.columns import ABSENT, GAPS, Block, by_name, choose, column_name, values_of
from dz.sources.settle import EXACT

_Column = tuple[Values, str | None]


def from_arrow(columns: Iterable[tuple[str, Any]], place: object) -> Block:
    """Named Arrow arrays. A struct gives a column for each member, and lists of one length an array column."""
    flat = by_name((pair for name, array in columns for pair in _members(name, array)), place)
    return _block({name: _arrow(array, name, place) for name, array in flat.items()}, place)


def from_frame(frame: Any, place: object, keys: Sequence[str] | None = None) -> Block:
    """A DataFrame or a Series. Its index comes first, unless it has no name and only numbers the rows."""
    if frame.ndim == 1:
        frame = frame.to_frame("x" if frame.name is None else frame.name)
    columns = by_name(frame.items(), place)
    levels = {}
    for number, label in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        if label is None and (level.dtype.kind in "iu" or (level.dtype == object and not len(level))):
            continue
        name = column_name(label) if label is not None else "index" if frame.index.nlevels == 1 else f"level_{number}"
        if name not in columns or level.tolist() != columns[name].tolist():
            levels[f"{name}_index" if name in columns else name] = level
    named = by_name([*levels.items(), *columns.items()], place)
    return _block({name: _pandas(named[name], name, place) for name in choose(named, keys, place)}, place)


def _block(columns: dict[str, _Column], place: object) -> Block:
    if not columns:
        raise SourceError(f"{place} has no columns.")
    marks = {name: mark for name, (_, mark) in columns.items() if mark}
    return Block({name: values for name, (values, _) in columns.items()}, marks)


def _pandas(series: Any, name: str, place: object) -> _Column:
    import pandas as pd

    dtype = series.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return _pandas(series.array.to_timestamp(), name, place)
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        array = np.asarray(series)
        if array.dtype.kind == "O":
            return _objects(array, pd.isna(array), name, place)
        absent = array.dtype.kind in "fmM" and len(array) and np.isnan(array[0]) and np.isnan(array).all()
        return values_of(array, name, place), ABSENT if absent else None
    if isinstance(dtype, pd.CategoricalDtype) and (
        dtype.categories.dtype == object or isinstance(dtype.categories.dtype, pd.IntervalDtype)
    ):
        array = np.asarray(series.astype(str) if dtype.categories.dtype != object else series, object)
        return _objects(array, np.asarray(pd.isna(series)), name, place)
    try:
        array = pa.array(series.array, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError):
        raise _unusable(dtype, name, place) from None
    return _arrow(array, name, place)


def _objects(array: Any, missing: Any, name: str, place: object) -> _Column:
    if not missing.any():
        return values_of(array, name, place), None
    if missing.all():
        return np.full(len(array), np.nan), ABSENT
    if all(isinstance(item, int | np.integer) for item in array[~missing]):
        return _with_gaps(tables.plain(values_of(array[~missing], name, place)), missing)
    return values_of(np.where(missing, None, array), name, place), None


def _with_gaps(present: Any, missing: Any) -> _Column:
    if int(present.max(initial=0)) > EXACT or int(present.min(initial=0)) < -EXACT:
        digits = np.full(len(missing), "", object)
        digits[~missing] = objects(map(str, present.tolist()))
        return DictionaryArray.encode(digits), GAPS
    numbers = np.full(len(missing), np.nan)
    numbers[~missing] = present
    return numbers, GAPS


def _members(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    if pa.types.is_struct(array.type):
        for member, child in zip(array.type, array.flatten(), strict=True):
            yield from _members(f"{name}.{member.name}", child)
    else:
        yield name, array


def _arrow(array: Any, name: str, place: object) -> _Column:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    values, mark = _convert(array, name, place)
    return values, ABSENT if len(array) and array.null_count == len(array) else mark


def _convert(array: Any, name: str, place: object) -> _Column:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.FixedShapeTensorType) and (order := kind.permutation or []) == sorted(order):
        values, mark = _lists(array.storage, name, place)
        return _reshaped(values, (len(array), *kind.shape)), mark
    if types.is_dictionary(kind):
        if kind.value_type in (pa.string(), pa.large_string()) and len(array.dictionary) <= len(array):
            return _text(array), None
        return _convert(array.dictionary_decode(), name, place)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return _text(array.cast(pa.large_string()).dictionary_encode()), None
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return values_of([item or b"" for item in array.to_pylist()], name, place), None
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _lists(array, name, place)
    if types.is_null(kind):
        return np.full(len(array), np.nan), None
    if types.is_decimal(kind):
        # Through text, which rounds correctly; Arrow's own cast to float64 does not.
        whole = kind.scale == 0
        digits = array.cast(pa.string())
        try:
            return _convert(digits.cast(pa.int64() if whole else pa.float64()), name, place)
        except pa.ArrowInvalid:
            return _convert(digits, name, place)[0], GAPS
    if types.is_time(kind):
        count = array.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        return _convert(count.cast(pa.duration(kind.unit)), name, place)
    if types.is_date(kind):
        return _convert(array.cast(pa.timestamp("s")), name, place)
    if (types.is_integer(kind) or types.is_boolean(kind)) and array.null_count:
        return _with_gaps(_numpy(array.drop_null()), _numpy(array.is_null()))
    if types.is_primitive(kind) and not types.is_interval(kind):
        return _numpy(array), None
    raise _unusable(kind, name, place)


def _numpy(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False)


def _text(array: Any) -> DictionaryArray:
    values = objects([*(value or "" for value in array.dictionary.to_pylist()), ""])
    codes = _numpy(array.indices.cast(pa.int64()).fill_null(len(values) - 1))
    return DictionaryArray(codes.astype(code_dtype(len(values))), values)


def _lists(array: Any, name: str, place: object) -> _Column:
    if array.null_count == len(array):
        return np.full(len(array), np.nan), None
    lengths = pc.min_max(pc.list_value_length(array)).as_py()
    if array.null_count or lengths["min"] != lengths["max"]:
        found = "missing lists" if array.null_count else f"lists of {lengths['min']:,} to {lengths['max']:,} values"
        raise SourceError(
            f"{place}, column {quoted(name)}: expected lists of one length, found {found}. Pad them, or leave the "
            "column out."
        )
    values, mark = _convert(array.flatten(), name, place)
    return _reshaped(values, (len(array), lengths["max"], *values.shape[1:])), mark


def _reshaped(values: Values, shape: tuple[int, ...]) -> Values:
    return (
        DictionaryArray(values.codes.reshape(shape), values.values)
        if isinstance(values, DictionaryArray)
        else values.reshape(shape)
    )


def _unusable(kind: object, name: str, place: object) -> SourceError:
    return SourceError(
        f"{place}: the column {quoted(name)} holds {printable(kind)}, which is neither numbers, text nor times. "
        "Convert it, or leave it out."
    )
