"""Zarr that other programs wrote, decoded by zarr-python from bytes that dz's storage fetches."""

import asyncio
import collections
import contextlib
import math
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store

from dz.core.rows import Rows
from dz.core.table import Table
from dz.errors import DzError, SourceError, StoreError, printable, quoted
from dz.sources.chunked import Arrays, packing_warnings
from dz.sources.columns import choose, schema_for, table_of, with_rows
from dz.sources.tiles import Box, GridRows
from dz.storage import File, Location

_CHUNK_KEY = re.compile(r"c|(?:c[./])?\d+(?:[./]\d+)*")


def foreign_arrays(folder: Location, files: Sequence[File], keys: Sequence[str] | None) -> Arrays:
    """The arrays at or below `folder`, whose files are `files`."""
    sizes = {file.location.url[len(folder.url) + 1 :]: file.size for file in files}
    nodes = dict.fromkeys(
        path for path, _, name in (n.rpartition("/") for n in sizes) if name in ("zarr.json", ".zarray")
    )
    found = _open_arrays(folder, [key for key in keys or () if key in nodes])
    if not keys or len(found) < len(keys):
        found = _open_arrays(folder, nodes)
    by_key = {path or "x": path for path in found}
    chosen = {key: found[by_key[key]] for key in choose(by_key, keys, folder)}
    kept, warnings = with_rows({key: array.shape for key, array in chosen.items()}, folder, asked=bool(keys))
    warnings += (*packing_warnings({key: chosen[key].attrs for key in kept}, folder),)
    counts = _chunk_files(sizes, {by_key[key] for key in kept}, folder)
    rows: list[Rows] = []
    for key in kept:
        array, path = chosen[key], by_key[key]
        name = None if len(kept) == 1 and array.dtype.names else key
        rows.append(GridRows(_Array(folder / path if path else folder, name, array)))
        total = math.prod(-(-n // side) for n, side in zip(array.shape, array.shards or array.chunks, strict=True))
        if counts[path] < total:
            warnings += (
                f"{folder}: {total - counts[path]:,} of the {total:,} chunk files of {quoted(key)} are absent, and "
                f"read as {quoted(array.fill_value)}. Zarr leaves out a chunk that holds nothing else; if that is "
                "not why, the store is incomplete.",
            )
    return Arrays(str(folder), rows, warnings)


def _open_arrays(folder: Location, paths: Iterable[str]) -> dict[str, Any]:
    nodes = {path: _open(folder / path if path else folder) for path in paths}
    return {path: node for path, node in nodes.items() if isinstance(node, zarr.Array)}


def _chunk_files(sizes: dict[str, int], paths: set[str], folder: Location) -> collections.Counter[str]:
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
    """A grid. The open array stays behind when it is pickled, and in a forked child."""

    def __init__(self, location: Location, name: str | None, array: Any) -> None:
        self.location, self.name = location, name
        self.shape: tuple[int, ...] = array.shape
        self.chunks: tuple[int, ...] = array.chunks
        self.schema = schema_for(name, np.dtype(array.dtype), self.shape[1:], location)
        self._opened = os.getpid(), array

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": (0, None)}

    def read(self, box: Box) -> Table:
        if self._opened[0] != os.getpid():
            self._opened = os.getpid(), _open(self.location)
        with _failing(self.location):
            if self._opened[1].shape != self.shape:
                raise SourceError(
                    f"{self.location} changed while it was being read. Run again once nothing writes to it."
                )
            return table_of([(self.name, self._opened[1][box])], self.location)


class _ReadOnlyStore(Store):  # type: ignore[misc]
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
