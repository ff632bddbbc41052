"""The steps on a sample, by the same code as a build: `head`, `plan`, and the checks before a long one."""

import contextlib
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dz.core import table as tables
from dz.core.rows import InMemory
from dz.core.schema import Batch, Schema, row_bytes
from dz.errors import DzError, SourceError, StepError
from dz.execute import recipe, stored
from dz.execute.commit import check_space
from dz.execute.compiling import compile_steps
from dz.execute.flow import Flow
from dz.execute.origin import Numbered, PlacedError
from dz.execute.plan import Plan
from dz.execute.progress import Progress
from dz.execute.receipts import Rounds
from dz.execute.runner import Inline
from dz.sources.base import Listing, Sample, Source
from dz.steps.base import Step
from dz.steps.expand import Expr
from dz.steps.ops import Windows
from dz.steps.view import UnknownColumnError, View
from dz.storage import Location
from dz.store import layout

_FIRST_ROWS, _MOST_ROWS = 10_000, 1_000_000
_LONG_BUILD = 2_000_000_000  # Bytes of input from which a look at a sample costs next to nothing.


@dataclass(frozen=True)
class _Trial:
    sample: Sample
    flow: Flow
    view: View

    @property
    def fields(self) -> Schema:
        return {name: column.field for name, column in self.view.columns.items()}

    @property
    def exprs(self) -> dict[str, Expr]:
        return {name: column.expr for name, column in self.view.columns.items()}


@contextlib.contextmanager
def _trial(source: Source, listing: Listing, steps: Sequence[Step], least: int, most: int) -> Iterator[_Trial]:
    """On a sample that is made larger, up to `most` rows, until the steps leave `least` of it."""
    scratch, size = Location.of(f"memory://dz-sample-{uuid.uuid4().hex}"), max(_FIRST_ROWS, least)
    try:
        while True:
            sample = source.sample(listing.parts, size)
            count = tables.length(sample.table)
            if not count:
                raise SourceError("The source has no rows. Check the input.")
            last = count < size or count >= sample.rows or size >= most
            rounds = Rounds(Inline(), scratch / str(size), scratch / f"{size}-notes", 1 << 30, Progress())
            rows = InMemory(sample.table)
            flow = Flow(
                rounds, Numbered.of(rows, recipe.part_keys(listing.parts[:1], listing.root), [count]), strict=False
            )
            try:
                view = compile_steps(steps, rows.schema, flow)
                if last or max(map(len, flow.splits.values())) >= least:
                    break
            except StepError as error:
                # A step may find too little to fit on in the first rows.
                if last or isinstance(error, UnknownColumnError | PlacedError):
                    raise
            size *= 10
        yield _Trial(sample, flow, view)
    except PlacedError as error:
        raise error.named([listing.parts[0].name if len(listing.parts) == 1 else "the source"]) from error.__cause__
    finally:
        scratch.delete_tree()


def head(source: Source, steps: Sequence[Step], count: int) -> Batch:
    with _trial(source, source.list(), steps, count, _MOST_ROWS) as trial:
        flow, slots = trial.flow, list(trial.view.slots())
        rows = flow.fitted_rows() if any(map(len, flow.splits.values())) else flow.rows(next(iter(flow.splits)))
        table = rows.read(0, min(count, len(rows)), slots)
        return {name: tables.plain(expr.evaluate(table)).copy() for name, expr in trial.exprs.items()}


def plan(source: Source, listing: Listing, steps: Sequence[Step], task_bytes: int, most: int = _MOST_ROWS) -> Plan:
    with _trial(source, listing, steps, 1, most) as trial:
        flow, sampled = trial.flow, tables.length(trial.sample.table)
        scale = max(trial.sample.rows, sampled) / sampled
        dense, compact = (stored.content(flow, trial.fields, trial.exprs, compact=each) for each in (False, True))
        total = sum(map(len, dense.splits.values()))
        # A sample holds only the start of each group, so it has too few windows for its rows.
        windows = [op for op in flow.ops if isinstance(op, Windows)]
        rows = total * scale
        if windows and scale > 1:
            rows = max(rows, flow.series_rows * scale / windows[-1].stride)
        weights = stored.weigh(flow.rounds, dense)
        compact_rows = sum(map(len, compact.splits.values())) * scale if compact.reading.windows else rows
        compact_bytes = compact_rows * sum(each.stored for each in stored.weigh(flow.rounds, compact).values())
        shape = layout.choose(dense.schema, dense.names, weights)
        stored_row = sum(each.stored for each in weights.values())
        staged = [tables.nbytes(trial.sample.table) * scale] * trial.sample.staged
        copies = staged + [size * scale for size in flow.moved]
        shards = math.ceil(rows / shape.shard_rows) + len(flow.splits) - 1
        source_bytes = sum(file.size for part in listing.parts for file in part.files)
        files = sum(len(part.files) for part in listing.parts)
        moves = [math.ceil(size / task_bytes) for size in copies]
        requests = (
            files
            + (source_bytes >> 23)
            + shards * (len(shape.arrays) + 3)
            + sum(n * (min(n, 256) + 4) for n in moves[len(staged) :: 2])
            + 8 * sum(moves)
        )
        held = min(rows, shape.shard_rows) * stored_row + min(rows * row_bytes(dense.schema), 32 << 20)
        return Plan(
            exact=scale == 1,
            source_rows=round(sampled * scale),
            source_bytes=source_bytes,
            rows=round(rows),
            splits=_shares(flow, steps, round(rows), scale == 1),
            fields=trial.fields,
            output_bytes=round(rows * sum(each.decoded for each in weights.values())),
            stored_bytes=round(rows * stored_row),
            compact_bytes=round(compact_bytes),
            scratch_bytes=round(max((a + b for a, b in zip([0, *copies], copies, strict=False)), default=0)),
            requests=int(requests),
            memory_per_task=round(max(held, min(max(copies, default=0), task_bytes) * 3)),
        )


def _shares(flow: Flow, steps: Sequence[Step], rows: int, exact: bool) -> dict[str, int | None]:
    """The rows of each split; unknown for `split_at`, of which a source's first rows say nothing."""
    if not exact and any(step.kind == "split_at" for step in steps):
        return dict.fromkeys(flow.splits)
    total = max(1, sum(map(len, flow.splits.values())))
    return {name: round(rows * len(each) / total) for name, each in flow.splits.items()}


def check_early(
    source: Source, listing: Listing, steps: Sequence[Step], store: Location, scratch: Location | None, compact: bool
) -> None:
    """Before a long build, raise for a misspelt column or a disk that is too small. Other faults may be chance."""
    if sum(file.size for part in listing.parts for file in part.files) < _LONG_BUILD:
        return
    try:
        found = plan(source, listing, steps, 64 << 20, _FIRST_ROWS)
    except UnknownColumnError:
        raise
    except DzError:
        return
    output = found.compact_bytes if compact else found.stored_bytes
    check_space(store, output if scratch else max(output, found.scratch_bytes))
    if scratch:
        check_space(scratch, found.scratch_bytes)
