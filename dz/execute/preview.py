"""The executor on a sample in memory: for `head`, for `plan`, and for the checks before a long build."""

import contextlib
import math
import uuid
from collections.abc import Iterator, Sequence

from dz.core import table as tables
from dz.core.head import Head, as_head
from dz.core.rows import InMemory, Rows
from dz.errors import DzError, SourceError, StepError, UnknownColumnError
from dz.execute import content, measure, recipe
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.executor import Executor
from dz.execute.origin import LocatedError, NumberedRows
from dz.execute.progress import Progress
from dz.execute.request import WriteRequest
from dz.execute.runner import Inline
from dz.execute.write import check_space
from dz.plan.estimate import Plan, estimate_costs
from dz.plan.stages import Stage, plan_stages
from dz.sources.base import Listing, Sample, Source
from dz.steps.base import Step
from dz.steps.op import RowMapping
from dz.storage import Location
from dz.store.layout import Weight
from dz.store.shard import estimate_split_bytes

_FIRST_ROWS, _MOST_ROWS = 10_000, 1_000_000
_TASK_BYTES = 1 << 30  # A sample is in memory already, so one task may take all of it.
_LONG_BUILD = 2_000_000_000  # Bytes of input from which a look at a sample costs next to nothing.
_OBJECTS_BESIDE_A_SHARD = 3  # Reading its rows, and writing and deleting its checkpoint.


class _SampleRun(Executor):
    allows_empty_splits = True

    def __init__(self, sample: Sample, listing: Listing, steps: Sequence[Step], memory: int, scratch: Location) -> None:
        runner = CheckpointedRunner(Inline(), scratch, None, _TASK_BYTES, Progress())
        super().__init__(runner, plan_stages(steps, memory), steps)
        self.sample, self.listing = sample, listing

    def read(self, stage: Stage) -> Rows:
        rows = InMemory(self.sample.table)
        if self.sample.staged:
            self.copied_bytes[stage.name] = tables.nbytes(self.sample.table)
        return NumberedRows.of(
            rows, recipe.identity_keys(Listing(self.listing.root, self.listing.parts[:1])), [len(rows)]
        )

    def write(self, stage: Stage) -> None:
        """A sample is only looked at."""

    def estimate(self, *, compact: bool) -> tuple[content.Content, dict[str, Weight], measure.RowSizes]:
        stored = content.content_of(self.flow, self.fields, self.exprs, compact=compact)
        sizes = measure.measure(self.runner, list(stored.splits.values()), stored.slots)
        return stored, content.estimate_weights(self.runner, stored, sizes), sizes


@contextlib.contextmanager
def _run_on_sample(
    source: Source, listing: Listing, steps: Sequence[Step], memory: int, least_rows: int, most_rows: int
) -> Iterator[_SampleRun]:
    """The sample is made larger, up to `most_rows`, until the steps leave `least_rows` of it."""
    scratch, size = Location.of(f"memory://dz-sample-{uuid.uuid4().hex}"), max(_FIRST_ROWS, least_rows)
    try:
        while True:
            sample = source.sample(listing.parts, size)
            count = tables.length(sample.table)
            if not count:
                raise SourceError("The source has no rows. Check the input.")
            is_last = count < size or count >= sample.rows or size >= most_rows
            run = _SampleRun(sample, listing, steps, memory, scratch / str(size))
            try:
                run.run()
                if is_last or max(map(len, run.flow.inputs)) >= least_rows:
                    break
            except StepError as error:
                # A step may find too little to fit on in the first rows.
                if is_last or isinstance(error, UnknownColumnError | LocatedError):
                    raise
            size *= 10
        yield run
    except LocatedError as error:
        raise error.named([listing.parts[0].name if len(listing.parts) == 1 else "the source"]) from error.__cause__
    finally:
        scratch.delete_tree()


