"""Zarr that other programs wrote, decoded by zarr-python from bytes that dz's storage fetches."""

import asyncio
import base64
import collections
import contextlib
import math
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from dz.core.table import Table
from dz.core.units import ceil_div
from dz.errors import DzError, DzWarning, SourceError, StoreError, printable, quoted
from dz.sources.arrays import PartArrays, arrays_with_rows
from dz.sources.attributes import decode_values, meaningful_attributes, undecoded_warnings
from dz.sources.columns import in_schema, schema_for, select_names, table_of
from dz.sources.tiles import Box, GridRows
from dz.storage import File, Location

_CHUNK_KEY = re.compile(r"c|(?:c[./])?\d+(?:[./]\d+)*")
_BASE64_FLOAT = re.compile(r"[A-Za-z0-9+/]{11}=")


def foreign_arrays(
    folder: Location, files: Sequence[File], keys: Sequence[str], decode: bool, appending: bool
) -> PartArrays:
    """The arrays at or below `folder`, whose files are `files`."""
    sizes = {file.location.url[len(folder.url) + 1 :]: file.size for file in files}
    nodes = [name.rpartition("/")[0] for name in sizes if name.rpartition("/")[2] in ("zarr.json", ".zarray")]
    found = _open_arrays(folder, set(keys).intersection(nodes))
    if not keys or len(found) < len(keys):
        found = _open_arrays(folder, nodes)
    paths = {path or "x": path for path in found}
    arrays = {key: found[paths[key]] for key in select_names(paths, keys, folder)}
    kept, warnings = arrays_with_rows({key: array.shape for key, array in arrays.items()}, folder, keys, appending)
    attributes = {key: _attributes(arrays[key], folder) for key in kept}
    if not decode:
        warnings += undecoded_warnings(attributes, folder)
    chunk_files = _count_chunk_files(sizes, {paths[key] for key in kept}, folder)
    rows = []
    for key in kept:
        array, path = arrays[key], paths[key]
        name = None if len(kept) == 1 and array.dtype.names else key
        rows.append(GridRows(_Array(folder / path if path else folder, name, array, attributes[key] if decode else {})))
        total = math.prod(map(ceil_div, array.shape, array.shards or array.chunks))
        if absent := max(0, total - chunk_files[path]):
            message = (
                f"{folder}: {absent:,} of the {total:,} chunk files of {quoted(key)} are absent, and read as "
                f"{quoted(array.fill_value)}. Zarr leaves out a chunk that holds nothing else; if that is not why, the "
                "store is incomplete."
            )
            warnings.append(DzWarning(message))
    return PartArrays(str(folder), rows, warnings)


def _attributes(array: Any, folder: Location) -> dict[str, Any]:
    """xarray keeps `_FillValue` as the fill value in version 2, and in version 3 writes a float's in base64."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    if _BASE64_FLOAT.fullmatch(str(attributes.get("_FillValue"))):
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(attributes["_FillValue"]), "<f8")
    with _failing(folder):
        return meaningful_attributes(attributes, np.dtype(array.dtype))


def _open_arrays(folder: Location, paths: Iterable[str]) -> dict[str, Any]:
    nodes = {path: _open(folder / path if path else folder) for path in paths}
    return {path: node for path, node in nodes.items() if isinstance(node, zarr.Array)}


def _count_chunk_files(sizes: dict[str, int], paths: set[str], folder: Location) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for name, size in sizes.items():
        path = name
        while path and path not in paths:
            path = path.rpartition("/")[0]
        if path in paths and _CHUNK_KEY.fullmatch(name[len(path) :].lstrip("/")):
            if not size:
                raise SourceError(f"{folder / name} is an empty chunk: it was cut short. Copy the store again.")
            counts[path] += 1
    return counts


@contextlib.contextmanager
def _failing(location: Location) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise SourceError(str(error)) from None
    except DzError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise SourceError(
            f"{location} cannot be read as Zarr ({type(error).__name__}: {printable(str(error)[:300])}). If it is "
            "damaged, copy it again; if it needs a codec, install that."
        ) from None


def _open(location: Location) -> Any:
    with _failing(location):
        node = zarr.open(_ReadOnlyStore(location), mode="r")
        codecs = [*node.filters, *node.compressors] if isinstance(node, zarr.Array) else []
    # Version 2 may name any codec of numcodecs, and one of them is Python's unpickler.
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
        raise SourceError(f"{location} holds pickles, which could run code. Save its values as numbers or text.")
    return node


class _Array:
    """A `ChunkedArray` that zarr-python reads. The open array stays behind when it is pickled, and in a fork."""

    # Released pickles lack these.
    item_bytes: int | None = None
    attributes: Mapping[str, Any] = {}

    def __init__(self, location: Location, name: str | None, array: Any, attributes: Mapping[str, Any]) -> None:
        self.location, self.name, self.attributes = location, name, attributes
        self.shape: tuple[int, ...] = array.shape
        self.chunks: tuple[int, ...] = array.chunks
        dtype = decode_values(np.empty(0, array.dtype), attributes, location).dtype
        self.item_bytes = None if dtype.hasobject else dtype.itemsize
        self.schema = schema_for(name, dtype, self.shape[1:], location)
        self._opened = os.getpid(), array

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": (0, None)}

    def read(self, box: Box) -> Table:
        if self._opened[0] != os.getpid():
            self._opened = os.getpid(), _open(self.location)
        array = self._opened[1]
        if array.shape != self.shape:
            raise SourceError(f"{self.location} changed while it was being read. Run again once nothing writes to it.")
        with _failing(self.location):
            stored = array[box]
        table = table_of([(self.name, decode_values(stored, self.attributes, self.location))], self.location)
        return table if self.item_bytes else in_schema(table, self.schema, self.location)


class _ReadOnlyStore(Store):  # type: ignore[misc]
    """zarr-python's interface over dz's storage, with its retries and its errors that hold no secret."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, location: Location) -> None:
        super().__init__(read_only=True)
        self.location = location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ReadOnlyStore) and other.location == self.location

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        start = getattr(byte_range, "start", getattr(byte_range, "offset", -getattr(byte_range, "suffix", 0)))
        try:
            data = await asyncio.to_thread((self.location / key).read, start, getattr(byte_range, "end", None))
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Sequence[Any]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.location / key).stat) is not None

    def _refuse(self, *arguments: object) -> AsyncIterator[str]:
        raise NotImplementedError("a source is only ever read by key")

    set = delete = list = list_prefix = list_dir = _refuse
