"""The first rows of an input, at once."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dz.core import table as tables
from dz.core.table import Table
from dz.errors import warn
from dz.sources.base import Sample
from dz.sources.csv.messages import file_warnings, issue_warnings, no_rows_error, skipped_rows
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.stages import decide
from dz.sources.csv.task import BlockParser, ParseJob
from dz.sources.text_files.blocks import FileBlock
from dz.sources.text_files.problems import first_skipped
from dz.storage import File

_SEGMENT_BYTES = 256 << 10
_MAX_BYTES = 24 << 20
_MAX_FILES = 50


def sample(files: Sequence[File], options: CsvOptions, rows: int) -> Sample:
    """The first rows are parsed twice: to decide their types, and to convert them."""
    job = ParseJob.of(files, options, None, _SEGMENT_BYTES, _SEGMENT_BYTES)
    survey = BlockParser(job)
    count = sum(map(tables.length, _first_tables(survey, files, rows)))
    if not count:
        raise no_rows_error(files, [])
    bytes_read = sum(file.size for file in files[: len(survey.reports)])
    if survey.reader:
        bytes_read -= survey.reader.bytes_left
    estimate = max(count, round(count * sum(file.size for file in files) / max(bytes_read, 1)))
    is_all = survey.reader is None and len(survey.reports) == len(files)

    decision = decide(files, job, survey.censuses)
    if decision.doubts:
        doubt = decision.doubts[0]
        if is_all:
            raise doubt
        warn(f"{doubt} Only the first rows were read, so a later one may still decide.", hint=doubt.hint)
    # A build may find that stray cells in the first rows are part of a column of text, so here they do not raise.
    lenient = options if is_all else replace(options, on_error="skip")
    parser = BlockParser(replace(job, options=lenient, names=list(decision.columns), conversions=decision.conversions))
    found = list(_first_tables(parser, files, rows))
    reports = [
        (FileBlock(part, files[part], 0, 0, line=report.first_line), report)
        for part, report in enumerate(parser.reports)
    ]
    skipped = skipped_rows(reports)
    if not found:
        raise no_rows_error(files, skipped)
    issue_warnings(file_warnings(reports))
    if is_all:
        issue_warnings(decision.warnings)
    if skipped:
        bad = f"{len(skipped):,} bad rows were" if len(skipped) > 1 else "1 bad row was"
        warn(f"{bad} left out of the sample. {first_skipped(skipped)}")
    ends = np.minimum(np.cumsum([report.rows for report in parser.reports]), rows)
    return Sample(tables.cut(tables.concat(found), 0, rows), estimate, True, np.diff(ends, prepend=0).tolist())


def _first_tables(parser: BlockParser, files: Sequence[File], rows: int) -> Iterator[Table]:
    """Tables until there are rows enough, and one more so that a small input is seen to end."""
    count = size = 0
    for part, file in enumerate(files):
        with contextlib.closing(parser.tables(FileBlock(part, file, 0, file.size))) as supply:
            for table in supply:
                yield table
                size += tables.nbytes(table)
                if count >= rows or size > _MAX_BYTES:
                    return
                count += tables.length(table)
        if count and part >= _MAX_FILES:
            return
