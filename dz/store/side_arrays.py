"""Side arrays: the long lists of a format 2 manifest, each as a Zarr array of its own beside the splits.

The root holds a reference in place of each list. An array is named by the digest of its chunks, so a reader notices
any damage, a vocabulary that the manifest has in several places is stored once, and an append changes no array.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias, TypedDict, cast

import numpy as np
from numcodecs import Zstd

from dz.core import records
from dz.core.keys import KeyArray
from dz.core.packed import Contents, Items, PackedList, as_list
from dz.core.schema import Field, dtype_named
from dz.core.units import ceil_div
from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.store import metadata, shard, vlen
from dz.store.layout import ROOT, SIDE_ARRAYS

# The values of a list, or text that stands for: the items of a list, the pairs of an object, a long string's pieces.
Holds: TypeAlias = Literal[
    "text", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128", "items", "pairs", "string",
]  # fmt: skip
_HOLDS_JSON = ("items", "pairs", "string")

LARGEST_INLINE_BYTES = 16_000
_MOST_INLINE_KEYS = 64
_MOST_CHUNK_ROWS = 1 << 18
_STRING_PIECE = 1024
_MOST_INLINE_ITEMS = 500
_UNUSED_SECONDS = 120


class Reference(TypedDict):
    """What stands in the manifest for a side array."""

    side_array: str
    rows: int
    holds: Holds


def is_reference(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == Reference.__required_keys__ and type(value["rows"]) is int


def _field(holds: Holds) -> Field:
    return Field(dtype_named("text" if holds in _HOLDS_JSON else holds))


def _chunk_rows(rows: int) -> int:
    return ceil_div(rows, ceil_div(rows, _MOST_CHUNK_ROWS))


def _path(holds: Holds, rows: int, chunks: list[bytes]) -> str:
    digest = hashlib.blake2b(f"{holds} {rows}".encode(), digest_size=16)
    for chunk in chunks:
        digest.update(chunk)
    return f"{SIDE_ARRAYS}/{digest.hexdigest()}"


def _document(reference: Reference) -> dict[str, Any]:
    rows = reference["rows"]
    return metadata.side_array_document(_field(reference["holds"]), rows, _chunk_rows(rows))


def _compressed_chunks(items: Items) -> Iterator[bytes]:
    """The last chunk is filled up with its own first items."""
    chunk_rows = _chunk_rows(len(items))
    for start in range(0, len(items), chunk_rows):
        chunk = items.take(start + np.arange(chunk_rows) % min(chunk_rows, len(items) - start))
        flat = vlen.encode(chunk.to_text()) if isinstance(chunk, KeyArray) else shard.flatten(chunk)
        body = bytes(Zstd(metadata.ZSTD_LEVEL).encode(flat))
        yield body + shard.crc(body).to_bytes(4, "little")


def _through_json(value: Any, replace: Callable[[PackedList], Any]) -> Any:
    def default(item: Any) -> Any:
        if not isinstance(item, PackedList):
            raise TypeError(f"JSON cannot hold a {type(item).__name__}")
        return replace(item)

    return json.loads(json.dumps(value, default=default))


def inlined(value: Any) -> Any:
    """The value as it is after a trip through JSON, with the items of each `PackedList` in its place."""
    return _through_json(value, lambda packed: packed.load())


def is_larger(value: Any, most_bytes: int) -> bool:
    """Whether `inlined(value)` takes more bytes than that. Lists that are surely too long are not read."""
    lengths: list[int] = []
    short = json.dumps(value, separators=(",", ":"), default=lambda packed: lengths.append(len(packed)))
    if 2 * sum(lengths) > most_bytes or len(short) - len("null") * len(lengths) > most_bytes:
        return True
    return bool(lengths) and len(json.dumps(inlined(value), separators=(",", ":"))) > most_bytes


def _fits_inline(items: list[Any]) -> bool:
    """The first items of a long list show that it does not, which spares writing the rest."""
    return all(len(json.dumps(items[:count])) <= LARGEST_INLINE_BYTES for count in (256, LARGEST_INLINE_BYTES))


class SideArrayWriter:
    """Moves the long lists out of JSON values. `objects` are then what must be put into `store`, by name."""

    def __init__(self, store: Location | None = None) -> None:
        self.store = store
        self.objects: dict[str, bytes] = {}
        self._added: dict[PackedList, Any] = {}

    def referenced(self, value: Any) -> Any:
        """The value as it is after a trip through JSON, with a reference in place of each long `PackedList`."""
        return _through_json(value, self._stand_in)

    def put_chunks(self, store: Location) -> None:
        """For side arrays that only dz will read, and so need no metadata."""
        for name, data in self.objects.items():
            if not name.endswith(ROOT):
                (store / name).put(data)

    def _stand_in(self, packed: PackedList) -> Any:
        if packed not in self._added:
            self._added[packed] = self._add_packed(packed)
        return self._added[packed]

    def _add_packed(self, packed: PackedList) -> Any:
        if isinstance(packed, SideArray):
            is_there = self.store is not None and packed.store.url == self.store.url
            return packed.reference() if is_there else self._add_chunks(packed.reference(), packed.chunks())
        items = packed.items
        if isinstance(items, KeyArray):
            is_short = len(items) <= _MOST_INLINE_ITEMS and items.nbytes <= LARGEST_INLINE_BYTES
        else:
            is_short = len(items) <= _MOST_INLINE_ITEMS and items.dtype.kind != "c" and bool(np.isfinite(items).all())
        return packed.load() if is_short or not len(items) else self.add(items)

    def add(self, items: Items) -> Reference:
        """Make a side array of one item or more."""
        if not isinstance(items, KeyArray):
            return self._add(cast(Holds, items.dtype.name), items)
        if vlen.has_surrogates(items.words.view(np.uint8)):  # JSON holds them, and Zarr's text cannot.
            return self._add_json("items", map(json.dumps, as_list(items)))
        return self._add("text", items)

    def shortened(self, value: Any) -> Any:
        if isinstance(value, str) and len(json.dumps(value)) > LARGEST_INLINE_BYTES:
            pieces = (value[at : at + _STRING_PIECE] for at in range(0, len(value), _STRING_PIECE))
            return self._add_json("string", map(json.dumps, pieces))
        if isinstance(value, dict):
            shorter = {key: self.shortened(item) for key, item in value.items()}
            if len(shorter) <= _MOST_INLINE_KEYS or len(json.dumps(shorter)) <= LARGEST_INLINE_BYTES:
                return shorter
            return self._add_json("pairs", map(json.dumps, shorter.items()))
        if not isinstance(value, list) or _fits_inline(value):
            return value
        if reference := self._add_vocabulary(value):
            return reference
        texts = list(map(json.dumps, value))
        for index, text in enumerate(texts):
            if len(text) > LARGEST_INLINE_BYTES:
                texts[index] = json.dumps(self.shortened(value[index]))
        is_short = sum(map(len, texts)) <= LARGEST_INLINE_BYTES
        return list(map(json.loads, texts)) if is_short else self._add_json("items", texts)

    def _add_vocabulary(self, values: list[Any]) -> Reference | None:
        kinds = set(map(type, values))
        if kinds == {str} or kinds == {float}:
            return self.add(PackedList.of(values).items)
        if kinds != {int}:
            return None
        try:
            return self.add(np.array(values, np.int64 if max(values) < 2**63 else np.uint64))
        except OverflowError:  # JSON holds any whole number.
            return None

    def _add_json(self, holds: Holds, texts: Iterable[str]) -> Reference:
        return self._add(holds, PackedList.of(list(texts)).items)

    def _add(self, holds: Holds, items: Items) -> Reference:
        chunks = list(_compressed_chunks(items))
        reference = Reference(side_array=_path(holds, len(items), chunks), rows=len(items), holds=holds)
        return self._add_chunks(reference, chunks)

    def _add_chunks(self, reference: Reference, chunks: list[bytes]) -> Reference:
        self.objects[f"{SIDE_ARRAYS}/{ROOT}"] = metadata.serialise(metadata.group_document())
        self.objects[f"{reference['side_array']}/{ROOT}"] = metadata.serialise(_document(reference))
        self.objects |= {f"{reference['side_array']}/c/{index}": chunk for index, chunk in enumerate(chunks)}
        return reference


class _WorkerCache:
    """What the side arrays that were sent to this process hold, so that the tasks of a worker read each only once.

    An entry is never out of date, since its name is a digest. It goes when tasks have stopped naming it.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[Contents, float]] = {}  # In the order of their last use.
        self._lock = threading.Lock()

    def contents(self, store: Location, path: str) -> Contents:
        now, key = time.monotonic(), (store.url, path)
        with self._lock:
            contents = self._entries.pop(key)[0] if key in self._entries else Contents()
            self._entries[key] = contents, now
            while self._entries[oldest := next(iter(self._entries))][1] < now - _UNUSED_SECONDS:
                del self._entries[oldest]
        return contents


