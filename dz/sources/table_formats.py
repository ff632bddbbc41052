"""Delta, Iceberg and Hudi tables: folders of Parquet files, in which a log says which files and rows still count."""

import collections
import json
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dz.errors import SourceError, StoreError, listed, warn
from dz.storage import File, Location

_BELOW_TABLE = re.compile(r"(/[^/]*=[^/]*)*/[^/]*$")  # What lies between a table's folder and a file.
_MOST_FOLDERS = 32  # Each costs three listings. Files in more are partitions of another kind, and not as many tables.
_DELTA_COMMIT = re.compile(r"(\d{20})\.json")
_DELTA_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(\.\d+\.\d+)?\.parquet")
_DELTA_REMEDY = "Pass the list of its live files, from deltalake.DeltaTable(path).file_uris()."
# For each format whose log dz does not read: a folder of the log, a file in it, and how to list the live files.
_UNREAD_LOGS = {
    "an Iceberg": (
        "metadata",
        ".metadata.json",
        "[task.file.file_path for task in table.scan().plan_files()] in pyiceberg",
    ),
    "a Hudi": (".hoodie", "hoodie.properties", 'spark.read.format("hudi").load(path).inputFiles()'),
}


def check_live(files: Sequence[File], locations: Sequence[Location]) -> None:
    """Raise if some of the files, or of their rows, were deleted from their table. Warn where that cannot be told."""
    given = {location.url for location in locations}
    paths = {file.location.path: file.location for file in files}
    by_folder: dict[str, list[Location]] = collections.defaultdict(list)
    for path, location in paths.items():
        by_folder[_BELOW_TABLE.sub("", path)].append(location)
    if len(by_folder) > _MOST_FOLDERS:
        by_folder.clear()
    # Other folders than `key=value` may lie between a table and its files, so one that was passed may be a table too.
    for folder in {location.path.partition("/*")[0] for location in locations}.difference(paths):
        if below := [location for path, location in paths.items() if path.startswith(f"{folder}/")]:
            by_folder[folder] = below
    unread_logs: dict[Location, int] = {}
    for folder, own in by_folder.items():
        table = own[0].with_path(folder or "/")
        listed_by_name = all(location.url in given for location in own)
        if log := _files_in(table / "_delta_log"):
            _check_delta(table, log, [table.name_of(location.url) for location in own], listed_by_name)
        elif not listed_by_name:
            unread_logs[table] = unread_logs[table.with_path(folder.removesuffix("/data") or "/")] = len(own)
    for table, count in unread_logs.items():
        _warn_of_unread_log(table, count)


def _files_in(folder: Location) -> list[str]:
    try:
        return sorted(folder.name_of(entry.url) for entry in folder.walk(1))
    except StoreError:
        return []  # Files may be readable where their folder cannot be listed.


def _warn_of_unread_log(table: Location, count: int) -> None:
    for kind, (folder, suffix, live_files) in _UNREAD_LOGS.items():
        if any(name.endswith(suffix) for name in _files_in(table / folder)):
            warn(
                f"{table} is {kind} table, and dz does not read its log, so its {count:,} files may hold rows that "
                f"were deleted or replaced. Pass the list of its live files, from {live_files}."
            )


def _check_delta(table: Location, log: Sequence[str], names: Sequence[str], listed_by_name: bool) -> None:
    try:
        live = _live_delta_files(table / "_delta_log", log)
    except (ValueError, LookupError, TypeError, AttributeError, pa.ArrowException):
        if not listed_by_name:
            warn(
                f"{table} is a Delta table whose log dz cannot follow, so its {len(names):,} files may hold rows that "
                f"were deleted or replaced. {_DELTA_REMEDY}"
            )
        return
    if thinned := [name for name in names if live.get(name)]:
        raise SourceError(
            f"{table} is a Delta table whose log deletes rows from {len(thinned):,} of its files "
            f"({listed(thinned, 3)}). Read it with a Delta reader, and pass the frame to dz.from_pandas. Or rewrite "
            f"those files with REORG TABLE … APPLY (PURGE). Then: {_DELTA_REMEDY}"
        )
    if removed := [name for name in names if name not in live]:
        message = (
            f"{table} is a Delta table, and by its log {len(removed):,} of these {len(names):,} files are no longer "
            f"part of it ({listed(removed, 3)}). {_DELTA_REMEDY}"
        )
        if not listed_by_name:
            raise SourceError(message)
        warn(message)  # The user may have listed the files of an earlier version.


def _live_delta_files(log: Location, names: Sequence[str]) -> dict[str, bool]:
    """The files of the latest version, each with whether some of its rows are deleted."""
    checkpoints = [found for name in names if (found := _DELTA_CHECKPOINT.fullmatch(name))]
    start = max((int(found[1]) for found in checkpoints), default=-1)
    commits = [found for name in names if (found := _DELTA_COMMIT.fullmatch(name)) and int(found[1]) > start]
    if [int(found[1]) for found in commits] != list(range(start + 1, start + 1 + len(commits))):
        raise LookupError("a version is missing")
    live: dict[str, bool] = {}

    def apply(actions: Sequence[dict[str, Any]]) -> None:
        # To change a file's deleted rows, one commit removes it and adds it again.
        for removal in filter(None, (action.get("remove") for action in actions)):
            live.pop(urllib.parse.unquote(removal["path"]), None)
        for addition in filter(None, (action.get("add") for action in actions)):
            live[urllib.parse.unquote(addition["path"])] = bool(addition.get("deletionVector"))

    for found in checkpoints:
        if int(found[1]) == start:
            checkpoint = pq.ParquetFile(pa.BufferReader((log / found[0]).read()))
            apply(checkpoint.read(["add.path", "add.deletionVector"]).to_pylist())
    if not live and (checkpoints or not commits):
        raise LookupError("the checkpoint keeps its files elsewhere")
    for found in commits:
        apply([json.loads(line) for line in (log / found[0]).read().splitlines() if line.strip()])
    return live
