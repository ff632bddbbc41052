"""The write stage: clear the way, and write each shard that is not there yet."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dz.core.units import format_bytes
from dz.errors import StoreError
from dz.execute import clearing
from dz.execute.build_state import BuildState
from dz.execute.checkpoints import CheckpointedRunner, read_checkpoints
from dz.execute.content import Content
from dz.execute.shard_writer import ShardJob, ShardWriter, WrittenShard
from dz.execute.tasks import LazyItems
from dz.steps import join_losses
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


class _Shard(NamedTuple):
    split: str
    number: int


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
        self.shards = [_Shard(name, number) for name in content.splits for number in self._numbers(name)]
        self._split_numbers = {name: number for number, name in enumerate(content.splits)}
        self.written: dict[str, WrittenShard] = {}

    def run(self, row_bytes: float) -> tuple[list[SplitRecord], join_losses.Losses]:
        """Returns the splits' records, and what joining lost. `row_bytes` is about what a row will take.

        The shards that are to replace a store are written aside, so that it stays whole unless they all succeed.
        """
        state, aside = self.state, self.work / "aside"
        self.fence = state.shut_out_earlier_runs()  # Ahead of the listings, which must show every partial file.
        is_cleared = state.resuming and (self.work / "cleared").stat() is not None
        self.written = read_checkpoints(self.work / "checkpoints", WrittenShard) if state.resuming else {}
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
        results: dict[str, list[WrittenShard]] = {name: [] for name in self.before}
        losses: join_losses.Losses = Counter()
        for shard in self.shards:
            results[shard.split].append(written := self.written[self._checkpoint_name(shard)])
            losses += join_losses.from_list(written.losses)
        return [_extended(self.before[name], results[name], self.layout, sizes) for name in results], losses

    def _numbers(self, split: str) -> range:
        old_rows, new_rows = self.before[split].rows, len(self.content.splits[split])
        return range(old_rows // self.layout.shard_rows, self.layout.shards(old_rows + new_rows) if new_rows else 0)

    def _checkpoint_name(self, shard: _Shard) -> str:
        return f"{self._split_numbers[shard.split]}-{shard.number}"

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

    def _wrong_objects(self, shard: _Shard, sizes: Mapping[str, int]) -> list[str]:
        """The objects of a shard that are not as its checkpoint says."""
        names = [shard_key(self.before[shard.split].path, array, shard.number) for array in self.layout.arrays]
        if not (written := self.written.get(self._checkpoint_name(shard))):
            return names
        return [name for name, array in zip(names, written.arrays, strict=True) if sizes.get(name) != array.nbytes]

    def _job(self, shard: _Shard) -> ShardJob:
        rows, before = self.content.splits[shard.split], self.before[shard.split]
        start = shard.number * self.layout.shard_rows - before.rows
        own_rows = rows.slice(max(0, start), min(start + self.layout.shard_rows, len(rows)))
        checkpoint = self.work / f"checkpoints/{self._checkpoint_name(shard)}"
        return ShardJob(own_rows, before.path, shard.number, checkpoint, before if start < 0 else None)

    def _write_missing(self, folder: Location, sizes: Mapping[str, int]) -> dict[str, int]:
        """From the sizes of the objects in `folder` to those that it has once every shard is there."""

        def is_missing(shard: _Shard) -> bool:
            # The old last shard of an append may have the size of the new one, so it is always written again.
            has_old_rows = shard.number * self.layout.shard_rows < self.before[shard.split].rows
            return has_old_rows or bool(self._wrong_objects(shard, sizes))

        missing = list(filter(is_missing, self.shards))
        content = self.content
        writer = ShardWriter(folder, self.layout, content.arrays, content.joined, content.rows, self.fence)
        jobs = LazyItems(len(missing), lambda at: self._job(missing[at]))
        results = self.runner.map("Writing", writer, jobs, lambda written: written.rows)
        self.written |= zip(map(self._checkpoint_name, missing), results, strict=True)
        while self.runner.final_checks:
            self.runner.final_checks.pop()()
        found = clearing.sizes_in(folder)
        if lost := next((name for shard in self.shards for name in self._wrong_objects(shard, found)), None):
            raise StoreError(
                f"{folder / lost} was written, but is missing or has another size now. Check that nothing else writes "
                "to the store and that every worker sees the same storage, then run the build again."
            )
        return found


def _extended(
    before: SplitRecord, new: Sequence[WrittenShard], layout: Layout, sizes: Mapping[str, int]
) -> SplitRecord:
    """A split's record with the shards that follow its full ones."""
    if not new:
        return before
    kept_shards, arrays, start_counts = before.rows // layout.shard_rows, [], None
    for index, spec in enumerate(layout.arrays):
        written = [shard.arrays[index] for shard in new]
        digests = before.arrays[index].digests[: kept_shards * DIGEST_CHARS] if kept_shards else ""
        digests += "".join(array.digest for array in written)
        nbytes = sum(sizes.get(shard_key(before.path, spec, shard), 0) for shard in range(kept_shards))
        nbytes += sum(array.nbytes for array in written)
        arrays.append(ArrayRecord(digests, written[-1].partial, nbytes, written[-1].items))
        if spec.slot == ROW_STARTS:
            start_counts = [0] * (kept_shards * layout.shard_rows // spec.chunk_rows)
            start_counts += [count for shard in new for count in shard.start_counts]
            for chunk, count in enumerate(before.start_counts or ()):
                start_counts[chunk] += count
    rows = before.rows + sum(shard.rows for shard in new)
    return SplitRecord(before.name, before.path, rows, tuple(arrays), start_counts)
