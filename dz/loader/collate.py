"""The fifth stage: from a shuffle buffer to batches.

A buffer holds a field that expands as its packed arrays, and one in `row-lz4` as its records. So it is small rows that
are shuffled, and only the batch is wide. Lists are held as `list_rows` says, until `finish_batch` joins them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dz.core import ragged
from dz.core.arrays import code_dtype
from dz.core.exact import TOO_LARGE, exact_array
from dz.core.ragged import Ragged, SparseRows, index_dtype
from dz.core.schema import Array, Batch, Field, Schema
from dz.core.table import Table, as_values, plain
from dz.errors import ArgumentError, quoted
from dz.loader import buffers, kernels, list_rows
from dz.steps.csr import Csr
from dz.steps.expressions import Expanded, Expansion, Slot
from dz.steps.op import prune, run_ops
from dz.store import sparse
from dz.store.manifest import Reading

MASK = "mask"
_LONG_GATHER_BYTES = 128 << 10  # For less, the call of a kernel costs more than it saves.


def expansions(reading: Reading, names: Sequence[str]) -> dict[str, Expansion]:
    """Of those fields that are much wider than their packed rows."""
    exprs = ((name, reading.exprs[name]) for name in names)
    return {name: expr.expansion for name, expr in exprs if isinstance(expr, Expanded) and expr.expansion.expands}


def packed_key(name: str, part: str) -> str:
    """Where a batch holds one of the arrays of a packed field."""
    return f"\0{part}\0{name}"


def packed_schema(expansion: Expansion) -> Schema:
    """The types of what `Expansion.pack` gives."""
    parts = {
        "dense": (expansion.type.dtype, expansion.dense_width),
        "hot": (code_dtype(expansion.width), len(expansion.hot)),
    }
    for index, (products, _, _) in enumerate(expansion.products):
        parts[f"factors{index}"] = products.factors.field.dtype, products.factors.field.shape[-1]
    for index, (bits, _, _) in enumerate(expansion.bits):
        parts[f"bits{index}"] = bits.field.dtype, bits.field.shape[-1]
    return {part: Field(dtype, (expansion.depth, width)) for part, (dtype, width) in parts.items() if width}


class Collator:
    """What a shuffle buffer holds of some fields of one reader, and how batches are made from that.

    Parameters
    ----------
    fields
        The fields to make.
    stored
        The type of each slot that can be read.
    record_bytes
        For each slot in `row-lz4`, the size of its records.
    packed
        The fields that stay packed in batches too, for a device to expand.

    Attributes
    ----------
    slots
        The slots to read.
    buffer_schema, batch_schema
        The arrays of a shuffle buffer, and of a batch before `finish_batch`.
    buffer_keys
        Each slot's key in a buffer, if chunks are decoded straight into it. If None, they go through `write_buffer`.
    buffer_is_batch
        Whether a buffer whose rows are in order is a batch as it stands.
    decodes_files
        Whether batches are made from encoded files, which is slow.
    """

    def __init__(
        self,
        reading: Reading,
        fields: Schema,
        stored: Schema,
        record_bytes: Mapping[str, int],
        packed: Collection[str] = (),
    ) -> None:
        self._mapping, self._fields, self._stored = reading.mapping, fields, stored
        self._exprs = {name: reading.exprs[name] for name in fields}
        self._expansions = expansions(reading, list(fields))
        self._packed_schemas = {name: packed_schema(expansion) for name, expansion in self._expansions.items()}
        expr_slots = (slot for expr in self._exprs.values() for slot in expr.slots())
        self._ops, self._op_slots = prune(reading.ops, expr_slots)
        self.slots = self._mapping.sources(self._op_slots) if self._mapping else self._op_slots
        self.batch_schema = self._schema(packed)
        self._lists = {name: field for name, field in fields.items() if field.is_list or field.is_sparse}
        self.buffer_keys: dict[str, str] | None
        # Ops make rows larger, as decoding does an image, so they wait until a batch is made.
        holds_slots = bool(self._mapping or self._ops)
        if holds_slots:
            self.buffer_schema = {slot: list_rows.held_field(stored[slot]) for slot in self.slots}
            self.buffer_keys = {slot: slot for slot in self.slots}
        else:
            self.buffer_schema = self._schema(self._expansions)
            keys = {expr.name: name for name, expr in self._exprs.items() if isinstance(expr, Slot)}
            for name, expr in self._exprs.items():
                if isinstance(expr, Csr):
                    keys[expr.indices.name], keys[expr.values.name] = _sparse_keys(name)
            is_as_stored = set(keys.values()) == self.buffer_schema.keys()
            self.buffer_keys = keys if is_as_stored else None
            for slot in keys.keys() & record_bytes.keys():
                del self.buffer_schema[keys[slot]]
                keys[slot] = packed_key(keys[slot], "records")
                self.buffer_schema[keys[slot]] = Field(np.dtype(np.uint8), (record_bytes[slot],))
        is_converted = holds_slots or self._lists
        self.buffer_is_batch = not is_converted and self.buffer_schema.keys() == self.batch_schema.keys()
        self.decodes_files = bool(self._ops) and any(stored[slot].is_bytes for slot in self.slots)

    def write_buffer(self, table: Table, out: Batch) -> None:
        """Write stored rows to a stretch of a shuffle buffer."""
        table = self._apply_ops(table)
        for name, expr in self._exprs.items():
            if name in self._lists:
                _write_lists(name, expr.evaluate(table), out)
            elif name not in out:
                for part, values in self._expansions[name].pack(table).items():
                    out[packed_key(name, part)][...] = values
            elif isinstance(expr, Expanded):
                expr.expansion.write(table, out[name])
            else:
                np.copyto(out[name], plain(expr.evaluate(table)))

    def write_batch(self, buffer: Batch, picks: Array, out: Batch) -> None:
        """Write rows of a buffer to a contiguous stretch of a batch. With a row mapping, `picks` are their starts."""
        if self._mapping:
            self.write_buffer(self._mapping.gather(dict(buffer), picks, self._op_slots), out)
            return
        if self._ops:
            self.write_buffer({slot: buffer[slot].take(picks, 0) for slot in self.slots}, out)
            return
        compiled, numbers = kernels.loaded(), []
        for key, target in out.items():
            if key in buffer and target.dtype.hasobject:
                buffer[key].take(picks, 0, target, "clip")  # Any other mode goes through a copy.
            elif key in buffer:
                numbers.append((buffer[key], target))
            elif expansion := self._expansions.get(key):
                packed = {part: buffer[packed_key(key, part)] for part in self._packed_schemas[key]}
                if not (compiled and compiled.expand(expansion, packed, picks, target)):
                    expansion.fill({part: values.take(picks, 0) for part, values in packed.items()}, target)
            else:
                records = buffer[packed_key(key, "records")]
                if not (compiled and compiled.inflate(records, picks, target)):
                    sparse.inflate(records, picks, target)
        is_little = len(numbers) == 1 and numbers[0][1].nbytes < _LONG_GATHER_BYTES
        if is_little or not (numbers and compiled and compiled.gather(numbers, picks)):
            for source, target in numbers:
                source.take(picks, 0, target, "clip")

    def finish_batch(self, arrays: Batch) -> Batch:
        """Arrays of `batch_schema` as users get them: a list is a `Ragged`, and a sparse field a `csr_array`."""
        if not self._lists:
            return arrays
        batch: dict[str, Any] = {}
        for name, field in self._fields.items():
            if field.is_sparse:
                indices, values = (arrays[key] for key in _sparse_keys(name))
                (width,) = field.shape
                indices_type, values_type = Field(index_dtype(width)), Field(field.dtype)
                rows = SparseRows(list_rows.join(indices, indices_type), list_rows.join(values, values_type), width)
                batch[name] = rows.to_scipy()
            elif field.is_list:
                batch[name] = list_rows.join(arrays[name], field.item)
            elif name in arrays:
                batch[name] = arrays[name]
            else:
                batch |= {packed_key(name, part): arrays[packed_key(name, part)] for part in self._packed_schemas[name]}
        return batch

    def evaluate(self, table: Table) -> Batch:
        """The fields of stored rows, in the table's own arrays where that saves a copy. No two share an array."""
        table = self._apply_ops(table)
        batch: Batch = {}
        seen = set()
        for name, expr in self._exprs.items():
            values = plain(expr.evaluate(table))
            batch[name] = values.copy() if id(values) in seen else values
            seen.add(id(values))
        return batch

    def _apply_ops(self, table: Table) -> Table:
        if not self._ops and not self._lists:
            return table
        return run_ops(self._ops, {slot: self._as_column(slot, values) for slot, values in table.items()})

    def _as_column(self, slot: str, values: Any) -> Any:
        """An array that a store's chunks were decoded to, in its column type."""
        if not isinstance(values, np.ndarray) or not values.dtype.hasobject:
            return values
        field = self._stored.get(slot)
        if field is None:  # A row mapping made it.
            return as_values(values)
        return field.column_type.from_batch(list_rows.join(values, field.item) if field.is_list else values)

    def _schema(self, packed: Collection[str]) -> Schema:
        schema: Schema = {}
        for name, field in self._fields.items():
            if name in packed:
                schema |= {packed_key(name, part): kind for part, kind in self._packed_schemas[name].items()}
            elif field.is_sparse:
                schema |= dict.fromkeys(_sparse_keys(name), list_rows.HELD)
            else:
                schema[name] = list_rows.held_field(field)
        return schema


