"""The files that a Dask graph names. Its token covers their names, and in most cases not their content."""

import os
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np

from dz.core.hashing import digest
from dz.errors import DzError, warn
from dz.storage import Location

_LONGEST_PATH = 4096
# What pickle would take long over, or what names only source code.
_OPAQUE = (np.ndarray, bytes, bytearray, types.CodeType, types.ModuleType)


class _PathCollector(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickling visits all that a task holds, down to the closures of its functions."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None))
        self.texts: set[str] = set()
        self.zarr_arrays: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Anything but None keeps pickle out of the value."""
        if isinstance(value, str | os.PathLike):
            self.texts.add(os.fsdecode(value)[:_LONGEST_PATH])
        elif _is_instance(value, "h5py", "Dataset"):
            self.texts.add(value.file.filename)
        elif _is_instance(value, "zarr", "Array"):
            self.zarr_arrays[id(value)] = value
        elif isinstance(value, np.memmap):
            self.texts.add(str(value.filename))
        elif not isinstance(value, _OPAQUE) and not type(value).__module__.startswith(("pandas", "pyarrow")):
            return None
        return 0


def files_digest(collections: Sequence[Any]) -> str | None:
    """A digest of the sizes and versions of the local files and Zarr arrays that the graphs name, if any."""
    collector = _PathCollector()
    for collection in collections:
        for task in _tasks_of(collection):
            try:
                collector.dump(task)
            except Exception:
                continue  # With Dask's threads, a task need not pickle. What was seen before the failure still counts.
    entries = [
        Location.of(text).stat() for text in collector.texts if os.path.isfile(text) and not text.endswith(".py")
    ]
    for array in collector.zarr_arrays.values():
        try:
            entries += _folder_of(array).walk() if _is_stored(array) else ()
        except DzError as error:
            warn(f'from_dask: a change in a Zarr array will go unnoticed, so rebuild with mode="overwrite". {error}')
    return digest(sorted([entry.size, entry.version] for entry in entries if entry)) if entries else None


def _tasks_of(collection: Any) -> Iterable[Any]:
    if isinstance(collection, da.Array):
        return list(collection.__dask_graph__().values())
    # To make a DataFrame's graph, Dask may have to compute. Its expressions hold the same arguments.
    return [operand for expression in collection.expr.walk() for operand in expression.operands]


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_stored(array: Any) -> bool:
    return hasattr(array.store, "root") or hasattr(array.store, "fs")


def _folder_of(array: Any) -> Location:
    store = array.store
    if hasattr(store, "root"):
        root = Location.of(store.root)
    else:
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        options = {key: value for key, value in filesystem.storage_options.items() if key != "asynchronous"}
        root = Location.of(filesystem.unstrip_protocol(store.path), options)
    return root / array.path if array.path else root
