"""What detection found in a file, for people to read and to pass back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dz.errors import printable, quoted
from dz.sources.csv.options import CsvOptions
from dz.storage import File

_SHOWN = 40
_SURVEY_BYTES = 4 << 20
_DELIMITERS = {"\t": "tab", " ": "runs of spaces", "": "none: one column"}


@dataclass(frozen=True, repr=False)
class Detection:
    """How `read_csv` reads a file. It prints as a short report.

    Attributes
    ----------
    options
        Arguments for `read_csv` that pin what was found. What only the whole file can show is left out.
    columns
        Each column's type, as far as the first rows show it.
    titles, units, notes
        The number and the text of the lines that are left out: above the header, right below it, and among or below
        the rows. In a large file, lines at the end have no number.
    doubts
        What a build will warn of or refuse, unless later rows or an option decide it.

    Examples
    --------
    >>> _ = open("sales.csv", "w").write("Sales\\n\\nshop;amount\\nBonn;87,25\\n")
    >>> found = dz.detect_csv("sales.csv")
    >>> found.titles, found.columns
    ([(1, 'Sales')], {'shop': 'text', 'amount': 'float'})
    """

    path: str
    compression: str | None
    encoding: str
    options: dict[str, Any]
    columns: dict[str, str]
    titles: list[tuple[int, str]]
    units: list[tuple[int, str]]
    notes: list[tuple[int | None, str]]
    doubts: list[str]

    def __repr__(self) -> str:
        delimiter = self.options["delimiter"]
        facts = {
            "compression": [self.compression] if self.compression else [],
            "encoding": [self.encoding],
            "delimiter": [_DELIMITERS.get(delimiter, quoted(delimiter))],
            "header": [f"line {self.options['skip_rows'] + 1:,}" if self.options["header"] else "none"],
            "titles": _numbered(self.titles),
            "units": _numbered(self.units),
            "notes": _numbered(self.notes),
            "columns": [f"{printable(name)}: {kind}" for name, kind in self.columns.items()],
            "doubts": self.doubts,
            "options": [printable(", ".join(f"{key}={value!r}" for key, value in self.options.items()))],
        }
        rows = [self.path]
        for label, lines in facts.items():
            shown = lines if len(lines) <= _SHOWN else [*lines[:_SHOWN], f"and {len(lines) - _SHOWN:,} more"]
            rows += [f"  {'' if index else label:<13}{line}" for index, line in enumerate(shown)]
        return "\n".join(rows)


def _numbered(lines: Sequence[tuple[int | None, str]]) -> list[str]:
    return [f"{f'line {line:,}' if line else 'at the end'}: {quoted(text)}" for line, text in lines]


def inspect(file: File, given: CsvOptions) -> Detection:
    """Detect from the first megabytes of a file, and from its last lines if they can be reached."""
    from dz.sources.csv.block_reader import BlockReader
    from dz.sources.csv.messages import guesses_about
    from dz.sources.csv.segment import NOTES
    from dz.sources.csv.stages import decide
    from dz.sources.csv.task import BlockParser, ParseJob
    from dz.sources.text_files.blocks import FileBlock
    from dz.sources.text_files.content import FileContent
    from dz.sources.text_files.problems import LineTally

    job = ParseJob.of([file], replace(given, on_error="skip"), None, _SURVEY_BYTES, _SURVEY_BYTES // 4)
    layout, parser, block = job.layout, BlockParser(job), FileBlock(0, file, 0, file.size)
    for _ in parser.tables(block):
        if parser.reader and parser.reader.bytes_read > _SURVEY_BYTES:
            break
    (report,), whole = parser.reports, parser.reader is None
    decision = decide([file], job, parser.censuses)
    content = FileContent(file, given.encoding)

    among_rows = report.tallies.get(NOTES, LineTally()).first
    notes: list[tuple[int | None, str]] = [(layout.first_line + line, text) for line, text in among_rows if line >= 0]
    footer = report.footer
    if not whole and content.seekable:
        footer = BlockReader(content, layout, block, given, job.block_bytes, job.segment_bytes).footer.notes
    notes += [(layout.first_line + report.lines + line if whole else None, text) for line, text in footer]

    chosen = [name for name in ("utf-8", "cp1252") if name in report.tallies]
    if whole and not chosen:
        chosen = ["utf-8"]
    encoding = content.encoding or (chosen[0] if len(chosen) == 1 else None)
    decimals = {sign for columns in decision.decimals.values() for sign in columns.values()}
    found = {
        "delimiter": layout.dialect.delimiter,
        "encoding": encoding,
        "skip_rows": layout.skip_rows,
        "header": layout.header_rows,
        "skip_footer": len(footer) or None,
        "decimal": "," if decimals == {","} and not decision.doubts else None,
    }
    options: dict[str, Any] = {name: value for name, value in found.items() if value is not None} | given.given()
    del options["on_error"]
    if options["header"] < 2:
        options["header"] = bool(options["header"])

    in_rows = [*guesses_about(report.tallies), *report.skipped[:3]]
    doubts = [*report.doubts, *(problem.after(layout.first_line) for problem in in_rows)]
    return Detection(
        path=str(file),
        compression=content.compression,
        encoding=encoding or ("both UTF-8 and other bytes" if chosen else "ASCII so far; UTF-8 or Windows-1252"),
        options=options,
        columns={name: conversion.type for name, conversion in decision.columns.items()},
        titles=[(line, text) for line, text in layout.titles],
        units=[(line, text) for line, text in layout.units],
        notes=notes,
        doubts=[str(doubt).removeprefix(f"{file}, ") for doubt in (*doubts, *decision.doubts, *decision.warnings)],
    )
