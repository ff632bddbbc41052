"""The manifest: what the root's attributes hold under `dz`.

The keys of the `TypedDict`s here, and the order of the `NamedTuple`s' fields, are the stored form.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict

from dz.core import records
from dz.core.hashing import digest
from dz.core.parsing import ValueFormat, value_formats
from dz.core.schema import Schema, SchemaRecord, schema_from_json
from dz.errors import CorruptStoreError, IncompleteStoreError, StoreError
from dz.moved import renaming_attributes
from dz.steps import codec
from dz.steps.expressions import Expr
from dz.steps.op import RowMapping, RowOp
from dz.steps.program import Program, ProgramRecord
from dz.storage import Location
from dz.storage.scratch import Frame
from dz.store import consistency
from dz.store.layout import ROOT, WORK, Layout, LayoutRecord
from dz.store.shard import DIGEST_CHARS
from dz.store.side_arrays import SideArrays, SideArrayWriter, inlined, is_larger

NEWEST_FORMAT = 2
LARGEST_ROOT_BYTES = 990_000  # A new store whose manifest is larger gets format 2.


@dataclass(frozen=True)
class ArrayRecord:
    """What was written of one array of one split.

    Attributes
    ----------
    digests
        For each shard, end to end: the digest of its full chunks.
    partial
        The CRC32C of the rows in a last chunk that is not full. An append rewrites that chunk but keeps those rows.
    nbytes
        The size of all shards.
    items
        For a list: the length of the Zarr array of its items.
    """

    digests: str
    partial: int | None
    nbytes: int
    items: int | None = None

    def digest(self, shard: int) -> str:
        return self.digests[shard * DIGEST_CHARS : (shard + 1) * DIGEST_CHARS]


class _StoredArrayRecord(TypedDict):
    digests: str
    partial: int | None
    nbytes: int
    items: NotRequired[int]


class _StoredSplitRecord(TypedDict):
    name: str
    path: str
    rows: int
    arrays: list[_StoredArrayRecord]
    windows: list[int] | None


@dataclass(frozen=True)
class SplitRecord:
    """What was written of one split.

    Attributes
    ----------
    rows
        The stored rows.
    arrays
        In the order of the layout's.
    start_counts
        With `ROW_STARTS`: how many of the reader's rows start in each of that array's chunks.
    """

    name: str
    path: str
    rows: int
    arrays: tuple[ArrayRecord, ...]
    start_counts: list[int] | None = None

    def __len__(self) -> int:
        """The rows that a reader sees."""
        return self.rows if self.start_counts is None else sum(self.start_counts)

    __setstate__ = renaming_attributes(windows="start_counts")

    def to_json(self) -> _StoredSplitRecord:
        arrays = [_StoredArrayRecord(digests=a.digests, partial=a.partial, nbytes=a.nbytes) for a in self.arrays]
        for stored, array in zip(arrays, self.arrays, strict=True):
            if array.items is not None:
                stored["items"] = array.items
        return {"name": self.name, "path": self.path, "rows": self.rows, "arrays": arrays, "windows": self.start_counts}

    @staticmethod
    def from_json(record: _StoredSplitRecord) -> "SplitRecord":
        arrays = tuple(
            ArrayRecord(array["digests"], array["partial"], array["nbytes"], array.get("items"))
            for array in record["arrays"]
        )
        return SplitRecord(record["name"], record["path"], record["rows"], arrays, record["windows"])


@dataclass(frozen=True)
class Reading:
    """From stored slots to fields: gather rows by `mapping` if there is one, run `ops`, and evaluate `exprs`."""

    mapping: RowMapping | None
    ops: tuple[RowOp, ...]
    exprs: dict[str, Expr]

    __setstate__ = renaming_attributes(windows="mapping")

    def to_json(self) -> Any:
        return codec.dump([self.mapping, self.ops, list(self.exprs.items())])

    @staticmethod
    def from_json(record: Any) -> "Reading":
        mapping, ops, exprs = codec.load(record)
        return Reading(mapping, ops, dict(exprs))


class Recipe(TypedDict):
    """What a rerun or an append must match: what the source and each step `describe`, and the kind of store."""

    source: dict[str, Any]
    steps: list[dict[str, Any]]
    compact: bool


class FileRecord(NamedTuple):
    """One file of a part. `name` is only stored where it is not the part's own."""

    size: int
    version: str
    name: str = ""


