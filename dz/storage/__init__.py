"""Ranged reads and atomic puts, on local disk and on any fsspec filesystem.

Other packages hold a `Location` (a store, scratch, or an object in one) or a `File` (an input, pinned to a version).
Behind those stand two backends: `local`, and `remote`, which asks a `Service` for each single request.
"""

from dz.storage.backend import Buffer, Capabilities, Entry
from dz.storage.file import File
from dz.storage.location import Location, PathLike, StorageOptions

__all__ = ["Buffer", "Capabilities", "Entry", "File", "Location", "PathLike", "StorageOptions"]
