"""What the root's attributes hold under `dz`, and reading it."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from dz.core.hashing import digest
from dz.core.schema import Json, Schema, schema_from_json, schema_to_json
from dz.errors import CorruptStoreError, IncompleteStoreError, StoreError
from dz.steps import codec
from dz.steps.expand import Expr
from dz.steps.ops import RowOp, Windows
from dz.storage import Location
from dz.store.layout import WORK, Layout
from dz.store.shard import DIGEST_CHARS

FORMAT = 1
ROOT = "zarr.json"

# In a store whose windows are deferred: the bool array that marks each stored row at which a window begins.
WINDOW_START = "\0window_start"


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
    """

    digests: str
    partial: int | None
    nbytes: int

    def digest(self, shard: int) -> str:
        return self.digests[shard * DIGEST_CHARS : (shard + 1) * DIGEST_CHARS]


@dataclass(frozen=True)
class SplitRecord:
    """`rows` are stored rows. With deferred windows, `windows` counts those that begin in each `WINDOW_START` chunk."""

    name: str
    path: str
    rows: int
    arrays: tuple[ArrayRecord, ...]  # In the order of the layout's.
    windows: list[int] | None = None

    def __len__(self) -> int:
        """The rows that a reader sees."""
        return self.rows if self.windows is None else sum(self.windows)


@dataclass(frozen=True)
class Reading:
    """From stored slots to fields: gather `windows` if there are any, apply `ops`, then evaluate each expression."""

    windows: Windows | None
    ops: tuple[RowOp, ...]
    exprs: dict[str, Expr]

    def to_json(self) -> Json:
        return codec.dump([self.windows, self.ops, list(self.exprs.items())])

    @staticmethod
    def from_json(data: Json) -> "Reading":
        windows, ops, exprs = codec.load(data)
        return Reading(windows, ops, dict(exprs))


@dataclass(frozen=True)
class Manifest:
    """A committed store.

    Attributes
    ----------
    recipe
        The source's options, the steps as declared, and `compact`: what a rerun or an append must match.
    program
        The fitted steps: the source's schema, the ops, and the fields' expressions.
    sources
        The root, the parts read, and what the source settled.
    tails
        With a `window` step, for each split: the object that holds each group's last rows, for the next append.
    """

    fields: Schema
    layout: Layout
    reading: Reading
    splits: tuple[SplitRecord, ...]
    recipe: Json
    program: Json
    sources: Json
    skipped: list[dict[str, Any]]
    tails: Json = None

    @cached_property
    def identity(self) -> str:
        """A digest of the rows: the same for a copy of the store, and different after any change."""
        splits = [[s.name, s.rows, [[a.digests, a.partial] for a in s.arrays]] for s in self.splits]
        return digest([splits, self.layout.to_json(), self.reading.to_json()])

    def split(self, name: str) -> SplitRecord:
        return next(split for split in self.splits if split.name == name)

    def to_json(self) -> Json:
        data = {
            **{field.name: getattr(self, field.name) for field in fields(self)},
            "format": FORMAT,
            "fields": schema_to_json(self.fields),
            "layout": self.layout.to_json(),
            "reading": self.reading.to_json(),
            "splits": [{**vars(split), "arrays": [vars(array) for array in split.arrays]} for split in self.splits],
        }
        return {**data, "checksum": digest(json.loads(json.dumps(data)))}

    @staticmethod
    def from_json(data: Json) -> "Manifest":
        splits = ({**s, "arrays": tuple(ArrayRecord(**array) for array in s["arrays"])} for s in data["splits"])
        return Manifest(
            schema_from_json(data["fields"]),
            Layout.from_json(data["layout"]),
            Reading.from_json(data["reading"]),
            tuple(SplitRecord(**split) for split in splits),
            *(data[key] for key in ("recipe", "program", "sources", "skipped", "tails")),
        )


class ForeignError(StoreError):
    """The path holds a Zarr store that dz did not write."""


def find_manifest(store: Location) -> Manifest | None:
    """The manifest, by one request; None if nothing is committed there."""
    try:
        root = json.loads((store / ROOT).read())
        data = root.get("attributes", {}).get("dz")
    except FileNotFoundError:
        return None
    except (ValueError, AttributeError, RecursionError):
        raise CorruptStoreError(f"{store / ROOT} is not valid Zarr metadata. Restore it, or build anew.") from None
    if not isinstance(data, dict):
        raise ForeignError(f"{store} is a Zarr store that dz did not write. Read it with dz.read_zarr.")
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise StoreError(
            f"{store} has format version {data['format']}, and this release of dz reads up to {FORMAT}. Upgrade dz."
        )
    if data.pop("checksum", None) != digest(data):
        raise CorruptStoreError(
            f"The manifest in {store / ROOT} fails its checksum: it was damaged or edited. Restore it, or build the "
            'store again with mode="overwrite".'
        )
    return Manifest.from_json(data)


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


def verify_group(group: Location) -> None:
    """Check the document without which other readers do not find a split."""
    try:
        sound = json.loads((group / ROOT).read())["node_type"] == "group"
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        sound = False
    if not sound:
        raise CorruptStoreError(
            f'The metadata {group / ROOT} is missing or damaged. Restore it, or build again with mode="overwrite".'
        )
