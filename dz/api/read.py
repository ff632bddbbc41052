"""The sources other than CSV. Each format's module, and its library, is imported when it is first used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Literal

from dz.api.pipeline import Pipeline
from dz.errors import ArgumentError
from dz.sources.columns import column_name, name_list
from dz.sources.listing import Paths, locate
from dz.storage import StorageOptions

Names = str | Sequence[str] | None


def from_numpy(mapping: Mapping[str, Any] | Any) -> Pipeline:
    """Rows from arrays in memory, which are not copied.

    Parameters
    ----------
    mapping
        Arrays by column name, all with the same first axis. A lone array becomes the column `x`.
    """
    from dz.sources.memory import numpy_source

    return Pipeline(numpy_source(mapping))


def from_pandas(frame: Any) -> Pipeline:
    """Rows from a pandas DataFrame.

    The index becomes a column unless it has no name and only numbers the rows. Times with a zone become UTC, and
    whole numbers with gaps float64, or text where that would change one.
    """
    from dz.sources.memory import pandas_source

    return Pipeline(pandas_source(frame))


def from_dask(data: Any) -> Pipeline:
    """Rows from a Dask DataFrame, a Dask array (as the column `x`) or a mapping of arrays.

    Chunks may be uneven or of unknown size. A build computes the graph once.
    """
    from dz.sources.dask_data import dask_source

    return Pipeline(dask_source(data))


def read_npy(
    paths: Paths | Mapping[str, Paths], *, trusted: bool = False, storage_options: StorageOptions = None
) -> Pipeline:
    """Rows along the first axis of .npy files, read by range.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list, read as the column `x`; a structured array gives a column for each member.
        A mapping names the columns, and pairs files by placeholder:
        `{"x": "d/{part}.npy", "y": "d/{part}_labels.npy"}`. A file that fits two patterns belongs to the more specific.
    trusted
        Let the pickle in an object array run code.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.npy import NpySource

    if not isinstance(paths, Mapping):
        return Pipeline(NpySource({None: locate(paths, storage_options)}, _flag(trusted, "trusted")))
    name_list(list(paths), "paths")
    patterns = {column_name(name): locate(pattern, storage_options) for name, pattern in paths.items()}
    return Pipeline(NpySource(dict(patterns.items()), _flag(trusted, "trusted")))


def read_npz(
    paths: Paths, *, keys: Names = None, trusted: bool = False, storage_options: StorageOptions = None
) -> Pipeline:
    """Rows along the first axis of each member of .npz files. For one sample in each file, use `read_files`.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    keys
        The members to read. By default all, which must then have the same length.
    trusted
        Let the pickle in an object array run code.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.npy import NpzSource

    return Pipeline(NpzSource(locate(paths, storage_options), name_list(keys, "keys"), _flag(trusted, "trusted")))


def read_hdf5(paths: Paths, *, keys: Names = None, storage_options: StorageOptions = None) -> Pipeline:
    """Rows along the first axis of each dataset in HDF5 files. Needs h5py.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    keys
        The datasets to read, such as `"train/x"`. By default all, which must then have the same length.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.hdf5 import Hdf5Source

    return Pipeline(Hdf5Source(locate(paths, storage_options), name_list(keys, "keys")))


def read_zarr(path: Paths, *, keys: Names = None, storage_options: StorageOptions = None) -> Pipeline:
    """Rows along the first axis of a Zarr array (as the column `x`), or of each array in a group.

    Parameters
    ----------
    path
        An array or a group in Zarr v2 or v3, a split of a dz store such as `"clicks.zarr/train"`, or a list of them.
    keys
        The arrays to read. By default all, which must then have the same length.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.zarr_data import ZarrSource

    return Pipeline(ZarrSource(locate(path, storage_options), name_list(keys, "keys")))


def read_parquet(paths: Paths, *, columns: Names = None, storage_options: StorageOptions = None) -> Pipeline:
    """Rows from Parquet files. Lists of one length become array columns, and `key=value` folders columns.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    columns
        The columns to read, in order. By default all.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.parquet import ParquetSource

    return Pipeline(ParquetSource(locate(paths, storage_options), name_list(columns, "columns")))


def read_pickle(
    paths: Paths,
    *,
    keys: Names = None,
    names: Names = None,
    trusted: bool = False,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """Rows from pickles that each hold many: an array, a dict or tuple of arrays, a list of samples, or a DataFrame.

    Each file is loaded whole, so it must fit in a worker's memory. For one sample in each file, use `read_files`.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    keys
        The keys of a dict, or the columns of a DataFrame, to read. By default all.
    names
        A column name for each item, in order. A tuple needs them.
    trusted
        Let the files run code. Without it they may hold only arrays, DataFrames, and plain values and containers.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.pickles import PickleSource

    chosen = name_list(keys, "keys"), name_list(names, "names")
    return Pipeline(PickleSource(locate(paths, storage_options), *chosen, _flag(trusted, "trusted")))


def read_files(
    pattern: Paths,
    *,
    read: Callable[[BinaryIO], Mapping[str, Any] | Any] | None = None,
    format: Literal["npy", "npz", "pickle"] | None = None,
    names: Names = None,
    squeeze: bool = False,
    trusted: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    storage_options: StorageOptions = None,
) -> Pipeline:
    """One row from each file.

    Parameters
    ----------
    pattern
        A glob, a folder or a list. Each placeholder becomes a text column: `"data/{label}/*.npz"`.
    read
        `read(binary_file) -> dict`, for a format of your own.
    format
        What the files are, where their extension does not say.
    names
        A column name for each of a file's items, in order. Otherwise .npz members and dict keys keep their names, and
        a lone array is `x`.
    squeeze
        Drop a leading axis of length 1.
    trusted
        Let pickles run code.
    on_error
        With `"skip"`, a file that cannot be read, or has another shape or dtype, is listed in `store.skipped`.
    storage_options
        Passed to the fsspec filesystem.
    """
    from dz.sources.files import FilesSource, Reader

    reader = Reader(read, format, name_list(names, "names"), _flag(squeeze, "squeeze"), _flag(trusted, "trusted"))
    return Pipeline(FilesSource(locate(pattern, storage_options), reader, on_error))


def zip(*sources: Pipeline) -> Pipeline:
    """The columns of several sources side by side, as for a data file and a label file.

    The sources must have the same number of rows and no column name in common. They may have had `rename` and `drop`
    applied, but no other step.
    """
    from dz.sources.zipped import zip_source

    if len(sources) < 2 or not all(isinstance(source, Pipeline) for source in sources):
        raise ArgumentError(
            'dz.zip takes two or more sources, as in dz.zip(dz.read_csv("x.csv"), dz.read_csv("y.csv")).'
        )
    return Pipeline(zip_source([(pipeline.source, pipeline.steps) for pipeline in sources]))


def _flag(value: object, argument: str) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{argument}={value!r} cannot work. Pass True or False.")
    return value
