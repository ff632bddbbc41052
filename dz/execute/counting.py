"""Counting more distinct values than one process can hold.

A task that has counted many *spills* them to scratch as a *run*: a tally in the order of its keys' hashes. Any range of
hashes can then be read from every run, and merged by one task, which so has the whole count of each of its keys. A task
reads a bounded number of runs, so more of them are merged in several levels. The last task of a column takes the values
that are kept, sorts them, and writes them as a side array.
"""

import bisect
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dz.core.keys import LIBRARY, WORD, KeyArray
from dz.core.packed import PackedList
from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.steps.statistics import Counted, Counts
from dz.steps.tally import Tally
from dz.storage import Buffer, Location
from dz.storage.scratch import LostScratchError
from dz.store.shard import crc
from dz.store.side_arrays import SideArray, SideArrayWriter

_log = logging.getLogger(__name__)

FAN_IN = 64  # The most runs, or summaries, that one task merges.
_LARGEST_HELD_BYTES = 64 << 10  # A tally up to this size is sent on, and not spilled.
_LEAST_TALLY_BYTES, _MOST_TALLY_BYTES = 1 << 20, 16 << 20
_COPIES_IN_A_MERGE = 4
_BLOCK_KEYS = 4096
COMPILED_BYTES = 8 << 20  # Of the tallies of a whole pass. From here on, kernels save more than they take to load.
_HASHES = 2**64
# A block is the keys' words, their lengths, and their counts, end to end.
_BLOCK = np.dtype(
    [("first_hash", "u8"), ("last_hash", "u8"), ("start", "i8"), ("words", "i8"), ("keys", "i4"), ("crc", "u4")]
)
_LENGTH = np.dtype(np.uint32)


