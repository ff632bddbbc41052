"""What the user is told of lines that were left out and of guesses, once their true numbers are known."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dz.errors import DzWarning, SourceError, quoted, warn
from dz.sources.csv.segment import BLANK_LINES, NOTES, SWALLOWED_ROWS, TooManySkippedError
from dz.sources.csv.task import BlockReport
from dz.sources.text_files.blocks import FileBlock
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import Excerpt, LineTally, Problem, files_named, first_skipped
from dz.storage import File

Reports = Iterable[tuple[FileBlock, BlockReport]]

_WARNINGS_SHOWN = 10


def issue_warnings(warnings: Sequence[DzWarning]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        warn(str(warning), hint=warning.hint)
    if len(warnings) > _WARNINGS_SHOWN:
        warn(f"There are {len(warnings) - _WARNINGS_SHOWN:,} more warnings like these.")


def skipped_rows(reports: Reports) -> list[dict[str, Any]]:
    """The entries of `Store.skipped`. Too many raise."""
    entries: list[dict[str, Any]] = []
    for block, report in reports:
        url = block.file.location.public_url
        for problem in report.skipped:
            problem = problem.after(block.line or 0)
            if len(entries) == MAX_SKIPPED:
                raise TooManySkippedError(problem).problem.error(block.file)
            column = "" if problem.column is None else f"column {quoted(problem.column)}: "
            entries.append({"file": url, "line": problem.line, "reason": column + problem.what})
    return entries


def file_warnings(reports: Reports) -> list[DzWarning]:
    """What was left out of each file, or guessed. A file whose blocks are in two encodings raises."""
    warnings = []
    for (_, file), of_file in itertools.groupby(reports, lambda pair: (pair[0].part, pair[0].file)):
        whole = BlockReport()
        for block, report in of_file:
            line = block.line or 0
            if report.is_empty_file:
                warnings.append(DzWarning(f"{file} is empty, so no rows come from it."))
            warnings += [doubt.warning(file) for doubt in report.doubts]
            whole.add_tallies(report.tallies, line)
            if report.footer:
                whole.footer = [Excerpt(line + report.lines + offset, text) for offset, text in report.footer]
        if "utf-8" in whole.tallies and "cp1252" in whole.tallies:
            raise _two_encodings(whole.tallies).error(file)
        warnings += [problem.warning(file) for problem in guesses_about(whole.tallies)]
        if notes := whole.tallies.get(NOTES):
            what = f"{file}: left out as units, comments or repeated headers: {notes}."
            advice = 'If they are rows, pass header=True and comment="".'
            warnings.append(DzWarning(f"{what} {advice}", hint={"header": True, "comment": ""}))
        if count := len(whole.footer):
            what = f"{file}: left out as notes or totals below the table: {LineTally.of(whole.footer)}."
            advice = f"Pass skip_footer={count} to confirm, or skip_footer=0 if they are rows."
            warnings.append(DzWarning(f"{what} {advice}", hint={"skip_footer": ...}))
    return warnings


def guesses_about(tallies: Mapping[str, LineTally]) -> Iterator[Problem]:
    """Where a file's lines could have been read another way."""
    if tally := tallies.get("cp1252"):
        line, text = tally.first[0]
        what = f"the text from here on is not all UTF-8, so it was read as Windows-1252, which gives {quoted(text)}."
        advice = 'Pass encoding="cp1252" to confirm, or the right one, such as "utf-8", "cp1251" or "shift_jis".'
        yield Problem.of(line, what, advice, encoding=...)
    if tally := tallies.get(BLANK_LINES):
        what = f"blank lines were left out of the only column, {tally.count:,} in all."
        advice = "Pass skip_blank_lines=False if they are missing values, or skip_blank_lines=True to confirm."
        yield Problem.of(tally.first[0].line, what, advice, skip_blank_lines=...)
    if tally := tallies.get(SWALLOWED_ROWS):
        what = (
            f"a quoted cell holds lines that look like rows ({tally.count:,} in all), in {quoted(tally.first[0].text)}."
        )
        advice = 'Pass quote="" if quotes are ordinary text in this file, or quote=\'"\' to confirm.'
        yield Problem.of(tally.first[0].line, what, advice, quote="")


def _two_encodings(tallies: Mapping[str, LineTally]) -> Problem:
    what = f"the text from here on is not all UTF-8, although line {tallies['utf-8'].first[0].line:,} is."
    advice = 'Pass encoding="utf-8" to find the bad line, with on_error="skip" to leave it out, or encoding="cp1252".'
    return Problem.of(tallies["cp1252"].first[0].line, what, advice, encoding=..., on_error="skip")


def no_rows_error(files: Sequence[File], skipped: Sequence[Mapping[str, Any]]) -> SourceError:
    if skipped:
        return SourceError(f"Every row of {files_named(files)} is bad. {first_skipped(skipped)}")
    message = f"{files_named(files)} has a header but no rows. Check the file, or pass header=False if that is one."
    return SourceError(message, hint={"header": False})
