"""Zarr arrays and groups, in either version of the format, and the splits of dz's own stores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dz.core.rows import SCAN_BYTES, RangeRows
from dz.core.schema import Array, bare
from dz.core.table import Table
from dz.errors import CorruptStoreError, IncompleteStoreError, SourceError, StoreError, listed
from dz.loader.reader import StoreReader
from dz.sources import listing
from dz.sources.arrays import ArraySource, PartArrays, describe_keyed
from dz.sources.base import Description, Listing, Part
from dz.sources.columns import select_names
from dz.sources.tiles import InputArray
from dz.storage import File, Location
from dz.store.layout import ROOT, WORK
from dz.store.manifest import Manifest, find_manifest, read_manifest

_METADATA = (ROOT, ".zarray", ".zgroup")


@dataclass(frozen=True)
class ZarrSource(ArraySource):
    """Each array or group is one part. Its first file is its metadata, and the others are all that lie below it."""

    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    decode: bool = False

    def describe(self) -> Description:
        return describe_keyed("read_zarr", self.keys, self.decode)

    def list(self) -> Listing:
        try:
            parts = [part for location in self.locations for part in _parts(location)]
        except IncompleteStoreError:
            raise
        except StoreError as error:
            raise SourceError(str(error)) from None
        return Listing(listing.common_folder([part.name.rpartition("/")[0] for part in parts]), parts)

    def arrays(self, part: Part, appending: bool = False) -> PartArrays:
        folder = _parent(part.files[0].location)
        keys = [key.strip("/") for key in self.keys or ()]
        if own := _own_store(folder):
            return PartArrays(str(folder), [_store_rows(*own, keys, folder)])
        from dz.sources.zarr_foreign import foreign_arrays

        return foreign_arrays(folder, part.files, keys, self.decode, appending)


def _parent(location: Location) -> Location:
    return Location(location.url.rpartition("/")[0] or "/", location.options)


def _parts(location: Location) -> list[Part]:
    if not any((location / name).stat() for name in _METADATA):
        return [part for folder in _matching(location) for part in _parts(folder)]
    skip = len(location.url) + 1
    entries = {entry.url[skip:]: entry for entry in location.walk()}
    names = [name for name in _METADATA if name in entries]
    if not names:
        raise SourceError(
            f"{location} cannot be listed, so a missing chunk would go unseen. Copy it to disk or a bucket."
        )
    names += sorted(name for name in entries if name not in _METADATA and not name.startswith(f"{WORK}/"))
    files = (File(Location(each.url, location.options), each.size, each.version) for each in map(entries.pop, names))
    return [Part(location.public_url, tuple(files))]


def _matching(location: Location) -> list[Location]:
    """The stores that a glob stands for, or else an error that says what is at the path."""
    folders: dict[str, Location] = {}
    for name in _METADATA if re.search(r"[*?\[{]", location.url) else ():
        try:
            found = (_parent(match.file.location) for match in listing.find([location / name])[1])
            folders |= {folder.url: folder for folder in found}
        except SourceError:
            continue
    if folders:
        return [folders[url] for url in sorted(folders, key=listing.natural_key)]
    for store in _upwards(location)[:2]:
        _refuse_unfinished(store)
    if location.stat():
        raise SourceError(f"{location} is a file, and a Zarr store is a folder. Unpack it if it is an archive.")
    raise SourceError(
        f"There is no Zarr array or group at {location}. Pass the folder that holds zarr.json, .zarray or .zgroup."
    )


def _refuse_unfinished(store: Location) -> None:
    if next((store / WORK).walk(1), None):
        read_manifest(store)


def _upwards(location: Location) -> list[Location]:
    """A folder and the two above it, as far as they exist."""
    folders = [location]
    while len(folders) < 3 and "/" in folders[-1].url.rpartition("://")[2].strip("/"):
        folders.append(_parent(folders[-1]))
    return folders


def _own_store(folder: Location) -> tuple[Location, Manifest, list[str]] | None:
    """The dz store that this folder is, or is a split or a field of; and the path from there."""
    for store in _upwards(folder):
        try:
            manifest = find_manifest(store)
            if manifest is None:
                _refuse_unfinished(store)
        except IncompleteStoreError:
            raise
        except CorruptStoreError as error:
            raise SourceError(str(error)) from None
        except StoreError:
            continue  # Somebody else's Zarr, or a folder that may not be read.
        if manifest is None:
            return None
        return store, manifest, folder.url[len(store.url) :].split("/")[1:]
    return None


def _store_rows(store: Location, manifest: Manifest, path: list[str], keys: list[str], place: object) -> InputArray:
    """The split is named by `path`, or by what all `keys` start with, or is the only one."""
    splits = {split.path: split.name for split in manifest.splits}
    columns = {name: name for name in keys or manifest.fields}
    key_folders = {key.partition("/")[0] for key in keys}
    if not path and len(key_folders) == 1 and key_folders <= splits.keys():
        path, columns = [*key_folders], {key: key.partition("/")[2] for key in keys}
    elif not path and len(splits) == 1:
        path = [*splits]
    elif len(path) == 2:
        columns = {"x": path[1]}
    if not path or path[0] not in splits:
        raise SourceError(
            f"{store} is a dz store with the splits {listed(splits)}. Name one in the path, as in "
            f'read_zarr("{store / next(iter(splits))}").'
        )
    select_names(manifest.fields, [*columns.values()], place)
    return _StoreRows(StoreReader(store, manifest, splits[path[0]]), columns)


class _StoreRows(RangeRows, InputArray):
    """A split as `dz.open` reads it: checked, and expanded if it is compact. `columns` maps each to its field."""

    def __init__(self, reader: StoreReader, columns: dict[str, str]) -> None:
        self.reader, self.columns = reader, columns
        fields = {name: reader.fields[field] for name, field in columns.items()}
        self.schema = {name: bare(field) for name, field in fields.items()}

    def __len__(self) -> int:
        return len(self.reader)

    def band_rows(self) -> int:
        return min(array.chunk_rows for array in self.reader.layout.arrays)

    def scan_rows(self, columns: Sequence[str]) -> int:
        return max(1, SCAN_BYTES // self.reader.row_bytes(self.columns[name] for name in columns))

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return self.take(np.arange(start, stop), columns)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        batch = self.reader.take(indices, [self.columns[name] for name in columns])
        return {name: self.schema[name].column_type.from_batch(batch[self.columns[name]]) for name in columns}
