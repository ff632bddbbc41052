"""Ranged reads and atomic puts, on local disk and on any fsspec filesystem."""

from dz.storage.backend import Buffer, Entry
from dz.storage.file import File
from dz.storage.location import Location, PathLike, StorageOptions

__all__ = ["Buffer", "Entry", "File", "Location", "PathLike", "StorageOptions"]
