"""The loops that run for every chunk. They find the processor's cache freshly flushed, so each call in them counts."""

import itertools
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dz.core.schema import Array
from dz.loader.fetch import LoaderArray, Unit
from dz.store import shard as shards

# Writes the rows from `start` to `stop` of a job, which all lie in this chunk of a unit.
Put: TypeAlias = Callable[[Any, int, int], None]

_SHORT_BYTES = 64 << 10


def visit(
    array: LoaderArray,
    unit_size: int,
    units: dict[int, Unit],
    groups: list[tuple[int, int, int]],
    put: Put,
    out: Array | None,
) -> float:
    """Put each group's rows from its chunk, and return the seconds spent waiting for storage.

    If `put` only stacks rising rows in `out`, a whole raw chunk is read straight there, which saves a copy.
    """
    stalled, size = 0.0, array.spec.chunk_rows
    for number, members in itertools.groupby(groups, lambda group: group[0] // unit_size):
        wanted = list(members)
        unit = units.get(number) or Unit(array, min(wanted)[0], max(wanted)[0] + 1)
        if (chunks := unit.chunks) is None:
            began, (chunk, start, stop) = time.perf_counter(), wanted[0]
            if out is not None and stop - start == size and array.read_in_place(chunk, out[start:stop]):
                stalled += time.perf_counter() - began
                continue
            chunks = unit.fetch()
            stalled += time.perf_counter() - began
        if array.unpacked:
            chunks = np.split(chunks[0], unit.last - unit.first)
        for chunk, start, stop in wanted:
            put(chunks[chunk - unit.first], start, stop)
        unit.served(wanted[-1][2] - wanted[0][1])
    return stalled


def visit_joined(units: dict[int, Unit], groups: list[tuple[int, int, int]], put: Put) -> float:
    """The same for groups that are each of one unpacked unit."""
    stalled = 0.0
    for number, start, stop in groups:
        unit = units[number]
        if (chunks := unit.chunks) is None:
            began = time.perf_counter()
            chunks = unit.fetch()
            stalled += time.perf_counter() - began
        put(chunks[0], start, stop)
        unit.served(stop - start)
    return stalled


def stacker(array: LoaderArray, within: Array, out: Array, rising: bool) -> Put:
    """Rows go to `out` in the order asked for. `within` is each one's place in its chunk."""
    spec, size = array.spec, array.spec.chunk_rows
    whole = None if array.unpacked or spec.field.is_text or not (rising or size == 1) else shards.filler(spec, out)
    # NumPy lets go of the GIL for a `take`, and to get it back costs more than a short copy does.
    short = array.unpacked and rising and not spec.field.is_text
    flat, row = out.reshape(-1).view(np.uint8).data if short else memoryview(b""), out[:1].nbytes
    place = within.item

    def put(chunk: Any, start: int, stop: int) -> None:
        if whole and stop - start == size:
            whole(chunk, start)
            return
        if short and (count := stop - start) * row <= _SHORT_BYTES and place(stop - 1) - (at := place(start)) < count:
            flat[start * row : stop * row] = chunk[at : at + count].tobytes()
            return
        values = chunk if array.unpacked else shards.decode(chunk, spec)
        if values.flags.aligned:
            values.take(within[start:stop], 0, out[start:stop], "clip")
        else:
            out[start:stop] = values[within[start:stop]]  # `take` would first copy the whole chunk.

    return put


def dealer(array: LoaderArray, within: Array, out: Array, places: Array) -> Put:
    """Rising rows go to their `places` in `out`, through a buffer that stays in the cache: one trip to memory each."""
    spec, size = array.spec, array.spec.chunk_rows
    scratch = np.empty((0 if array.unpacked else size, *spec.field.shape), spec.field.dtype)
    inflate = None if array.unpacked or spec.field.is_text or spec.codec == "raw" else shards.filler(spec, scratch)

    def put(chunk: Any, start: int, stop: int) -> None:
        if inflate:
            inflate(chunk, 0)
        values = scratch if inflate else chunk if array.unpacked else shards.decode(chunk, spec)
        out[places[start:stop]] = values if stop - start == len(values) else values[within[start:stop]]

    return put
