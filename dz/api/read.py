"""Reading tables, data in memory, and a file for each sample. A format's library is imported when it is first used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Literal

from dz.api.pipeline import Pipeline
from dz.core.arguments import check_flag
from dz.errors import ArgumentError
from dz.sources.columns import check_name_list
from dz.sources.listing import Paths, locate
from dz.storage import StorageOptions

Names = str | Sequence[str] | None


def from_numpy(mapping: Mapping[str, Any] | Any) -> Pipeline:
    """A pipeline over arrays in memory, which are not copied.

    Parameters
    ----------
    mapping
        Arrays by column name, all with the same first axis. A lone array becomes the column `x`.

    Examples
    --------
    >>> dz.from_numpy({"x": np.eye(3), "y": [7, 8, 9]}).head(2)["y"]
    array([7, 8])
    """
    from dz.sources.memory import numpy_source

    return Pipeline(numpy_source(mapping))


def from_pandas(frame: Any, *, decode: bool = False) -> Pipeline:
    """A pipeline over a pandas DataFrame.

    The index becomes a column unless it has no name and only numbers the rows. Times with a zone become UTC, and
    whole numbers with missing values float64, or text where that would change one.

    Parameters
    ----------
    frame
        A DataFrame or a Series.
    decode
        Give what the stored values stand for, as in `read_parquet`.

    Examples
    --------
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"city": ["Oslo", "Lima"], "rain": [763, 16]}).set_index("city")
    >>> list(dz.from_pandas(frame).head())
    ['city', 'rain']
    """
    from dz.sources.memory import pandas_source

    return Pipeline(pandas_source(frame, check_flag(decode, "decode")))


def from_dask(data: Any, *, decode: bool = False) -> Pipeline:
    """A pipeline over a Dask collection, whose graph a build computes once.

    Parameters
    ----------
    data
        A DataFrame, an array (as the column `x`) or a mapping of arrays. Chunks may be uneven or of unknown size.
    decode
        Give what a DataFrame's stored values stand for, as in `read_parquet`.

    Examples
    --------
    >>> import dask.array as da
    >>> dz.from_dask({"n": da.arange(100, chunks=30)}).head(3)["n"]
    array([0, 1, 2])
    """
    from dz.sources.dask_data import dask_source

    return Pipeline(dask_source(data, check_flag(decode, "decode")))


def read_parquet(
    paths: Paths, *, columns: Names = None, decode: bool = False, storage_options: StorageOptions = None
) -> Pipeline:
    """A pipeline over Parquet files. A column that no step needs is not read.

    Lists become list columns, or array columns if all have one length, and `key=value` folders columns.

    Parameters
    ----------
    paths
        A file, a glob, a folder or a list.
    columns
        The columns to read, in order. By default all.
    decode
        Give what the stored values stand for: a Spark vector as a dense array, and a pandas period as its start.
        Without it they come as stored, with a warning.
    storage_options
        Passed to the fsspec filesystem.

    Examples
    --------
    >>> import pandas as pd
    >>> pd.DataFrame({"price": [1.5, 2.0], "year": [2023, 2024]}).to_parquet("sales", partition_cols=["year"])
    >>> dz.read_parquet("sales").head()["year"]
    array([2023, 2024])
    """
    from dz.sources.parquet import ParquetSource
    from dz.sources.parquet_file import ParquetOptions

    options = ParquetOptions(check_name_list(columns, "columns"), check_flag(decode, "decode"))
    return Pipeline(ParquetSource(locate(paths, storage_options), options))


def read_files(
    pattern: Paths,
    *,
    read: Callable[[BinaryIO], Mapping[str, Any] | Any] | None = None,
    version: object = None,
    format: Literal["npy", "npz", "pickle"] | None = None,
    names: Names = None,
    squeeze: bool = False,
    trusted: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    storage_options: StorageOptions = None,
) -> Pipeline:
    """A pipeline with one row from each file.

    Parameters
    ----------
    pattern
        A glob, a folder or a list. Each placeholder becomes a text column: `"data/{label}/*.npz"`.
    read
        `read(binary_file) -> dict`, for a format of your own.
    version
        Stands for the code of `read` when a build is run again or appended to. Change it when the results change.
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

    Examples
    --------
    >>> for label in ("cat", "dog"):
    ...     np.save(f"{label}-1.npy", np.zeros((8, 8)))
    >>> batch = dz.read_files("{label}-*.npy").head()
    >>> batch["x"].shape, batch["label"].tolist()
    ((2, 8, 8), ['cat', 'dog'])
    """
    from dz.sources.files import RowDecoder, RowPerFileSource

    names = check_name_list(names, "names")
    decoder = RowDecoder(read, format, names, check_flag(squeeze, "squeeze"), check_flag(trusted, "trusted"))
    version_text = None if version is None else str(version)
    return Pipeline(RowPerFileSource(locate(pattern, storage_options), decoder, on_error, version_text))


def zip(*sources: Pipeline) -> Pipeline:
    """A pipeline with the columns of several sources side by side, as for a data file and a label file.

    Parameters
    ----------
    *sources
        Two or more, with the same number of rows and no column name in common. They may have had `rename` and `drop`
        applied, but no other step.

    Examples
    --------
    >>> images, labels = dz.from_numpy(np.zeros((3, 8, 8))), dz.from_numpy(np.arange(3))
    >>> list(dz.zip(images, labels.rename({"x": "label"})).head())
    ['x', 'label']
    """
    from dz.sources.zip import zip_source

    if len(sources) < 2 or not all(isinstance(source, Pipeline) for source in sources):
        raise ArgumentError(
            'dz.zip takes two or more sources, as in dz.zip(dz.read_csv("x.csv"), dz.read_csv("y.csv")).'
        )
    return Pipeline(zip_source([(pipeline.source, pipeline.steps) for pipeline in sources]))
