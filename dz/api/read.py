"""The sources other than CSV. Each format's module, and its library, is imported when it is first used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Literal

from dz.api.pipeline import Pipeline
from dz.core.arguments import check_flag
from dz.errors import ArgumentError
from dz.sources.columns import name_list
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

    reader = Reader(
        read, format, name_list(names, "names"), check_flag(squeeze, "squeeze"), check_flag(trusted, "trusted")
    )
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
