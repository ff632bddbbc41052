"""What detection found in a file, for people to read and to pass back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dz.errors import printable, quoted
from dz.sources.csv.options import Options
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
        What a build will warn of or refuse, unless later rows or an option settle it.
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
            shown = [*lines[:_SHOWN], *[f"and {len(lines) - _SHOWN:,} more"] * (len(lines) > _SHOWN)]
            rows += [f"  {'' if index else label:<13}{line}" for index, line in enumerate(shown)]
        return "\n".join(rows)


def _numbered(lines: Sequence[tuple[int | None, str]]) -> list[str]:
    return [f"{f'line {line:,}' if line else 'at the end'}: {quoted(text)}" for line, text in lines]


def inspect(file: File, given: Options) -> Detection:
    """Detect from the first megabytes of a file, and from its last lines if they can be reached."""
    from dz.sources.csv.content import Content
    from dz.sources.csv.rounds import decide
    from dz.sources.csv.spans import Reader, Span
    from dz.sources.csv.task import Parser, first_job

    job = first_job([file], replace(given, on_error="skip"), None, _SURVEY_BYTES, _SURVEY_BYTES // 4)
    layout, parser, span = job.layout, Parser(job), Span(0, file, 0, file.size)
    for _ in parser.tables(span):
        if parser.bytes_read > _SURVEY_BYTES:
            break
    (report,), whole = parser.reports, parser.finished
    decision = decide(parser.evidences, job, [file])
    content = parser.content or Content(file, given.encoding)

    notes: list[tuple[int | None, str]] = [(layout.first_line + at, text) for at, text in report.notes if at >= 0]
    footer = report.footer
    if not whole and content.seekable:
        footer = list(Reader(content, layout, span, given, job.block, job.piece_bytes).footer.notes)
    notes += [(layout.first_line + report.lines + at if whole else None, text) for at, text in footer]

    seen = {"utf8": "utf-8", "legacy": "cp1252"}
    found = [seen[key] for key in report.encodings]
    encoding = content.encoding or (found[0] if len(found) == 1 else "utf-8" if whole and not found else None)
    options = {
        "delimiter": layout.dialect.delimiter,
        "encoding": encoding,
        "skip_rows": layout.skip_rows,
        "header": layout.header_rows if layout.header_rows > 1 else bool(layout.header_rows),
        "skip_footer": len(footer) or None,
    }
    marks = {mark for marks in decision.marks.values() for mark in marks.values()}
    if marks == {","} and not decision.doubts:
        options["decimal"] = ","
    options = {key: value for key, value in options.items() if value is not None} | given.to_json()
    del options["on_error"]
    if given.header is not None and given.header < 2:
        options["header"] = bool(given.header)
    doubts = [f"line {line:,}: {text}" for line, text in layout.doubts]
    doubts += [f"line {layout.first_line + at:,}: {reason}" for at, reason, _ in report.skipped[:3]]
    doubts += [message.removeprefix(f"{file}, ") for message in decision.doubts + decision.warnings]
    return Detection(
        path=str(file),
        compression=content.packing,
        encoding=encoding or ("both UTF-8 and other bytes" if found else "ASCII so far; UTF-8 or Windows-1252"),
        options=options,
        columns={name: reading.type for name, reading in decision.columns.items()},
        titles=layout.titles,
        units=layout.units,
        notes=notes,
        doubts=doubts,
    )
