"""Which pieces make each bucket after one level of a shuffle. A *piece* is what one task wrote for one bucket.

The pieces of a large level are too many for the client, so they stay in scratch. Each task lists its own beside them.
A second pass joins the lists of neighbouring tasks, and turns them by bucket. The client holds one entry for each
bucket of such a group, which makes about as many as there are tasks.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from dz.core import table as tables
from dz.core.rows import Concat, Rows
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.tasks import LazyItems, Span
from dz.storage import Location
from dz.storage.scratch import Frame, FrameRows, count_rows, write_frames

Job = TypeVar("Job")
Pieces: TypeAlias = list[tuple[int, Frame]]  # Each with the number of its bucket.
PartsOfBuckets: TypeAlias = dict[tuple[int, int], list[Rows]]  # By the number of the input, and of the bucket in it.

MOST_PIECES_ON_CLIENT = 1 << 16  # For fewer, the second pass would cost more than it saves.

# A list of pieces is staged like any rows. Each is the number of a bucket or of a task, and then the piece's `Frame`.
_LIST_SCHEMA: Schema = {"piece": Field(np.dtype(np.int64), (1 + len(Frame._fields),))}


class _TaskList(NamedTuple):
    """A scattering task's result: how many rows it wrote, and where its list of pieces is."""

    rows: int
    frame: Frame


class _Group(NamedTuple):
    """Consecutive tasks of one input. Their objects lie in `folder`, each under the task's number."""

    folder: Location
    first_task: int
    lists: list[_TaskList]


class _BucketList(NamedTuple):
    """How many rows a bucket got from one group of tasks, and where the list of those pieces is."""

    bucket: int
    rows: int
    frame: Frame


def scatter(
    runner: CheckpointedRunner,
    label: str,
    task: Callable[[Job, Location], Pieces],
    jobs: Sequence[Job],
    spans: Sequence[Span],
    fan_out: int,
    schema: Schema,
) -> PartsOfBuckets:
    """Run one level, whose tasks each write at most `fan_out` pieces. Returns each bucket's rows, in order."""
    parts: PartsOfBuckets = defaultdict(list)
    if len(jobs) * fan_out <= MOST_PIECES_ON_CLIENT:
        outputs = runner.run(label, task, jobs, _count_rows, returns=Pieces, output="replaces")
        for span, (out, pieces) in zip(spans, outputs, strict=True):
            for bucket, frame in pieces:
                parts[span.input, bucket].append(FrameRows(out, frame, schema))
        return parts
    listing_task = partial(_scatter_and_list, task)
    lists = runner.run(label, listing_task, jobs, lambda listed: listed.rows, returns=_TaskList, output="replaces")
    folder = lists[0].out.with_path(lists[0].out.path.rpartition("/")[0])
    groups: list[tuple[int, range]] = []
    for input_number, of_input in itertools.groupby(range(len(spans)), lambda number: spans[number].input):
        first, *others = of_input
        numbers = range(first, first + 1 + len(others))
        groups += [(input_number, numbers[start : start + fan_out]) for start in range(0, len(numbers), fan_out)]

    def group(index: int) -> _Group:
        _, numbers = groups[index]
        return _Group(folder, numbers.start, [lists[number].result for number in numbers])

    turned = runner.run("", _list_by_bucket, LazyItems(len(groups), group), returns=list[_BucketList])
    for (input_number, _), (out, bucket_lists) in zip(groups, turned, strict=True):
        for bucket, rows, frame in bucket_lists:
            parts[input_number, bucket].append(ListedPieces(schema, rows, folder, FrameRows(out, frame, _LIST_SCHEMA)))
    return parts


def _count_rows(pieces: Pieces) -> int:
    return count_rows(frame for _, frame in pieces)


def _scatter_and_list(task: Callable[[Job, Location], Pieces], job: Job, out: Location) -> _TaskList:
    pieces = task(job, out)
    entries = np.array([(bucket, *frame) for bucket, frame in pieces], np.int64)
    (frame,) = write_frames(_list_beside(out), [{"piece": entries}])
    return _TaskList(_count_rows(pieces), frame)


def _list_beside(out: Location) -> Location:
    return out.with_path(f"{out.path}-pieces")


def _read_list(listed: Rows) -> Array:
    return tables.plain(listed.read(0, len(listed), ["piece"])["piece"])


def _list_by_bucket(group: _Group, out: Location) -> list[_BucketList]:
    by_bucket: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for number, listed in enumerate(group.lists, group.first_task):
        entries = _read_list(FrameRows(_list_beside(group.folder / str(number)), listed.frame, _LIST_SCHEMA))
        for bucket, *frame in entries.tolist():
            by_bucket[bucket].append((number, *frame))
    frames = write_frames(out, ({"piece": np.array(entries, np.int64)} for entries in by_bucket.values()))
    return [
        _BucketList(bucket, count_rows(Frame(*piece) for _, *piece in entries), frame)
        for (bucket, entries), frame in zip(by_bucket.items(), frames, strict=True)
    ]


class ListedPieces(Rows):
    """The rows of the pieces in `listed`, which only the task that scans them reads."""

    def __init__(self, schema: Schema, rows: int, folder: Location, listed: Rows) -> None:
        self.schema, self.rows, self.folder, self.listed = schema, rows, folder, listed

    def __len__(self) -> int:
        return self.rows

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        entries = _read_list(self.listed).tolist()
        pieces = [FrameRows(self.folder / str(task), Frame(*frame), self.schema) for task, *frame in entries]
        return Concat(self.schema, pieces).scan(start, stop, columns)
