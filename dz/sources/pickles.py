"""Pickles that each hold many rows."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.schema import Json
from dz.errors import SourceError
from dz.sources import listing
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import Block, by_name, choose, column_name, named, table_of, with_rows
from dz.sources.settle import Piece, check_names, opened, piece_of, sampled
from dz.sources.staging import grouped, stage_blocks, staged_pieces, staged_rows
from dz.sources.unpickle import load_all
from dz.storage import File, Location

SUFFIXES = [f".{kind}{packed}" for kind in ("pkl", "pickle", "pck", "p") for packed in ("", ".gz", ".bz2", ".xz")]

_Item = tuple[str | None, Any]


@dataclass(frozen=True)
class PickleSource(Source):
    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    trusted: bool = False

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_pickle", "keys": self.keys and [*self.keys], "names": self.names and [*self.names]}

    def __str__(self) -> str:
        return listing.call("read_pickle", self.locations)

    def list(self) -> Listing:
        return listing.list_parts(self.locations, SUFFIXES)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        count = size = 0

        def pieces() -> Iterator[Piece]:
            nonlocal count, size
            for (file,) in (part.files for part in parts):
                block = self.load(file)
                count, size = count + tables.length(block.table), size + file.size
                yield piece_of(block, str(file))

        table = sampled(pieces(), rows)
        return Sample(table, count * sum(part.files[0].size for part in parts) // size, True)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        files = [part.files[0] for part in parts]
        # The paths stay behind, since a list of them may be long.
        reader = PickleSource((), self.keys, self.names, self.trusted)
        items = [(reader, [(n, files[n]) for n in group]) for group in grouped((file.size for file in files), 64)]
        return opened(staged_pieces(context.run("Reading", _stage, items, staged_rows), [*map(str, files)]), settled)

    def load(self, file: File) -> Block:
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
            items = {key: items[key] for key in choose(items, self.keys, file)}
        elif self.keys:
            raise SourceError(f"{file} holds no dict or DataFrame for keys= to pick from. Leave keys= out.")
        return _block(named(items, self.names, file), file, asked=bool(self.keys or self.names))

    def _from_frame(self, frame: Any, file: File) -> Block:
        from dz.sources.frames import from_frame

        block = from_frame(frame, file, self.keys)
        if self.names is None:
            return block
        pairs = [(str(new), old) for new, old in named([*block.table], self.names, file)]
        marks = {new: block.marks[old] for new, old in pairs if old in block.marks}
        return Block({new: block.table[old] for new, old in pairs}, marks)


def _stage(item: tuple[PickleSource, list[tuple[int, File]]], out: Location) -> Json:
    source, files = item
    return stage_blocks(out, ((number, source.load(file)) for number, file in files))


def _is_pandas(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def _items(data: Any, names: Sequence[str] | None, file: File) -> dict[str, Any] | list[Any]:
    """What will be columns, by name or by position."""
    if isinstance(data, Mapping):
        return by_name(_flattened(data), file)
    if isinstance(data, tuple):
        return list(data)
    if isinstance(data, np.ndarray) and data.dtype.kind == "O" and data.ndim == 1:
        data = list(data)
    if not isinstance(data, list):
        return [data]
    if not data:
        return [[]] * len(names or "x")
    if all(isinstance(sample, Mapping) for sample in data):
        samples = [by_name(sample.items(), file) for sample in data]
        for number, sample in enumerate(samples):
            check_names(sample, samples[0], f"{file}: sample {number:,}", "the first")
        return {name: [sample[name] for sample in samples] for name in samples[0]}
    several = names is not None and len(names) > 1
    if several and len(data) == len(names or ()) and any(isinstance(d, np.ndarray) or _is_pandas(d) for d in data):
        return data
    if (several or (names is None and isinstance(data[0], tuple))) and isinstance(data[0], tuple | list):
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


def _block(items: Sequence[_Item], file: File, *, asked: bool) -> Block:
    columns: list[tuple[str, Any]] = []
    marks: dict[str, str] = {}
    indexed = False
    for name, data in items:
        if _is_pandas(data):
            from dz.sources.frames import from_frame

            data = data.to_frame(name or data.name or "x") if data.ndim == 1 else data
            # Frames side by side, such as features and labels, have one index between them.
            block = from_frame(data.reset_index(drop=True) if indexed else data, file)
            indexed = True
            columns += block.table.items()
            marks |= block.marks
        elif data is None or isinstance(data, str | bytes):
            columns.append((name or "x", np.empty(())))
        else:
            columns += table_of([(name, data)], file).items()
    table = by_name(columns, file)
    if not table:
        raise SourceError(f"{file} holds no arrays.")
    kept, warnings = with_rows({name: values.shape for name, values in table.items()}, file, asked=asked)
    return Block({name: table[name] for name in kept}, marks, warnings)
