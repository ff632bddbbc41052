"""From the paths and reading options of a command to the call that reads them."""

import collections
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import dz
from dz.cli import calls
from dz.errors import ArgumentError, SourceError, listed, printable
from dz.sources import listing
from dz.storage import Location, StorageOptions

_SUFFIXES = {
    "csv": r"(csv|tsv|tab|psv)(\.\w+)?",
    "parquet": "parquet|parq|pq",
    "npy": "npy",
    "npz": "npz",
    "hdf5": "h5|hdf5|hdf|he5",
    "zarr": "zarr",
    "pickle": r"(pkl|pickle|pck|p)(\.(gz|bz2|xz))?",
}
_MAGIC = {
    "parquet": rb"PAR1",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[^\0]+?\.npy",
    "hdf5": rb"\x89HDF",
    "pickle": rb"\x80[\x02-\x05]",
}
_ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")
_SAMPLE_FORMATS = ("npy", "npz", "pickle")


def reader(paths: Sequence[str], given: Mapping[str, Any]) -> calls.Call:
    """`given` are the reading options and `storage_options`, as click parsed them."""
    options = {name: value for name, value in given.items() if value not in (None, ()) and value is not False}
    if given["header"] is False or "header_rows" in options:
        options["header"] = options.pop("header_rows", False)
    storage_options = options.pop("storage_options", None)
    stated = options.pop("format", None)
    kind = stated or detect(paths[0], storage_options)
    function = f"read_{kind}"
    if options.pop("per_file", False) or (kind in _SAMPLE_FORMATS and re.search(r"\{[^\W\d]\w*\}", paths[0])):
        if kind not in _SAMPLE_FORMATS:
            raise ArgumentError(f"--per-file is for npy, npz and pickle files, and this is {kind}. Leave it out.")
        function = "read_files"
        options["format"] = None if _by_name(paths[0]) == kind else kind
    taken = inspect.signature(getattr(dz, function)).parameters
    if unused := [f"--{name.replace('_', '-')}" for name in options if name not in taken]:
        how = f"{kind} files{', one row each' * (function == 'read_files')}"
        raise ArgumentError(f"{', '.join(unused)} cannot be used for {how}. Leave that out, or give the --format.")
    shown = [calls.path(path, f"SOURCE_URL{index or ''}") for index, path in enumerate(paths)]
    remote = any("://" in path for path in paths)
    options["storage_options"] = calls.storage(storage_options) if remote else None
    return calls.call(function, shown if len(shown) > 1 else shown[0], **options)


def detect(path: str, storage_options: StorageOptions) -> str:
    """The format, by the path's ending, else by those of the files that it stands for, else by the first bytes."""
    location = Location.of(path, storage_options)
    if kind := _by_name(location.public_url):
        return kind
    folder = not re.search(r"[*?]", location.public_url) and not location.stat()
    if folder and any((location / name).stat() for name in _ZARR_FILES):
        return "zarr"
    files = [match.file.location for match in listing.find([location])[1]]
    kinds = collections.Counter(filter(None, (_by_name(file.public_url) for file in files)))
    if len(kinds) > 1:
        raise SourceError(
            f"{printable(location)} holds files of several formats: {listed(kinds)}. Pass a glob, or format=."
        )
    if kinds:
        return next(iter(kinds))
    start = files[0].read(0, 512)
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, start, re.DOTALL)), "csv")


def _by_name(url: str) -> str | None:
    name = url.rstrip("/").rpartition("/")[2].lower()
    return next((kind for kind, suffix in _SUFFIXES.items() if re.search(rf"\.({suffix})$", name)), None)
