"""One column of a piece: its cells as pyarrow parsed them, the kind of each, and the evidence that they give.

Nothing here may make pyarrow import pandas, as `pa.array` and `to_numpy` do, so buffers are handled directly.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dz.core import dates
from dz.core.cells import LEADS, MARKS, Kind, kind_of, kind_of_digits, missing_pattern
from dz.core.column_types import DictionaryArray, code_dtype, objects
from dz.core.schema import Array, Json
from dz.sources.csv.records import among
from dz.sources.settle import EXACT

NULLS = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "\\N", "?", "#N/A")  # Gaps that a parser knows.
_MOST_LETTERS = 28  # As in the longest date with the names of a weekday, a month and a zone.
_NAMES = [kind.name for kind in Kind]


@dataclass
class Evidence:
    """How many cells there are of each `Kind`, by name, and the first of each. It adds up over blocks.

    Lower-case names count what is no kind: dates with `nanos` or a `short_year`, and rows of files from which the
    column is `absent`.
    """

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def count(self, *kinds: Kind) -> int:
        return sum([self.counts.get(_NAMES[kind], 0) for kind in kinds])

    def example(self, *kinds: Kind) -> str:
        return next((self.examples[kind.name] for kind in kinds if kind.name in self.examples), "")

    @property
    def total(self) -> int:
        return sum(count for name, count in self.counts.items() if name.isupper())

    def add(self, other: "Evidence") -> None:
        self.counts.update(other.counts)
        self.examples = other.examples | self.examples

    def to_json(self) -> Json:
        return [dict(+self.counts), self.examples]

    @staticmethod
    def from_json(data: Json) -> "Evidence":
        return Evidence(Counter(data[0]), data[1])


def buffer_of(array: Any, dtype: Any, index: int = 1, extra: int = 0) -> Array:
    """One of the buffers of an Arrow array that starts at offset 0."""
    buffer = array.buffers()[index]
    return np.frombuffer(buffer, dtype, len(array) + extra) if len(array) else np.zeros(extra, dtype)


def strings_of(data: Array, offsets: Array, valid: Array | None = None) -> Any:
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [bits, pa.py_buffer(offsets), pa.py_buffer(data)])


@dataclass(frozen=True)
class Numbers:
    """Cells that the parser read as int64 or float64 itself. Gaps hold 0 or NaN."""

    values: Array
    gaps: Array | None
    mark: str

    def fits(self, how: str) -> bool:
        """Whether the values do without their text, as one of `Layout.plain`."""
        return self.gaps is None or not (how == "int" or self.evidence.count(Kind.INEXACT))

    def take(self, rows: Array) -> "Numbers":
        return Numbers(self.values[rows], None if self.gaps is None else self.gaps[rows], self.mark)

    @functools.cached_property
    def evidence(self) -> Evidence:
        gaps = 0 if self.gaps is None else int(np.count_nonzero(self.gaps))
        kind = Kind.WHOLE if self.values.dtype.kind == "i" else Kind.POINT if self.mark == "." else Kind.COMMA
        evidence = Evidence(Counter({Kind.EMPTY.name: gaps, kind.name: len(self.values) - gaps}))
        if kind is Kind.WHOLE and max(-int(self.values.min(initial=0)), int(self.values.max(initial=0))) > EXACT:
            rounded = np.minimum(self.values.astype(np.float64), np.nextafter(2.0**63, 0))
            changed = self.values[rounded.astype(np.int64) != self.values]
            evidence.counts.update({kind.name: -len(changed), Kind.INEXACT.name: len(changed)})
            if len(changed):
                evidence.examples[Kind.INEXACT.name] = str(changed[0])
        return evidence


class Strings:
    """Cells as text: `values[codes]`, or with no codes the values themselves. `form` is the date format."""

    def __init__(self, values: Any, codes: Array | None, form: str | None = None) -> None:
        self.values, self.codes, self.form = values, codes, form
        self.offsets = buffer_of(values, np.int32, extra=1)
        size = int(self.offsets[-1])
        self.data = np.frombuffer(values.buffers()[2], np.uint8, size) if size else np.empty(0, np.uint8)
        self.times: dates.ParsedTimes | None = None  # Set by `kinds`, like `_short_years`.
        self._short_years = 0

    @staticmethod
    def blank(rows: int) -> "Strings":
        return Strings(strings_of(np.empty(0, np.uint8), np.zeros(2, np.int32)), np.zeros(rows, np.int8))

    def take(self, rows: Array) -> "Strings":
        return Strings(self.values, rows if self.codes is None else self.codes[rows], self.form)

    def per_row(self, per_value: Array) -> Array:
        return per_value if self.codes is None else per_value.take(self.codes)

    def value(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def cell(self, row: int) -> str:
        return self.value(row if self.codes is None else self.codes[row]).decode()

    def byte(self, at: int) -> Array:
        """The byte at this position of each value, or 0 if it is shorter."""
        if not len(self.data):
            return np.zeros(len(self.values), np.uint8)
        positions = self.offsets[:-1] + at
        return np.asarray(self.data.take(positions, mode="clip") * (positions < self.offsets[1:]))

    @functools.cached_property
    def strings(self) -> list[str]:
        return list(self.values.to_pylist())

    def text(self) -> DictionaryArray:
        if self.codes is None:
            coded = self.values.dictionary_encode()
            return Strings(coded.dictionary, buffer_of(coded.indices, np.int32)).text()
        return DictionaryArray(self.codes.astype(code_dtype(len(self.values))), objects(self.strings))

    def without(self, marks: tuple[str, ...]) -> "Strings":
        """With the cells that are one of `marks` made empty. -999 stands for -999.0 too."""
        import pyarrow.compute as pc

        pattern = missing_pattern(marks)
        return Strings(pc.replace_substring_regex(self.values, pattern, ""), self.codes, self.form)

    @functools.cached_property
    def _weights(self) -> Array:
        size = len(self.values)
        return np.ones(size, np.int64) if self.codes is None else np.bincount(self.codes, minlength=size)

    @functools.cached_property
    def kinds(self) -> Array:
        """The `Kind` of each value."""
        kinds = np.zeros(len(self.values), np.uint8)
        words = _plain_words()[self.byte(0), self.byte(1)] if self.form is None else kinds.astype(bool)
        if self.form is None and len(self.data) > _MOST_LETTERS * len(self.values) // 2:
            letters = np.append(self.data >= ord("A"), False)
            words |= np.add.reduceat(letters, self.offsets[:-1], dtype=np.int32) > _MOST_LETTERS
        if words.all():
            return kinds
        shapes, codes = self._shapes()
        known = np.zeros(len(shapes), np.uint8)
        special = []
        for index in np.flatnonzero(np.bincount(codes[~words])).tolist():
            shape = shapes[index]
            known[index] = kind = kind_of(shape)
            found = dates.match(shape.encode(), self.form) if kind is Kind.TEXT or self.form else None
            if found or (kind is Kind.WHOLE and len(shape) > 15 and shape.strip().lstrip("+-−").isdigit()):
                special.append((index, found))
        kinds = known.take(codes)
        if special:
            order = np.argsort(codes.astype(code_dtype(len(shapes))), kind="stable")
            bounds = np.append(0, np.cumsum(np.bincount(codes)))
            for index, found in special:
                members = order[bounds[index] : bounds[index + 1]]
                if found:
                    kinds[members] = self._read_dates(found, members, Kind(known[index]))
                else:
                    kinds[members] = [kind_of_digits(self.value(member)) for member in members.tolist()]
        return kinds

    def _shapes(self) -> tuple[list[str], Array]:
        """The distinct shapes, and the one that each value has."""
        zeros = self.data == ord("0")
        leading = np.append(True, among(LEADS).take(self.data))
        leading[self.offsets] = True
        nines = (self.data - np.uint8(ord("0")) < 10) & ~(zeros & leading[:-1])
        shapes = strings_of(np.where(nines, np.uint8(ord("9")), self.data), self.offsets)
        # Coding them in pyarrow costs the import of its compute module, which a clean file never needs.
        few = len(shapes) < 2048
        text = DictionaryArray.encode(objects(shapes.to_pylist())) if few else Strings(shapes, None).text()
        return text.values.tolist(), text.codes

    def _read_dates(self, found: re.Match[bytes], members: Array, otherwise: Kind) -> Array:
        if self.times is None:
            size = len(self.values)
            self.times = dates.ParsedTimes(
                np.zeros((2, size), np.int64), np.zeros((2, size), bool), np.zeros(size, np.int16)
            )
        starts = self.offsets[members].astype(np.int64)
        parsed = dates.read(found, lambda position: self.data[starts + position].astype(np.int64) - ord("0"))
        for order in range(2):
            self.times.microseconds[order][members] = parsed.microseconds[order]
            self.times.valid[order][members] = parsed.valid[order]
        micros, valid = self.times.microseconds[:, members], self.times.valid[:, members]
        self.times.nanoseconds[members] = parsed.nanoseconds * valid.any(0)
        if "first" in found.re.groupindex and len(found["year"]) == 2:
            self._short_years += int(self._weights[members].sum())
        if otherwise is Kind.WHOLE:
            return np.where(valid[0], Kind.STAMP, Kind.WHOLE)
        # MySQL writes a missing date as zeros.
        zeros = b"0000-00-00 00:00:00"[: len(found.string)]
        kinds = np.array([otherwise, Kind.DAY_FIRST, Kind.MONTH_FIRST, Kind.EITHER_DATE])[valid[0] + 2 * valid[1]]
        kinds[valid.all(0) & (micros[0] == micros[1])] = Kind.DATE
        if found.string.startswith(b"0999-09-09"):
            kinds[[self.value(member) == zeros for member in members]] = Kind.MARK
        return np.asarray(kinds)

    @functools.cached_property
    def evidence(self) -> Evidence:
        evidence, kinds = Evidence(), self.kinds
        if not kinds.any() and self.codes is not None:
            evidence.counts[Kind.TEXT.name] = len(self.codes)
            evidence.examples.update({Kind.TEXT.name: self.cell(0)[:40]} if len(self.codes) else {})
            return evidence
        counts = np.bincount(kinds, self._weights)
        for kind in np.flatnonzero(counts).tolist():
            evidence.counts[Kind(kind).name] = int(counts[kind])
            first = int(((kinds == kind) & (self._weights > 0)).argmax())
            evidence.examples[Kind(kind).name] = self.value(first)[:40].decode(errors="ignore")
        if self.times is not None:
            evidence.counts.update(
                nanos=int(self._weights[self.times.nanoseconds > 0].sum()), short_year=self._short_years
            )
        return evidence


@functools.cache
def _plain_words() -> Array:
    """By a cell's first two bytes, whether it can only be text."""
    table = np.zeros((256, 256), bool)
    table[among("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")] = True
    for word in (*MARKS, *dates.MONTHS, *dates.WEEKDAYS, "true", "false", "inf", "nan"):
        if word[0].isalpha():
            table[np.ix_(among(word[0] + word[0].upper()), among(word[1] + word[1].upper()))] = False
    return table
