"""The task that owns a shard of every array: it reads its rows, expands and compresses them, and puts each object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dz import table as tables
from dz.build.receipts import write_receipt
from dz.rows import Rows
from dz.schema import Array, Json
from dz.steps.expand import Expanded, Expansion, Expr
from dz.storage import Buffer, Location
from dz.store import shard as shards
from dz.store.array import StoredArray
from dz.store.layout import ArraySpec, Layout, shard_key
from dz.store.manifest import WINDOW_START, SplitRecord
from dz.table import Table

# Expanded at a time: small enough to stay in the cache, large enough that the GIL is seldom taken.
PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class ShardJob:
    """`old` is given in an append, for the shard that holds the split's last stored rows."""

    rows: Rows
    split_path: str
    shard: int
    receipt: Location
    old: SplitRecord | None = None


def write_shard(
    store: Location, layout: Layout, arrays: Mapping[str, Expr], watched: Sequence[str], job: ShardJob
) -> Json:
    """Twice gives the same bytes. The receipt goes first and names the sizes, so no finished shard lacks one.

    `watched` are the slots in which to report NaN.
    """
    writers = [_ArrayWriter(spec, arrays[spec.slot], layout.shard_rows) for spec in layout.arrays]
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
    for writer in writers:
        (store / shard_key(job.split_path, writer.spec, job.shard)).put(writer.parts)
    return result


class _ArrayWriter:
    """Cuts the rows that it is given into encoded chunks."""

    def __init__(self, spec: ArraySpec, expr: Expr, shard_rows: int) -> None:
        self.spec, self.expr = spec, expr
        self.encoder = shards.ShardEncoder(shard_rows // spec.chunk_rows)
        self.expansion = expr.expansion if isinstance(expr, Expanded) and expr.expansion.expands else None
        chunks = max(1, PIECE_BYTES // (spec.chunk_rows * spec.field.row_bytes)) if self.expansion else 1
        self.buffer = self._blank(chunks * spec.chunk_rows)
        self.filled = 0
        self.ones: list[tuple[Array, Array]] = []  # Where the buffer has to be cleared before it is used again.
        self.parts: list[Buffer] = []
        self.sums: list[int] = []

    def _blank(self, rows: int) -> Array:
        shape = (rows, *self.spec.field.shape)
        return np.full(shape, "", object) if self.spec.field.is_text else np.zeros(shape, self.spec.field.dtype)

    def resume(self, old: StoredArray, shard: int) -> None:
        """Begin with the old shard's full chunks, byte for byte, and the rows of its last."""
        full, self.filled = divmod(old.split.rows, self.spec.chunk_rows)
        chunks = old.fetch(shard * old.slots, old.chunks)
        for chunk in chunks[: full - shard * old.slots]:
            self.parts += (chunk[:-4], self.encoder.add(chunk[:-4]))
        if self.filled:
            self.buffer[: self.filled] = shards.decode(chunks[-1], self.spec)[: self.filled]
            flat = self.buffer[: self.filled].reshape(-1)
            self.ones += [(flat, np.flatnonzero(flat))] if self.expansion else []

    def add(self, table: Table) -> None:
        if self.expansion:
            return self._expand(self.expansion, table)
        values, size = tables.plain(self.expr.evaluate(table)), self.spec.chunk_rows
        if self.filled:
            head, values = values[: size - self.filled], values[size - self.filled :]
            self.buffer[self.filled : self.filled + len(head)] = head
            self.filled += len(head)
            if self.filled < size:
                return
            self._encode(self.buffer, borrowed=True)
        whole = len(values) // size * size
        self._encode(values[:whole], borrowed=False)
        self.filled = len(values) - whole
        self.buffer[: self.filled] = values[whole:]

    def _expand(self, expansion: Expansion, table: Table) -> None:
        packed, at, rows = expansion.pack(table), 0, tables.length(table)
        while at < rows:
            count = min(rows - at, len(self.buffer) - self.filled)
            out = self.buffer[self.filled : self.filled + count]
            ones = expansion.fill({name: part[at : at + count] for name, part in packed.items()}, out, zeroed=True)
            if ones is not None:
                self.ones.append((out.reshape(-1), ones))
            at, self.filled = at + count, self.filled + count
            if self.filled == len(self.buffer):
                self._encode(self.buffer, borrowed=True)
                for flat, indices in self.ones:
                    flat[indices] = 0
                self.ones, self.filled = [], 0

    def _encode(self, rows: Array, *, borrowed: bool) -> None:
        """Whole chunks. A raw chunk is kept as a view, so `borrowed` rows, which will change, are copied."""
        spec, count = self.spec, len(rows) // self.spec.chunk_rows
        if not count:
            return
        if spec.slot == WINDOW_START:
            self.sums += rows.reshape(count, -1).sum(1).tolist()
        if spec.field.is_text:
            chunks: Array | list[Array] = [shards.flatten(chunk) for chunk in np.split(rows, count)]
        else:
            chunks = shards.flatten(rows.copy() if borrowed and spec.codec == "raw" else rows).reshape(count, -1)
        for chunk in chunks:
            body = shards.compress(chunk, spec.codec, spec.field)
            self.parts += (body, self.encoder.add(body))

    def finish(self) -> Json:
        """The shard's size, the digest of its full chunks, and the checksum of the rows of a last that is not."""
        size = self.spec.chunk_rows
        whole, partial = self.filled // size * size, None
        self._encode(self.buffer[:whole], borrowed=False)
        full = len(self.encoder.lengths)
        if whole < self.filled:
            partial = shards.crc(shards.flatten(self.buffer[whole : self.filled]))
            self.buffer[self.filled : whole + size] = self._blank(1)
            self._encode(self.buffer[whole : whole + size], borrowed=False)
        tail = self.encoder.finish()
        self.parts.append(tail)
        digest = shards.Tail.parse(tail, self.encoder.slots).digest(full)
        return [sum(self.encoder.lengths) + len(tail), digest, partial]
