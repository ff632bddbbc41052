"""The last rounds: clear the way, write the shards, and then, last of all, the metadata."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import partial

from dz.core.schema import Json
from dz.core.units import format_bytes
from dz.errors import StoreError
from dz.execute import clearing
from dz.execute.claim import Claim
from dz.execute.receipts import Lazy, Rounds, read_receipts
from dz.execute.stored import Content
from dz.execute.writer import ShardJob, write_shard
from dz.sources.base import TaskOutput
from dz.storage import Location
from dz.storage.local import PARTIAL
from dz.storage.scratch import LostScratchError
from dz.store import tails as stored_tails
from dz.store.layout import WORK, Layout, escape, shard_key
from dz.store.manifest import ROOT, WINDOW_START, ArrayRecord, Manifest, SplitRecord
from dz.store.metadata import group_document
from dz.store.shard import DIGEST_CHARS


def check_space(store: Location, needed: float) -> None:
    """Refuse what clearly cannot fit. `needed` is an estimate, so it gets the benefit of the doubt."""
    folder = store.url
    while store.is_local and not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if store.is_local and needed / 1.5 > (free := shutil.disk_usage(folder).free):
        raise StoreError(
            f"{store} needs about {format_bytes(needed)} more, but its disk has only {format_bytes(free)} free. Make "
            "room, write to a bucket or another disk, or pass compact=True."
        )


def write_shards(
    rounds: Rounds, claim: Claim, key: str, stored: Content, layout: Layout, old: Manifest | None, row_bytes: float
) -> tuple[list[SplitRecord], set[str]]:
    """Write what is not there yet. Returns the splits' records, and the joined slots that hold NaN.

    `key` stands for all that the shards' bytes depend on, `old` is the store that is appended to, and `row_bytes`
    is about what a row will take.
    """
    store, names = claim.store, list(stored.splits)
    paths = dict(zip(names, escape(names), strict=True))
    before = {name: old.split(name) if old else SplitRecord(name, paths[name], 0, ()) for name in names}
    folder = store / f"{WORK}/shards/{key}"
    receipts = read_receipts(folder) if claim.resuming and not claim.replacing else {}
    sizes = clearing.sizes_in(store)
    kept = sum(array.nbytes for split in old.splits for array in split.arrays) if old else 0
    all_rows = sum(map(len, stored.splits.values()))
    check_space(store, row_bytes * all_rows + kept - sum(sizes.values()))
    rounds.check()
    if "cleared" not in receipts:
        (store / f"{WORK}/shards").delete_tree()
        claim.own(f"{path}/{array.path}" for path in paths.values() for array in layout.arrays)
        if not old:
            clearing.clear_all(store, sizes, claim.owned)
        elif claim.inherits:
            clearing.roll_back(store, sizes, claim.owned, old)
        (folder / "cleared").put(b"[true]")
        receipts = {}
    else:
        store.delete([f"{store.url}/{name}" for name in sizes if name.endswith(PARTIAL)])

    size = layout.shard_rows
    shards = [
        (name, shard)
        for name, rows in stored.splits.items()
        for shard in range(before[name].rows // size, layout.shards(before[name].rows + len(rows)) if len(rows) else 0)
    ]

    def receipt_name(name: str, shard: int) -> str:
        return f"{names.index(name)}-{shard}"

    def unwritten(name: str, shard: int) -> list[str]:
        """The objects of a shard that are not as its receipt says."""
        keys = [shard_key(paths[name], array, shard) for array in layout.arrays]
        receipt = receipts.get(receipt_name(name, shard))
        return [key for at, key in enumerate(keys) if not receipt or sizes.get(key) != receipt["arrays"][at][0]]

    def job(name: str, shard: int) -> ShardJob:
        rows, start = stored.splits[name], shard * size - before[name].rows
        own = rows.slice(max(0, start), min(start + size, len(rows)))
        return ShardJob(
            own, paths[name], shard, folder / receipt_name(name, shard), before[name] if start < 0 else None
        )

    # The old last shard of an append may have the size of the new one, so it is always written again.
    left = [(name, shard) for name, shard in shards if shard * size < before[name].rows or unwritten(name, shard)]
    task = partial(write_shard, store, layout, stored.arrays, list(stored.joined), all_rows)
    results = rounds.map("Writing", task, Lazy(len(left), lambda at: job(*left[at])), lambda result: result["rows"])
    receipts |= zip((receipt_name(*each) for each in left), results, strict=True)
    sizes = clearing.sizes_in(store)
    if lost := next((key for each in shards for key in unwritten(*each)), None):
        raise StoreError(
            f"{store / lost} was written, but is missing or has another size now. Check that nothing else writes to "
            "the store and that every worker sees the same storage, then run the build again."
        )
    written: dict[str, list[Json]] = {name: [] for name in names}
    for name, shard in shards:
        written[name].append(receipts[receipt_name(name, shard)])
    gaps = {slot for results_of_split in written.values() for result in results_of_split for slot in result["gaps"]}
    return [_record(before[name], written[name], layout, sizes) for name in names], gaps


def _record(before: SplitRecord, results: Sequence[Json], layout: Layout, sizes: Mapping[str, int]) -> SplitRecord:
    if not results:
        return before
    kept, arrays, windows = before.rows // layout.shard_rows, [], None
    for index, spec in enumerate(layout.arrays):
        lengths, digests, partials = zip(*(result["arrays"][index] for result in results), strict=True)
        old_digests = before.arrays[index].digests[: kept * DIGEST_CHARS] if kept else ""
        old_bytes = sum(sizes.get(shard_key(before.path, spec, shard), 0) for shard in range(kept))
        arrays.append(ArrayRecord(old_digests + "".join(digests), partials[-1], old_bytes + sum(lengths)))
        if spec.slot == WINDOW_START:
            windows = (before.windows or [])[: before.rows // spec.chunk_rows]
            windows += [count for result in results for count in result["windows"]]
    rows = before.rows + sum(result["rows"] for result in results)
    return SplitRecord(before.name, before.path, rows, tuple(arrays), windows)


def keep_tails(
    rounds: Rounds,
    store: Location,
    folders: Mapping[str, str],
    key: str,
    tails: Mapping[int, Mapping[str, list[TaskOutput[Json]]]],
) -> Json:
    """Copy the windows' tails from scratch into the store, beside those of the build before."""
    found = [(number, split, done) for number, splits in tails.items() for split in splits for done in splits[split]]
    # A window ahead of a split has one input, which is kept with the first split.
    homes = [folders.get(split) or next(iter(folders.values())) for _, split, _ in found]
    keys = [f"{home}/{stored_tails.FOLDER}/{key[:16]}-{index}" for index, home in enumerate(homes)]
    jobs = [(done, store / name) for (_, _, done), name in zip(found, keys, strict=True)]
    return [
        [number, split, name, checksum, done.result]
        for (number, split, done), name, checksum in zip(found, keys, rounds.map("", _copy, jobs), strict=True)
    ]


def _copy(job: tuple[TaskOutput[Json], Location]) -> int:
    (source, frames), target = job
    try:
        target.put(stored_tails.pieces(source, frames))
        return stored_tails.checksum(source, frames)
    except FileNotFoundError:
        raise LostScratchError(f"The scratch file {source} is missing. Run the build again.") from None


def commit(rounds: Rounds, store: Location, manifest: Manifest, old: Manifest | None) -> None:
    """The root's document is the commit: until it is there, no reader finds a store or, in an append, its new rows."""
    groups = {} if old else {f"{split.path}/{ROOT}": group_document() for split in manifest.splits}
    for documents in (clearing.array_documents(manifest), groups, {ROOT: group_document({"dz": manifest.to_json()})}):
        rounds.check()
        clearing.put_documents(store, documents)
    if old and old.tails:
        store.delete([f"{store.url}/{tail[2]}" for tail in old.tails])
