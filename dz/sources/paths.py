"""What every source of files has: columns from its paths, and a check that no file comes twice.

A `{placeholder}` and a `key=value` folder each give a text column, once a step or `columns=` names it. Until then it
is not there, so that a selector picks what it always has.
"""

import collections
import logging
import os
import urllib.parse
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dz.core import table as tables
from dz.core.arrays import objects
from dz.core.rows import InMemory, Rows, Zipped
from dz.errors import SourceError, listed, printable, quoted, warn
from dz.sources import listing
from dz.sources.base import (
    ColumnUsage,
    Description,
    Listing,
    OpenedSource,
    Part,
    Sample,
    Source,
    SourceState,
    StageRunner,
)
from dz.sources.views import RenamedRows, RepeatedRows
from dz.storage import Location

_log = logging.getLogger(__name__)

_NOTES_KEY = "path_columns"  # Stored: which columns of the schema came from paths.
_HIVE_MISSING = "__HIVE_DEFAULT_PARTITION__"

_PathValues = dict[str, str]  # What one path says.


class FileSource(Source):
    """A source whose parts are found through `locations`, and are named by their URLs."""

    locations: tuple[Location, ...]

    @property
    def pairs_files(self) -> bool:
        """Whether placeholders in the names of files serve to pair them, so that one which no step names is normal."""
        return False

    def chosen_columns(self) -> Sequence[str] | None:
        """What the user passed as `columns=`. A source that has this argument also overrides `with_columns`."""
        return None

    def with_columns(self, columns: tuple[str, ...] | None) -> Source:
        """The same source with another `columns=`."""
        return self

    def for_usage(self, usage: ColumnUsage) -> Source:
        return PathColumnSource(self, usage)

    def __str__(self) -> str:
        return listing.format_call(self.describe()["kind"], self.locations)


def folder_values(path: str) -> dict[str, str | None]:
    """The values in `key=value` folders, which Spark, Hive and pandas leave out of the files themselves."""
    values = {}
    for folder in path.split("/")[:-1] if "=" in path else ():
        if "=" in folder:
            key, value = map(urllib.parse.unquote, folder.split("=", 1))
            values[key] = None if value == _HIVE_MISSING else value
    return values