class PartRecord(NamedTuple):
    """One part of the source, named below the root if it lies there."""

    name: str
    tag: Any
    files: tuple[FileRecord, ...]

    def to_json(self) -> Any:
        return [self.name, self.tag, [file if file.name else (file.size, file.version) for file in self.files]]


class SourcesRecord(TypedDict):
    """The input that a store holds. `notes` are the source's own, and `fingerprints` tell files apart, by part."""

    root: str
    parts: list[PartRecord]
    notes: Any
    fingerprints: NotRequired[dict[str, str]]


class HistoryRecord(NamedTuple):
    """An object with the last rows of each group of one split, from which an append continues a `RowMapping`."""

    op_index: int
    split: str
    path: str
    checksum: int
    frames: list[Frame]


def manifest_sections(
    fields: Schema,
    layout: Layout,
    reading: Reading,
    splits: list[SplitRecord] | tuple[SplitRecord, ...],
    recipe: Recipe,
    program: ProgramRecord,
    sources: SourcesRecord,
    skipped: list[dict[str, Any]],
    histories: list[HistoryRecord],
) -> dict[str, Any]:
    """A manifest's stored form, but for its format and checksum, and with its `PackedList`s as they are."""
    return {
        "fields": [(name, field.to_json(lazy=True)) for name, field in fields.items()],
        "layout": layout.to_json(),
        "reading": reading.to_json(),
        "splits": [split.to_json() for split in splits],
        "recipe": recipe,
        "program": program,
        "sources": {**sources, "parts": [part.to_json() for part in sources["parts"]]},
        "skipped": skipped,
        "tails": histories or None,
    }


