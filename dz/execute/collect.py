"""The executor that brings all rows of a small pipeline into the caller's memory, as the other table of a join."""

import contextlib
import logging
import tempfile
from collections.abc import Sequence

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.table import Table
from dz.core.units import format_bytes
from dz.errors import DzError, SourceError, StepError, printable, warn
from dz.execute import preview, recipe
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.executor import Executor
from dz.execute.origin import LocatedError, NumberedRows
from dz.execute.progress import Progress
from dz.execute.runner import Threads
from dz.plan.stages import COPIES_IN_A_TASK, Stage, plan_stages
from dz.sources.base import Listing, Source
from dz.steps.base import Step
from dz.steps.expressions import Slot
from dz.steps.join import OtherRows
from dz.storage import Location

_log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 500_000_000
_TASK_MEMORY = 128_000_000
_SAMPLE_ROWS = 10_000
_ESTIMATE_ERROR = 2  # A sample refuses only what is clearly too large.


def collect(source: Source, steps: Sequence[Step]) -> OtherRows:
    """Run the steps on Dask's threads, with scratch in a temporary folder."""
    listing = source.list()
    _check_size(source, _estimated_bytes(source, listing, steps) / _ESTIMATE_ERROR)
    with tempfile.TemporaryDirectory(prefix="dz-join-") as folder:
        run = _CollectingRun(source, listing, steps, Location.of(folder))
        try:
            run.run()
        except LocatedError as error:
            raise error.named([part.name for part in listing.parts]) from error.__cause__
    for message in run.warnings:
        warn(message)
    return OtherRows(run.view, run.table)


def _estimated_bytes(source: Source, listing: Listing, steps: Sequence[Step]) -> int:
    sizes = [file.size for part in listing.parts for file in part.files]
    if sizes and sum(sizes) < MAX_TABLE_BYTES / 10:  # So little is read about as soon as it is sampled.
        return 0
    # A fault on a sample may be chance. If it is not, the run meets it too.
    with contextlib.suppress(DzError):
        return preview.plan(source, listing, steps, _TASK_MEMORY, _SAMPLE_ROWS).output_bytes
    return 0


def _check_size(source: Source, nbytes: float) -> None:
    if nbytes > MAX_TABLE_BYTES:
        raise StepError(
            f"join: the other table, from {source}, holds more than {format_bytes(MAX_TABLE_BYTES)}, which is the most "
            "that a join keeps in memory. Drop or narrow its columns, filter its rows, or swap the two sides."
        )


class _CollectingRun(Executor):
    """It leaves the slots of the columns in `table`."""

    allows_empty_splits = True

    def __init__(self, source: Source, listing: Listing, steps: Sequence[Step], scratch: Location) -> None:
        runner = CheckpointedRunner(Threads(), scratch, None, _TASK_MEMORY // COPIES_IN_A_TASK, Progress())
        super().__init__(runner, plan_stages(steps, _TASK_MEMORY), steps)
        self.source, self.listing = source, listing

    def read(self, stage: Stage) -> Rows:
        opened = self.source.open(self.listing.parts, self.runner)
        if not len(opened.rows):
            raise SourceError(f"join: the other table, from {self.source}, has no rows. Check the input.")
        if opened.skipped:
            first = opened.skipped[0]
            self.warnings.append(
                f"join: skipped {len(opened.skipped):,} bad rows or files of the other table. The first is in "
                f"{printable(first['file'])}: {printable(first['reason'])}"
            )
        return NumberedRows.of(opened.rows, recipe.identity_keys(self.listing), opened.counts)

    def write(self, stage: Stage) -> None:
        rows, slots = self.flow.rows("train"), self.view.slots()
        # A join holds a one-hot as its values, not as its codes.
        expanded_bytes = sum(expr.type.row_bytes for expr in self.exprs.values() if not isinstance(expr, Slot))
        nbytes = len(rows) * expanded_bytes
        parts: list[Table] = []
        for table in rows.scan(0, len(rows), list(slots)):
            nbytes += tables.nbytes(table)
            _check_size(self.source, nbytes)
            parts.append(table)
        self.table = tables.concat(parts) if parts else tables.empty(slots)
        _log.info("join: the other table has %d rows in %s", len(rows), format_bytes(nbytes))