def _sparse_keys(name: str) -> tuple[str, str]:
    return packed_key(name, "indices"), packed_key(name, "values")


def _write_lists(name: str, column: Any, out: Batch) -> None:
    if isinstance(column, SparseRows):
        for key, rows in zip(_sparse_keys(name), (column.indices, column.values), strict=True):
            out[key][:] = list_rows.split(rows)
    else:
        lists: Any = plain(column)
        out[name][:] = list_rows.split(lists)


def cut(batch: Batch, rows: slice) -> Batch:
    return {key: values[rows] for key, values in batch.items()}


def split_group(group: Batch, sizes: Sequence[int]) -> Iterator[Batch]:
    """The batches of a group whose arrays are aligned: views of those, where the views are aligned too."""
    start = 0
    for size in sizes:
        batch = cut(group, slice(start, start + size))
        if start % buffers.ALIGNMENT:
            for key, values in batch.items():
                if isinstance(values, np.ndarray) and start * values.strides[0] % buffers.ALIGNMENT:
                    batch[key] = buffers.aligned(values)
        yield batch
        start += size


def pad(batch: Batch, batch_size: int, packed: Collection[str], bytes_fields: Collection[str] = ()) -> Batch:
    """The batch filled up with zeros and empty rows, and its mask."""
    rows, padded = next(iter(batch.values())).shape[0], dict(batch)
    if rows < batch_size:
        no_category = {packed_key(name, "hot") for name in packed}
        for key, values in batch.items():
            if not isinstance(values, np.ndarray):
                padded[key] = _with_empty_rows(values, batch_size - rows)
                continue
            nothing = b"" if key in bytes_fields else ""
            zero = nothing if values.dtype.hasobject else np.zeros((), values.dtype)
            padded[key] = buffers.empty((batch_size, *values.shape[1:]), values.dtype)
            padded[key][:rows] = values
            padded[key][rows:] = -1 if key in no_category else zero
    padded[MASK] = buffers.aligned(np.arange(batch_size) < rows)
    return padded