def tally_bytes(task_bytes: int) -> int:
    """The size of the tallies that a task may hold at once."""
    return min(max(task_bytes // _COPIES_IN_A_MERGE, _LEAST_TALLY_BYTES), _MOST_TALLY_BYTES)


class _RunStretch(NamedTuple):
    """Neighbouring blocks of one run, in one scratch object."""

    location: Location
    blocks: Array
    count_dtype: np.dtype[Any]

    @property
    def key_count(self) -> int:
        return int(self.blocks["keys"].sum())

    @property
    def nbytes(self) -> int:
        """Of its tally in memory."""
        return int(WORD.itemsize * self.blocks["words"].sum()) + (_LENGTH.itemsize + 8) * self.key_count

    def overlapping(self, hashes: range) -> "_RunStretch":
        first = self.blocks["last_hash"].searchsorted(np.uint64(hashes.start))
        stop = self.blocks["first_hash"].searchsorted(np.uint64(hashes.stop - 1), "right")
        return self._replace(blocks=self.blocks[first:stop])

    def read(self, hashes: range) -> Iterator[Tally]:
        """The keys that have these hashes, a block at a time."""
        sizes = WORD.itemsize * self.blocks["words"]
        sizes += (_LENGTH.itemsize + self.count_dtype.itemsize) * self.blocks["keys"]
        origin = int(self.blocks["start"][0])
        data = read_scratch(self.location, origin, origin + int(sizes.sum()))
        for block, size in zip(self.blocks.tolist(), sizes.tolist(), strict=True):
            first_hash, last_hash, start, word_count, key_count, checksum = block
            own = data[start - origin : start - origin + size]
            if crc(own) != checksum:
                raise lost_scratch(self.location)
            words = np.frombuffer(own, WORD, word_count)
            lengths = np.frombuffer(own, _LENGTH, key_count, words.nbytes)
            counts = np.frombuffer(own, self.count_dtype, key_count, words.nbytes + lengths.nbytes)
            tally = Tally(KeyArray(words, lengths), counts)
            if first_hash not in hashes or last_hash not in hashes:
                own_hashes = tally.keys.hashes()
                tally = tally.where((own_hashes >= hashes.start) & (own_hashes <= hashes.stop - 1))
            yield tally


class _Run(NamedTuple):
    """A merged tally in scratch."""

    stretches: list[_RunStretch]  # In the order of their hashes. None is empty.

    def overlapping(self, hashes: range) -> list[_RunStretch]:
        first = bisect.bisect_left(self.stretches, hashes.start, key=lambda each: int(each.blocks["last_hash"][-1]))
        stop = bisect.bisect_left(self.stretches, hashes.stop, key=lambda each: int(each.blocks["first_hash"][0]))
        parts = (stretch.overlapping(hashes) for stretch in self.stretches[first:stop])
        return [part for part in parts if len(part.blocks)]


def lost_scratch(location: Location) -> LostScratchError:
    return LostScratchError(
        f"The scratch file {location} is missing or damaged. Run the build again, and leave its scratch folder alone "
        "while it runs."
    )


def read_scratch(location: Location, start: int, stop: int) -> memoryview:
    try:
        return location.read_ranges([(start, stop)])[0]
    except (FileNotFoundError, EOFError):
        raise lost_scratch(location) from None


def _write_runs(out: Location, tallies: Sequence[Tally]) -> list[_Run]:
    """Write merged tallies, none of them empty, to one object."""
    runs: list[_Run] = []

    def buffers() -> Iterator[Buffer]:
        position = 0
        for keys, counts in tallies:
            counts = counts.astype(np.min_scalar_type(counts.max()))
            firsts = np.arange(0, len(keys), _BLOCK_KEYS)
            blocks = np.zeros(len(firsts), _BLOCK)
            blocks["first_hash"] = keys.take(firsts).hashes()
            blocks["last_hash"] = keys.take(np.minimum(firsts + _BLOCK_KEYS, len(keys)) - 1).hashes()
            for block, first in zip(blocks, firsts.tolist(), strict=True):
                own = keys.cut(first, first + _BLOCK_KEYS)
                data = b"".join([own.words.data, own.lengths.data, counts[first : first + _BLOCK_KEYS].data])
                block["start"], block["crc"] = position, crc(data)
                block["words"], block["keys"] = len(own.words), len(own)
                position += len(data)
                yield data
            runs.append(_Run([_RunStretch(out, blocks, counts.dtype)]))

    out.put(buffers(), sync=False)
    return runs


class Spiller:
    """Keeps the tallies of one task small, by moving large ones to objects in `folder`."""

    def __init__(self, statistics: Sequence[Any], folder: Location, most_bytes: int, tasks: int) -> None:
        self.tasks = tasks  # Of the pass.
        self.counts = {position: each for position, each in enumerate(statistics) if isinstance(each, Counts)}
        self.folder, self.most_bytes, self._spills = folder, most_bytes, 0
        self._unspillable_bytes = 0

    def spill_if_full(self, summaries: Sequence[Any]) -> None:
        if self._held_bytes(summaries) > 2 * self.most_bytes + self._unspillable_bytes:
            self.spill(summaries)
            self._unspillable_bytes = self._held_bytes(summaries)

    def spill(self, summaries: Sequence[Any]) -> None:
        """Afterwards each summary of `Counts` holds one small tally at most."""
        if self._held_bytes(summaries) * self.tasks >= COMPILED_BYTES:
            LIBRARY.load_if_compiled()
        large: list[Counted] = []
        for position, statistic in self.counts.items():
            statistic.compact(summaries[position])
            if summaries[position].nbytes > _LARGEST_HELD_BYTES:
                large.append(summaries[position])
        if large:
            out = self.folder / f"runs-{self._spills}"
            self._spills += 1
            for counted, run in zip(large, _write_runs(out, [each.tallies.pop() for each in large]), strict=True):
                counted.runs.append(run)

    def _held_bytes(self, summaries: Sequence[Any]) -> int:
        return sum(summaries[position].nbytes for position in self.counts)


def _merge(stretches: Sequence[_RunStretch], hashes: range = range(_HASHES)) -> Tally:
    parts = [tally for stretch in stretches for tally in stretch.read(hashes)]
    return Tally.concat(parts).merged()


class _MergeJob(NamedTuple):
    stretches: list[_RunStretch]
    hashes: range
    statistic: Counts | None  # If these are all the runs, so that what is too rare can go.
    out: Location


def _merge_range(job: _MergeJob) -> list[_RunStretch]:
    if not job.stretches:
        return []
    tally = _merge(job.stretches, job.hashes)
    if job.statistic:
        tally = job.statistic.frequent_enough(tally)
    return _write_runs(job.out, [tally])[0].stretches if len(tally.keys) else []


class _LastJob(NamedTuple):
    statistic: Counts
    batches: list[list[_RunStretch]]  # No key is in two of them.


def _choose_values(findings: Location | None, job: _LastJob) -> Any:
    values = job.statistic.kept_values(_merge(batch) for batch in job.batches)
    if findings is None or not isinstance(values, PackedList):
        return values
    writer = SideArrayWriter()
    reference = writer.add(values.items)
    writer.put_chunks(findings)
    return SideArray(findings, reference)


@dataclass
class _ColumnRuns:
    """How far one column's runs have been merged."""

    statistic: Counts
    runs: list[_Run]
    is_merged: bool = False  # Whether there is one run, which holds only what is frequent enough.

    @property
    def stretches(self) -> list[_RunStretch]:
        return [stretch for run in self.runs for stretch in run.stretches]

    def needs_level(self, most_bytes: int) -> bool:
        is_large = len(self.runs) > FAN_IN or sum(stretch.nbytes for stretch in self.stretches) > most_bytes
        return is_large and not self.is_merged


def finalise_spilled(
    runner: CheckpointedRunner, folder: Location, statistics: Sequence[Counts], summaries: Sequence[Counted]
) -> list[Any]:
    """The results of statistics whose summaries have runs."""
    most_bytes = tally_bytes(runner.task_bytes)
    for statistic, summary in zip(statistics, summaries, strict=True):
        statistic.compact(summary)
    holding = [summary for summary in summaries if summary.nbytes]
    if holding:
        rest = _write_runs(folder / "rest", [summary.tallies.pop() for summary in holding])
        for summary, run in zip(holding, rest, strict=True):
            summary.runs.append(run)
    columns = [_ColumnRuns(statistic, summary.runs) for statistic, summary in zip(statistics, summaries, strict=True)]
    _log.info("The counts of %d columns were spilled, in %d runs", len(columns), sum(len(c.runs) for c in columns))
    for level in itertools.count():
        unfinished = [column for column in columns if column.needs_level(most_bytes)]
        if not unfinished:
            break
        _merge_level(runner, folder / f"level-{level}", unfinished, most_bytes)
    jobs = [
        _LastJob(column.statistic, [[each] for each in column.stretches] if column.is_merged else [column.stretches])
        for column in columns
    ]
    return list(runner.map("Choosing categories", partial(_choose_values, runner.findings), jobs))


def _merge_level(runner: CheckpointedRunner, folder: Location, columns: Sequence[_ColumnRuns], most_bytes: int) -> None:
    """Replace every `FAN_IN` runs of each column by one."""
    groups: list[tuple[_ColumnRuns, list[_Run], int]] = []  # Each with its number of tasks.
    for column in columns:
        for start in range(0, len(column.runs), FAN_IN):
            runs = column.runs[start : start + FAN_IN]
            size = sum(stretch.nbytes for run in runs for stretch in run.stretches)
            groups.append((column, runs, ceil_div(size, most_bytes)))
        column.is_merged, column.runs = len(column.runs) <= FAN_IN, []

    def job(span: tasks.Span) -> _MergeJob:
        column, runs, count = groups[span.input]
        hashes = range(_HASHES * span.start // count, _HASHES * span.stop // count)
        stretches = [stretch for run in runs for stretch in run.overlapping(hashes)]
        out = folder / f"{span.input}-{span.start}"
        return _MergeJob(stretches, hashes, column.statistic if column.is_merged else None, out)

    spans = tasks.spans([count for *_, count in groups], [1] * len(groups))
    merged = [_Run([]) for _ in groups]
    key_counts = [0] * len(groups)
    for span, stretches in zip(spans, runner.map("Merging counts", _merge_range, tasks.items(spans, job)), strict=True):
        column = groups[span.input][0]
        merged[span.input].stretches.extend(stretches)
        key_counts[span.input] += sum(stretch.key_count for stretch in stretches)
        column.statistic.check_count(key_counts[span.input], are_frequent_enough=column.is_merged)
    for (column, _, _), run in zip(groups, merged, strict=True):
        column.runs.append(run)
