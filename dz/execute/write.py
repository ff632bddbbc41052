"""The write stage: clear the way, and write each shard that is not there yet."""

import itertools
import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from dz.core.rows import Rows
from dz.core.units import ceil_div, format_bytes
from dz.errors import StoreError
from dz.execute import clearing
from dz.execute.build_state import BuildState
from dz.execute.checkpoints import CheckpointedRunner, read_checkpoints
from dz.execute.content import Content
from dz.execute.shard_writer import ShardJob, ShardWriter, WrittenShard
from dz.execute.tasks import ENOUGH_TASKS, LazyItems
from dz.steps import float_losses
from dz.storage import Location
from dz.storage.local import PARTIAL
from dz.store.layout import ROW_STARTS, WORK, Layout, escape, shard_key
from dz.store.manifest import ArrayRecord, Manifest, SplitRecord
from dz.store.shard import DIGEST_CHARS


def check_space(store: Location, needed: float, *, beside_old_store: bool = False) -> None:
    """Refuse what clearly cannot fit. `needed` is an estimate, so it gets the benefit of the doubt."""
    if not store.is_local:
        return
    folder = store.url
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if needed / 1.5 > (free := shutil.disk_usage(folder).free):
        why = (
            " The old store stays until the new one is written, unless you delete it first." if beside_old_store else ""
        )
        raise StoreError(
            f"{store} needs about {format_bytes(needed)} more, but its disk has only {format_bytes(free)} free. Make "
            f"room, write to a bucket or another disk, or pass compact=True.{why}",
            hint={"compact": True},
        )


class _ShardRun(NamedTuple):
    """Consecutive shards of one split, which one task writes in turn. The first has `old_rows` of `old` already."""

    rows: Rows
    split_path: str
    numbers: range
    checkpoint_prefix: Location
    old: SplitRecord | None
    old_rows: int


def _write_run(writer: ShardWriter, run: _ShardRun) -> list[WrittenShard]:
    results, shard_rows, prefix = [], writer.layout.shard_rows, run.checkpoint_prefix
    for index, number in enumerate(run.numbers):
        start = index * shard_rows - run.old_rows
        rows = run.rows.slice(max(0, start), min(start + shard_rows, len(run.rows)))
        job = ShardJob(
            rows, run.split_path, number, prefix.with_path(f"{prefix.path}{number}"), None if index else run.old
        )
        results.append(writer(job))
    return results


def _count_rows(shards: Iterable[WrittenShard]) -> int:
    return sum(shard.rows for shard in shards)


def _pack(written: WrittenShard) -> bytes:
    """A third of its size as objects, since a client may hold a million."""
    return pickle.dumps(written)


def _unpack(packed: bytes) -> WrittenShard:
    written: WrittenShard = pickle.loads(packed)
    return written


