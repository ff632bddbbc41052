"""The stage of a step with `on_error="skip"`: leaving out, and listing, the rows whose files cannot be used."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.rows import ORIGIN, Concat, Rows
from dz.core.table import Table
from dz.errors import StepError
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.origin import source_row
from dz.steps.files import SkipOp
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, stage, staged

MAX_SKIPPED = 100_000


class _SkippedRow(msgspec.Struct):
    path: str | None
    origin: int
    reason: str

    def listed(self, parts: Sequence[str]) -> dict[str, Any]:
        """As `Store.skipped` has it: by its file's path, or else by its place in the source."""
        if self.path is not None:
            return {"file": self.path, "reason": self.reason}
        part, row = source_row(self.origin, parts)
        return {"file": part, "row": row, "reason": self.reason}


class _Found(msgspec.Struct):
    frames: list[Frame]
    skipped: list[_SkippedRow]


def skip_rows(
    runner: CheckpointedRunner, flow: Flow, op: SkipOp, live: Sequence[str], parts: Sequence[str]
) -> list[dict[str, Any]]:
    """Give the flow the rows that stay, and return the others. `parts` are the names of the source's parts."""
    op = op.with_paths(flow.ops, flow.schema)
    flow.apply_needed(op.reads())
    slots = flow.apply_all_but_expanding(live)
    schema, inputs = flow.inputs[0].project(slots), flow.inputs
    spans = tasks.spans([len(rows) for rows in inputs], [op.task_rows] * len(inputs))
    skipped_so_far = 0

    def count(found: _Found) -> int:
        nonlocal skipped_so_far
        skipped_so_far += len(found.skipped)
        if skipped_so_far > MAX_SKIPPED:
            first = found.skipped[0].reason
            raise StepError(f"More than {MAX_SKIPPED:,} files cannot be read. Check the input. One of them: {first}")
        return count_rows(found.frames)

    task, items = partial(_find, op, slots), tasks.slices(inputs, spans)
    outputs = runner.run(op.label, task, items, count, returns=_Found, output="replaces")
    kept: list[list[Rows]] = [[] for _ in inputs]
    for span, (out, found) in zip(spans, outputs, strict=True):
        kept[span.input].append(staged(out, found.frames, schema))
    flow.replace((Concat(schema, each) for each in kept), copied=True)
    return [row.listed(parts) for _, found in outputs for row in found.skipped]


def _find(op: SkipOp, slots: Sequence[str], rows: Rows, out: Location) -> _Found:
    skipped: list[_SkippedRow] = []

    def kept() -> Iterator[Table]:
        for table in rows.scan(0, len(rows), list(dict.fromkeys([*slots, *op.reads(), ORIGIN]))):
            problems, origins = op.problems(table), tables.plain(table[ORIGIN])
            for row, problem in sorted(problems.items()):
                skipped.append(_SkippedRow(problem.path, int(origins[row]), problem.reason))
            stay = np.setdiff1d(np.arange(tables.length(table)), list(problems))
            yield tables.take({name: table[name] for name in slots}, stay.astype(np.intp))

    return _Found(stage(out, kept()), skipped)
