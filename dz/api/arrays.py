"""Reading files of arrays. Each format's module, and its library, is imported when it is first used."""

from collections.abc import Mapping

from dz.api.pipeline import Pipeline
from dz.api.read import Names
from dz.core.arguments import check_flag
from dz.errors import ArgumentError
from dz.sources.columns import check_name_list, column_name
from dz.sources.listing import Paths, locate
from dz.storage import StorageOptions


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

    Examples
    --------
    >>> np.save("images.npy", np.zeros((3, 8, 8), "float32"))
    >>> np.save("labels.npy", [7, 8, 9])
    >>> batch = dz.read_npy({"x": "images.npy", "y": "labels.npy"}).head()
    >>> batch["x"].shape, batch["y"].tolist()
    ((3, 8, 8), [7, 8, 9])
    """
    from dz.sources.npy import NpySource

    if not isinstance(paths, Mapping):
        return Pipeline(NpySource({None: locate(paths, storage_options)}, check_flag(trusted, "trusted")))
    check_name_list(list(paths), "paths")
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

    Examples
    --------
    >>> np.savez("digits.npz", x_train=np.zeros((3, 8, 8)), y_train=[7, 8, 9], y_test=[1])
    >>> list(dz.read_npz("digits.npz", keys=["x_train", "y_train"]).head())
    ['x_train', 'y_train']
    """
    from dz.sources.npy import NpzSource

    locations = locate(paths, storage_options)
    return Pipeline(NpzSource(locations, check_name_list(keys, "keys"), check_flag(trusted, "trusted")))


def read_hdf5(
    paths: Paths, *, keys: Names = None, decode: bool = False, storage_options: StorageOptions = None
) -> Pipeline:
    """Rows along the first axis of each dataset in HDF5, netCDF-4 or MATLAB 7.3 files. Needs h5py.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    keys
        The datasets to read, such as `"train/x"`. By default all, which must then have the same length.
    decode
        Apply the attributes that change what values mean: `_FillValue`, `scale_factor`, units of time and the like, and
        MATLAB's order of axes. Without it, values come as stored, with a warning if there are such attributes.
    storage_options
        Passed to the fsspec filesystem.

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("weather.h5", "w") as file:
    ...     file["rain"] = [25, -9999]
    ...     file["rain"].attrs.update(_FillValue=-9999, scale_factor=0.1)
    >>> dz.read_hdf5("weather.h5", decode=True).head()["rain"]
    array([2.5, nan])
    """
    from dz.sources.hdf5 import Hdf5Source

    return Pipeline(Hdf5Source(locate(paths, storage_options), _check_paths(keys), check_flag(decode, "decode")))


def read_zarr(
    path: Paths, *, keys: Names = None, decode: bool = False, storage_options: StorageOptions = None
) -> Pipeline:
    """Rows along the first axis of a Zarr array (as the column `x`), or of each array in a group.

    Parameters
    ----------
    path
        An array or a group in Zarr v2 or v3, a split of a dz store such as `"clicks.zarr/train"`, or a list of them.
    keys
        The arrays to read. By default all, which must then have the same length.
    decode
        Apply the attributes that change what values mean: `_FillValue`, `scale_factor`, units of time and the like.
        Without it, values come as they are stored, with a warning if there are such attributes.
    storage_options
        Passed to the fsspec filesystem.

    Examples
    --------
    >>> import zarr
    >>> array = zarr.create_array("counts.zarr", data=np.array([4, 5, 6]))
    >>> dz.read_zarr("counts.zarr").head()["x"]
    array([4, 5, 6])
    """
    from dz.sources.zarr_data import ZarrSource

    return Pipeline(ZarrSource(locate(path, storage_options), _check_paths(keys), check_flag(decode, "decode")))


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

    Examples
    --------
    >>> import pickle
    >>> with open("pairs.pkl", "wb") as file:
    ...     pickle.dump((np.zeros((3, 8)), [7, 8, 9]), file)
    >>> dz.read_pickle("pairs.pkl", names=["x", "y"]).head()["y"]
    array([7, 8, 9])
    """
    from dz.sources.pickles import PickleSource

    chosen = check_name_list(keys, "keys"), check_name_list(names, "names")
    return Pipeline(PickleSource(locate(paths, storage_options), *chosen, check_flag(trusted, "trusted")))


def _check_paths(keys: Names) -> tuple[str, ...] | None:
    """Keys that are paths within a file, where a slash at either end makes no difference."""
    names = check_name_list(keys, "keys")
    if names and len({name.strip("/") for name in names} - {""}) < len(names):
        raise ArgumentError(f"keys={keys!r} cannot work. Pass the path of each array, once.")
    return names