def head(source: Source, steps: Sequence[Step], count: int) -> Head:
    with _run_on_sample(source, source.list(), steps, _TASK_BYTES, count, _MOST_ROWS) as run:
        flow = run.flow
        rows = flow.fitted_rows() if any(map(len, flow.inputs)) else flow.rows(next(iter(flow.splits)))
        table = rows.read(0, min(count, len(rows)), list(run.view.slots()))
        batch = {name: tables.plain(expr.evaluate(table)).copy() for name, expr in run.exprs.items()}
        return as_head(batch, run.fields)


def plan(source: Source, listing: Listing, steps: Sequence[Step], memory: int, most_rows: int = _MOST_ROWS) -> Plan:
    """The stages, and what they took on a sample, scaled to the whole source."""
    with _run_on_sample(source, listing, steps, memory, 1, most_rows) as run:
        sampled = tables.length(run.sample.table)
        scale = max(run.sample.rows, sampled) / sampled
        dense, weights, sizes = run.estimate(compact=False)
        compact, compact_weights, compact_sizes = run.estimate(compact=True)
    rows = round(_scaled_rows(run, dense.rows, scale))
    compact_rows = compact.rows * scale if compact.reading.mapping else rows
    layout = content.choose_layout(dense, weights, sizes)
    shards = math.ceil(rows / layout.shard_rows) + len(dense.splits) - 1
    file_sizes = [file.size for part in listing.parts for file in part.files]
    copied_bytes = {name: size * scale for name, size in run.copied_bytes.items()}
    costs = estimate_costs(
        run.stages, copied_bytes, file_sizes, shards * (len(layout.arrays) + _OBJECTS_BESIDE_A_SHARD)
    )
    return Plan(
        exact=scale == 1,
        source_rows=round(sampled * scale),
        source_bytes=sum(file_sizes),
        rows=rows,
        splits=_split_rows(run, rows, exact=scale == 1),
        fields=run.fields,
        output_bytes=round(rows * sum(weight.decoded for weight in weights.values())),
        stored_bytes=_stored_bytes(dense, weights, sizes, rows),
        compact_bytes=_stored_bytes(compact, compact_weights, compact_sizes, compact_rows),
        scratch_bytes=costs.scratch_bytes,
        requests=costs.requests,
        memory_per_task=costs.memory_per_task,
        stages=tuple(run.stages),
    )


def _stored_bytes(stored: content.Content, weights: dict[str, Weight], sizes: measure.RowSizes, rows: float) -> int:
    """With `rows` rows in all, which the splits share as they do the sample."""
    layout, scale = content.choose_layout(stored, weights, sizes), rows / max(1, stored.rows)
    shares = [round(len(split) * scale) for split in stored.splits.values()] if stored.rows else [round(rows)]
    return round(sum(estimate_split_bytes(layout, weights, share) for share in shares))


def _scaled_rows(run: _SampleRun, rows: int, scale: float) -> float:
    if run.outcomes and scale > 1:
        # A sample holds only the start of each group, so too few of its rows begin a whole span.
        index, outcome = max(run.outcomes.items())
        if isinstance(op := run.flow.ops[index], RowMapping):
            return max(rows, outcome.sorted_rows / op.stride) * scale
    return rows * scale


def _split_rows(run: _SampleRun, rows: int, *, exact: bool) -> dict[str, int | None]:
    """Unknown for `split_at` and `split_by`, of which a source's first rows say nothing."""
    if not exact and any(step.kind in ("split_at", "split_by") for step in run.steps):
        return dict.fromkeys(run.flow.splits)
    total = max(1, sum(map(len, run.flow.inputs)))
    return {name: round(rows * len(each) / total) for name, each in run.flow.splits.items()}


def check_early(request: WriteRequest, listing: Listing) -> None:
    """Before a long build, raise for a misspelt column or a disk that is too small. Other faults may be chance."""
    if sum(file.size for part in listing.parts for file in part.files) < _LONG_BUILD:
        return
    try:
        found = plan(request.source, listing, request.steps, request.memory, _FIRST_ROWS)
    except UnknownColumnError:
        raise
    except DzError:
        return
    output = found.compact_bytes if request.compact else found.stored_bytes
    check_space(request.store, output if request.scratch else max(output, found.scratch_bytes))
    if request.scratch:
        check_space(request.scratch, found.scratch_bytes)