def _with_empty_rows(rows: Any, count: int) -> Any:
    """A `Ragged` or a `csr_array` with more rows."""
    if isinstance(rows, Ragged):
        return ragged.unchecked(rows.values, np.pad(rows.offsets, (0, count), "edge"))
    arrays = rows.data, rows.indices, np.pad(rows.indptr, (0, count), "edge")
    return type(rows)(arrays, shape=(rows.shape[0] + count, rows.shape[1]))


def transformed_batch(result: object, mask: Array | None) -> Batch:
    """A transform's result as a batch. It keeps the mask, even if the transform left that out."""
    if not isinstance(result, Mapping) or not result:
        found = "an empty dict" if isinstance(result, Mapping) else type(result).__name__
        raise ArgumentError(f"transform returned {found}. It must return a batch: a dict of arrays.")
    batch: dict[str, Any] = {name: _as_field(values) for name, values in result.items()}
    if mask is not None:
        batch.setdefault(MASK, mask)
    if len({values.shape[:1] for values in batch.values()}) > 1 or not next(iter(batch.values())).shape:
        shapes = ", ".join(f"{quoted(name)} {values.shape}" for name, values in batch.items())
        raise ArgumentError(f"transform returned arrays that do not share their first axis: {shapes}.")
    return batch


def _as_field(values: Any) -> Any:
    if isinstance(values, Ragged):
        return values
    if hasattr(values, "tocsr"):
        return ragged.scipy_sparse().csr_array(values)
    try:
        return exact_array(values)
    except OverflowError:
        raise ArgumentError(f"transform returned {TOO_LARGE}.") from None
