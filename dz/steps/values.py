"""What steps agree on about values: which are missing, and how they hash."""

import numpy as np

from dz.core.arrays import DictionaryArray, Values
from dz.core.column_types import type_of
from dz.core.hashing import hash_text, mix
from dz.core.schema import Array
from dz.core.text import TextArray
from dz.errors import BadRowError, quoted


def missing(values: Values) -> Array | None:
    """Where the values are NaN, NaT or empty text; None if none can be."""
    if isinstance(values, DictionaryArray):
        dictionary = values.dictionary
        blank = dictionary.lengths == 0 if isinstance(dictionary, TextArray) else dictionary == ""
        return blank.take(values.codes) if blank.any() else None
    return np.isnan(type_of(values).to_batch(values)) if values.dtype.kind in "fcmM" else None


def with_blanks_filled(text: DictionaryArray, filler: str) -> DictionaryArray:
    dictionary = text.dictionary
    if not isinstance(dictionary, TextArray):
        return DictionaryArray(text.codes, np.where(dictionary == "", filler, dictionary))

    def fill() -> TextArray:
        choices = TextArray.concat([dictionary, TextArray.from_strings([filler])])
        return choices.take(np.where(dictionary.lengths == 0, len(dictionary), np.arange(len(dictionary))))

    return DictionaryArray(text.codes, dictionary.derived(("filled", filler), fill))


def require_present(values: Values, step: str, column: str) -> None:
    """Refuse a key that is missing: its row has no right place."""
    absent = missing(values)
    if absent is not None and absent.any():
        raise BadRowError(
            f"{step}: column {quoted(column)} has a missing value, so its row belongs nowhere. Fill it, or leave such "
            "rows out with filter.",
            int(absent.argmax()),
        )


def hash_values(values: Values) -> Array:
    """A uint64 for each value, the same for 7, 7.0, "7" and "7.0" whatever type a column was read as."""
    return type_of(values).map_values(values, _hash_array)


def _hash_array(values: Array) -> Array:
    if values.dtype.kind == "O":
        return mix(np.array([_text_key(text) for text in values.tolist()], np.uint64))
    if values.dtype.kind in "mM":
        seconds = values.astype(f"{values.dtype.kind}8[s]")
        rest = (values - seconds).astype("m8[ns]")
        return mix(seconds.astype(np.int64) * 1_000_000_000 + rest.astype(np.int64))
    if values.dtype.kind != "f":
        return mix(values)
    numbers = np.where(np.isnan(values), np.nan, values.astype(np.float64))
    whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63)
    return mix(np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64)))


def _text_key(text: str) -> int:
    """The bits that `hash_values` takes from a number, if `text` is the usual spelling of one."""
    if text and text[-1].isdigit() and len(text) <= 24:
        try:
            digits = text.removesuffix(".0")
            if digits.lstrip("-").isdigit():
                if str(whole := int(digits)) == digits and -(2**63) <= whole < 2**64:
                    return whole % 2**64
            elif repr(number := float(text)) == text:
                return int(number) % 2**64 if number.is_integer() and abs(number) < 2**63 else _bits(number)
        except ValueError:
            pass
    return hash_text(text)


def _bits(number: float) -> int:
    return int(np.float64(number).view(np.uint64))
