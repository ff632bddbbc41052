"""Pickles that each hold many rows."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.errors import SourceError
from dz.sources import listing
from dz.sources.base import Description, Listing, OpenedSource, Part, Sample, SourceState, StageRunner
from dz.sources.columns import (
    InputTable,
    Missing,
    by_column_name,
    check_row_counts,
    column_name,
    name_items,
    select_names,
    table_of,
)
from dz.sources.paths import FileSource
from dz.sources.staging import StagedTables, count_rows, group_by_size, read_segments, stage_tables
from dz.sources.unify import PartStart, Segment, check_same_columns, open_segments, sample_parts
from dz.sources.unpickle import load_all
from dz.storage import File, Location

SUFFIXES = [f".{kind}{packed}" for kind in ("pkl", "pickle", "pck", "p") for packed in ("", ".gz", ".bz2", ".xz")]
_FILES_PER_TASK = 64


@dataclass(frozen=True)
class PickleSource(FileSource):
    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    trusted: bool = False

    def describe(self) -> Description:
        return {"kind": "read_pickle", "keys": self.keys and [*self.keys], "names": self.names and [*self.names]}

    def list(self) -> Listing:
        return listing.list_parts(self.locations, SUFFIXES)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        def read_start(part: Part) -> PartStart:
            loaded = self.load(part.files[0])
            return PartStart([Segment.of(loaded, str(part.files[0]))], tables.length(loaded.table))

        return sample_parts(parts, rows, read_start, staged=True)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        files = [part.files[0] for part in parts]
        reader = replace(self, locations=())  # The list of paths may be long, and a task has no use for it.
        groups = group_by_size((file.size for file in files), _FILES_PER_TASK)
        items = [(reader, {number: files[number] for number in group}) for group in groups]
        outputs = runner.run("Reading", _stage_files, items, count_rows, returns=StagedTables)
        return open_segments(read_segments(outputs, [*map(str, files)]), state)

    def load(self, file: File) -> InputTable:
        with file.open() as stream:
            data, *more = load_all(stream, file.size, file, self.trusted)
        if more:
            raise SourceError(
                f"{file} holds {len(more) + 1:,} pickles, one after another; expected one. Save each in a file of its "
                "own, or all as one list."
            )
        if _is_pandas(data) and data.ndim == 2:
            return self._from_frame(data, file)
        items = _items(data, self.names, file)
        if self.keys and isinstance(items, dict):
            items = {key: items[key] for key in select_names(items, self.keys, file)}
        elif self.keys:
            message = f"{file} holds no dict or DataFrame for keys= to pick from. Leave keys= out."
            raise SourceError(message, hint={"keys": ...})
        return _to_columns(name_items(items, self.names, file), file, asked=bool(self.keys or self.names))

    def _from_frame(self, frame: Any, file: File) -> InputTable:
        from dz.sources.frames import from_frame

        read = from_frame(frame, file, self.keys)
        if self.names is None:
            return read
        old_names = {str(new): old for new, old in name_items([*read.table], self.names, file)}
        missing = {new: read.missing[old] for new, old in old_names.items() if old in read.missing}
        return InputTable({new: read.table[old] for new, old in old_names.items()}, missing, read.warnings)


def _stage_files(item: tuple[PickleSource, dict[int, File]], out: Location) -> StagedTables:
    source, files = item
    return stage_tables(out, ((number, source.load(file)) for number, file in files.items()))


def _is_pandas(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def _items(data: Any, names: Sequence[str] | None, file: File) -> dict[str, Any] | list[Any]:
    """What will be columns, by name or by position."""
    if isinstance(data, Mapping):
        return by_column_name(_flattened(data), file)
    if isinstance(data, tuple):
        return list(data)
    if isinstance(data, np.ndarray) and data.dtype.kind == "O" and data.ndim == 1:
        data = list(data)
    if not isinstance(data, list):
        return [data]
    if not data:
        return [[]] * len(names or "x")
    if all(isinstance(sample, Mapping) for sample in data):
        samples = [by_column_name(sample.items(), file) for sample in data]
        for number, sample in enumerate(samples):
            check_same_columns(sample, samples[0], f"{file}: sample {number:,}", "the first")
        return {name: [sample[name] for sample in samples] for name in samples[0]}
    has_several_names = names is not None and len(names) > 1
    has_arrays = any(isinstance(item, np.ndarray) or _is_pandas(item) for item in data[: len(names or ())])
    if has_several_names and len(data) == len(names or ()) and has_arrays:
        return data
    if isinstance(data[0], tuple | list) if has_several_names else names is None and isinstance(data[0], tuple):
        for number, sample in enumerate(data):
            if not isinstance(sample, tuple | list) or len(sample) != len(data[0]):
                raise SourceError(f"{file}: sample {number:,} does not have the {len(data[0])} items of the first.")
        return [list(column) for column in zip(*data, strict=True)]
    return [data]


def _flattened(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dicts within a dict are named as groups are in HDF5: `train/x`."""
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{column_name(key)}/")
        else:
            yield prefix + column_name(key), value


def _to_columns(items: Sequence[tuple[str | None, Any]], file: File, *, asked: bool) -> InputTable:
    columns: list[tuple[str, Any]] = []
    missing: dict[str, Missing] = {}
    has_index = False
    for name, data in items:
        if _is_pandas(data):
            from dz.sources.frames import from_frame

            frame = data.to_frame(name or data.name or "x") if data.ndim == 1 else data
            # Frames side by side, such as features and labels, have one index between them.
            read = from_frame(frame.reset_index(drop=True) if has_index else frame, file)
            has_index = True
            columns += read.table.items()
            missing |= read.missing
        elif data is None or isinstance(data, str | bytes):
            columns.append((name or "x", np.empty(())))  # A single value.
        else:
            columns += table_of([(name, data)], file).items()
    table = by_column_name(columns, file)
    shapes = {name: table[name].shape for name in select_names(table, None, file)}
    kept, warnings = check_row_counts(shapes, file, asked=asked)
    return InputTable({name: table[name] for name in kept}, missing, warnings)
