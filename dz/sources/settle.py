"""One schema for all the pieces of a source. A type is only ever widened, and never at the cost of a value."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.column_types import DictionaryArray, Values, objects
from dz.core.rows import Concat, InMemory, Rows
from dz.core.schema import TEXT, Array, Field, Schema, row_bytes
from dz.core.table import Table
from dz.errors import SourceError, listed, quoted, warn
from dz.sources.base import OpenedSource, Sample, SourceState
from dz.sources.columns import ABSENT, GAPS, Block

SAMPLE_BYTES = 32 << 20
EXACT = 2**53  # float64 holds every whole number up to this one.

_FLOAT = np.dtype(np.float64)


class Piece(NamedTuple):
    """Rows in types of their own. `large` names the integer columns that hold a value beyond `EXACT`."""

    place: str
    rows: Rows
    marks: Mapping[str, str] = {}
    large: Sequence[str] = ()
    warnings: Sequence[str] = ()


def piece_of(block: Block, place: str) -> Piece:
    return Piece(place, InMemory(block.table), block.marks, large_columns(block.table), block.warnings)


def large_columns(table: Table) -> list[str]:
    wide = {name: v for name, v in table.items() if isinstance(v, np.ndarray) and v.dtype in ("i8", "u8") and v.size}
    return [name for name, values in wide.items() if int(values.max()) > EXACT or int(values.min()) < -EXACT]


def opened(parts: Sequence[Sequence[Piece]], settled: SourceState | None) -> OpenedSource:
    """The pieces of each part as one run of rows, with their warnings issued."""
    pieces = [piece for part in parts for piece in part]
    schema, digits = settle(pieces, settled)
    warnings = [
        f"{pieces[0].place}: the column {quoted(name)} has gaps, and whole numbers that float64 would change, so it "
        "is read as text. Fill the gaps to keep it a number."
        for name in digits
        if not settled
    ]
    warnings = list(dict.fromkeys([*warnings, *(message for piece in pieces for message in piece.warnings)]))
    for message in warnings[:3]:
        warn(message + f" There are {len(warnings):,} such warnings." * (len(warnings) > 3))
    counts = [sum(len(piece.rows) for piece in part) for part in parts]
    return OpenedSource(conformed(pieces, schema), counts, notes=settled.notes if settled else {"digits": digits})


def sampled(pieces: Iterable[Piece], rows: int) -> Table:
    """The first rows. No more pieces are asked for than it takes to get them."""
    heads, size = [], 0
    for piece in pieces:
        columns = list(piece.rows.schema)
        count = min(rows, len(piece.rows), max(1, SAMPLE_BYTES // row_bytes(piece.rows.schema)))
        table = piece.rows.read(0, count, columns)
        heads.append(piece._replace(rows=InMemory(table)))
        rows, size = rows - count, size + tables.nbytes(table)
        if count < len(piece.rows) or (count and not rows) or size >= SAMPLE_BYTES:
            break
    joined = conformed(heads, settle(heads, None)[0])
    return joined.read(0, len(joined), list(joined.schema))


def sample_of(rows: Rows, count: int) -> Sample:
    """A look at rows that need no staging."""
    return Sample(sampled([Piece("", rows)], count), len(rows), False)


def conformed(pieces: Sequence[Piece], schema: Schema) -> Rows:
    parts = [p.rows if p.rows.schema == schema else Conformed(p.rows, schema, p.place, p.marks) for p in pieces]
    return Concat(schema, parts)


def settle(pieces: Sequence[Piece], settled: SourceState | None) -> tuple[Schema, list[str]]:
    """The schema that holds every piece, which in an append must be the stored one.

    With it come the columns of whole numbers that are kept as text.
    """
    stored, digits = (settled.schema, settled.notes["digits"]) if settled else (None, [])
    # A piece with no rows may have any types: an empty list has none.
    pieces = [piece for piece in pieces if len(piece.rows)] or pieces[: stored is None]
    names, owner = (stored, "the store") if stored is not None else (pieces[0].rows.schema, pieces[0].place)
    for piece in pieces:
        check_names(piece.rows.schema, names, piece.place, owner)
    schema = {name: _settle_column(name, pieces, stored[name] if stored else None, name in digits) for name in names}
    return schema, [name for name in names if schema[name].is_text and any(_is_whole(p, name) for p in pieces)]


def check_names(found: Iterable[str], expected: Iterable[str], place: object, owner: object) -> None:
    have, want = dict.fromkeys(found), dict.fromkeys(expected)
    if have.keys() != want.keys():
        lacks, adds = [name for name in want if name not in have], [name for name in have if name not in want]
        problems = [f"{verb} {listed(names)}" for verb, names in (("lacks", lacks), ("adds", adds)) if names]
        raise SourceError(
            f"{place} has other columns than {owner}: it {' and '.join(problems)}. Leave it out, or read only the "
            "columns that they share."
        )


def _is_whole(piece: Piece, name: str) -> bool:
    mark = piece.marks.get(name)
    return mark == GAPS or (mark != ABSENT and piece.rows.schema[name].dtype.kind in "iu")


def _settle_column(name: str, pieces: Sequence[Piece], stored: Field | None, digits: bool) -> Field:
    present = [piece for piece in pieces if piece.marks.get(name) != ABSENT]
    gaps = any(name in piece.marks for piece in pieces)
    if not present and stored is None:
        return pieces[0].rows.schema[name]
    field, owner = (stored, "the store") if stored else (present[0].rows.schema[name], present[0].place)
    as_text = all(_is_whole(piece, name) for piece in present) and (
        digits if stored else gaps and any(name in p.large or p.rows.schema[name].is_text for p in present)
    )
    for piece in present:
        found = piece.rows.schema[name]
        wider = TEXT if as_text else _wider(field.dtype, found.dtype)
        if found.shape != field.shape or wider is None or (stored and wider != stored.dtype):
            raise _mismatch(piece, name, str(found), f"{field}, as in {owner}")
        field = field if wider == field.dtype else Field(wider, field.shape)
    if gaps and (field.dtype.kind in "biu" or field.shape):
        if stored is None and not field.shape:
            return Field(_FLOAT)
        for piece in pieces:
            if piece.marks.get(name) == ABSENT:
                raise _mismatch(piece, name, "only missing values", f"{field}, as in {owner}")
    return field


def _wider(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any] | None:
    if a == b:
        return a
    if not (a.kind == b.kind or {a.kind, b.kind} <= set("biufc")):
        return None
    try:
        return np.promote_types(a, b)
    except (TypeError, OverflowError):
        return None


def _mismatch(piece: Piece, name: str, found: str, expected: str) -> SourceError:
    return SourceError(
        f"{piece.place}, column {quoted(name)}: expected {expected}, found {found}. Save it like the others, or "
        "leave it out."
    )


class Conformed(Rows):
    """Rows in the settled schema."""

    def __init__(self, inner: Rows, schema: Schema, place: str, marks: Mapping[str, str]) -> None:
        self.schema, self.inner, self.place, self.marks = schema, inner, place, dict(marks)

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        step = self.scan_rows(columns)
        for table in self.inner.scan(start, stop, columns):
            yield from map(self._conform, tables.pieces(table, step))

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        return self._conform(self.inner.take(indices, columns))

    def slice(self, start: int, stop: int) -> Rows:
        return Conformed(self.inner.slice(start, stop), self.schema, self.place, self.marks)

    def _conform(self, table: Table) -> Table:
        return {name: self._cast(name, values) for name, values in table.items()}

    def _cast(self, name: str, values: Values) -> Values:
        field = self.schema[name]
        if self.marks.get(name) == ABSENT:
            missing = "" if field.is_text else "NaT" if field.dtype.kind in "mM" else np.nan
            return tables.as_values(np.full(len(values), missing, field.dtype))
        if isinstance(values, DictionaryArray) or values.dtype == field.dtype:
            return values
        if field.is_text:
            digits = [str(int(number)) if number == number else "" for number in values.ravel().tolist()]
            return DictionaryArray.encode(objects(digits).reshape(values.shape))
        cast = values.astype(field.dtype)
        if values.dtype.kind in "iumM":
            with np.errstate(invalid="ignore"):
                changed = (cast.real.astype(values.dtype) != values) & (values == values)
            if changed.any():
                raise SourceError(
                    f"{self.place}, column {quoted(name)}: other rows make it {field.dtype}, which cannot hold "
                    f"{values[changed][0]} exactly. Save all of the input with one type."
                )
        return cast
