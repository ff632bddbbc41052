"""HDF5 files, netCDF-4 and MATLAB's version 7.3 among them. No handle outlives a read, so workers share none."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES
from dz.core.schema import Field, Schema
from dz.core.table import Table
from dz.errors import DzWarning, SourceError, printable, quoted
from dz.sources import listing
from dz.sources.arrays import ArraySource, PartArrays, arrays_with_rows, describe_keyed
from dz.sources.attributes import decode_values, meaningful_attributes, undecoded_warnings
from dz.sources.base import Description, Listing, Part
from dz.sources.columns import in_schema, schema_for, select_names, table_of
from dz.sources.npy_header import mislabelled
from dz.sources.raw import RawRows
from dz.sources.tiles import Box, GridRows, InputArray
from dz.storage import File, Location

_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_NETCDF_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# An array that MATLAB did not chunk is read as if its chunks had this many rows, of one value each.
_MATLAB_CHUNK_ROWS = 1 << 16
_MOST_VLEN_ROWS = 1024  # That are read at once.


@dataclass(frozen=True)
class Hdf5Source(ArraySource):
    locations: tuple[Location, ...]
    keys: tuple[str, ...] | None = None
    decode: bool = False

    def describe(self) -> Description:
        return describe_keyed("read_hdf5", self.keys, self.decode)

    def list(self) -> Listing:
        return listing.list_parts(self.locations, _SUFFIXES)

    def direct(self, parts: Sequence[Part]) -> None:
        """Each read opens the file and holds HDF5's one lock, which is too slow for a loader."""

    def arrays(self, part: Part, appending: bool = False) -> PartArrays:
        (file,) = part.files
        with _open(file) as root:
            datasets = self._find_datasets(root, file)
            attributes = {key: _attributes(dataset) for key, dataset in datasets.items()}
            shapes = {key: dataset.shape or () for key, dataset in datasets.items()}
            matlab = [key for key in datasets if "MATLAB_class" in attributes[key]]
            if self.decode:
                shapes |= {key: shapes[key][::-1] for key in matlab}
            elif matlab and len({shape[:1] for shape in shapes.values()}) > 1:
                raise SourceError(
                    f"{file} is from MATLAB, which stores the axes in reverse, so its arrays have unequal lengths. "
                    "Pass decode=True, and keys= to choose among them.",
                    hint={"decode": True, "keys": ...},
                )
            warnings = [] if self.keys or appending else _check_not_pandas(datasets, file)
            kept, more_warnings = arrays_with_rows(shapes, file, self.keys, appending)
            warnings += more_warnings
            if not self.decode:
                warnings += undecoded_warnings({key: attributes[key] for key in kept}, file)
            arrays = []
            for key in kept:
                name = None if len(kept) == 1 and datasets[key].dtype.names else key
                arrays.append(_input_array(file, root, key, name, attributes[key] if self.decode else {}))
            return PartArrays(str(file), arrays, warnings)

    def _find_datasets(self, root: Any, file: File) -> dict[str, Any]:
        keys = [key.strip("/") for key in self.keys or ()]
        if keys and all(isinstance(root.get(key), _h5py().Dataset) for key in keys):
            return {key: root[key] for key in keys}
        found = dict(_walk(root, "", file))
        if self.decode:
            found = {key: dataset for key, dataset in found.items() if "NAME" not in _attributes(dataset)}
        return {key: found[key] for key in select_names(found, keys, file)}


@functools.cache
def _h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise SourceError(
            "read_hdf5 needs h5py, dz's extra `hdf5`, here and on every worker. Run: pip install h5py"
        ) from None
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # Gives HDF5 the filters for Blosc, Zstandard, LZ4 and others.
    return h5py


