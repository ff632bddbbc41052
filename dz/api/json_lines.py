"""Reading JSON Lines."""

from collections.abc import Sequence
from typing import Literal

from dz.api.pipeline import Pipeline
from dz.core.units import parse_bytes
from dz.errors import ArgumentError
from dz.sources.columns import check_name_list
from dz.sources.listing import Paths, locate
from dz.storage import StorageOptions


def read_json(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    block_size: int | str | None = None,
    storage_options: StorageOptions = None,
) -> Pipeline:
    """Read JSON Lines, with one object on each line, in parallel blocks. Types are settled over the whole input.

    Each key is a column, and a member of a nested object is named `a.b`. A key that a row lacks is a missing value.
    Lists give list columns, or arrays if all have one length.

    Parameters
    ----------
    paths
        A file, a glob, a folder, or a list of them. Files may be compressed.
    columns
        The columns to keep, in this order. The name of an object stands for all of its members.
    on_error
        `"skip"` leaves bad lines out, warns with their count, and lists them in `store.skipped`.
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
    >>> lines = ['{"text": "hi", "user": {"age": 31}, "ids": [4, 8]}', '{"text": "bye", "ids": [15]}']
    >>> _ = open("chat.jsonl", "w").write("\\n".join(lines))
    >>> batch = dz.read_json("chat.jsonl").head()
    >>> batch["user.age"].tolist(), batch["ids"].tolist()
    ([31.0, nan], [[4, 8], [15]])
    """
    from dz.sources.json_lines.parser import JsonOptions
    from dz.sources.json_lines.source import JsonSource

    if not isinstance(on_error, str) or on_error not in ("raise", "skip"):
        raise ArgumentError(f'read_json: on_error={on_error!r:.200} cannot work. Pass "raise" or "skip".')
    options = JsonOptions(check_name_list(columns, "columns"), on_error)
    size = None if block_size is None else parse_bytes(block_size, "block_size")
    return Pipeline(JsonSource(locate(paths, storage_options), options, size))
