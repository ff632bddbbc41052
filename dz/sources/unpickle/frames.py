"""Builders of pandas' frames, as its releases 1 to 3 pickle them. Times with a zone come out in UTC."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dz.sources.unpickle.machine import Builder, PickleLimitError, RecordedName
from dz.sources.unpickle.plain import as_bytes, checked, unused

TYPES = {
    f"pandas.{kind}Index"
    for kind in ("", "Range", "Multi", "Datetime", "Timedelta", "Period", "Categorical", "Interval")
} | {"pandas.Int64Index", "pandas.UInt64Index", "pandas.Float64Index", "pandas.NA", "pandas.NaT"}

_COLUMN_LIMIT = 100_000
_UNITS: dict[int, Any] = {7: "s", 8: "ms", 9: "us", 10: "ns"}


def _array(value: Any) -> Any:
    return checked(value, np.ndarray, pd.api.extensions.ExtensionArray, pd.Index)


def _check_length(index: Any, length: int) -> Any:
    """A range costs nothing to pickle, so its length is checked before anything goes through it."""
    if len(checked(index, pd.Index)) != length:
        raise ValueError("an index has another length than its values")
    return index


def _index(args: tuple[Any, ...], state: Any) -> Any:
    kind, fields = checked(args[0], RecordedName).key, checked(args[1], dict)
    if kind == "pandas.RangeIndex":
        return pd.RangeIndex(fields["start"], fields["stop"], fields["step"], name=fields.get("name"))
    if kind == "pandas.MultiIndex":
        pairs = zip(fields["levels"], fields.get("codes", fields.get("labels")), strict=True)
        return pd.MultiIndex.from_arrays([_from_codes(level, codes) for level, codes in pairs], names=fields["names"])
    if kind == "pandas.IntervalIndex":
        left, right = (_array(fields[side]) for side in ("left", "right"))
        if isinstance(left, pd.RangeIndex) or isinstance(right, pd.RangeIndex):
            raise TypeError("intervals have a range for a side")
        return pd.IntervalIndex.from_arrays(left, right, fields["closed"], name=fields.get("name"))
    data = checked(fields["data"], np.ndarray, pd.api.extensions.ExtensionArray)
    return pd.Index(data, dtype=data.dtype, name=fields.get("name"), tupleize_cols=False)


def _from_codes(categories: Any, codes: Any) -> Any:
    """The values that codes stand for."""
    codes = checked(codes, np.ndarray)
    if codes.dtype.kind != "i" or codes.ndim != 1:
        raise TypeError("codes are not whole numbers")
    if isinstance(categories, pd.RangeIndex):
        used, inverse = np.unique(codes[codes >= 0], return_inverse=True)
        categories, codes = pd.Index([categories[code] for code in used.tolist()]), codes.copy()
        codes[codes >= 0] = inverse
    return pd.Categorical.from_codes(codes, checked(categories, pd.Index))


def _dtype_and_values(state: Any) -> tuple[Any, Any]:
    """The dtype and the values of an array that wraps one of NumPy's."""
    if isinstance(state, dict):
        values = next(state[key] for key in ("_ndarray", "_codes", "_data") if key in state)
        return state.get("_dtype"), checked(values, np.ndarray)
    first, second = state[:2]
    return (second, first) if isinstance(first, np.ndarray) else (first, checked(second, np.ndarray))


def _periods(args: tuple[Any, ...], state: Any) -> Any:
    dtype, ordinals = _dtype_and_values(state)
    periods = pd.arrays.PeriodArray(ordinals.astype(np.int64).ravel(), dtype=checked(dtype, pd.PeriodDtype))
    return periods.to_timestamp().to_numpy().reshape(ordinals.shape)


def _masked(kind: Any) -> Builder:
    return lambda args, state: kind(checked(state["_data"], np.ndarray), checked(state["_mask"], np.ndarray))


def _arrow_array(args: tuple[Any, ...], state: Any) -> Any:
    kind, length, _, offset, buffers, children, dictionary = args[0]
    if children or dictionary is not None or pa.types.is_null(checked(kind, pa.DataType)):
        raise TypeError("a nested Arrow column needs trusted=True")
    if min(checked(length, int), checked(offset, int)) < 0:
        raise ValueError("an Arrow column has a negative length")
    buffers = [None if data is None else pa.py_buffer(as_bytes(data)) for data in buffers]
    array = pa.Array.from_buffers(kind, length, buffers, offset=offset)
    array.validate(full=True)
    return array


