"""From tables to the encoded chunks of one array's shard."""

from abc import ABC, abstractmethod
from typing import cast

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.ragged import Ragged
from dz.core.schema import Array
from dz.core.table import Table
from dz.core.units import ceil_div, format_bytes
from dz.errors import StoreError, quoted
from dz.steps.expressions import Expanded, Expansion, Expr
from dz.storage import Buffer
from dz.store import blocks, sparse
from dz.store import shard as shards
from dz.store.array import StoredArray
from dz.store.layout import ArraySpec, Blocks

# Expanded at a time: small enough to stay in the cache, large enough that the GIL is seldom taken.
_EXPANDED_BYTES = 1 << 20


class WrittenArray(msgspec.Struct, frozen=True):
    """One array's shard: its size, and what its `ArrayRecord` keeps to recognise it by.

    For a list, `items` is where its last row ends among the items of the array.
    """

    nbytes: int
    digest: str
    partial: int | None
    items: int | None = None


def writer_for(spec: ArraySpec, expr: Expr, shard_rows: int, all_rows: int) -> "ArrayWriter":
    if spec.blocks:
        return ListWriter(spec, spec.blocks, expr, shard_rows)
    if spec.codec == "row-lz4" and isinstance(expr, Expanded):
        return _SparseWriter(spec, expr.expansion, shard_rows, all_rows)
    return _DenseWriter(spec, expr, shard_rows)


