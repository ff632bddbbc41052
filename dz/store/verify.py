"""Checking every byte of a store."""

import json
from concurrent.futures import ThreadPoolExecutor

from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.store import history
from dz.store.array import StoredArray
from dz.store.layout import ROOT
from dz.store.manifest import Manifest

_SHARDS_AT_A_TIME = 64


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
                for check in [pool.submit(array.verify_shard, shard) for array in arrays for shard in some]:
                    check.result()
            list(pool.map(StoredArray.verify_metadata, arrays))
            _verify_group(store / split.path)
    for record in manifest.histories:
        history.verify(store, record)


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