def _arrow_backed(args: tuple[Any, ...], state: Any) -> Any:
    return pd.arrays.ArrowExtensionArray(checked(state.get("_pa_array", state.get("_data")), pa.Array, pa.ChunkedArray))


def _manager(args: tuple[Any, ...], state: Any) -> tuple[Any, Any]:
    """The blocks, each with the positions of its columns, and the axes."""
    if state is None:
        return args[0], args[1]
    saved = state[3]["0.14.1"]
    return [(block["values"], block["mgr_locs"]) for block in saved["blocks"]], saved["axes"]


def _frame(args: tuple[Any, ...], state: Any) -> Any:
    blocks, (labels, index) = state.get("_mgr", state.get("_data"))
    columns = {}
    for values, positions in blocks:
        lines = [values] if _array(values).ndim == 1 else values
        if len(lines) > _COLUMN_LIMIT:
            raise PickleLimitError(f"has a DataFrame of more than {_COLUMN_LIMIT:,} columns")
        positions = range(len(labels))[positions] if isinstance(positions, slice) else _array(positions).tolist()
        for position, line in zip(positions, lines, strict=True):
            _check_length(index, len(line))
            columns[position] = pd.Series(line, dtype=line.dtype, copy=False)
    frame = pd.DataFrame({n: columns[n] for n in range(len(_check_length(labels, len(columns))))}, copy=False)
    frame.columns = labels
    return frame.set_axis(index) if columns else frame


def _series(args: tuple[Any, ...], state: Any) -> Any:
    ((values, _),), (index,) = state.get("_mgr", state.get("_data"))
    name = state.get("_name", state.get("name"))
    return pd.Series(_array(values), _check_length(index, len(values)), values.dtype, name)


BUILDERS: dict[str, Builder] = {
    "pandas.DataFrame": _frame,
    "pandas.Series": _series,
    "pandas.BlockManager": _manager,
    "pandas.SingleBlockManager": _manager,
    "pandas._unpickle_block": lambda args, state: args[:2],
    **{f"pandas._new_{kind}Index": _index for kind in ("", "Datetime", "Timedelta", "Interval")},
    **{
        f"pandas.{kind}": lambda args, state: _dtype_and_values(state)[1]
        for kind in ("DatetimeArray", "TimedeltaArray", "StringArray", "NumpyExtensionArray", "PandasArray")
    },
    **{
        f"pandas.{kind}Array": _masked(getattr(pd.arrays, f"{kind}Array"))
        for kind in ("Integer", "Floating", "Boolean")
    },
    **{f"pandas.Arrow{kind}": _arrow_backed for kind in ("StringArray", "ExtensionArray", "StringArrayNumpySemantics")},
    **{
        f"pandas.{kind}Dtype": unused
        for kind in ("String", "Arrow", "DatetimeTZ", "NumpyE", "Boolean", "Float32", "Float64")
    },
    **{f"pandas.{sign}Int{bits}Dtype": unused for sign in ("", "U") for bits in (8, 16, 32, 64)},
    "pandas.Categorical": lambda args, state: _from_codes(*_dtype_and_values(state)),
    "pandas.CategoricalDtype": lambda args, state: state["categories"],
    "pandas.PeriodArray": _periods,
    "pandas.PeriodDtype": lambda args, state: pd.PeriodDtype(checked(args[0], str)),
    "pandas.FrozenList": lambda args, state: args[0],
    "pandas._nat_unpickle": lambda args, state: None,
    "pandas.__nat_unpickle": lambda args, state: None,
    "pandas._unpickle_timestamp": lambda args, state: np.datetime64(args[0], _UNITS[args[3] if args[3:] else 10]),
    "pandas._timedelta_unpickle": lambda args, state: np.timedelta64(args[0], _UNITS[args[1]]),
    "pyarrow._restore_array": _arrow_array,
    "pyarrow.chunked_array": lambda args, state: pa.chunked_array([checked(a, pa.Array) for a in args[0]], *args[1:2]),
    "pyarrow.py_buffer": lambda args, state: as_bytes(args[0]),
    "pyarrow.type_for_alias": lambda args, state: pa.type_for_alias(checked(args[0], str)),
    "pyarrow.timestamp": lambda args, state: pa.timestamp(checked(args[0], str)),
}
