"""Deleting what dz wrote to a store and no longer needs. Nothing else in it is ever touched."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from dz.storage import Location
from dz.storage.local import PARTIAL
from dz.store import history
from dz.store.layout import ROOT, SIDE_ARRAYS, WORK, shard_key
from dz.store.manifest import Manifest
from dz.store.metadata import array_document, serialise

# What dz writes inside an array's folder.
_IN_ARRAY = re.compile(rf"zarr\.json|c(/\d+)+|{history.FOLDER}/[\w-]+|(.*/)?\.[^/]*{re.escape(PARTIAL)}")
_IN_SIDE_ARRAYS = re.compile(rf"{re.escape(SIDE_ARRAYS)}/([0-9a-f]{{32}}/)?({_IN_ARRAY.pattern})")
_PUTS_AT_ONCE = 16


def sizes_in(store: Location) -> dict[str, int]:
    """Each file's size by its name below the store, working files aside."""
    sizes = ((entry.url[len(store.url) + 1 :], entry.size) for entry in store.walk())
    return {name: size for name, size in sizes if not name.startswith(f"{WORK}/")}


def array_documents(manifest: Manifest) -> dict[str, bytes]:
    return {
        f"{split.path}/{spec.path}/{ROOT}": serialise(
            array_document(spec, split.rows, manifest.layout.shard_rows, record.items)
        )
        for split in manifest.splits
        for spec, record in zip(manifest.layout.arrays, split.arrays, strict=True)
    }


def put_objects(store: Location, objects: Mapping[str, bytes]) -> None:
    with ThreadPoolExecutor(_PUTS_AT_ONCE) as pool:
        list(pool.map(lambda name: (store / name).put(objects[name]), objects))


def clear_all(store: Location, names: Collection[str], owned: Collection[str]) -> None:
    """Of `names`, delete all that dz wrote to the arrays in `owned`: metadata first, so that no reader is misled."""
    if ROOT in names:
        (store / ROOT).delete()
    doomed = _ours(names, owned) | set(filter(_IN_SIDE_ARRAYS.fullmatch, names))
    documents = {name for name in doomed if name.endswith(ROOT)}
    _delete(store, documents)
    _delete(store, doomed - documents)


def roll_back(store: Location, names: Collection[str], owned: Collection[str], manifest: Manifest) -> None:
    """Delete what an unfinished append added to the store of `manifest`."""
    # The arrays' documents may already count its rows, which other readers would then get as zeros.
    put_objects(store, array_documents(manifest))
    doomed = {name for name in _ours(names, owned) if not name.endswith(ROOT)}
    doomed -= {record.path for record in manifest.histories}
    for split in manifest.splits:
        shards = range(manifest.layout.shards(split.rows))
        doomed -= {shard_key(split.path, spec, shard) for spec in manifest.layout.arrays for shard in shards}
    _delete(store, doomed)


def _ours(names: Iterable[str], owned: Collection[str]) -> set[str]:
    arrays, splits = set(owned), {path.partition("/")[0] for path in owned}

    def is_ours(name: str) -> bool:
        split, _, rest = name.partition("/")
        array, _, inside = rest.partition("/")
        if inside:
            return f"{split}/{array}" in arrays and bool(_IN_ARRAY.fullmatch(inside))
        return name.endswith(PARTIAL) or (rest == ROOT and split in splits)

    return set(filter(is_ours, names))


def _delete(store: Location, names: Collection[str]) -> None:
    store.delete([f"{store.url}/{name}" for name in sorted(names)])
    if store.is_local:
        folders = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(f"{store.url}/{folder}")
