"""The task that owns a shard of every array: it reads its rows, expands and compresses them, and puts each object."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.rows import Rows
from dz.execute.array_writer import ArrayWriter, ListWriter, WrittenArray, writer_for
from dz.execute.checkpoints import write_checkpoint
from dz.steps import float_losses
from dz.steps.expressions import Expr, Slot, slots_of
from dz.storage import Location
from dz.storage.fence import Fence
from dz.store.array import StoredArray
from dz.store.layout import ROW_STARTS, ArraySpec, Layout, shard_key, spans_slot
from dz.store.manifest import SplitRecord

_PUTS_AT_ONCE = 8  # So that a shard of many arrays does not wait for a sync or a reply for each in turn.


class WrittenShard(msgspec.Struct, frozen=True):
    """A writing task's checkpoint. `start_counts` has, for each chunk of `ROW_STARTS`, the new rows that are true."""

    rows: int
    arrays: list[WrittenArray]
    losses: list[float_losses.LossCount]
    start_counts: list[int]


@dataclass(frozen=True)
class ShardJob:
    """`old` is given in an append, for the shard that holds the split's last stored rows."""

    rows: Rows
    split_path: str
    shard: int
    checkpoint: Location
    old: SplitRecord | None = None


@dataclass(frozen=True)
class ShardWriter:
    """Writes the shards of `arrays` below `folder`. `all_rows` are those of the whole build."""

    folder: Location
    layout: Layout
    arrays: Mapping[str, Expr]
    joined: Sequence[float_losses.LossySlot]
    all_rows: int
    fence: Fence | None = None

    def __call__(self, job: ShardJob) -> WrittenShard:
        """Twice gives the same bytes. The checkpoint goes first and names the sizes, so no finished shard lacks one."""
        layout = self.layout
        writers = {spec.slot: self._writer(spec) for spec in layout.arrays}
        position = 0
        if job.old:
            position = job.old.rows % layout.shard_rows
            for index, writer in enumerate(writers.values()):
                writer.resume(StoredArray(self.folder, layout, job.old, index), job.shard)
        old_rows, slots = position, slots_of(self.arrays.values())
        losses: float_losses.Losses = Counter()
        starts = np.zeros(layout.shard_rows if ROW_STARTS in slots else 0, bool)
        for table in job.rows.scan(0, len(job.rows), slots):
            if not (rows := tables.length(table)):
                continue
            losses += float_losses.count_losses(self.joined, table)
            if len(starts):
                starts[position : position + rows] = table[ROW_STARTS]
            position += rows
            for slot in self.arrays:
                writers[slot].add(table)
        arrays = []
        for slot, writer in writers.items():  # The spans of a list come after it.
            arrays.append(writer.finish())
            if isinstance(writer, ListWriter):
                spans = writer.spans(job.shard)[old_rows:position]
                writers[spans_slot(slot)].add({spans_slot(slot): spans})
                arrays[-1] = msgspec.structs.replace(arrays[-1], items=int(spans[-1].sum()))
        start_counts = [
            count
            for spec in layout.arrays
            if spec.slot == ROW_STARTS
            for count in np.add.reduceat(starts[:position], range(0, position, spec.chunk_rows), dtype=int).tolist()
        ]
        written = WrittenShard(len(job.rows), arrays, float_losses.as_list(losses), start_counts)
        write_checkpoint(job.checkpoint, written)

        def put(writer: ArrayWriter) -> None:
            shard = self.folder / shard_key(job.split_path, writer.spec, job.shard)
            shard.put(writer.parts, check_fence=self.fence.check if self.fence else None)

        with ThreadPoolExecutor(_PUTS_AT_ONCE, "dz-put") as pool:
            list(pool.map(put, writers.values()))
        return written

    def _writer(self, spec: ArraySpec) -> ArrayWriter:
        expr = self.arrays.get(spec.slot) or Slot(spec.slot, spec.field)
        return writer_for(spec, expr, self.layout.shard_rows, self.all_rows)
