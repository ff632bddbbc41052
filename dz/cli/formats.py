"""From the paths and reading options of a command to the call that reads them."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import dz
from dz.cli import calls
from dz.errors import ArgumentError, SourceError, listed, printable
from dz.sources import listing
from dz.storage import Location, StorageOptions

# The options under "Reading", and `storage_options`, as click parsed them. Most go to a `dz.read_*` as they are.
ReadOptions: TypeAlias = Mapping[str, Any]

_SUFFIXES = {
    "csv": r"(csv|tsv|tab|psv)(\.\w+)?",
    "parquet": "parquet|parq|pq",
    "npy": "npy",
    "npz": "npz",
    "hdf5": "h5|hdf5|hdf|he5",
    "zarr": "zarr",
    "pickle": r"(pkl|pickle|pck|p)(\.(gz|bz2|xz))?",
    "json": r"(jsonl?|ndjson)(\.\w+)?",
    "images": "jpe?g|png|webp|gif|bmp|tiff?|avif",
}
# The first bytes of the formats that dz reads. Any other file goes to the CSV reader, which names what is not text.
_SIGNATURES = {
    "parquet": rb"PAR1",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[^\0]+?\.npy",
    "hdf5": rb"\x89HDF|MATLAB 7\.3",
    "pickle": rb"\x80[\x02-\x05]",
    "json": rb'\s*\{\s*"[^"\n]*"\s*:',
    "images": rb"\xff\xd8\xff|\x89PNG",
}
TABLE_READERS = ("read_csv", "read_parquet", "read_json")
_ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")
_PER_FILE_FORMATS = ("npy", "npz", "pickle")
_PLACEHOLDER = re.compile(r"\{[^\W\d]\w*\}")


def read_call(paths: Sequence[str], given: ReadOptions) -> calls.PythonCall:
    """The call of the `dz.read_*` function that reads `paths`."""
    options = {name: value for name, value in given.items() if _is_given(name, value)}
    if "header_rows" in options:
        options["header"] = options.pop("header_rows")
    storage_options = options.pop("storage_options", None)
    kind = options.pop("format", None) or detect(paths[0], storage_options)
    function, files = f"read_{kind}", f"{kind} files"
    if options.pop("per_file", False) or (kind in _PER_FILE_FORMATS and _PLACEHOLDER.search(paths[0])):
        if kind not in _PER_FILE_FORMATS:
            raise ArgumentError(f"--per-file is for npy, npz and pickle files, and this is {kind}. Leave it out.")
        function, files = "read_files", f"{files}, one row each"
        options["format"] = None if _by_name(Location.of(paths[0])) == kind else kind
    if unused := [f"--{name.replace('_', '-')}" for name in options if not takes(function, name)]:
        raise ArgumentError(f"{', '.join(unused)} cannot be used for {files}. Leave that out, or give the --format.")
    shown = [calls.path(path, f"SOURCE_URL{index or ''}") for index, path in enumerate(paths)]
    if any("://" in path for path in paths):
        options["storage_options"] = calls.storage(storage_options)
    return calls.call(function, shown if len(shown) > 1 else shown[0], **options)


def _is_given(name: str, value: object) -> bool:
    if value is False:
        return name in ("header", "skip_blank_lines")  # These have a flag for either answer.
    return value not in (None, ())


def takes(function: str, argument: str) -> bool:
    """Whether a `dz.read_*` function has that argument."""
    return argument in inspect.signature(getattr(dz, function)).parameters


def detect(path: str, storage_options: StorageOptions) -> str:
    """The format, by the path's ending, else by those of the files that it stands for, else by the first bytes."""
    location = Location.of(path, storage_options)
    if kind := _by_name(location):
        return kind
    is_folder = not re.search(r"[*?]", location.public_url) and not location.stat()
    if is_folder and any((location / name).stat() for name in _ZARR_FILES):
        return "zarr"
    _, matches = listing.find([location])
    files = [match.file.location for match in matches]
    kinds = list(dict.fromkeys(filter(None, map(_by_name, files))))
    # A chart or a file of settings often lies beside the data.
    kinds = [kind for kind in kinds if kind not in ("images", "json")] or kinds
    if len(kinds) > 1:
        raise SourceError(
            f"{printable(location)} holds files of several formats: {listed(kinds)}. Pass a glob, or --format.",
            hint={"format": ...},
        )
    if kinds:
        return kinds[0]
    start = files[0].read(0, 512)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), "csv")


def _by_name(location: Location) -> str | None:
    name = Location(location.public_url).path.rpartition("/")[2].lower()
    return next((kind for kind, suffix in _SUFFIXES.items() if re.search(rf"\.({suffix})$", name)), None)
