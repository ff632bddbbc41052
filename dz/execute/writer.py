"""The task that owns a shard of every array: it reads its rows, expands and compresses them, and puts each object."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.schema import Json
from dz.execute.chunking import writer_for
from dz.execute.receipts import write_receipt
from dz.steps.expand import Expr
from dz.storage import Location
from dz.store.array import StoredArray
from dz.store.layout import Layout, shard_key
from dz.store.manifest import WINDOW_START, SplitRecord

_PUTS = 8  # At once, so that a shard of many arrays does not wait for a sync or a reply for each in turn.


@dataclass(frozen=True)
class ShardJob:
    """`old` is given in an append, for the shard that holds the split's last stored rows."""

    rows: Rows
    split_path: str
    shard: int
    receipt: Location
    old: SplitRecord | None = None


def write_shard(
    store: Location, layout: Layout, arrays: Mapping[str, Expr], watched: Sequence[str], all_rows: int, job: ShardJob
) -> Json:
    """Twice gives the same bytes. The receipt goes first and names the sizes, so no finished shard lacks one.

    `watched` are the slots in which to report NaN, and `all_rows` are those of the whole build.
    """
    writers = [writer_for(spec, arrays[spec.slot], layout.shard_rows, all_rows) for spec in layout.arrays]
    if job.old:
        for index, writer in enumerate(writers):
            writer.resume(StoredArray(store, layout, job.old, index), job.shard)
    columns = list({name: None for expr in arrays.values() for name in expr.slots()})
    gaps: set[str] = set()
    for table in job.rows.scan(0, len(job.rows), columns):
        if tables.length(table):
            gaps.update([name for name in watched if name not in gaps and np.isnan(tables.plain(table[name]).min())])
            for writer in writers:
                writer.add(table)
    result = {
        "rows": len(job.rows),
        "arrays": [writer.finish() for writer in writers],
        "gaps": sorted(gaps),
        "windows": next((writer.sums for writer in writers if writer.spec.slot == WINDOW_START), None),
    }
    result = write_receipt(job.receipt, result)
    with ThreadPoolExecutor(_PUTS, "dz-put") as pool:
        list(pool.map(lambda each: (store / shard_key(job.split_path, each.spec, job.shard)).put(each.parts), writers))
    return result
