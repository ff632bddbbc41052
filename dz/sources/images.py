"""The source `read_images`: the bytes of each file as a row, checked to be a whole image."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from dz.core import images
from dz.core import table as tables
from dz.core.arrays import MAX_FILE_BYTES, TEXT, BytesArray, objects
from dz.core.rows import SCAN_BYTES, Concat
from dz.core.schema import Field, Schema
from dz.core.table import Table
from dz.errors import ArgumentError, SourceError, listed
from dz.sources import listing
from dz.sources.base import Description, Listing, OpenedSource, Part, Sample, SourceState, StageRunner
from dz.sources.paths import FileSource
from dz.sources.staging import group_by_size
from dz.sources.threads import map_ahead, reader_threads
from dz.sources.unify import SAMPLE_BYTES
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, staged, write_frames

COLUMN = "image"
_FILES_PER_TASK = 256
_LEFT_BY_WINDOWS = ("/thumbs.db", "/desktop.ini")  # In any folder of pictures that was browsed.


class _StagedImages(msgspec.Struct):
    frames: list[Frame]
    skipped: list[tuple[int, str]]  # The number in the task of each file that was left out, and the reason.


@dataclass(frozen=True)
class ImageSource(FileSource):
    locations: tuple[Location, ...]
    max_side: int | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ArgumentError(f'on_error={self.on_error!r} cannot work. Pass "raise" or "skip".')

    def describe(self) -> Description:
        return {"kind": "read_images", "max_side": self.max_side, "on_error": self.on_error}

    def list(self) -> Listing:
        images.pillow()
        found = listing.list_parts(self.locations, images.SUFFIXES)
        parts = [part for part in found.parts if not part.name.lower().endswith(_LEFT_BY_WINDOWS)]
        return Listing(found.root, parts or found.parts)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        skipped: dict[int, str] = {}
        schema = _schema(parts)
        first_rows = itertools.islice(self._rows(parts, skipped), rows)
        table = next(_stacked(first_rows, schema, SAMPLE_BYTES), tables.empty(schema))
        counts = [int(number not in skipped) for number in range(tables.length(table) + len(skipped))]
        return Sample(table, len(parts), True, counts)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        schema = _schema(parts)
        if state and state.schema != schema:
            raise SourceError(
                f"{self} gives {listed(schema)}, and the store has {listed(state.schema)}. Use the same placeholders."
            )
        groups = group_by_size((part.files[0].size for part in parts), _FILES_PER_TASK)
        items = [parts[group.start : group.stop] for group in groups]
        outputs = runner.run("Reading", self._stage, items, lambda done: count_rows(done.frames), returns=_StagedImages)
        counts, skipped = [1] * len(parts), []
        for group, output in zip(groups, outputs, strict=True):
            for number, reason in output.result.skipped:
                counts[group[number]] = 0
                skipped.append({"file": parts[group[number]].name, "reason": reason})
        return OpenedSource(
            Concat(schema, [staged(out, done.frames, schema) for out, done in outputs]), counts, skipped
        )

    def _stage(self, parts: Sequence[Part], out: Location) -> _StagedImages:
        skipped: dict[int, str] = {}
        frames = write_frames(out, _stacked(self._rows(parts, skipped), _schema(parts), SCAN_BYTES // 2))
        return _StagedImages(frames, [*skipped.items()])

    def _rows(self, parts: Sequence[Part], skipped: dict[int, str]) -> Iterator[tuple[bytes, Part]]:
        # A failure to fetch a file says nothing about its content, so it is never skipped.
        fetched = map_ahead(_fetch, parts, reader_threads([part.files[0] for part in parts]))
        for number, (part, data) in enumerate(zip(parts, fetched, strict=True)):
            try:
                if data is None:
                    raise images.BadImageError(f"is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
                yield images.checked(data, self.max_side), part
            except images.BadImageError as error:
                skipped[number] = f"{part.files[0]} {error}."
                if self.on_error == "raise":
                    advice = 'Mend or remove it, or pass on_error="skip" to leave such files out.'
                    raise SourceError(f"{skipped[number]} {advice}", hint={"on_error": "skip"}) from None


def _fetch(part: Part) -> bytes | None:
    (file,) = part.files
    return file.read() if file.size <= MAX_FILE_BYTES else None


def _schema(parts: Sequence[Part]) -> Schema:
    """The image, and the text of each placeholder."""
    spellings = {tuple(part.tag or ()) for part in parts}
    if len(spellings) > 1 or COLUMN in (names := spellings.pop()):
        raise ArgumentError(f"read_images: give every pattern the same placeholders, and call none {{{COLUMN}}}.")
    return {COLUMN: Field(TEXT, is_bytes=True), **dict.fromkeys(names, Field(TEXT))}


def _stacked(rows: Iterable[tuple[bytes, Part]], schema: Schema, table_bytes: int) -> Iterator[Table]:
    """Rows as tables of about `table_bytes` each."""

    def table_of(held: Sequence[tuple[bytes, Part]]) -> Table:
        labels = {name: objects(part.tag[name] for _, part in held) for name in schema if name != COLUMN}
        files = BytesArray(objects(data for data, _ in held))
        return {COLUMN: files, **{name: tables.as_values(values) for name, values in labels.items()}}

    held, size = [], 0
    for row in rows:
        held.append(row)
        size += len(row[0])
        if size >= table_bytes:
            yield table_of(held)
            held, size = [], 0
    if held:
        yield table_of(held)