@contextlib.contextmanager
def _open(file: File) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            # By name where that works, since only then does HDF5 find the files that this one links to.
            source = file.location.url if file.location.is_local else stack.enter_context(file.open(256 << 10))
            yield stack.enter_context(_h5py().File(source, "r"))
        except TypeError as error:
            message = f"{file} has a type that h5py cannot read ({printable(error)}). Pass keys= to leave it out."
            raise SourceError(message, hint={"keys": ...}) from None
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            start = file.read(0, 32)
            if "signature not found" in str(error) or not start:
                raise mislabelled(file, start, "an HDF5 file") from None
            advice = "Close it where it is open for writing." if "lock" in str(error) else "Copy it again."
            raise SourceError(f"{file} cannot be read as HDF5: {printable(error)}. {advice}") from None
    if file.location.is_local:
        file.read(0, 1)  # Raises if the file has changed since it was listed.


def _walk(group: Any, prefix: str, file: File, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name in group:
        item = group.get(name)
        if item is None:
            message = f"{file}: the link {quoted(prefix + name)} leads nowhere. Pass keys= to leave it out."
            raise SourceError(message, hint={"keys": ...})
        if isinstance(item, _h5py().Dataset):
            yield prefix + name, item
        elif isinstance(item, _h5py().Group) and item != group and item not in above:
            yield from _walk(item, f"{prefix}{name}/", file, (*above, group))


def _attributes(dataset: Any) -> dict[str, Any]:
    found = meaningful_attributes(dataset.attrs, dataset.dtype)
    if "MATLAB_empty" in dataset.attrs:  # Its values are its shape.
        found["MATLAB_class"] = "empty"
    if _NETCDF_DIMENSION in str(dataset.attrs.get("NAME")):  # It has a length, and reads as zeros.
        found["NAME"] = _NETCDF_DIMENSION
    return found


def _check_not_pandas(datasets: dict[str, Any], file: File) -> list[DzWarning]:
    """A frame's arrays are its blocks and labels. Those of a series, or of a table with no index, do hold its rows."""
    groups = {dataset.parent.name: dataset.parent for dataset in datasets.values()}
    for name, group in groups.items():
        if "pandas_type" in group.attrs:
            message = (
                f"{file} was written by pandas' to_hdf, in a layout of its own. Read it with "
                f"dz.from_pandas(pandas.read_hdf(path, {quoted(name)})), or save it as Parquet."
            )
            if set(group) not in ({"index", "values"}, {"table"}) or len({len(group[key]) for key in group}) > 1:
                raise SourceError(message)
            return [DzWarning(message)]
    return []


def _input_array(file: File, root: Any, key: str, name: str | None, attributes: dict[str, Any]) -> InputArray:
    dataset, place = root[key], f"{file}, dataset {quoted(key)}"
    if dataset.file != root:
        raise SourceError(f"{place} is a link to another file. Read that file itself.")
    for each in _with_sources(dataset, place, file.location.is_local):
        if each.external:
            raise SourceError(
                f"{place} keeps its values in {quoted(each.external[0][0])}, where a loss would go unseen. Copy them "
                "into the HDF5 file."
            )
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes else None
    is_plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == _h5py().h5t.py_create(dataset.dtype)
    if offset and is_plain and not attributes:
        # Plain numbers in one stretch of the file need no HDF5 library, whose lock would hold up every other thread.
        return RawRows(file, offset, np.dtype(dataset.dtype.str), dataset.shape, name, place)
    return GridRows(Hdf5Array(file, key, name, place, dataset, attributes))


def _with_sources(dataset: Any, place: str, is_local: bool, above: tuple[Any, ...] = ()) -> Iterator[Any]:
    """A dataset, and if it is virtual all those behind it. For one that is gone, HDF5 gives fill values in silence."""
    yield dataset
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        problem = f"{place} is virtual, and takes values from {quoted(source.dset_name)} in {quoted(source.file_name)}"
        with contextlib.ExitStack() as stack:
            root = dataset.file
            if source.file_name != ".":
                path = os.path.join(os.path.dirname(root.filename), source.file_name)
                if not is_local or not os.path.isfile(path) or not _h5py().is_hdf5(path):
                    raise SourceError(f"{problem}, which is not beside it on local disk. Read that file itself.")
                root = stack.enter_context(_h5py().File(path, "r"))
            found = root.get(source.dset_name)
            if not isinstance(found, _h5py().Dataset) or found in above or _is_short(found, source.src_space):
                raise SourceError(f"{problem}, which does not hold them. Restore it, or leave the dataset out.")
            yield from _with_sources(found, place, is_local, (*above, dataset))


def _is_short(dataset: Any, selection: Any) -> bool:
    """Whether a selection reaches past a dataset. HDF5 notices by itself where all is selected."""
    spaces = _h5py().h5s
    if selection.get_select_type() != spaces.SEL_HYPERSLABS:
        return False
    if selection.is_regular_hyperslab() and spaces.UNLIMITED in sum(selection.get_regular_hyperslab(), ()):
        return False
    return any(index >= length for index, length in zip(selection.get_select_bounds()[1], dataset.shape, strict=True))


def _check_filters(dataset: Any, place: str) -> None:
    properties = dataset.id.get_create_plist()
    for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not _h5py().h5z.filter_avail(number):
            raise SourceError(
                f"{place} needs HDF5's filter {number} ({quoted(name.decode('latin-1'))}), which is not installed. "
                "hdf5plugin has the common ones: pip install hdf5plugin, here and on every worker."
            )


class Hdf5Array:
    """A `ChunkedArray` that h5py reads. `attributes` are those to apply."""

    def __init__(
        self, file: File, key: str, name: str | None, place: str, dataset: Any, attributes: dict[str, Any]
    ) -> None:
        self.file, self.key, self.name, self.place, self.attributes = file, key, name, place, attributes
        dtype = decode_values(np.empty(0, dataset.dtype), attributes, place).dtype if attributes else dataset.dtype
        self.item_bytes = None if dtype.hasobject else dtype.itemsize
        self.shape: tuple[int, ...] = dataset.shape
        # Values of varying size lie outside the chunks, so that any row can be read by itself.
        self.chunks: tuple[int, ...] = (self.item_bytes and dataset.chunks) or (1, *self.shape[1:])
        if "MATLAB_class" in attributes:
            self.shape = self.shape[::-1]
            self.chunks = dataset.chunks[::-1] if dataset.chunks else (_MATLAB_CHUNK_ROWS, *[1] * len(self.shape[1:]))
        if _h5py().check_vlen_dtype(dataset.dtype) not in (None, str, bytes) and len(dataset):
            self.schema = _vlen_schema(dataset, name, place)
        else:
            self.schema = schema_for(name, dtype, self.shape[1:], place)

    def read(self, box: Box) -> Table:
        with _open(self.file) as root:
            dataset = root[self.key]
            try:
                stored = dataset[..., *box[::-1]].T if "MATLAB_class" in self.attributes else dataset[box]
            except OSError:
                for each in _with_sources(dataset, self.place, self.file.location.is_local):
                    _check_filters(each, self.place)
                raise
        decoded = decode_values(stored, self.attributes, self.place)
        table = table_of([(self.name, np.ascontiguousarray(decoded))], self.place)
        return table if self.item_bytes else in_schema(table, self.schema, self.place)


def _vlen_schema(dataset: Any, name: str | None, place: str) -> Schema:
    """A list column, unless all the rows have one length. They are read only until two differ."""
    ((column, first),) = table_of([(name, dataset[:1])], place).items()
    most_rows = max(1, min(_MOST_VLEN_ROWS, SCAN_BYTES // max(1, first.nbytes)))
    is_even, stop = bool(first.shape[-1]), 1
    while is_even and stop < len(dataset):
        start, stop = stop, stop + min(stop, most_rows)
        is_even = table_of([(name, dataset[start:stop])], place)[column].shape[1:] == first.shape[1:]
    if is_even:
        return {column: tables.field_of(first)}
    if dataset.ndim > 1:
        raise SourceError(f"{place} holds several arrays of different shapes in a row. Give each its own dataset.")
    return {column: Field(_h5py().check_vlen_dtype(dataset.dtype).newbyteorder("="), (None,))}
