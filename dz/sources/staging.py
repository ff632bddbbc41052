"""Copying an input's tables to scratch in a task, and reading them back as segments."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from dz.core import table as tables
from dz.core.rows import table_bytes
from dz.core.schema import Field, FieldRecord, Schema
from dz.core.table import Table
from dz.errors import DzWarning
from dz.sources.base import TaskOutput
from dz.sources.columns import InputTable, Missing
from dz.sources.unify import Segment, extreme_columns
from dz.storage import Location
from dz.storage.scratch import Frame, staged, write_frames

# A task that reads several small inputs stops at about this many bytes of them.
TASK_INPUT_BYTES = 64 << 20


class StagedWarning(msgspec.Struct):
    message: str
    hint: dict[str, object]  # None stands for `...`, which JSON lacks.

    @staticmethod
    def of(warning: DzWarning) -> "StagedWarning":
        hint = {name: None if value is ... else value for name, value in warning.hint.items()}
        return StagedWarning(str(warning), hint)

    def restored(self) -> DzWarning:
        return DzWarning(
            self.message, hint={name: ... if value is None else value for name, value in self.hint.items()}
        )


class StagedSegment(msgspec.Struct):
    """A `Segment` in scratch."""

    input_number: int
    schema_number: int
    missing: dict[str, Missing]
    extreme: list[str]
    warnings: list[StagedWarning]
    frames: list[Frame] = []


class StagedSchema(msgspec.Struct):
    """A schema whose like columns share a field."""

    fields: list[FieldRecord]
    columns: dict[str, int]  # The index of each one's field.

    @staticmethod
    def of(schema: Schema) -> "StagedSchema":
        indices: dict[Field, int] = {}
        columns = {name: indices.setdefault(field, len(indices)) for name, field in schema.items()}
        return StagedSchema([field.to_json() for field in indices], columns)

    def restored(self) -> Schema:
        fields = [Field.from_json(record) for record in self.fields]
        return {name: fields[index] for name, index in self.columns.items()}


class StagedTables(msgspec.Struct):
    """What one task staged. Its segments share their schemas, which may be long."""

    rows: int
    schemas: list[StagedSchema]
    segments: list[StagedSegment]


def stage_tables(out: Location, inputs: Iterable[tuple[int, InputTable]]) -> StagedTables:
    """Write tables, each under the number of the input that it came from, in frames of a bounded size."""
    schemas: list[Schema] = []
    segments: list[StagedSegment] = []
    frame_owners: list[StagedSegment] = []
    rows = 0

    def frames() -> Iterator[Table]:
        nonlocal rows
        for number, read in inputs:
            if (schema := tables.schema_of(read.table)) not in schemas:
                schemas.append(schema)
            warnings = [StagedWarning.of(warning) for warning in read.warnings]
            extreme = extreme_columns(read.table)
            segment = StagedSegment(number, schemas.index(schema), dict(read.missing), extreme, warnings)
            if not segments or segments[-1] != segment:
                segments.append(segment)
            rows += tables.length(read.table)
            for table in tables.split_by_bytes(read.table, table_bytes(len(read.table))):
                frame_owners.append(segments[-1])
                yield table

    written = write_frames(out, frames())
    for owner, frame in zip(frame_owners, written, strict=True):
        owner.frames.append(frame)
    return StagedTables(rows, [StagedSchema.of(schema) for schema in schemas], segments)


def count_rows(result: StagedTables) -> int:
    return result.rows


def read_segments(outputs: Iterable[TaskOutput[StagedTables]], places: Sequence[str]) -> list[list[Segment]]:
    """The segments of each input, in order. `places` names the inputs."""
    segments: list[list[Segment]] = [[] for _ in places]
    for out, result in outputs:
        schemas = [schema.restored() for schema in result.schemas]
        for found in result.segments:
            rows = staged(out, found.frames, schemas[found.schema_number])
            warnings = [warning.restored() for warning in found.warnings]
            segment = Segment(places[found.input_number], rows, found.missing, found.extreme, warnings)
            segments[found.input_number].append(segment)
    return segments


def group_by_size(sizes: Iterable[int], most_inputs: int) -> list[range]:
    """Neighbouring inputs that make one task: up to `most_inputs` of them, and about `TASK_INPUT_BYTES`."""
    groups: list[range] = []
    total = 0
    for index, size in enumerate(sizes):
        if groups and len(groups[-1]) < most_inputs and total + size <= TASK_INPUT_BYTES:
            groups[-1] = range(groups[-1].start, index + 1)
            total += size
        else:
            groups.append(range(index, index + 1))
            total = size
    return groups
