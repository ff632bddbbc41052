"""Read CSV bytes through the source's own stages, without the cost of a whole build for each of many small files."""

import itertools
import pickle
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dz.core import records
from dz.core import table as tables
from dz.sources.base import TaskOutput
from dz.sources.csv.options import check_options
from dz.sources.csv.source import CsvSource
from dz.sources.listing import locate
from dz.storage import Location


class InOrder:
    """Runs a stage's tasks one by one, passing them and their results as a cluster would."""

    task_bytes = 256 << 20

    def __init__(self, folder):
        self.folder, self.numbers, self.stages = Location.of(folder), itertools.count(), []

    def run(self, label, task, items, count=None, *, returns):
        self.stages.append((label, len(items)))
        task = pickle.loads(pickle.dumps(task))
        outs = [self.folder / str(next(self.numbers)) for _ in items]
        results = [records.to_json(task(item, out)) for item, out in zip(items, outs, strict=True)]
        return [TaskOutput(out, records.from_json(data, returns)) for out, data in zip(outs, results, strict=True)]


class Result(NamedTuple):
    batch: dict
    warnings: list
    skipped: list
    stages: list

    @property
    def lists(self):
        """The columns as lists, with None for NaN and NaT, and times as ISO text."""
        return {name: as_list(values) for name, values in self.batch.items()}

    @property
    def types(self):
        return {name: "text" if values.dtype == object else str(values.dtype) for name, values in self.batch.items()}


def as_list(values):
    if values.dtype.kind == "M":
        return [None if text == "NaT" else text for text in np.datetime_as_string(values, "auto").tolist()]
    return [None if value != value else value for value in values.tolist()]


def read(*files, block_size=None, **options):
    """Each file is a path, or its content as bytes or text; those are called a.csv, b.csv and so on."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paths = []
        for letter, file in zip(itertools.cycle("abcdefghijklmnopqrstuvwxyz"), files):
            paths.append(file if isinstance(file, Path) else Path(folder, f"{letter}{len(paths) // 26 or ''}.csv"))
            if not isinstance(file, Path):
                paths[-1].write_bytes(file.encode() if isinstance(file, str) else file)
        source, context = (
            CsvSource(locate(paths, None), check_options(**options), block_size),
            InOrder(Path(folder, "out")),
        )
        opened = source.open(source.list().parts, context)
        assert sum(opened.counts) == len(opened.rows)
        batch = tables.to_batch(opened.rows.read(0, len(opened.rows), list(opened.rows.schema)))
        messages = [str(warning.message).replace(f"{folder}/", "") for warning in caught]
        skipped = [{**entry, "file": Path(entry["file"]).name} for entry in opened.skipped]
        return Result(batch, messages, skipped, context.stages)


def read_alike(*files, sizes=(7, 50), **options):
    """The result, having check_options that block sizes make no difference to it."""
    result = read(*files, **options)
    for size in sizes:
        other = read(*files, block_size=size, **options)
        assert (other.lists, other.types) == (result.lists, result.types), f"block_size={size}"
        assert other.skipped == result.skipped
        assert other.warnings == result.warnings
    return result
