"""From chunks of lines to tables, for as long as the lines hold only the types that are known."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dz.errors import SourceError, quoted
from dz.sources.arrow import from_arrow, to_input_table
from dz.sources.columns import MAX_EXACT_INTEGER, InputTable, by_column_name
from dz.sources.extensions import ExtensionReader
from dz.sources.json_lines import lines
from dz.sources.json_lines.value_types import LARGE, ValueTypes
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import LineError, Problem

MAX_KEYS = 10_000
_PYTHON_BYTES = 64 << 10  # A chunk that pyarrow refuses is halved down to this, to find what is new in it.
_TABLE_CELLS = 1 << 21  # Short lines make a large table if most of them lack most keys.
_ARROW_ERRORS = (pa.ArrowException, UnicodeError)


@dataclass(frozen=True)
class JsonOptions:
    columns: tuple[str, ...] | None = None
    on_error: str = "raise"


class JsonParser:
    """Parses the chunks of some files in turn.

    Attributes
    ----------
    types
        Those that it began with, and what it has met since.
    is_outdated
        Whether that has changed the type of a column, or added one. It then gives no more tables, and only looks.
    line
        The lines of the current block that are done. Problems count from there too.
    skipped
        The bad lines of the current block.
    """

    def __init__(self, types: ValueTypes, options: JsonOptions) -> None:
        self.types, self.options = types.copy(), options
        self.line = 0
        self.skipped: list[Problem] = []
        self.is_outdated = False
        self._first_type = types.arrow_type()
        self._keys = types.count_members()
        wanted = options.columns or ()
        self._wanted = set(wanted)
        self._parents = {name[:index] for name in wanted for index, sign in enumerate(name) if sign == "."}
        self._update()

    def begin_block(self) -> None:
        self.line, self.skipped = 0, []

    def tables(self, chunk: bytes, place: object) -> Iterator[InputTable]:
        count = lines.count_feeds(chunk)
        if count > 1 and count * self._keys > _TABLE_CELLS:
            for half in lines.halves(chunk):
                yield from self.tables(half, place)
            return
        rows = self._by_arrow(chunk)
        if rows is None:
            chunk = self._survey(chunk, self.line)
            if not self.is_outdated and self._leaves:
                rows = self._by_arrow(chunk) or self._by_python(chunk)
        self.line += count
        if rows and not self.is_outdated and self._leaves:
            yield self._table(rows, place)

    def _update(self) -> None:
        self._type = self.types.arrow_type()
        self._leaves = dict(self.types.leaves()) if self.types.kinds else {}
        self._has_mixed = any(leaf.is_mixed for leaf in self._leaves.values())
        self.is_outdated |= self._type != self._first_type

    def _survey(self, chunk: bytes, first_line: int) -> bytes:
        """Take note of the types in lines that pyarrow has refused, and return them without the bad ones."""
        first, second = lines.halves(chunk)
        if second and len(chunk) > _PYTHON_BYTES and self._leaves and not self._has_mixed:
            return b"".join(
                half if self._is_known(half) else self._survey(half, line)
                for half, line in ((first, first_line), (second, first_line + lines.count_feeds(first)))
            )
        good: list[bytes] = []
        for number, line in lines.numbered(chunk):
            try:
                row = self._chosen(lines.decode(line))
            except ValueError as error:
                advice = 'Fix the line, or pass on_error="skip".'
                self._skip(Problem.of(first_line + number, f"{error}.", advice, on_error="skip"))
                continue
            self._keys += self.types.see(row)
            if self._keys > MAX_KEYS:
                raise LineError(too_many_keys(first_line + number))
            good += (line, b"\n")
        self._update()
        return b"".join(good)

    def _is_known(self, chunk: bytes) -> bool:
        return lines.count_feeds(chunk) * self._keys <= _TABLE_CELLS and self._by_arrow(chunk) is not None

    def _skip(self, problem: Problem) -> None:
        if self.options.on_error == "raise":
            raise LineError(problem)
        if len(self.skipped) == MAX_SKIPPED:
            raise LineError(too_many_skipped(problem))
        self.skipped.append(problem)

    def _chosen(self, value: Any, prefix: str = "") -> Any:
        """A value without the members that `columns=` leaves out."""
        if not self._wanted:
            return value
        if isinstance(value, list):
            return [self._chosen(item, prefix) for item in value]
        if not isinstance(value, dict):
            return None
        return {
            key: member if name in self._wanted else self._chosen(member, f"{name}.")
            for key, member in value.items()
            if (name := prefix + key) in self._wanted or name in self._parents
        }

    def _by_python(self, chunk: bytes) -> Any:
        """Lines that have been surveyed."""
        rows = [self.types.fitted(self._chosen(lines.decode(line))) for _, line in lines.numbered(chunk)]
        return pa.array(rows, self._type)

    def _by_arrow(self, chunk: bytes) -> Any:
        """The rows as a struct array; nothing unless each line is an object of the known types."""
        count = _count_objects(chunk)
        if not count or not self._leaves or self._has_mixed:
            return None
        others = "ignore" if self._may_ignore_other_keys(chunk) else "error"
        try:
            if not chunk.isascii():
                chunk.decode()
            table = pyarrow.json.read_json(
                pa.py_buffer(chunk),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
                pyarrow.json.ParseOptions(explicit_schema=pa.schema(self._type), unexpected_field_behavior=others),
            )
            table.validate(full=True)
        except _ARROW_ERRORS:
            return None
        rows = table.to_struct_array().combine_chunks()
        return rows if len(rows) == count and _are_exact(rows, self.types) else None

    def _may_ignore_other_keys(self, chunk: bytes) -> bool:
        """Whether no unknown key could give a chosen column, as `"a.b"` would beside `{"a": {"b": 1}}`."""
        paths = {".".join(path): path for path in self._leaves}
        if not self._wanted or paths.keys() != self._wanted:
            return False
        if any("." in key for path in paths.values() for key in path):
            return False
        # Where only null has stood, pyarrow refuses an object, so no member of one is lost.
        return not any(f'.{key}"'.encode() in chunk for path in paths.values() for key in path[1:])

    def _table(self, rows: Any, place: object) -> InputTable:
        extensions = ExtensionReader(str(place), decode=False)
        members = zip(rows.type, rows.flatten(), strict=True)
        pairs = itertools.chain.from_iterable(extensions.columns(field.name, field, array) for field, array in members)
        arrays = by_column_name(pairs, place)
        names = in_order(list(arrays), self.options.columns)
        return to_input_table({name: from_arrow(arrays[name], name, place) for name in names}, (), place)


def in_order(names: Sequence[str], columns: Sequence[str] | None) -> list[str]:
    """The names in the order of `columns=`, where an object stands for its members."""
    if columns is None:
        return list(names)
    return list({name: None for column in columns for name in names if f"{name}.".startswith(f"{column}.")})


def check_columns(types: ValueTypes, options: JsonOptions, place: str) -> None:
    """Raise if the input gives no columns, or lacks one of those that were chosen."""
    names = [".".join(path) for path, _ in types.leaves() if path]
    for column in options.columns or ():
        if not in_order(names, [column]):
            message = f"No row of {place} has {quoted(column)}, which columns= names. Check it against head()."
            raise SourceError(message, hint={"columns": ...})
    if not names:
        raise SourceError(f"The objects in {place} hold no values. Check the path, or export it again.")


def too_many_keys(line: int) -> Problem:
    what = f"the rows have more than {MAX_KEYS:,} different keys, the limit."
    return Problem.of(line, what, "If an object's keys are data, pass columns= to leave it out.", columns=...)


def too_many_skipped(last: Problem) -> Problem:
    what = f'more than {MAX_SKIPPED:,} lines are bad, the limit for on_error="skip". In this one: {last.what}'
    return Problem.of(last.line, what, "Check that the file has one object on each line.")


def _count_objects(chunk: bytes) -> int:
    """The lines that are not empty; 0 unless each is in braces. pyarrow takes an object that runs on to the next."""
    data = np.frombuffer(chunk, np.uint8)
    feeds = np.flatnonzero(data == ord("\n"))
    firsts = np.append(0, feeds + 1)[:-1]
    lasts = feeds - 1 - (data[feeds - 1] == ord("\r"))
    is_filled = lasts >= firsts
    in_braces = (data[firsts[is_filled]] == ord("{")) & (data[lasts[is_filled]] == ord("}"))
    return len(in_braces) if in_braces.all() else 0


def _are_exact(array: Any, types: ValueTypes) -> bool:
    """Whether it has no number that may be a whole one beyond float64, unless those are expected."""
    if pa.types.is_struct(array.type):
        return all(map(_are_exact, array.flatten(), types.members.values()))
    if pa.types.is_list(array.type) and types.items:
        return _are_exact(array.flatten(), types.items)
    if LARGE in types.kinds or array.type not in (pa.int64(), pa.float64()):
        return True
    extremes = pc.min_max(array).as_py().values()
    return not any(abs(value or 0) >= MAX_EXACT_INTEGER for value in extremes)
