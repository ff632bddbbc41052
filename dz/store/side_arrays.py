"""Side arrays: the long lists of a format 2 manifest, each as a Zarr array of its own beside the splits.

The root holds a reference in place of each list. An array is named by the digest of its chunks, so a reader notices
any damage, a vocabulary that the manifest has in several places is stored once, and an append changes no array.
"""

import hashlib
import json
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
from numcodecs import Zstd

from dz.core import records
from dz.core.column_types import objects
from dz.core.schema import Array, Field, LazyList, dtype_named
from dz.core.units import ceil_div
from dz.errors import CorruptStoreError, StoreError
from dz.storage import Location
from dz.store import metadata, shard
from dz.store.layout import ROOT, SIDE_ARRAYS

# Values of a vocabulary, or text that stands for: the items of a list, the pairs of an object, a long string's pieces.
Holds: TypeAlias = Literal["text", "int64", "uint64", "float64", "items", "pairs", "string"]

LARGEST_INLINE_BYTES = 16_000
_MOST_INLINE_KEYS = 64
_MOST_CHUNK_ROWS = 1 << 18
_STRING_PIECE = 1024


class Reference(TypedDict):
    """What stands in the manifest for a side array."""

    side_array: str
    rows: int
    holds: Holds


def is_reference(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == Reference.__required_keys__ and type(value["rows"]) is int


def _field(holds: Holds) -> Field:
    return Field(dtype_named("text" if holds in ("items", "pairs", "string") else holds))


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


class SideArrayWriter:
    """Moves the long lists out of JSON values. `objects` are then what must be put into the store, by name."""

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}

    def shortened(self, value: Any) -> Any:
        if isinstance(value, str) and len(json.dumps(value)) > LARGEST_INLINE_BYTES:
            pieces = (value[at : at + _STRING_PIECE] for at in range(0, len(value), _STRING_PIECE))
            return self._add("string", objects(map(json.dumps, pieces)))
        if isinstance(value, dict):
            shorter = {key: self.shortened(item) for key, item in value.items()}
            if len(shorter) <= _MOST_INLINE_KEYS or len(json.dumps(shorter)) <= LARGEST_INLINE_BYTES:
                return shorter
            return self._add("pairs", objects(map(json.dumps, shorter.items())))
        if not isinstance(value, list) or len(json.dumps(value[:LARGEST_INLINE_BYTES])) <= LARGEST_INLINE_BYTES:
            return value
        if reference := self._add_vocabulary(value):
            return reference
        texts = list(map(json.dumps, value))
        for index, text in enumerate(texts):
            if len(text) > LARGEST_INLINE_BYTES:
                texts[index] = json.dumps(self.shortened(value[index]))
        is_short = sum(map(len, texts)) <= LARGEST_INLINE_BYTES
        return list(map(json.loads, texts)) if is_short else self._add("items", objects(texts))

    def _add_vocabulary(self, values: list[Any]) -> Reference | None:
        kinds = set(map(type, values))
        try:
            if kinds == {str}:
                return self._add("text", objects(values))
            if kinds == {float}:
                return self._add("float64", np.array(values))
            if kinds == {int}:
                holds: Holds = "int64" if max(values) < 2**63 else "uint64"
                return self._add(holds, np.array(values, holds))
        except (StoreError, OverflowError):  # JSON holds what Zarr cannot: unpaired surrogates, and any whole number.
            pass
        return None

    def _add(self, holds: Holds, values: Array) -> Reference:
        chunk_rows, chunks = _chunk_rows(len(values)), []
        for start in range(0, len(values), chunk_rows):
            padded = np.resize(values[start : start + chunk_rows], chunk_rows)
            body = bytes(Zstd(metadata.ZSTD_LEVEL).encode(shard.flatten(padded)))
            chunks.append(body + shard.crc(body).to_bytes(4, "little"))
        reference = Reference(side_array=_path(holds, len(values), chunks), rows=len(values), holds=holds)
        self.objects[f"{SIDE_ARRAYS}/{ROOT}"] = metadata.serialise(metadata.group_document())
        self.objects[f"{reference['side_array']}/{ROOT}"] = metadata.serialise(_document(reference))
        self.objects |= {f"{reference['side_array']}/c/{index}": chunk for index, chunk in enumerate(chunks)}
        return reference


class SideArray(LazyList):
    """One side array of a store. It pickles as its place alone, and each copy reads it once."""

    def __init__(self, store: Location, reference: Reference) -> None:
        self.store, self._reference = store, reference
        self._values: list[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_values": None}

    def reference(self) -> Reference:
        return self._reference

    def __len__(self) -> int:
        return self._reference["rows"]

    def load(self) -> list[Any]:
        if self._values is None:
            self._values = self._read()
        return self._values

    def verify_metadata(self) -> None:
        """Check the document that other readers go by."""
        try:
            sound = json.loads((self.store / f"{self._reference['side_array']}/{ROOT}").read())
        except (FileNotFoundError, ValueError, RecursionError):
            sound = None
        if sound != _document(self._reference):
            raise self._corrupt("has lost its metadata")

    def _read(self) -> list[Any]:
        path, rows, holds = self._reference["side_array"], self._reference["rows"], self._reference["holds"]
        chunk_rows = _chunk_rows(rows)
        try:
            chunks = [(self.store / f"{path}/c/{index}").read() for index in range(ceil_div(rows, chunk_rows))]
        except FileNotFoundError:
            raise self._corrupt("is missing") from None
        if _path(holds, rows, chunks) != path:
            raise self._corrupt("is damaged")
        values: list[Any] = []
        for chunk in chunks:
            values += shard.unflatten(Zstd().decode(chunk[:-4]), _field(holds), chunk_rows).tolist()
        del values[rows:]
        return json.loads(f"[{','.join(values)}]") if holds in ("items", "pairs", "string") else values

    def _corrupt(self, problem: str) -> CorruptStoreError:
        return CorruptStoreError(
            f"The side array {self.store / self._reference['side_array']}, which holds a part of the manifest, "
            f'{problem}. Restore it, or build the store again with mode="overwrite". To serve without a copy of the '
            "whole store, pickle store.preprocessor(): the pickle carries its vocabularies.",
            hint={"mode": "overwrite"},
        )


class SideArrays:
    """Puts the side arrays of one store back into the values of its manifest, reading each at most once."""

    def __init__(self, store: Location) -> None:
        self.store = store
        self.seen: dict[str, SideArray] = {}

    def resolved(self, value: Any, *, lazy_labels: bool = False) -> Any:
        """With `lazy_labels`, a field's names and categories are left as a `LazyList`."""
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
        return {
            key: self._array(item)
            if key in lazy_keys and is_reference(item)
            else self.resolved(item, lazy_labels=lazy_labels)
            for key, item in value.items()
        }

    def _array(self, value: Any) -> SideArray:
        reference = records.from_plain(value, Reference)
        folder, _, name = reference["side_array"].partition("/")
        if folder != SIDE_ARRAYS or not name.isalnum() or reference["rows"] < 1:
            raise ValueError("a reference names no side array")
        return self.seen.setdefault(name, SideArray(self.store, reference))
