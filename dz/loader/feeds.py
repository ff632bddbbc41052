"""Feeds fill windows with the rows of one source each, in many small jobs."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numcodecs import VLenUTF8

from dz.core import table as tables
from dz.core.schema import Array, Batch, Schema
from dz.core.table import Table
from dz.loader.buffers import ALIGNMENT, Buffers
from dz.loader.cache import Cache
from dz.loader.decoding import dealer, stacker, visit, visit_joined
from dz.loader.fetch import Claim, LoaderArray, Unit, Units
from dz.loader.form import Form
from dz.loader.grid import weight
from dz.loader.order import Grid
from dz.loader.stats import Meter
from dz.loader.workers import Workers
from dz.store import ranges
from dz.store import shard as shards
from dz.store.array import Recent
from dz.store.layout import power_of_two
from dz.store.manifest import WINDOW_START
from dz.store.reader import SourceReader, StoreReader, at_once

JOB_BYTES = 4 << 20
# Enough that the calls around a read cost little. It stays in the cache, and is less than two chunks of the usual size.
_LOCAL_UNIT_BYTES = 360 << 10


@dataclass(frozen=True)
class Tools:
    """What one epoch's feeds share. `readers` may wait for storage; `decoders` are about one for each core."""

    decoders: Workers
    readers: Workers
    buffers: Buffers
    meter: Meter
    most_readers: int

    def allow_readers(self, slow: bool) -> None:
        """Reads from the page cache are copies, and more of those at once than there are cores only collide."""
        if slow and self.readers.count < self.most_readers:
            self.readers.widen(self.most_readers)

    def allocate(self, schema: Schema, rows: int) -> Batch:
        return {key: self.buffers.empty((rows, *kind.shape), kind.dtype) for key, kind in schema.items()}


@dataclass
class Load:
    """Some rows on their way into `held`. The row asked for at `i` is at `places[i]` there, or at `i` itself.

    If the feed `deals`, the planner may choose `places` itself, as a permutation of up to 64 rows more.
    """

    form: Form
    start: Callable[["Load"], list[Future[None]]]
    places: Array | None = None
    held: Batch = field(default_factory=dict)


class Feed(ABC):
    """`row_bytes` is what a window holds for each row, and `piece_bytes` what a job holds besides."""

    form: Form
    fetches_ahead = deals = False
    row_bytes: int
    piece_bytes: int
    text_bytes = 0  # Of a row's characters, where that is known.

    @abstractmethod
    def load(self, rows: Array, tools: Tools) -> Load:
        """Plan to read rows that rise, or else are a piece each. It may wait until earlier loads are done."""

    def begin(self, budget: int, job_bytes: int, patience: int, repeats: bool) -> None:
        """Take `budget` bytes for what is fetched ahead."""
        self.job_bytes = job_bytes

    def count_overlap(self, rows: int) -> None:  # noqa: B027
        """Allow for the stored rows that a deferred window needs, when only `rows` of all windows are drawn."""

    def close(self) -> None:  # noqa: B027
        """Wake whoever waits in `load`."""


def _jobs(rows: Array, piece_rows: int, pieces: int) -> list[tuple[int, int]]:
    """Stretches of `rows` that each touch `pieces` pieces."""
    numbers = rows // piece_rows
    edges = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)[pieces - 1 :: pieces]
    return list(itertools.pairwise([0, *edges.tolist(), len(rows)]))


def _cut(batch: Batch, start: int, stop: int) -> Batch:
    return {key: values[start:stop] for key, values in batch.items()}


def store_arrays(reader: StoreReader, grid: Grid, meter: Meter, cache: Cache | None) -> dict[str, LoaderArray]:
    piece = min(spec.chunk_rows for spec in reader.layout.arrays if spec.slot != WINDOW_START)
    specs = enumerate(reader.layout.arrays)
    return {spec.slot: LoaderArray(reader, i, piece, piece * grid.run_pieces, meter, cache) for i, spec in specs}


