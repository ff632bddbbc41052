"""Checking every byte of a store."""

import json
from concurrent.futures import ThreadPoolExecutor

from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.store import blocks, history
from dz.store.array import StoredArray
from dz.store.layout import ROOT
from dz.store.manifest import Manifest
from dz.store.shard import CHECKSUM_BYTES, crc

_SHARDS_AT_A_TIME = 64
_CHUNKS_AT_A_TIME = 32


def verify(store: Location, manifest: Manifest) -> None:
    """Raise `CorruptStoreError` at the first object that is not as it was written."""
    manifest.verify_side_arrays()
    layout = manifest.layout
    with ThreadPoolExecutor(4 if store.is_local else 16) as pool:
        for split in manifest.splits:
            arrays = [StoredArray(store, layout, split, index) for index in range(len(layout.arrays))]
            shards = range(layout.shards(split.rows))
            for start in shards[::_SHARDS_AT_A_TIME]:
                some = shards[start : start + _SHARDS_AT_A_TIME]
                for check in [pool.submit(_verify_shard, array, shard) for array in arrays for shard in some]:
                    check.result()
            list(pool.map(StoredArray.verify_metadata, arrays))
            _verify_group(store / split.path)
    for record in manifest.histories:
        history.verify(store, record)


def _verify_shard(array: StoredArray, shard: int) -> None:
    array.verify_shard(shard)
    if layout := array.spec.blocks:
        _verify_item_index(array, shard, layout.per_shard)


def _verify_item_index(array: StoredArray, shard: int, slots: int) -> None:
    """Check the index by which other readers find a list's items. It may already have those of a later append."""
    position, expected = blocks.index_bytes(slots), []
    found = bytes(array.location(shard).read(0, position))
    end = min((shard + 1) * array.slots, array.chunks)
    for first in range(shard * array.slots, end, _CHUNKS_AT_A_TIME):
        for chunk in array.fetch(first, min(first + _CHUNKS_AT_A_TIME, end)):
            expected += blocks.item_ranges(chunk[:-CHECKSUM_BYTES], position)
            position += len(chunk)
    is_whole = crc(found[:-CHECKSUM_BYTES]) == int.from_bytes(found[-CHECKSUM_BYTES:], "little")
    if not (is_whole and found.startswith(blocks.index(expected, len(expected))[:-CHECKSUM_BYTES])):
        raise CorruptStoreError(
            f"{array.location(shard)} has a damaged index of its items, which other readers go by. Restore it, or "
            'build again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )


def _verify_group(group: Location) -> None:
    """Check the document without which other readers do not find a split."""
    try:
        sound = json.loads((group / ROOT).read())["node_type"] == "group"
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise CorruptStoreError(
            f'The metadata {group / ROOT} is missing or damaged. Restore it, or build again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
