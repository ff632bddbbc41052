"""Passing arrays to the kernels, which see only addresses. Sizes and strides are checked here."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dz.core.kernels import calling
from dz.core.ragged import Ragged
from dz.core.schema import Array, Batch
from dz.loader.kernels.records import BLOSC, CHUNK, CODING, DONE, PADDING, RAW, ROW_LZ4, SLACK_BYTES, TRANSFER
from dz.steps.expressions import Expansion
from dz.store.layout import ArraySpec


def address(array: Array) -> int:
    """Of a contiguous array of numbers."""
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise ValueError("A kernel takes only contiguous arrays of numbers.")
    return calling.address(array)


def coding_table(specs: Sequence[ArraySpec]) -> Array:
    """How the chunks of some arrays of fixed size are coded."""

    def coding(spec: ArraySpec) -> tuple[int, int, int]:
        if spec.record_bytes:
            return ROW_LZ4, spec.chunk_rows, spec.record_bytes
        return RAW if spec.codec == "raw" else BLOSC, spec.chunk_rows, spec.field.row_bytes

    return np.array(list(map(coding, specs)), CODING)


def chunk_table(ranges: Array, checksums: Array) -> Array:
    """Some entries of a `ShardIndex` as `CHUNK`s."""
    table = np.zeros(checksums.shape, CHUNK)
    table["offset"], table["length"], table["checksum"] = ranges[..., 0], ranges[..., 1], checksums
    return table


class Stretches(NamedTuple):
    """Row numbers, cut wherever they pass to another block.

    Attributes
    ----------
    edges
        Where each stretch starts among `rows`, and where the last one stops.
    blocks
        The number of each stretch's block.
    """

    rows: Array
    edges: Array
    blocks: Array
    rising: bool

    @staticmethod
    def of(rows: Array, block_rows: int, rising: bool) -> "Stretches":
        """`block_rows` is a power of two, and there is at least one row."""
        rows = np.ascontiguousarray(rows, np.int64)
        blocks = rows >> (block_rows.bit_length() - 1)
        is_edge = np.ones(len(rows) + 1, bool)
        np.not_equal(blocks[1:], blocks[:-1], out=is_edge[1:-1])
        (edges,) = is_edge.nonzero()
        return Stretches(rows, edges, blocks[edges[:-1]], rising)


class _ExpansionConstants(NamedTuple):
    runs: Array
    one: Array
    runs_address: int
    one_address: int


@functools.lru_cache(maxsize=256)
def _constants(expansion: Expansion) -> _ExpansionConstants:
    item_bytes = expansion.type.dtype.itemsize
    runs = np.array([tuple(item_bytes * number for number in run) for run in expansion.runs], TRANSFER)
    one = np.ones(1, expansion.type.dtype)
    return _ExpansionConstants(runs, one, address(runs), address(one))


class Kernels:
    """The loaded kernels. A method that returns False has declined, and may have written anything to its target."""

    def __init__(self, loaded: calling.LoadedKernels) -> None:
        self._loaded = loaded

    def read_rows(
        self, codings: Array, targets: Sequence[Array], chunk_tables: Array, stretches: Stretches, chunk_bytes: int
    ) -> int | None:
        """Read, check, decode and place rows of local arrays. Gives the bytes that were read, or None.

        There is a target for each of `codings`, and an address in `chunk_tables` for each stretch. No chunk takes more
        than `chunk_bytes`.
        """
        scratch = np.empty(3 * chunk_bytes + SLACK_BYTES, np.uint8)
        if [target.nbytes for target in targets] != (codings["row_bytes"] * len(stretches.rows)).tolist():
            return None
        addresses = np.array(list(map(address, targets)), np.int64)
        arrays = address(codings), address(addresses), len(codings)
        rows = address(chunk_tables), address(stretches.rows), address(stretches.edges), len(chunk_tables)
        nbytes = self._loaded["read_rows"](*arrays, *rows, stretches.rising, address(scratch), chunk_bytes)
        return nbytes if nbytes >= 0 else None

    def check_chunks(self, data: Array, chunks: Array) -> bool:
        """As `ShardIndex.checked_chunks` checks those of a `chunk_table`."""
        return self._loaded["check_chunks"](address(data), len(data), address(chunks), len(chunks)) == DONE

    def decode_chunks(self, chunks: Sequence[memoryview], coding: Array, out: Array) -> bool:
        """As `decode.decode_chunks`."""
        _, chunk_rows, row_bytes = coding.item()
        if out.nbytes != len(chunks) * chunk_rows * row_bytes:
            return False
        scratch = np.empty(chunk_rows * row_bytes, np.uint8)
        data, lengths = np.frombuffer(b"".join(chunks), np.uint8), np.array(list(map(len, chunks)), np.int64)
        where = address(data), address(lengths), len(chunks)
        return self._loaded["decode_chunks"](*where, address(coding), address(out), address(scratch)) == DONE

    def decode_blocks(self, blocks: Sequence[memoryview], out: Array) -> bool:
        """As `shard.decode_blocks`."""
        if out.dtype.hasobject or not out.nbytes:
            return False
        coding = np.array([(BLOSC, 1, out.nbytes // len(blocks))], CODING)
        return self.decode_chunks(blocks, coding, out)

    def place_rows(self, origins: Sequence[int], rows: Array, edges: Sequence[int], rising: bool, out: Array) -> None:
        """As `decode.gather_into` for each stretch of `rows`. Its origin is the address at which row 0 would lie."""
        rows, table = np.ascontiguousarray(rows, np.int64), np.array([*origins, *edges], np.int64)
        first = address(table)
        stretches = address(rows), first + table.itemsize * len(origins), len(origins), rising
        self._loaded["place_rows"](first, *stretches, address(out), out.nbytes // len(rows))

    def gather(self, pairs: Sequence[tuple[Array, Array]], picks: Array) -> bool:
        """`source.take(picks, 0, target)` for each pair. The sources are of one length."""
        picks = np.ascontiguousarray(picks, np.int64)
        rows, count = len(pairs[0][0]), len(picks)
        entries = []
        for source, target in pairs:
            if source.nbytes * count != target.nbytes * rows or len(source) != rows or not rows:
                return False
            entries.append((address(target), address(source), source.nbytes // rows))
        table = np.array(entries, TRANSFER)
        return self._loaded["gather"](address(table), len(table), rows, address(picks), count) == DONE

    def inflate(self, records: Array, picks: Array, out: Array) -> bool:
        """As `sparse.inflate`."""
        picks = np.ascontiguousarray(picks, np.int64)
        rows, record_bytes = records.shape
        if len(out) != len(picks) or not len(out):
            return False
        target = address(out), out.nbytes // len(out)
        return (
            self._loaded["inflate"](address(records), record_bytes, rows, address(picks), len(picks), *target) == DONE
        )

    def expand(self, expansion: Expansion, packed: Batch, picks: Array, out: Array) -> bool:
        """As `expansion.fill` of the picked rows. Any but one-hots and plain values are left to that."""
        if not {"hot"} <= packed.keys() <= {"hot", "dense"} or out.nbytes != len(picks) * expansion.type.row_bytes:
            return False
        picks = np.ascontiguousarray(picks, np.int64)
        constants, hot, item_bytes = _constants(expansion), packed["hot"], out.itemsize
        dense = address(packed["dense"]) if expansion.runs else 0
        plain_values = dense, expansion.dense_width * item_bytes, constants.runs_address, len(constants.runs)
        ones = address(hot), hot.shape[-1], hot.itemsize, constants.one_address, item_bytes
        rows = len(hot), address(picks), len(picks)
        return (
            self._loaded["expand"](*plain_values, *ones, *rows, address(out), expansion.depth, expansion.width) == DONE
        )

    def pad_rows(self, batches: Sequence[Ragged], filler: Array, targets: Sequence[tuple[Array, Array]]) -> bool:
        """As `forms.pad_lists` writes the values and the mask of each batch. `filler` is one value."""
        entries = []
        for rows, (out, mask) in zip(batches, targets, strict=True):
            items, offsets = rows.values, rows.offsets
            is_plain = items.flags.c_contiguous and offsets.flags.c_contiguous and offsets.dtype == np.int64
            if not is_plain or items.dtype.hasobject or offsets.item(0) != 0 or offsets.item(-1) != len(items):
                return False
            if items.dtype != out.dtype or items.shape[1:] != out.shape[2:]:
                return False
            entries.append((address(items), address(offsets), *mask.shape, address(out), address(mask)))
        table, first = np.array(entries, PADDING), targets[0][0]
        padding = np.empty((table["width"].max(), *first.shape[2:]), first.dtype)
        padding[...] = filler
        return self._loaded["pad_rows"](address(table), len(table), address(padding), padding[:1].nbytes) == DONE

    def compress_rows(
        self, plain: Array, hot: Array, entries: Array, index_type: np.dtype[Any]
    ) -> tuple[Array, Array, Array] | None:
        """The values, indices and offsets that `forms.to_csr` cuts its batches from; None for other types."""
        if plain.dtype != np.float32 or index_type != np.int32 or len(entries) != plain.shape[1] + hot.shape[1]:
            return None
        rows = len(hot)
        values, indices = np.empty(rows * len(entries), np.float32), np.empty(rows * len(entries), np.int32)
        offsets = np.empty(rows + 1, np.int32)
        packed = address(plain), plain.shape[1], address(hot), hot.shape[1], hot.itemsize
        targets = address(values), address(indices), address(offsets)
        count = self._loaded["compress_rows"](*packed, address(entries), len(entries), rows, *targets)
        return values[:count], indices[:count], offsets
