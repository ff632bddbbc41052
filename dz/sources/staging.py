"""Blocks of rows through scratch: written by a task, and read back as pieces."""

from collections.abc import Iterable, Iterator

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES
from dz.core.schema import Json, Schema, schema_from_json, schema_to_json
from dz.core.table import Table
from dz.sources.base import TaskOutput
from dz.sources.columns import Block
from dz.sources.settle import Piece, large_columns
from dz.storage import Location
from dz.storage.scratch import staged, write_frames

# A task that reads several small inputs stops at about this many bytes of them.
TASK_INPUT_BYTES = 64 << 20


def stage_blocks(out: Location, blocks: Iterable[tuple[int, Block]]) -> Json:
    """Write blocks, each under the number of the input that it came from, and describe them for `staged_pieces`."""
    runs: list[dict[str, Json]] = []
    owners: list[dict[str, Json]] = []
    schemas: list[Schema] = []

    def frames() -> Iterator[Table]:
        for number, block in blocks:
            schema = tables.schema_of(block.table)
            if schema not in schemas:
                schemas.append(schema)
            run = {"input": number, "schema": schemas.index(schema), "marks": block.marks}
            run |= {"large": large_columns(block.table), "warnings": list(block.warnings)}
            if not runs or runs[-1] != run:
                runs.append(run)
            count = tables.length(block.table)
            for table in tables.pieces(block.table, max(1, count * SCAN_BYTES // max(1, tables.nbytes(block.table)))):
                owners.append(runs[-1])
                yield table

    written = write_frames(out, frames())
    for run, frame in zip(owners, written, strict=True):
        run.setdefault("frames", []).append(frame)
    return {"rows": sum(frame[0] for frame in written), "schemas": list(map(schema_to_json, schemas)), "runs": runs}


def staged_rows(result: Json) -> int:
    return int(result["rows"])


def staged_pieces(done: Iterable[TaskOutput[Json]], places: list[str]) -> list[list[Piece]]:
    """The pieces of each input, in order."""
    pieces: list[list[Piece]] = [[] for _ in places]
    for out, result in done:
        schemas = list(map(schema_from_json, result["schemas"]))
        for run in result["runs"]:
            rows = staged(out, run.get("frames", []), schemas[run["schema"]])
            pieces[run["input"]].append(Piece(places[run["input"]], rows, run["marks"], run["large"], run["warnings"]))
    return pieces


def grouped(sizes: Iterable[int], most: int) -> list[range]:
    """Neighbouring inputs that make one task: up to `most` of them, and about `TASK_INPUT_BYTES`."""
    groups: list[range] = []
    total = 0
    for index, size in enumerate(sizes):
        if groups and len(groups[-1]) < most and total + size <= TASK_INPUT_BYTES:
            groups[-1], total = range(groups[-1].start, index + 1), total + size
        else:
            groups.append(range(index, index + 1))
            total = size
    return groups
