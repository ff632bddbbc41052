"""pandas frames as tables. What is missing is treated as in a CSV file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dz.core import table as tables
from dz.core.arrays import Array
from dz.sources.arrow import ConvertedColumn, to_input_table, unusable, with_missing_integers
from dz.sources.columns import InputTable, Missing, by_column_name, column_name, select_names, values_of
from dz.sources.extensions import SPARK_VECTOR, ExtensionReader


def from_frame(frame: Any, place: object, keys: Sequence[str] | None = None, *, decode: bool = False) -> InputTable:
    """A DataFrame or a Series. Its index comes first, unless it has no name and only numbers the rows."""
    if frame.ndim == 1:
        frame = frame.to_frame("x" if frame.name is None else frame.name)
    own = by_column_name(frame.items(), place)
    series = by_column_name([*_index_columns(frame.index, own), *own.items()], place)
    extensions = ExtensionReader(str(place), decode)
    converted = (
        pair for name in select_names(series, keys, place) for pair in _convert(series[name], name, extensions)
    )
    columns = by_column_name(converted, place)
    return to_input_table(columns, extensions.warnings(columns), place)


def _index_columns(index: Any, columns: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for number, label in enumerate(index.names):
        level = index.get_level_values(number)
        if label is not None:
            name = column_name(label)
        elif level.dtype.kind in "iu" or (level.dtype == object and not len(level)):
            continue
        else:
            name = "index" if index.nlevels == 1 else f"level_{number}"
        if name not in columns:
            yield name, level
        elif level.tolist() != columns[name].tolist():
            yield f"{name}_index", level


def _convert(series: Any, name: str, extensions: ExtensionReader) -> Iterator[tuple[str, ConvertedColumn]]:
    place = extensions.place
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.array.to_timestamp()
    array = _as_numpy(series)
    if array is None or _holds_spark_vectors(array):
        try:
            arrow = (
                pa.array(series.array, from_pandas=True)
                if array is None
                else pa.array(array, SPARK_VECTOR, from_pandas=True)
            )
        except (pa.ArrowException, TypeError, ValueError):
            raise unusable(series.dtype, name, place) from None
        if isinstance(arrow, pa.ChunkedArray):
            arrow = arrow.combine_chunks()
        for member, plain in extensions.columns(name, pa.field(name, arrow.type), arrow):
            yield member, extensions.convert(plain, member)
    elif array.dtype == object:
        yield name, _from_objects(array, name, place)
    else:
        all_missing = array.dtype.kind in "fmM" and len(array) and np.isnan(array[0]) and np.isnan(array).all()
        yield name, ConvertedColumn(values_of(array, name, place), Missing.ALL if all_missing else None)


def _as_numpy(series: Any) -> Array | None:
    """The values, or None for a dtype that is better read through Arrow."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return np.asarray(series)
    if isinstance(dtype, pd.CategoricalDtype) and isinstance(dtype.categories.dtype, pd.IntervalDtype):
        return np.where(pd.isna(series), np.array(None), np.asarray(series.astype(str), object))
    if isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype == object:
        return np.asarray(series, object)
    return None


def _holds_spark_vectors(array: Array) -> bool:
    """pandas and Dask read each of them from Parquet as a dict."""
    first = next((item for item in array if item is not None), None) if array.dtype == object else None
    return isinstance(first, dict) and list(first) == SPARK_VECTOR.names


def _from_objects(array: Array, name: str, place: object) -> ConvertedColumn:
    is_missing = pd.isna(array)
    if not is_missing.any():
        return ConvertedColumn(values_of(array, name, place))
    if is_missing.all():
        return ConvertedColumn(np.full(len(array), np.nan), Missing.ALL)
    present = array[~is_missing]
    if all(isinstance(item, int | np.integer) for item in present):
        return with_missing_integers(tables.plain(values_of(present, name, place)), is_missing)
    return ConvertedColumn(values_of(np.where(is_missing, np.array(None), array), name, place))