class Manifest:
    """A committed store. Each section is read, with any side arrays that it needs, when it is first asked for."""

    def __init__(self, store: Location, document: dict[str, Any], *, in_memory: bool = False) -> None:
        """With `in_memory`, vocabularies are read with their section, and are carried by what pickles them."""
        self.store, self.document = store, document
        self._side_arrays = SideArrays(store, in_memory=in_memory)

    @staticmethod
    def of(
        store: Location, sections: dict[str, Any], version: int, *, may_raise_version: bool
    ) -> tuple["Manifest", dict[str, bytes]]:
        """The manifest in that format, or else in one that keeps its root small; and its side arrays by name."""
        if may_raise_version and version == 1 and is_larger(sections, LARGEST_ROOT_BYTES):
            version = 2
        writer = SideArrayWriter(store)
        if version > 1:
            sections = {name: writer.shortened(section) for name, section in writer.referenced(sections).items()}
        else:
            sections = inlined(sections)
        document = {**sections, "format": version}
        return Manifest(store, {**document, "checksum": digest(document)}), writer.objects

    def __getstate__(self) -> dict[str, Any]:
        return {"store": self.store, "document": self.document}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "document" not in state:  # A pickle of release 0.1 has each section as an attribute.
            sources = records.from_plain(state["sources"], SourcesRecord)
            parts = (state[name] for name in ("fields", "layout", "reading", "splits", "recipe", "program"))
            sections = manifest_sections(*parts, sources, state["skipped"], state["tails"])  # type: ignore[call-arg]
            state = {"store": Location("a pickled store"), "document": {**inlined(sections), "format": 1}}
        Manifest.__init__(self, state["store"], state["document"])

    @property
    def format(self) -> int:
        return int(self.document["format"])

    @cached_property
    def fields(self) -> Schema:
        with self._parsing():
            return schema_from_json(self._section(SchemaRecord, "fields", lazy_labels=True))

    @cached_property
    def layout(self) -> Layout:
        with self._parsing():
            layout = Layout.from_json(self._section(LayoutRecord, "layout", lazy_labels=True))
            consistency.check_layout(layout)
            return layout

    @cached_property
    def reading(self) -> Reading:
        with self._parsing():
            reading = Reading.from_json(self._section(Any, "reading"))
            consistency.check_reading(reading, self.layout, self.fields)
            return reading

    @cached_property
    def splits(self) -> tuple[SplitRecord, ...]:
        with self._parsing():
            splits = tuple(map(SplitRecord.from_json, self._section(list[_StoredSplitRecord], "splits")))
            consistency.check_splits(splits, self.layout)
            return splits

    @cached_property
    def recipe(self) -> Recipe:
        recipe: Recipe = self._section(Recipe, "recipe")
        return recipe

    @cached_property
    def program(self) -> ProgramRecord:
        program: ProgramRecord = self._section(ProgramRecord, "program")
        return program

    @cached_property
    def sources(self) -> SourcesRecord:
        sources: SourcesRecord = self._section(SourcesRecord, "sources")
        return sources

    @cached_property
    def skipped(self) -> list[dict[str, Any]]:
        """What `on_error="skip"` left out."""
        return list(self._section(list[dict[str, Any]], "skipped"))

    @cached_property
    def histories(self) -> list[HistoryRecord]:
        return list(self._section(list[HistoryRecord] | None, "tails") or ())

    @cached_property
    def identity(self) -> str:
        """A digest of the rows: the same for a copy of the store, and different after any change."""
        splits = [
            [split.name, split.rows, [[array.digests, array.partial] for array in split.arrays]]
            for split in self.splits
        ]
        with self._parsing():
            return digest([splits, self.document["layout"], self.document["reading"]])

    def split(self, name: str) -> SplitRecord:
        return next(split for split in self.splits if split.name == name)

    def fitted_program(self, functions: codec.Functions | None = None) -> Program:
        with self._parsing():
            return Program.from_json(self.program, functions)

    def value_formats(self) -> dict[str, ValueFormat]:
        """How the source wrote each column's values. The list of its files is not read for this."""
        with self._parsing():
            return value_formats(self.recipe["source"], self._section(Any, "sources", "notes"))

    def verify_side_arrays(self) -> None:
        """Read every side array anew, and check it."""
        arrays = SideArrays(self.store)
        with self._parsing():
            arrays.resolved(self.document if self.format > 1 else None)
        for array in arrays.seen.values():
            array.verify_metadata()

    def _section(self, record_type: Any, *keys: str, lazy_labels: bool = False) -> Any:
        with self._parsing():
            value: Any = self.document
            for key in keys:
                value = value[key]
            if self.format > 1:
                value = self._side_arrays.resolved(value, lazy_labels=lazy_labels)
            return records.from_plain(value, record_type)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        """The checksum has held, so a fault here is that of a program that rewrote the manifest."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError) as error:
            raise CorruptStoreError(
                f"The manifest in {self.store / ROOT} is not one that dz wrote ({type(error).__name__}). Restore it, "
                'or build the store again with mode="overwrite".',
                hint={"mode": "overwrite"},
            ) from error


class ForeignError(StoreError):
    """The path holds a Zarr store that dz did not write."""


def find_manifest(store: Location) -> Manifest | None:
    """The manifest, by one request; None if nothing is committed there."""
    try:
        root = json.loads((store / ROOT).read())
        document = root.get("attributes", {}).get("dz")
    except FileNotFoundError:
        return None
    except (ValueError, AttributeError, RecursionError):
        raise CorruptStoreError(f"{store / ROOT} is not valid Zarr metadata. Restore it, or build anew.") from None
    if not isinstance(document, dict):
        raise ForeignError(f"{store} is a Zarr store that dz did not write. Read it with dz.read_zarr.")
    version = document.get("format")
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise StoreError(
            f"{store} has format version {version}, and this release of dz reads up to {NEWEST_FORMAT}. Upgrade dz."
        )
    if document.pop("checksum", None) != digest(document) or not isinstance(version, int):
        raise CorruptStoreError(
            f"The manifest in {store / ROOT} fails its checksum: it was damaged or edited. Restore it, or build the "
            'store again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
    return Manifest(store, document)


def read_manifest(store: Location) -> Manifest:
    """The manifest, or an error that says what is there instead."""
    if manifest := find_manifest(store):
        return manifest
    if next((store / WORK).walk(1), None):
        raise IncompleteStoreError(
            f"The build of {store} has not finished: it is still running, or it stopped. Run the same write again to "
            "finish it."
        )
    raise StoreError(f"There is no dz store at {store}: it has no {ROOT}. Check the path, or build one with write.")