@dataclass(frozen=True)
class PathColumnSource(Source):
    """A source with those columns of its paths that the steps name. A column of the files' own comes first."""

    source: FileSource
    usage: ColumnUsage

    def describe(self) -> Description:
        return self.source.describe()

    def tuning(self) -> object:
        return self.source.tuning()

    def __str__(self) -> str:
        return str(self.source)

    def for_usage(self, usage: ColumnUsage) -> Source:
        return self.source.for_usage(usage)

    def list(self) -> Listing:
        found = self.source.list()
        _warn_of_repeats(found.parts)
        return found

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        labels = _labels_of(parts, self.source.locations)
        sample = self._reader(self._absent_from_files(parts, labels)).sample(parts, rows)
        opened = self._labelled(OpenedSource(InMemory(sample.table), sample.counts), parts, labels)
        table = opened.rows.read(0, len(opened.rows), [*opened.rows.schema])
        return sample._replace(table=table, path_columns=opened.path_columns)

    def direct(self, parts: Sequence[Part]) -> OpenedSource | None:
        labels = _labels_of(parts, self.source.locations)
        opened = self._reader(self._absent_from_files(parts, labels)).direct(parts)
        return opened and self._labelled(opened, parts, labels)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        labels = _labels_of(parts, self.source.locations)
        if state is None:
            opened = self._reader(self._absent_from_files(parts, labels)).open(parts, runner, None)
            return self._labelled(opened, parts, labels)
        # An append gives what the first build gave, whatever the paths say now.
        names = state.notes.get(_NOTES_KEY, ()) if isinstance(state.notes, dict) else ()
        if names:
            schema = {name: field for name, field in state.schema.items() if name not in names}
            notes = {key: value for key, value in state.notes.items() if key != _NOTES_KEY}
            state = SourceState(schema, notes or None) if schema else None
        return self._with_columns(self._reader(names).open(parts, runner, state), parts, labels, names)

    def _absent_from_files(self, parts: Sequence[Part], labels: Sequence[_PathValues]) -> Sequence[str]:
        """The names in `columns=` that only the paths have."""

        def is_in_files(name: str) -> bool:
            try:
                self.source.with_columns((name,)).sample(parts, 1)
            except SourceError:
                return False
            return True

        offered = _names_in(labels)
        return [name for name in self.source.chosen_columns() or () if name in offered and not is_in_files(name)]

    def _reader(self, left_to_paths: Sequence[str]) -> Source:
        chosen = self.source.chosen_columns()
        if not chosen or not left_to_paths:
            return self.source
        return self.source.with_columns(tuple(name for name in chosen if name not in left_to_paths) or None)

    def _labelled(self, opened: OpenedSource, parts: Sequence[Part], labels: Sequence[_PathValues]) -> OpenedSource:
        chosen = self.source.chosen_columns() or ()
        offered = [name for name in _names_in(labels) if name not in opened.rows.schema]
        wanted = [name for name in offered if name in chosen or self.usage.names(name)]
        unused = [name for name in offered if name not in wanted and self._is_telling(name, labels)]
        if unused and not chosen:
            name = quoted(unused[0])
            warn(
                f"{self.source}: the paths of its {len(parts):,} files give {listed(unused)}, which dz leaves out "
                f"until a step names it. Name it, as in .target({name}), or say .drop({name})."
            )
        return self._with_columns(opened, parts, labels, wanted)

    def _is_telling(self, name: str, labels: Sequence[_PathValues]) -> bool:
        """Whether a column of the paths seems meant as one, and is not just a way to find the files."""
        patterns = [location.path for location in self.source.locations]
        with_placeholder = [pattern.partition(f"{{{name}}}")[2] for pattern in patterns if f"{{{name}}}" in pattern]
        if with_placeholder:
            return not self.source.pairs_files or any("/" in rest for rest in with_placeholder)
        value = next(found[name] for found in labels if name in found)
        return not all(f"{name}={value}/" in f"{pattern}/" or f"{name}={{" in pattern for pattern in patterns)

    def _with_columns(
        self, opened: OpenedSource, parts: Sequence[Part], labels: Sequence[_PathValues], names: Sequence[str]
    ) -> OpenedSource:
        if not names:
            return opened
        _log.debug("Taking %s from the paths", listed(names))
        for part, found in zip(parts, labels, strict=True):
            if lacking := [name for name in names if name not in found]:
                raise SourceError(
                    f"{printable(part.name)}: no placeholder or key=value folder in its path gives {listed(lacking)}. "
                    "Move it to such a folder, or leave it out."
                )
        table = {
            name: tables.as_values(objects(found[name] for found in labels[: len(opened.counts)])) for name in names
        }
        rows: Rows = Zipped([opened.rows, RepeatedRows(table, np.cumsum(opened.counts))])
        if chosen := self.source.chosen_columns():
            # Where only columns of the paths were chosen, the files were read just to count their rows.
            others = names if set(chosen) <= set(names) else rows.schema
            order = [name for name in [*chosen, *others] if name in rows.schema]
            rows = RenamedRows(rows, {name: name for name in order})
        return replace(opened, rows=rows, notes={**(opened.notes or {}), _NOTES_KEY: [*names]}, path_columns=names)


def _labels_of(parts: Sequence[Part], locations: Sequence[Location]) -> list[_PathValues]:
    labels = [{key: value or "" for key, value in folder_values(part.name).items()} for part in parts]
    for location in locations:
        if "{" not in location.url:
            continue
        folder, pattern = listing.split_pattern(Location(location.public_url))
        regex, prefix = listing.compile_pattern(pattern), (folder / "").path
        for part, found in zip(parts, labels, strict=True):
            if part.name.startswith(prefix) and part.name != location.public_url:
                path = part.name if location.is_local else Location(part.name).path
                if match := regex.fullmatch(path, len(prefix)):
                    found |= match.groupdict()
    return labels


def _names_in(labels: Sequence[_PathValues]) -> list[str]:
    return list({name: None for found in labels for name in found})


def _warn_of_repeats(parts: Sequence[Part]) -> None:
    def identity(part: Part) -> Hashable:
        location = part.files[0].location
        if not location.is_local or not os.path.exists(location.url):
            return location.url
        status = os.stat(location.url)
        return status.st_dev, status.st_ino

    # Two names of one file, as through a link, agree in size and version. Only those cost a look at the disk.
    keys = [(part.files[0].size, part.files[0].version) for part in parts]
    counts = collections.Counter(keys)
    first_names: dict[Hashable, str] = {}
    repeats = []
    for part, key in zip(parts, keys, strict=True):
        if counts[key] > 1:
            same = key, identity(part)
            if same in first_names:
                repeats.append((first_names[same], part.name))
            first_names.setdefault(same, part.name)
    if repeats:
        first, again = map(printable, repeats[0])
        alias = "" if again == first else f" (also as {again})"
        warn(
            f"{first} is listed more than once{alias}, so its rows come more than once. Of the {len(parts):,} inputs, "
            f"{len(repeats):,} repeat another. List each file once."
        )
