"""The CSV source. It imports pyarrow only once it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dz.core import records
from dz.core.parsing import CsvNotes
from dz.sources.base import Description, Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.csv.options import CsvOptions
from dz.sources.listing import list_parts
from dz.sources.paths import FileSource
from dz.sources.text_files.content import COMPRESSED_SUFFIXES
from dz.storage import Location

COMPILED_BYTES = 16 << 20  # From here on, the kernel saves more time than it takes to load.
_COLUMN_COST_BYTES = 4096  # pyarrow takes about as long over each column as over this many bytes.
_TABLES = (".csv", ".tsv", ".tab", ".psv")
SUFFIXES = (*_TABLES, *(table + suffix for table in _TABLES for suffix in COMPRESSED_SUFFIXES), ".zip")


@dataclass(frozen=True)
class CsvSource(FileSource):
    locations: tuple[Location, ...]
    options: CsvOptions
    block_size: int | None

    def chosen_columns(self) -> Sequence[str] | None:
        return self.options.columns

    def with_columns(self, columns: tuple[str, ...] | None) -> Source:
        return replace(self, options=replace(self.options, columns=columns))

    def tuning(self) -> object:
        return self.block_size

    def describe(self) -> Description:
        return {"kind": "read_csv", **self.options.given()}

    def list(self) -> Listing:
        return list_parts(self.locations, SUFFIXES)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        from dz.sources.csv.sampling import sample

        return sample([part.files[0] for part in parts], self.options, rows)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        from dz.sources.csv.infer import StoredColumns
        from dz.sources.csv.stages import parse_files
        from dz.sources.csv.task import ParseJob
        from dz.sources.text_files.blocks import SEGMENT_BYTES, default_block_bytes

        files = [part.files[0] for part in parts]
        total_bytes = sum(file.size for file in files)
        # A segment is held as bytes, as pyarrow's columns and as ours, which may be four times its size each.
        segment_bytes = max(min(SEGMENT_BYTES, runner.task_bytes // 8), 64 << 10)
        stored = StoredColumns(state.schema, records.from_plain(state.notes, CsvNotes)) if state else None
        job = ParseJob.of(files, self.options, stored, segment_bytes, segment_bytes)
        block_bytes = self.block_size or default_block_bytes(total_bytes, job.layout.width, files[0].location.is_local)
        use_kernel = total_bytes + job.layout.width * _COLUMN_COST_BYTES >= COMPILED_BYTES
        return parse_files(files, replace(job, block_bytes=block_bytes, use_kernel=use_kernel), runner)
