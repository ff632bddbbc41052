"""Reading delimited text."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from dz.api.pipeline import Pipeline
from dz.core.units import parse_bytes
from dz.sources.csv.detection import Detection, inspect
from dz.sources.csv.options import check_options
from dz.sources.csv.source import CsvSource
from dz.sources.listing import Paths, locate
from dz.storage import PathLike, StorageOptions


def read_csv(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, str] | None = None,
    delimiter: str | None = None,
    header: bool | int | None = None,
    names: Sequence[str] | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    missing: str | Sequence[str] | None = None,
    date_format: str | Mapping[str, str] | None = None,
    skip_footer: int | None = None,
    quote: str | None = None,
    comment: str | None = None,
    skip_blank_lines: bool | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    block_size: int | str | None = None,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """Read CSV files in parallel blocks. What is not given is detected, and types are decided over the whole input.

    Parameters
    ----------
    paths
        A file, a glob, a folder, or a list of them. Files may be compressed.
    columns
        The columns to keep, in this order.
    types
        Maps a column to `"int"`, `"float"`, `"bool"`, `"text"` or `"datetime"`.
    delimiter
        A sign such as `";"`, or several such as `"::"`; `" "` stands for runs of spaces, and `""` for a file
        of one column.
    header
        Whether the table starts with its column names. A number above 1 also leaves out the rows, such as units,
        that follow the names. `0` means `True`, as in pandas, but `None` means "detect".
    names
        Names for all columns, in place of the header's or of `column_0`, `column_1`, …
    skip_rows
        The lines above the header, or above the first row where there is no header.
    encoding
        Any text encoding that Python knows.
    decimal
        `"."` or `","`. The other may separate thousands.
    missing
        Cells that stand for no value in any column, besides the usual markers in columns of numbers and dates.
    date_format
        A `strptime` format, or a mapping from column to one.
    skip_footer
        The lines below the table, not counting blank ones.
    quote
        The character that encloses cells: `'"'`, `"'"`, or `""` for none.
    comment
        Lines that start with this are left out. `""` keeps them all.
    skip_blank_lines
        `False` reads a blank line as a row of missing values. By default it is left out, with a warning in a file of
        one column.
    on_error
        `"skip"` leaves bad rows out, warns with their count, and lists them in `store.skipped`.
    block_size
        The bytes that one task parses. It never changes the result.
    storage_options
        Passed to the fsspec filesystem.

    Returns
    -------
    Pipeline
        With no steps yet. Nothing is read until it is previewed or written.

    Examples
    --------
    >>> _ = open("sales.csv", "w").write("shop;amount\\nBonn;1.234,50\\nKiel;-999\\n")
    >>> dz.read_csv("sales.csv", missing=["-999"]).head()["amount"].tolist()
    [1234.5, nan]
    """
    options = check_options(
        columns=columns,
        types=types,
        delimiter=delimiter,
        header=header,
        names=names,
        skip_rows=skip_rows,
        encoding=encoding,
        decimal=decimal,
        missing=missing,
        date_format=date_format,
        skip_footer=skip_footer,
        quote=quote,
        comment=comment,
        skip_blank_lines=skip_blank_lines,
        on_error=on_error,
    )
    size = None if block_size is None else parse_bytes(block_size, "block_size")
    return Pipeline(CsvSource(locate(paths, storage_options), options, size))


def detect_csv(path: PathLike, *, storage_options: StorageOptions = None, **options: Any) -> Detection:
    """Say how `read_csv` would read a file, from its first and last lines.

    Parameters
    ----------
    path
        A file. Of a glob or a folder, the first file is taken.
    storage_options
        Passed to the fsspec filesystem.
    **options
        Arguments of `read_csv` that are known already.

    Returns
    -------
    Detection
        It prints as a short report, and `dz.read_csv(path, **found.options)` reads the file that way.

    Examples
    --------
    >>> _ = open("sales.csv", "w").write("Sales\\n\\nshop;amount\\nBonn;87,25\\n")
    >>> dz.detect_csv("sales.csv").options
    {'delimiter': ';', 'encoding': 'utf-8', 'skip_rows': 2, 'header': True, 'decimal': ','}
    """
    source = CsvSource(locate(path, storage_options), check_options(**options), None)
    return inspect(source.list().parts[0].files[0], source.options)