_worker_cache = _WorkerCache()


def _unpickled(store: Location, reference: Reference) -> "SideArray":
    return SideArray(store, reference, _worker_cache.contents(store, reference["side_array"]))


class SideArray(PackedList):
    """One side array of a store. It pickles as its place alone, and is read when its items are first needed."""

    def __init__(self, store: Location, reference: Reference, contents: Contents | None = None) -> None:
        super().__init__(contents or Contents())
        self.store, self._reference = store, reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.store, self._reference)

    def __len__(self) -> int:
        return self._reference["rows"]

    def reference(self) -> Reference:
        return self._reference

    @property
    def holds_json(self) -> bool:
        return self._reference["holds"] in _HOLDS_JSON

    def load(self) -> list[Any]:
        if not self.holds_json:
            return super().load()
        parsed: list[Any] = self._contents.get("list", lambda: json.loads(f"[{','.join(as_list(self._decoded()))}]"))
        return parsed

    def first(self, count: int) -> list[Any]:
        return self.load()[:count] if self.holds_json else super().first(count)

    def in_memory(self) -> PackedList | list[Any]:
        """The same list, which pickles with its items."""
        carried: PackedList | list[Any] = self._contents.get(
            "in memory", lambda: self.load() if self.holds_json else PackedList.of(self.items)
        )
        return carried

    def verify_metadata(self) -> None:
        """Check the chunks, and the document that other readers go by."""
        self.chunks()
        try:
            sound = json.loads((self.store / f"{self._reference['side_array']}/{ROOT}").read())
        except (FileNotFoundError, ValueError, RecursionError):
            sound = None
        if sound != _document(self._reference):
            raise self._corrupt("has lost its metadata")

    def chunks(self) -> list[bytes]:
        """As they are stored, once they have been checked."""
        path, rows, holds = self._reference["side_array"], self._reference["rows"], self._reference["holds"]
        try:
            chunks = [(self.store / f"{path}/c/{index}").read() for index in range(ceil_div(rows, _chunk_rows(rows)))]
        except FileNotFoundError:
            raise self._corrupt("is missing") from None
        if _path(holds, rows, chunks) != path:
            raise self._corrupt("is damaged")
        return chunks

    def _read_items(self) -> Items:
        return PackedList.of(self.load()).items if self.holds_json else self._decoded()

    def _decoded(self) -> Items:
        field, chunk_rows = _field(self._reference["holds"]), _chunk_rows(len(self))
        flats = (Zstd().decode(chunk[:-4]) for chunk in self.chunks())
        if field.is_text:
            return KeyArray.concat([vlen.decode(flat, chunk_rows) for flat in flats]).cut(0, len(self))
        return np.concatenate([shard.unflatten(flat, field, chunk_rows) for flat in flats])[: len(self)]

    def _corrupt(self, problem: str) -> CorruptStoreError:
        return CorruptStoreError(
            f"The side array {self.store / self._reference['side_array']}, which holds a part of the manifest, "
            f'{problem}. Restore it, or build the store again with mode="overwrite". To serve without a copy of the '
            "whole store, pickle store.preprocessor(): the pickle carries its vocabularies.",
            hint={"mode": "overwrite"},
        )