class ArrayWriter(ABC):
    """Makes one array's shard from tables. `parts` are its bytes so far."""

    def __init__(self, spec: ArraySpec, shard_rows: int) -> None:
        self.spec, self.encoder = spec, shards.ShardEncoder(shard_rows // spec.chunk_rows)
        self.parts: list[Buffer] = []

    @abstractmethod
    def add(self, table: Table) -> None: ...

    @abstractmethod
    def _hold(self, chunk: memoryview, rows: int) -> None:
        """Take the first rows of an old chunk as if they had just been added."""

    @abstractmethod
    def _flush(self) -> int:
        """Put the rows that are held, padded to whole chunks, and return those of the last chunk if it is not full."""

    def _put(self, body: Buffer) -> None:
        self.parts += (body, self.encoder.add(body))

    def resume(self, old: StoredArray, shard: int) -> None:
        """Begin with the old shard's full chunks, byte for byte, and the rows of its last."""
        full, rest = divmod(old.split.rows, self.spec.chunk_rows)
        chunks = old.fetch(shard * old.slots, old.chunks)
        for chunk in chunks[: full - shard * old.slots]:
            self._put(chunk[:-4])
        if rest:
            self._hold(chunks[-1], rest)

    def finish(self) -> WrittenArray:
        rest, partial = self._flush(), None
        if rest:
            partial = shards.rows_checksum(shards.decode(b"".join(self.parts[-2:]), self.spec)[:rest], self.spec.field)
        tail = self.encoder.finish()
        self.parts.append(tail)
        digest = shards.ShardIndex.parse(tail, self.encoder.slots).digest(len(self.encoder.lengths) - bool(rest))
        return WrittenArray(self.encoder.start + sum(self.encoder.lengths) + len(tail), digest, partial)


class _SparseWriter(ArrayWriter):
    def __init__(self, spec: ArraySpec, expansion: Expansion, shard_rows: int, all_rows: int) -> None:
        super().__init__(spec, shard_rows)
        self.expansion, self.rows = expansion, sparse.Encoder(expansion, all_rows)
        self.data, self.sizes = np.zeros(0, np.uint8), np.zeros(0, np.intp)

    def add(self, table: Table) -> None:
        packed, step = self.expansion.pack(table), self.rows.piece_rows
        for at in range(0, tables.length(table), step):
            self._append(*self.rows.encode({name: part[at : at + step] for name, part in packed.items()}))

    def _append(self, data: Array, sizes: Array) -> None:
        data, sizes = np.concatenate([self.data, data]), np.concatenate([self.sizes, sizes])
        whole = len(sizes) // self.spec.chunk_rows * self.spec.chunk_rows
        for body in sparse.chunks(data, sizes[:whole], self.spec.chunk_rows, self.spec.field.row_bytes):
            self._put(body)
        self.data, self.sizes = data[sizes[:whole].sum() :], sizes[whole:]

    def _hold(self, chunk: memoryview, rows: int) -> None:
        self._append(*sparse.first_records(chunk, rows))

    def _flush(self) -> int:
        if rest := len(self.sizes):
            self._append(*self.rows.zeros(self.spec.chunk_rows - rest))
        return rest


class ListWriter(ArrayWriter):
    """Writes a list's rows in chunks, and the index by which Zarr finds their items."""

    def __init__(self, spec: ArraySpec, layout: Blocks, expr: Expr, shard_rows: int) -> None:
        super().__init__(spec, shard_rows)
        self.expr, self.layout = expr, layout
        self.position = self.encoder.start = blocks.index_bytes(layout.per_shard)
        self.item_ranges: list[tuple[int, int]] = []
        self.chunk_spans: list[Array] = []  # For each chunk: its rows' starts within the shard, and their lengths.
        self.held: list[Ragged] = []
        self.held_rows = 0

    def add(self, table: Table) -> None:
        self._append(cast(Ragged, tables.plain(self.expr.evaluate(table))))

    def spans(self, shard: int) -> Array:
        """Once it is finished: for each row and any padding, its start among the items of the array, and its length."""
        spans: Array = np.concatenate(self.chunk_spans)
        spans[:, 0] += shard * self.layout.items * self.layout.per_shard
        return spans

    def finish(self) -> WrittenArray:
        written = super().finish()
        self.parts.insert(0, blocks.index(self.item_ranges, self.layout.per_shard))
        return written

    def _append(self, rows: Ragged) -> None:
        start = 0
        while start < len(rows):
            self.held.append(rows[start : start + self.spec.chunk_rows - self.held_rows])
            start += len(self.held[-1])
            self.held_rows += len(self.held[-1])
            if self.held_rows == self.spec.chunk_rows:
                chunk = cast(Ragged, tables.concat_values(self.held))
                self._check_room(ceil_div(len(chunk.values), self.layout.items))
                self._put(shards.encode_lists(chunk, self.spec))
                self.held, self.held_rows = [], 0

    def _check_room(self, new_blocks: int) -> None:
        if len(self.item_ranges) + new_blocks > self.layout.per_shard:
            field, room = self.spec.field, self.layout.items * self.layout.per_shard
            size = "" if field.dtype.hasobject else f" ({format_bytes(room * field.item.row_bytes)})"
            raise StoreError(
                f"The lists of {quoted(self.spec.path)} are too long: a shard has room for {room:,} items{size}. Cut "
                'the longest rows with map. If they are being appended, build the store anew with mode="overwrite", '
                "which lays it out for them.",
                hint={"mode": "overwrite"},
            )

    def _put(self, body: Buffer) -> None:
        lengths = shards.list_lengths(body, self.spec).astype(np.int64)
        starts = len(self.item_ranges) * self.layout.items + lengths.cumsum() - lengths
        self.chunk_spans.append(np.stack([starts, lengths], 1))
        self.item_ranges += blocks.item_ranges(body, self.position)
        self.position += len(body) + shards.CHECKSUM_BYTES
        super()._put(body)

    def _hold(self, chunk: memoryview, rows: int) -> None:
        self._append(cast(Ragged, shards.decode(chunk, self.spec))[:rows])

    def _flush(self) -> int:
        if rest := self.held_rows:
            field = self.spec.field
            blank = field.column_type.blank_batch(field.dtype, (self.spec.chunk_rows - rest, *field.shape))
            self._append(cast(Ragged, blank))
        return rest


class _DenseWriter(ArrayWriter):
    def __init__(self, spec: ArraySpec, expr: Expr, shard_rows: int) -> None:
        super().__init__(spec, shard_rows)
        self.expr = expr
        self.expansion = expr.expansion if isinstance(expr, Expanded) and expr.expansion.expands else None
        chunks = max(1, _EXPANDED_BYTES // (spec.chunk_rows * spec.field.row_bytes)) if self.expansion else 1
        self.buffer = self._blank(chunks * spec.chunk_rows)
        self.filled = 0
        self.ones: list[tuple[Array, Array]] = []  # Where the buffer has to be cleared before it is used again.

    def _blank(self, rows: int) -> Array:
        field = self.spec.field
        return field.column_type.blank_batch(field.dtype, (rows, *field.shape))

    def _hold(self, chunk: memoryview, rows: int) -> None:
        self.buffer[:rows], self.filled = shards.decode(chunk, self.spec)[:rows], rows
        flat = self.buffer[:rows].reshape(-1)
        if self.expansion:
            self.ones.append((flat, np.flatnonzero(flat)))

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
        spec = self.spec
        if borrowed and spec.codec == "raw":
            rows = rows.copy()
        for start in range(0, len(rows), spec.chunk_rows):
            data = shards.flatten(rows[start : start + spec.chunk_rows], spec.field)
            self._put(shards.compress(data, spec.codec, spec.field))

    def _flush(self) -> int:
        end = ceil_div(self.filled, self.spec.chunk_rows) * self.spec.chunk_rows
        self.buffer[self.filled : end] = self._blank(1)
        self._encode(self.buffer[:end], borrowed=False)
        return self.filled % self.spec.chunk_rows
