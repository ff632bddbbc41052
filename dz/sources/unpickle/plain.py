"""Builders of plain values and of NumPy's."""

import datetime
import decimal
import math
import re
import zoneinfo
from typing import Any

import numpy as np

from dz.core.arrays import objects
from dz.core.schema import Array
from dz.sources.unpickle.machine import Builder, RecordedName

_TYPE_CODE = re.compile(r"[biufcmMOSUV]\d{1,9}")
_OBJECT_RECORD_BYTES = 4096

# Classes that appear as arguments and are never called.
TYPES = {
    *(f"builtins.{name}" for name in ("object", "list", "dict", "int", "float", "str")),
    *(f"numpy.{name}" for name in ("ndarray", "recarray", "matrix", "memmap", "record", "MaskedArray")),
}


class Unused:
    """Stands for something that has no bearing on the values, such as the frequency of an index."""


def unused(args: tuple[Any, ...], state: Any) -> Unused:
    return Unused()


def checked(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


def as_bytes(data: Any) -> bytes:
    """Python 2 had one type for bytes and text."""
    return data.encode("latin-1") if isinstance(data, str) else bytes(checked(data, bytes))


def _encoded(args: tuple[Any, ...], state: Any) -> bytes:
    if len(args) > 1 and args[1] not in ("latin1", "latin-1"):
        raise ValueError("bytes are not in latin-1")
    return as_bytes(args[0]) if args else b""


def _dtype(args: tuple[Any, ...], state: Any) -> np.dtype[Any]:
    """From the description alone. The flags in the state, which say whether it holds objects, are not believed."""
    code = "V0" if isinstance(args[0], RecordedName) and args[0].key == "numpy.record" else args[0]
    if not _TYPE_CODE.fullmatch(code):
        raise ValueError("a dtype is not one of NumPy's")
    _, order, subarray, names, members, size = state[:6]
    if subarray is not None:
        return np.dtype((checked(subarray[0], np.dtype), _shape(subarray[1])))
    if names is not None:
        formats = [checked(members[name][0], np.dtype) for name in checked(names, tuple)]
        offsets = [members[name][1] for name in names]
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "mM":
        unit, count = state[8][1][:2]
        unit = as_bytes(unit).decode()
        if not unit.isalpha() or checked(count, int) < 1:
            raise ValueError("a unit of time is not one of NumPy's")
        code += "" if unit == "generic" else f"[{count}{unit}]"
    dtype: np.dtype[Any] = np.dtype("O" if code[0] == "O" else code)
    return dtype.newbyteorder(order)


def _shape(shape: Any) -> tuple[int, ...]:
    if len(checked(shape, tuple)) > 32 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError("an array has no proper shape")
    return tuple(shape)


def _values(data: Any, dtype: Any, shape: Any, fortran: Any) -> Array:
    shape = _shape(shape)
    if not checked(dtype, np.dtype).hasobject:
        return np.frombuffer(as_bytes(data), dtype).reshape(shape, order="F" if fortran else "C")
    if len(checked(data, list)) != math.prod(shape) or dtype.itemsize > _OBJECT_RECORD_BYTES or dtype.subdtype:
        raise ValueError("an object array does not hold what it promises")
    # NumPy lists the items in C order, whatever the array's own.
    items = objects(data) if dtype.names is None else np.array([checked(row, tuple) for row in data], dtype)
    return items.reshape(shape)


def _array(args: tuple[Any, ...], state: Any) -> Array:
    shape, dtype, fortran, data = checked(state, tuple)[-4:]
    return _values(data, dtype, shape, fortran)


def _masked(args: tuple[Any, ...], state: Any) -> Array:
    _, shape, dtype, fortran, data, mask, _ = state
    return np.ma.MaskedArray(_values(data, dtype, shape, fortran), _values(mask, np.dtype(bool), shape, fortran))


def _from_buffer(args: tuple[Any, ...], state: Any) -> Array:
    data, dtype, shape, order, *axes = args
    array = _values(as_bytes(data), dtype, shape, order == "F")
    return array.transpose(_shape(axes[0])) if order == "K" and axes and axes[0] is not None else array


def _scalar(args: tuple[Any, ...], state: Any) -> Any:
    dtype, data = args
    if checked(dtype, np.dtype).kind in "SU" and not dtype.itemsize:
        return ""
    return _values(as_bytes(data), dtype, (), False)[()]


def _time(kind: Any) -> Builder:
    return lambda args, state: kind(as_bytes(args[0]), *(checked(zone, datetime.tzinfo) for zone in args[1:]))


def _pytz(args: tuple[Any, ...], state: Any) -> datetime.tzinfo:
    if len(args) > 1:
        return datetime.timezone(datetime.timedelta(seconds=args[1]))
    return zoneinfo.ZoneInfo(checked(args[0], str))


BUILDERS: dict[str, Builder] = {
    "_codecs.encode": _encoded,
    "builtins.bytes": _encoded,
    "builtins.bytearray": _encoded,
    "builtins.complex": lambda args, state: complex(*args),
    "builtins.set": lambda args, state: set(checked(args[0], list)),
    "builtins.frozenset": lambda args, state: frozenset(checked(args[0], list)),
    "builtins.slice": lambda args, state: slice(*args),
    "collections.Counter": lambda args, state: checked(args[0], dict),
    "collections.OrderedDict": lambda args, state: dict(args[0]),
    "datetime.date": _time(datetime.date),
    "datetime.datetime": _time(datetime.datetime),
    "datetime.timedelta": lambda args, state: datetime.timedelta(*(checked(arg, int) for arg in args)),
    "datetime.timezone": lambda args, state: datetime.timezone(args[0]),
    "decimal.Decimal": lambda args, state: decimal.Decimal(checked(args[0], str)),
    "zoneinfo.ZoneInfo": lambda args, state: zoneinfo.ZoneInfo(checked(args[0], str)),
    "pytz._UTC": lambda args, state: datetime.UTC,
    "pytz._p": _pytz,
    "pytz.FixedOffset": lambda args, state: datetime.timezone(datetime.timedelta(minutes=args[0])),
    "dateutil.tzutc": lambda args, state: datetime.UTC,
    "numpy.dtype": _dtype,
    "numpy._convert_to_stringdtype_kwargs": lambda args, state: np.dtype(object),
    "numpy._reconstruct": _array,
    "numpy._mareconstruct": _masked,
    "numpy._frombuffer": _from_buffer,
    "numpy.scalar": _scalar,
}