class StoreFeed(Feed):
    def __init__(self, reader: StoreReader, grid: Grid, form: Form, arrays: dict[str, LoaderArray]) -> None:
        self.reader, self.grid, self.form, self.fetches_ahead = reader, grid, form, not reader.store.is_local
        self.arrays = [arrays[slot] for slot in form.projection.stored]
        self.marks = arrays.get(WINDOW_START)
        self.piece_rows = min(array.spec.chunk_rows for array in self.arrays)
        stored_row = sum(array.row_bytes for array in self.arrays)
        self.decoded_bytes = self.piece_rows * stored_row
        self.piece_bytes = sum(a.spec.chunk_rows * a.row_bytes + a.stored_bytes for a in self.arrays)
        self.deals = form.final and form.direct is not None
        self.text_bytes = sum(array.row_bytes for array in self.arrays if array.spec.field.is_text)
        self.row_bytes = sum(map(weight, form.held.values())) + self.text_bytes

    def count_overlap(self, rows: int) -> None:
        if windows := self.reader.reading.windows:
            each = self.reader.split.rows / max(1, rows) + windows.span / self.grid.piece_rows
            self.row_bytes = int((self.row_bytes + 24) * min(windows.span, each)) + 1

    def begin(self, budget: int, job_bytes: int, patience: int, repeats: bool) -> None:
        super().begin(budget, job_bytes, patience, repeats)
        self.recent = Recent(budget // 8 if self.marks else 0)
        budget -= self.recent.room
        arrays, runs = self.arrays, self.grid.pool_runs
        local = not self.fetches_ahead and arrays[0].cache is None
        most = _LOCAL_UNIT_BYTES if local else max(array.block * array.held_bytes for array in arrays)
        while True:
            sizes = [min(array.block, power_of_two(most // array.held_bytes)) for array in arrays]
            # A unit of every run of a pool is held at once.
            held = sum(min(runs * size, a.chunks) * a.held_bytes for size, a in zip(sizes, arrays, strict=True))
            if 5 * held <= 4 * budget or max(sizes) == 1:
                break
            most //= 2
        self.units = Units(self.arrays, sizes, budget, patience, repeats)

    def close(self) -> None:
        self.units.close()

    def load(self, rows: Array, tools: Tools) -> Load:
        places = None
        if self.marks and self.reader.reading.windows:
            starts = self.reader.starts(rows, self.marks, self.recent, at_once if self.fetches_ahead else map)
            rows, places = ranges.cover(starts, self.reader.reading.windows.span)
        claim = self.units.claim(rows)
        tools.allow_readers(slow := self.fetches_ahead or tools.meter.slow)
        for unit in sorted(claim.new, key=lambda unit: unit.first * unit.array.spec.chunk_rows) if slow else ():
            tools.readers.submit(unit.prefetch)
        claim.new = []
        jobs = _jobs(rows, self.piece_rows, max(1, self.job_bytes // max(1, self.decoded_bytes)))
        workers = tools.readers if slow and not claim.whole else tools.decoders

        def start(load: Load) -> list[Future[None]]:
            dealt = self.deals and load.places is not None
            load.held = tools.allocate(self.form.held, len(rows) + ALIGNMENT * dealt)
            units, claim.units = claim.units, []
            futures = [workers.submit(self._fill, load, rows, tools.meter, a, b, units, claim.whole) for a, b in jobs]
            _when_done(futures, claim)
            return futures

        return Load(self.form, start, places)

    def _fill(
        self, load: Load, rows: Array, meter: Meter, start: int, stop: int, units: list[dict[int, Unit]], whole: bool
    ) -> None:
        began, stalled = time.perf_counter(), 0.0
        rows, out, direct = rows[start:stop], _cut(load.held, start, stop), self.form.direct
        rising = ranges.is_rising(rows)
        places = load.places[start:stop] if self.deals and load.places is not None else None
        cuts: dict[int, tuple[list[tuple[int, int, int]], Array]] = {}
        table: Table = {}
        for array, size, held in zip(self.arrays, self.units.sizes, units, strict=True):
            spec = array.spec
            # An unpacked unit serves as one long chunk, if there was room for all of them.
            joined = array.unpacked and whole
            length = spec.chunk_rows * size if joined else spec.chunk_rows
            if length not in cuts:
                # The length is a power of two, and dividing is several times as slow.
                cuts[length] = list(ranges.groups(rows >> length.bit_length() - 1)), rows & length - 1
            groups, within = cuts[length]
            stack = None
            if direct and places is not None:
                put = dealer(array, within, load.held[direct[spec.slot]], places)
            else:
                shape = (len(rows), *spec.field.shape)
                table[spec.slot] = target = out[direct[spec.slot]] if direct else np.empty(shape, spec.field.dtype)
                put = stacker(array, within, target, rising)
                # Slow storage is read ahead instead.
                if array.in_place and size == 1 and (rising or spec.chunk_rows == 1) and not meter.slow:
                    stack = target
            stalled += visit_joined(held, groups, put) if joined else visit(array, size, held, groups, put, stack)
        if not direct:
            self.form.hold(table, out)
        meter.worked(time.perf_counter() - began, stalled)


def _when_done(futures: Sequence[Future[None]], claim: Claim) -> None:
    count, total = itertools.count(1), len(futures)

    def note(_: Future[None]) -> None:
        if next(count) == total:
            claim.done.set()

    for future in futures:
        future.add_done_callback(note)


class SourceFeed(Feed):
    """A source does its own requests and decoding, so all of a read counts as fetching, and bytes are as decoded."""

    def __init__(self, reader: SourceReader, grid: Grid, form: Form, cache: Cache | None) -> None:
        self.reader, self.form, self.cache, self.piece_rows = reader, form, cache, grid.piece_rows
        self.schema = reader.rows.project(form.projection.stored)
        self.row_bytes = sum(map(weight, form.held.values()))
        self.piece_bytes = 2 * grid.piece_rows * sum(map(weight, self.schema.values()))

    def load(self, rows: Array, tools: Tools) -> Load:
        def start(load: Load) -> list[Future[None]]:
            if self.piece_rows == 1 and self.form.final and self.cache is None:
                return [tools.readers.submit(self._take, load, rows, tools)]
            load.held = tools.allocate(self.form.held, len(rows))
            jobs = _jobs(rows, self.piece_rows, 1 if tools.meter.slow else 4)
            return [tools.readers.submit(self._fill, load, rows, tools, a, b) for a, b in jobs]

        return Load(self.form, start)

    def _take(self, load: Load, rows: Array, tools: Tools) -> None:
        began, meter = time.perf_counter(), tools.meter
        table = self.reader.table(rows, self.form.projection)
        fetched = time.perf_counter() - began
        meter.read(tables.nbytes(table), fetched, len(self.schema) * (1 + int((np.diff(rows) != 1).sum())))
        tools.allow_readers(meter.slow)
        load.held = self.form.projection.evaluate(table)
        meter.worked(time.perf_counter() - began, fetched)

    def _fill(self, load: Load, rows: Array, tools: Tools, start: int, stop: int) -> None:
        began, stalled, meter = time.perf_counter(), 0.0, tools.meter
        for first, a, b in ranges.groups(rows[start:stop] // self.piece_rows):
            wanted, asked = rows[start + a : start + b], time.perf_counter()
            first, table = self.read_piece(first, wanted, meter)
            stalled += time.perf_counter() - asked
            tools.allow_readers(meter.slow)
            if tables.length(table) != len(wanted) or not ranges.is_range(wanted):
                table = tables.take(table, wanted - first)
            self.form.hold(table, _cut(load.held, start + a, start + b))
        meter.worked(time.perf_counter() - began, stalled)

    def read_piece(self, piece: int, wanted: Array, meter: Meter) -> tuple[int, Table]:
        """A range of one piece that holds the rows wanted, and its first row."""
        start, stop = int(wanted.min()), int(wanted.max()) + 1
        table: Table = {}
        if self.cache:
            start, stop = piece * self.piece_rows, min((piece + 1) * self.piece_rows, len(self.reader))
            table = dict(self._cached(self.cache, start, stop, meter))
        if missing := [slot for slot in self.schema if slot not in table]:
            began = time.perf_counter()
            read = self.reader.rows.read(start, stop, missing)
            meter.read(tables.nbytes(read), time.perf_counter() - began, len(missing))
            for slot, values in read.items() if self.cache else ():
                flat = shards.flatten(tables.plain(values))
                if self.cache and self.cache.has_room(len(flat) + 4):
                    data = b"".join([flat.data, shards.crc(flat).to_bytes(4, "little")])
                    self.cache.put(self.reader.content_key, f"{slot} {start} {stop}", data)
            table |= read
        return start, table

    def _cached(self, cache: Cache, start: int, stop: int, meter: Meter) -> Iterator[tuple[str, Array]]:
        for slot, kind in self.schema.items():
            data = memoryview(cache.get(self.reader.content_key, f"{slot} {start} {stop}") or b"")
            if len(data) > 4 and shards.crc(data[:-4]) == int.from_bytes(data[-4:], "little"):
                values = VLenUTF8().decode(data[:-4]) if kind.is_text else np.frombuffer(data[:-4], kind.dtype)
                meter.hit()
                yield slot, values.reshape(stop - start, *kind.shape)


class KeptFeed:
    """Keeps the rows of rare classes once they are read. Otherwise each of their cycles decodes the whole store."""

    def __init__(self, feed: Feed, rows: Array) -> None:
        self.feed, self.rows = feed, rows
        self._planned = np.zeros(len(rows), bool)
        self._held: Batch = {}
        self._last: list[Future[None]] = []

    def holds(self, rows: Array) -> Array:
        found: Array = self.rows.take(self.rows.searchsorted(rows), mode="clip") == rows
        return found

    def load(self, rows: Array, tools: Tools) -> Load:
        places = self.rows.searchsorted(rows)
        new = np.unique(places[~self._planned[places]])
        self._planned[new] = True
        inner = self.feed.load(self.rows[new], tools) if len(new) else None

        def start(load: Load) -> list[Future[None]]:
            load.held = self._held = self._held or tools.allocate(self.feed.form.held, len(self.rows))
            if inner:
                self._last = [tools.decoders.submit(self._keep, inner, new, [*self._last, *inner.start(inner)])]
            return self._last

        return Load(self.feed.form, start, places)

    def _keep(self, load: Load, places: Array, before: list[Future[None]]) -> None:
        for future in before:
            future.result()
        for key, values in load.held.items():
            self._held[key][places] = values
        load.held = {}
