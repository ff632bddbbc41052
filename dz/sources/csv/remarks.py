"""What the user is told of lines that were left out and of guesses, once their true line numbers are known."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from dz.core.schema import Json
from dz.errors import SourceError, printable, quoted, warn
from dz.sources.csv.detect import error_at
from dz.sources.csv.layout import Note
from dz.sources.csv.options import MAX_SKIPPED
from dz.sources.csv.records import Fault
from dz.sources.csv.spans import Span
from dz.sources.csv.task import NOTES_SHOWN, Report, too_many_skipped
from dz.storage import File

Reports = Iterable[tuple[Span, Report]]

_WARNINGS_SHOWN = 10


def issue(of_files: Sequence[str], of_columns: Sequence[str], skipped: Sequence[Json] = ()) -> None:
    """Warn. A build warns of skipped rows itself, so only a sample passes them."""
    for messages in (of_files, of_columns):
        for message in messages[:_WARNINGS_SHOWN]:
            warn(message)
        if len(messages) > _WARNINGS_SHOWN:
            warn(f"There are {len(messages) - _WARNINGS_SHOWN:,} more warnings like these.")
    if skipped:
        rows = f"{len(skipped):,} bad rows were" if len(skipped) > 1 else "1 bad row was"
        warn(f"{rows} left out of the sample. The first is {_described(skipped[0])}")


def skipped_rows(spans: Reports) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for span, report in spans:
        for offset, reason, column in report.skipped:
            line = (span.line or 0) + offset
            if len(entries) == MAX_SKIPPED:
                raise error_at(span.file, Fault(line, too_many_skipped(reason), column))
            found = reason.rpartition(" Fix the ")[0] or reason
            where = "" if column is None else f"column {quoted(column)}: "
            entries.append({"file": span.file.location.public_url, "line": line, "reason": where + found})
    return entries


def file_warnings(spans: Reports) -> list[str]:
    """What was left out of each file, or guessed. A file in two encodings raises."""
    warnings = []
    for (_, file), group in itertools.groupby(spans, lambda pair: (pair[0].part, pair[0].file)):
        count = clustered = 0
        notes: list[Note] = []
        footer: list[Note] = []
        encodings: dict[str, int] = {}
        for span, report in group:
            line = span.line or 0
            if report.blank:
                warnings.append(f"{file} is empty, so no rows come from it.")
            warnings += [f"{file}, line {at:,}: {text}" for at, text in report.doubts]
            notes += [(line + at, text) for at, text in report.notes]
            footer = [(line + report.lines + at, text) for at, text in report.footer] or footer
            encodings = {key: line + at for key, at in report.encodings.items()} | encodings
            count, clustered = count + report.note_count, clustered + report.clustered
        if len(encodings) > 1:
            reason = (
                f"the bytes are not valid UTF-8, although line {encodings['utf8']:,} is UTF-8. Mend the line, or pass "
                'encoding="cp1252", or encoding="utf-8" with on_error="skip".'
            )
            raise error_at(file, Fault(encodings["legacy"], reason))
        if clustered > 0:
            warnings.append(
                f"{file}, line {encodings['legacy']:,}: this is not UTF-8 and was read as Windows-1252, but it does "
                'not look like it. Pass encoding=, such as "cp1251", "gbk" or "shift_jis".'
            )
        if notes:
            warnings.append(
                f"{file}: left out as units, comments or repeated headers: {_lines(notes, count)}. If they are "
                'rows, pass header=True and comment="".'
            )
        if footer:
            warnings.append(
                f"{file}: left out as notes or totals below the table: {_lines(footer, len(footer))}. Pass "
                f"skip_footer={len(footer)} to confirm, or skip_footer=0 if they are rows."
            )
    return warnings


def _lines(notes: Sequence[Note], count: int) -> str:
    shown = ", ".join(f"line {line:,} {quoted(text, 60)}" for line, text in notes[:NOTES_SHOWN])
    return shown + (f" and {count - NOTES_SHOWN:,} more" if count > NOTES_SHOWN else "")


def no_rows(files: Sequence[File], skipped: Sequence[Json]) -> SourceError:
    if skipped:
        return SourceError(f"Every row of {place(files)} is bad. The first is {_described(skipped[0])}")
    return SourceError(f"{place(files)} has a header but no rows. Check the file, or pass header=False if that is one.")


def place(files: Sequence[File]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (with {len(files) - 1:,} more)"


def _described(entry: Json) -> str:
    return f"{printable(entry['file'])}, line {entry['line']:,}: {entry['reason']}"
