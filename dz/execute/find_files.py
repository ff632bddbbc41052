"""The stage of `load_files(on_error="skip")`: leaving out, and listing, the rows whose files cannot be read."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.rows import Concat, Rows
from dz.core.table import Table
from dz.errors import StepError
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.steps.files import FindFilesOp
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, stage, staged

MAX_SKIPPED = 100_000
_ROWS_PER_TASK = 10_000  # Each takes a request.


class _Found(msgspec.Struct):
    frames: list[Frame]
    skipped: list[dict[str, str]]


def find_files(runner: CheckpointedRunner, flow: Flow, op: FindFilesOp, slots: Sequence[str]) -> list[dict[str, str]]:
    """Give the flow the rows that stay, and return the others as `Store.skipped` lists them."""
    flow.apply_pending()
    schema, inputs = flow.inputs[0].project(slots), flow.inputs
    spans = tasks.spans([len(rows) for rows in inputs], [_ROWS_PER_TASK] * len(inputs))
    skipped_so_far = 0

    def count(found: _Found) -> int:
        nonlocal skipped_so_far
        skipped_so_far += len(found.skipped)
        if skipped_so_far > MAX_SKIPPED:
            first = found.skipped[0]["reason"]
            raise StepError(f"More than {MAX_SKIPPED:,} files cannot be read. Check root=. One of them: {first}")
        return count_rows(found.frames)

    task, items = partial(_find, op, slots), tasks.slices(inputs, spans)
    outputs = runner.run("Finding files", task, items, count, returns=_Found, output="replaces")
    parts: list[list[Rows]] = [[] for _ in inputs]
    for span, (out, found) in zip(spans, outputs, strict=True):
        parts[span.input].append(staged(out, found.frames, schema))
    flow.replace((Concat(schema, each) for each in parts), copied=True)
    return [skipped for _, found in outputs for skipped in found.skipped]


def _find(op: FindFilesOp, slots: Sequence[str], rows: Rows, out: Location) -> _Found:
    skipped: list[dict[str, str]] = []

    def kept() -> Iterator[Table]:
        for table in rows.scan(0, len(rows), list(dict.fromkeys([*slots, *op.reads()]))):
            problems = op.problems(table)
            skipped.extend({"file": path, "reason": reason} for _, (path, reason) in sorted(problems.items()))
            stay = np.setdiff1d(np.arange(tables.length(table)), list(problems))
            yield tables.take({name: table[name] for name in slots}, stay.astype(np.intp))

    return _Found(stage(out, kept()), skipped)
