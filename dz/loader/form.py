"""What a window holds of its rows, and how batches are written from that.

A field that expands is held packed, and one in `row-lz4` as its records. So it is small rows that are shuffled, and
only the batch is wide.
"""

from collections.abc import Collection, Sequence

import numpy as np

from dz.core.column_types import code_dtype
from dz.core.schema import Array, Batch, Field, Schema
from dz.core.table import Table, plain
from dz.steps.expand import Expanded, Expansion, Slot
from dz.store import sparse
from dz.store.reader import Projection, Reader, StoreReader


def expansions(reader: Reader, names: Sequence[str]) -> dict[str, Expansion]:
    """Of the fields that are much wider than their packed rows."""
    exprs = ((name, reader.reading.exprs[name]) for name in names)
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
    return {part: Field(dtype, (expansion.depth, width)) for part, (dtype, width) in parts.items() if width}


class Form:
    """The fields `names` of one source. Those among `packed` stay packed in batches too, for a device to expand.

    Attributes
    ----------
    held, output
        The arrays of a window, and of a batch.
    direct
        Each stored slot's key in `held`, if chunks can be decoded straight into a window.
    """

    def __init__(self, reader: Reader, names: Sequence[str], packed: Collection[str] = ()) -> None:
        self.projection = projection = Projection.of(reader.reading, names)
        self.windowed, self.expansions = reader.reading.windows is not None, expansions(reader, names)
        self._parts = {name: packed_schema(expansion) for name, expansion in self.expansions.items()}
        self.held, self.output = (self._schema(reader, names, kept) for kept in (self.expansions, packed))
        slots = {expr.name: name for name, expr in projection.exprs.items() if isinstance(expr, Slot)}
        self.direct = slots if len(slots) == len(names) and not projection.ops else None
        for spec in reader.layout.arrays if isinstance(reader, StoreReader) else ():
            if spec.record_bytes and (name := slots.get(spec.slot)) is not None:
                del self.held[name]
                slots[spec.slot] = packed_key(name, "records")
                self.held[slots[spec.slot]] = Field(np.dtype(np.uint8), (spec.record_bytes,))
        if self.windowed:
            self.held = {slot: reader.stored[slot] for slot in projection.stored}
            self.direct = {slot: slot for slot in projection.stored}
        self.final = not self.windowed and self.held.keys() == self.output.keys()

    def _schema(self, reader: Reader, names: Sequence[str], packed: Collection[str]) -> Schema:
        schema: Schema = {}
        for name in names:
            if name in packed:
                schema |= {packed_key(name, part): field for part, field in self._parts[name].items()}
            else:
                schema[name] = reader.fields[name]
        return schema

    def hold(self, table: Table, out: Batch) -> None:
        """Write stored rows to a stretch of a window."""
        self._evaluate(self.projection.prepare(table), out)

    def write(self, held: Batch, picks: Array, out: Batch) -> None:
        """Write rows of a window to a contiguous stretch of a batch. With windows, `picks` are where they start."""
        if self.windowed:
            self._evaluate(self.projection.prepare(dict(held), picks), out)
            return
        for key, target in out.items():
            if key in held:
                held[key].take(picks, 0, target, "clip")  # Any other mode goes through a buffer.
            elif key not in self._parts:
                sparse.inflate(held[packed_key(key, "records")], picks, target)
            else:
                packed = {part: held[packed_key(key, part)].take(picks, 0) for part in self._parts[key]}
                self.expansions[key].fill(packed, target)

    def _evaluate(self, table: Table, out: Batch) -> None:
        for name, expr in self.projection.exprs.items():
            if name not in out:
                for part, values in self.expansions[name].pack(table).items():
                    out[packed_key(name, part)][...] = values
            elif isinstance(expr, Expanded):
                expr.expansion.write(table, out[name])
            else:
                np.copyto(out[name], plain(expr.evaluate(table)))
