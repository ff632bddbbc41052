"""HDF5 files. No handle outlives a read, so none is ever shared between workers."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.schema import Json, Schema
from dz.core.table import Table
from dz.errors import SourceError, printable, quoted
from dz.sources import listing
from dz.sources.base import Listing, Part
from dz.sources.chunked import Arrays, ChunkedSource, packing_warnings
from dz.sources.columns import choose, schema_for, table_of, with_rows
from dz.sources.npy_header import mislabelled
from dz.sources.raw import RawRows
from dz.sources.tiles import Box, GridRows
from dz.storage import File, Location

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")


@dataclass(frozen=True)
class Hdf5Source(ChunkedSource):
    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_hdf5", "keys": self.keys and [*self.keys]}

    def __str__(self) -> str:
        return listing.call("read_hdf5", self.locations)

    def list(self) -> Listing:
        return listing.list_parts(self.locations, _SUFFIXES)

    def arrays(self, part: Part) -> Arrays:
        (file,) = part.files
        with _open(file) as root:
            keys = self.keys and [key.strip("/") for key in self.keys]
            found = {key: root[key] for key in keys or () if isinstance(root.get(key), _h5py().Dataset)}
            if not keys or len(found) < len(keys):
                found = dict(_datasets(root, "", file))
            datasets = {key: found[key] for key in choose(found, keys, file)}
            kept, warnings = with_rows({key: d.shape or () for key, d in datasets.items()}, file, asked=bool(keys))
            packed = packing_warnings({key: datasets[key].attrs for key in kept}, file)
            rows = [_rows(datasets[key], key, len(kept) == 1, root, file) for key in kept]
            return Arrays(str(file), rows, (*warnings, *packed))


def _h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise SourceError("read_hdf5 needs h5py, here and on every worker. Install it: pip install h5py.") from None
    return h5py


@contextlib.contextmanager
def _open(file: File) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            # By name where that works, since only then does HDF5 find the files that this one links to.
            source = file.location.url if file.location.is_local else stack.enter_context(file.open(256 << 10))
            yield stack.enter_context(_h5py().File(source, "r"))
        except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
            start = file.read(0, 32)
            if "signature not found" in str(error) or not start:
                raise mislabelled(file, start, "an HDF5 file") from None
            raise SourceError(
                f"{file} cannot be read as HDF5: {printable(error)}. If it is truncated or damaged, copy it again; if "
                "it is open for writing, close it."
            ) from None
    if file.location.is_local:
        file.read(0, 1)  # Raises if the file has changed since it was listed.


def _datasets(group: Any, prefix: str, file: File, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name in group:
        item = group.get(name)
        if item is None:
            raise SourceError(f"{file}: the link {quoted(prefix + name)} leads nowhere. Pass keys= to leave it out.")
        if isinstance(item, _h5py().Dataset):
            yield prefix + name, item
        elif isinstance(item, _h5py().Group) and item != group and item not in above:
            yield from _datasets(item, f"{prefix}{name}/", file, (*above, group))


def _rows(dataset: Any, key: str, alone: bool, root: Any, file: File) -> Rows:
    h5py, place = _h5py(), f"{file}, dataset {quoted(key)}"
    name = None if alone and dataset.dtype.names else key
    _check_links(dataset, root, file, place)
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes else None
    if offset and dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        # Plain numbers in one stretch of the file need no HDF5 library, whose lock would hold up every other thread.
        if offset + dataset.nbytes > file.size:
            raise SourceError(f"{place} is truncated: it promises more than the file holds. Copy the file again.")
        return RawRows(file, offset, np.dtype(dataset.dtype.str), dataset.shape, name, place)
    varying = h5py.check_vlen_dtype(dataset.dtype) not in (None, str, bytes)
    if varying and len(dataset):
        schema = tables.schema_of(table_of([(name, dataset[:1])], place))
    else:
        schema = schema_for(name, dataset.dtype, dataset.shape[1:], place)
    chunks = (1, *dataset.shape[1:]) if varying or dataset.chunks is None else dataset.chunks
    return GridRows(_Dataset(file, key, name, place, schema, dataset.shape, chunks))


def _check_links(dataset: Any, root: Any, file: File, place: str) -> None:
    """HDF5 reads fill values, with no error, where the file behind a virtual dataset is missing."""
    if dataset.file != root or dataset.external:
        raise SourceError(f"{place} is a link to another file. Read that file itself.")
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        path = os.path.join(os.path.dirname(file.location.url), source.file_name)
        if source.file_name != "." and not (file.location.is_local and os.path.exists(path)):
            raise SourceError(
                f"{place} is virtual, and its values lie in {quoted(source.file_name)}, which is not beside it on "
                "local disk. Read that file itself."
            )


@dataclass(frozen=True)
class _Dataset:
    file: File
    key: str
    name: str | None
    place: str
    schema: Schema
    shape: tuple[int, ...]
    chunks: tuple[int, ...]

    def read(self, box: Box) -> Table:
        with _open(self.file) as root:
            array = root[self.key][box]
        table = table_of([(self.name, array)], self.place)
        if len(box) == 1 and tables.schema_of(table) != self.schema:
            raise SourceError(f"{self.place} holds arrays of different shapes. Pad them to one shape.")
        return table