class SideArrays:
    """Puts the side arrays of one store back into the values of its manifest, reading each at most once.

    Parameters
    ----------
    in_memory
        Whether vocabularies are read at once, so that what is made of the values needs the store no more.
    """

    def __init__(self, store: Location, *, in_memory: bool = False) -> None:
        self.store, self.in_memory = store, in_memory
        self.seen: dict[str, SideArray] = {}

    def resolved(self, value: Any, *, lazy_labels: bool = False) -> Any:
        """An op's vocabulary or table stays a `PackedList`; with `lazy_labels`, so do a field's labels."""
        if is_reference(value):
            items = self._array(value).load()
            if value["holds"] == "string":
                return "".join(items)
            if value["holds"] == "pairs":
                return self.resolved(dict(items), lazy_labels=lazy_labels)
            return self.resolved(items, lazy_labels=lazy_labels) if value["holds"] == "items" else items
        if isinstance(value, list):
            return [self.resolved(item, lazy_labels=lazy_labels) for item in value]
        if not isinstance(value, dict):
            return value
        lazy_keys = ("names", "categories") if lazy_labels and "dtype" in value else ()
        lazy_keys = ("categories", "packed") if "kind" in value else lazy_keys
        return {
            key: self._packed(item)
            if key in lazy_keys and is_reference(item)
            else self.resolved(item, lazy_labels=lazy_labels)
            for key, item in value.items()
        }

    def dereferenced(self, value: Any) -> Any:
        """The inverse of `SideArrayWriter.referenced`."""
        return json.loads(json.dumps(value), object_hook=lambda item: self._array(item) if is_reference(item) else item)

    def _packed(self, value: Any) -> PackedList | list[Any]:
        return self._array(value).in_memory() if self.in_memory else self._array(value)

    def _array(self, value: Any) -> SideArray:
        reference = records.from_plain(value, Reference)
        folder, _, name = reference["side_array"].partition("/")
        if folder != SIDE_ARRAYS or not name.isalnum() or reference["rows"] < 1:
            raise ValueError("a reference names no side array")
        return self.seen.setdefault(name, SideArray(self.store, reference))
