"""Typed records to and from the plain values that JSON holds.

A record that is stored is a `msgspec.Struct`, whose field names are its stored names unless `msgspec.field(name=…)`
spells out another. The text itself goes through the standard `json`, which keeps NaN and unpaired surrogates.
"""

import json
from typing import Any, TypeVar

import msgspec

from dz.core.garbage import without_garbage_collection

T = TypeVar("T")


def to_plain(record: Any) -> Any:
    """The record as it will be after a trip through JSON: dicts, lists, text, numbers and None."""
    return json.loads(to_json(record))


def from_plain(plain: Any, record_type: type[T]) -> T:
    """The record that `to_plain` was given. Raises `ValueError` if the value has another form."""
    try:
        return msgspec.convert(plain, record_type)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


@without_garbage_collection()
def to_json(record: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode()


def from_json(data: bytes, record_type: type[T]) -> T:
    """Raises `ValueError` if the data is not such a record."""
    return from_plain(json.loads(data), record_type)
