"""Reading files of arrays. Each format's module, and its library, is imported when it is first used."""

from collections.abc import Mapping, Sequence

from dz.api.pipeline import Pipeline
from dz.core.arguments import check_flag
from dz.sources.columns import column_name, name_list
from dz.sources.listing import Paths, locate
from dz.storage import StorageOptions

Names = str | Sequence[str] | None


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
        return Pipeline(NpySource({None: locate(paths, storage_options)}, check_flag(trusted, "trusted")))
    name_list(list(paths), "paths")
    patterns = {column_name(name): locate(pattern, storage_options) for name, pattern in paths.items()}
    return Pipeline(NpySource(dict(patterns.items()), check_flag(trusted, "trusted")))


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

    return Pipeline(NpzSource(locate(paths, storage_options), name_list(keys, "keys"), check_flag(trusted, "trusted")))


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
    return Pipeline(PickleSource(locate(paths, storage_options), *chosen, check_flag(trusted, "trusted")))