class WriteStage:
    """The shards of one build.

    Parameters
    ----------
    key
        Stands for all that the shards' bytes depend on.
    base
        The store that is appended to.
    """

    def __init__(
        self,
        runner: CheckpointedRunner,
        state: BuildState,
        key: str,
        content: Content,
        layout: Layout,
        base: Manifest | None,
    ) -> None:
        self.runner, self.state, self.content, self.layout, self.base = runner, state, content, layout, base
        self.store = state.store
        self.work = self.store / f"{WORK}/shards/{key}"
        self.before = {
            name: base.split(name) if base else SplitRecord(name, path, 0, ())
            for name, path in zip(content.splits, escape(content.splits), strict=True)
        }
        self._split_numbers = {name: number for number, name in enumerate(content.splits)}
        self.written: dict[str, bytes] = {}  # Packed, by the name of the checkpoint.

    def run(self, row_bytes: float) -> tuple[list[SplitRecord], float_losses.Losses]:
        """Returns the splits' records, and what joining lost. `row_bytes` is about what a row will take.

        The shards that are to replace a store are written aside, so that it stays whole unless they all succeed.
        """
        state, aside = self.state, self.work / "aside"
        self.fence = state.shut_out_earlier_runs()  # Ahead of the listings, which must show every partial file.
        is_cleared = state.resuming and (self.work / "cleared").stat() is not None
        if state.resuming:
            checkpoints = read_checkpoints(self.work / "checkpoints", WrittenShard)
            self.written = {name: _pack(checkpoints.pop(name)) for name in list(checkpoints)}
        if not (is_cleared or self.written):
            (self.store / f"{WORK}/shards").delete_tree()
        sizes, sizes_aside = clearing.sizes_in(self.store), clearing.sizes_in(aside) if self.written else {}
        self._check_space(row_bytes, sizes, sizes_aside)
        if state.replacing:
            sizes_aside = self._write_missing(aside, sizes_aside)
        self.runner.check()
        if state.replacing or not is_cleared:
            self._clear(sizes)
            sizes = {}
        else:
            self.store.delete([f"{self.store.url}/{name}" for name in sizes if name.endswith(PARTIAL)])
        if moved := {name: size for name, size in sizes_aside.items() if not name.endswith(PARTIAL)}:
            self.store.move([(f"{aside.url}/{name}", f"{self.store.url}/{name}") for name in moved])
        sizes = self._write_missing(self.store, sizes | moved)
        records, losses = [], float_losses.Losses()
        for split, before in self.before.items():
            packed = [self.written[self._checkpoint_name(split, number)] for number in self._numbers(split)]
            for written in filter(lambda written: written.losses, map(_unpack, packed)):
                losses += float_losses.from_list(written.losses)
            records.append(_extended(before, packed, self.layout, sizes))
        return records, losses

    def _numbers(self, split: str) -> range:
        old_rows, new_rows = self.before[split].rows, len(self.content.splits[split])
        return range(old_rows // self.layout.shard_rows, self.layout.shards(old_rows + new_rows) if new_rows else 0)

    def _checkpoint_name(self, split: str, number: int | str) -> str:
        return f"{self._split_numbers[split]}-{number}"

    def _check_space(self, row_bytes: float, sizes: Mapping[str, int], sizes_aside: Mapping[str, int]) -> None:
        kept = sum(array.nbytes for split in self.before.values() for array in split.arrays)
        there = sum(sizes_aside.values()) + (0 if self.state.replacing else sum(sizes.values()))
        check_space(self.store, row_bytes * self.content.rows + kept - there, beside_old_store=self.state.replacing)

    def _clear(self, sizes: Mapping[str, int]) -> None:
        state = self.state
        state.own(f"{split.path}/{array.path}" for split in self.before.values() for array in self.layout.arrays)
        if not self.base:
            clearing.clear_all(self.store, sizes, state.owned)
        elif state.may_have_leftovers:
            clearing.roll_back(self.store, sizes, state.owned, self.base)
        (self.work / "cleared").put(b"")

    def _wrong_objects(self, split: str, number: int, sizes: Mapping[str, int]) -> list[str]:
        """The objects of a shard that are not as its checkpoint says."""
        names = [shard_key(self.before[split].path, array, number) for array in self.layout.arrays]
        if not (packed := self.written.get(self._checkpoint_name(split, number))):
            return names
        arrays = _unpack(packed).arrays
        return [name for name, array in zip(names, arrays, strict=True) if sizes.get(name) != array.nbytes]

    def _missing_runs(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, range]]:
        """A run is a single shard, unless that would make too many tasks."""
        most_shards = max(1, ceil_div(sum(len(self._numbers(split)) for split in self.before), 2 * ENOUGH_TASKS))

        def is_missing(split: str, number: int) -> bool:
            # The old last shard of an append may have the size of the new one, so it is always written again.
            has_old_rows = number * self.layout.shard_rows < self.before[split].rows
            return has_old_rows or not sizes or bool(self._wrong_objects(split, number, sizes))

        for split in self.before:
            for are_missing, neighbours in itertools.groupby(self._numbers(split), partial(is_missing, split)):
                if are_missing:
                    first, *others = neighbours
                    numbers = range(first, first + 1 + len(others))
                    yield from ((split, numbers[at : at + most_shards]) for at in range(0, len(numbers), most_shards))

    def _run(self, split: str, numbers: range) -> _ShardRun:
        rows, before = self.content.splits[split], self.before[split]
        start, stop = (number * self.layout.shard_rows - before.rows for number in (numbers.start, numbers.stop))
        own_rows = rows.slice(max(0, start), min(stop, len(rows)))
        prefix = self.work / f"checkpoints/{self._checkpoint_name(split, '')}"
        return _ShardRun(own_rows, before.path, numbers, prefix, before if start < 0 else None, max(0, -start))

    def _write_missing(self, folder: Location, sizes: Mapping[str, int]) -> dict[str, int]:
        """From the sizes of the objects in `folder` to those that it has once every shard is there."""
        missing, content = list(self._missing_runs(sizes)), self.content
        writer = ShardWriter(folder, self.layout, content.arrays, content.joined, content.rows, self.fence)
        runs = LazyItems(len(missing), lambda at: self._run(*missing[at]))
        results = self.runner.map("Writing", partial(_write_run, writer), runs, _count_rows)
        for (split, numbers), shards in zip(missing, results, strict=True):
            names = (self._checkpoint_name(split, number) for number in numbers)
            self.written.update(zip(names, map(_pack, shards), strict=True))
        while self.runner.final_checks:
            self.runner.final_checks.pop()()
        found = clearing.sizes_in(folder)
        wrong = (self._wrong_objects(split, number, found) for split in self.before for number in self._numbers(split))
        if lost := next(itertools.chain.from_iterable(wrong), None):
            raise StoreError(
                f"{folder / lost} was written, but is missing or has another size now. Check that nothing else writes "
                "to the store and that every worker sees the same storage, then run the build again."
            )
        return found


def _extended(before: SplitRecord, new: Sequence[bytes], layout: Layout, sizes: Mapping[str, int]) -> SplitRecord:
    """A split's record with the shards that follow its full ones, which are packed."""
    if not new:
        return before
    kept_shards, arrays, start_counts = before.rows // layout.shard_rows, [], None
    for index, spec in enumerate(layout.arrays):
        written = [shard.arrays[index] for shard in map(_unpack, new)]
        digests = before.arrays[index].digests[: kept_shards * DIGEST_CHARS] if kept_shards else ""
        digests += "".join(array.digest for array in written)
        nbytes = sum(sizes.get(shard_key(before.path, spec, shard), 0) for shard in range(kept_shards))
        nbytes += sum(array.nbytes for array in written)
        arrays.append(ArrayRecord(digests, written[-1].partial, nbytes, written[-1].items))
        if spec.slot == ROW_STARTS:
            start_counts = [0] * (kept_shards * layout.shard_rows // spec.chunk_rows)
            start_counts += [count for shard in map(_unpack, new) for count in shard.start_counts]
            for chunk, count in enumerate(before.start_counts or ()):
                start_counts[chunk] += count
    rows = before.rows + _count_rows(map(_unpack, new))
    return SplitRecord(before.name, before.path, rows, tuple(arrays), start_counts)
