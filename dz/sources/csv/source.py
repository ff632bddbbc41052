"""The CSV source. It imports pyarrow only once it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dz.core.schema import Json
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.csv.content import PACKED_SUFFIXES
from dz.sources.csv.options import Options
from dz.sources.listing import call, list_parts
from dz.storage import Location

COMPILED_BYTES = 128 << 20  # From here on, the kernel saves more time than it takes to load.
_TABLES = (".csv", ".tsv", ".tab", ".psv")
SUFFIXES = (*_TABLES, *(table + packed for table in _TABLES for packed in PACKED_SUFFIXES), ".zip")


@dataclass(frozen=True)
class CsvSource(Source):
    locations: tuple[Location, ...]
    options: Options
    block_size: int | None

    def __str__(self) -> str:
        return call("read_csv", self.locations)

    def tuning(self) -> Json:
        return self.block_size

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_csv", **self.options.to_json()}

    def list(self) -> Listing:
        return list_parts(self.locations, SUFFIXES)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        from dz.sources.csv.sampling import sample

        return sample([part.files[0] for part in parts], self.options, rows)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        from dz.sources.csv.rounds import read
        from dz.sources.csv.spans import PIECE_BYTES, default_block
        from dz.sources.csv.task import first_job

        files = [part.files[0] for part in parts]
        total = sum(file.size for file in files)
        block = self.block_size or default_block(total)
        # A piece is held as bytes, as pyarrow's columns and as ours, which may be four times its size each.
        piece_bytes = max(min(PIECE_BYTES, context.task_bytes // 8), 64 << 10)
        job = first_job(files, self.options, settled, block, piece_bytes)
        return read(files, replace(job, large=total >= COMPILED_BYTES), context)
