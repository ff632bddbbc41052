"""What becomes of a record that a plain parser would refuse or misread.

A verdict depends on nothing but the record, so not on where blocks are cut.
"""

from enum import Enum, auto

from dz.core.cells import family_of
from dz.errors import quoted
from dz.sources.csv.layout import FileLayout, signature
from dz.sources.csv.lines import is_blank
from dz.sources.csv.options import MAX_COLUMNS, CsvOptions
from dz.sources.csv.records import count_lines, split
from dz.sources.text_files.problems import LineError, Problem


class NoRow(Enum):
    BLANK = auto()
    COMMENT = auto()  # One that the user has named.
    NOTE = auto()  # A comment or a repeated header that was guessed to be one.


def judge(
    record: bytes, line: int, layout: FileLayout, options: CsvOptions, *, misquoted: bool
) -> list[str] | NoRow | Problem:
    """A record's cells if it is a row, or what else it is, or why it is a bad row. What cannot be skipped raises."""
    text, quote = record.decode(), layout.dialect.quote
    cells = split(text, layout.dialect)
    if len(cells) > MAX_COLUMNS:
        what = f"the row has more than {MAX_COLUMNS:,} cells, the limit."
        return Problem.of(line, what, "Fix the row, or check delimiter=.", delimiter=...)
    is_quoted = bool(quote) and text.startswith(quote)
    if is_blank(cells) and not (layout.width == 1 and is_quoted):
        is_file_end = "\0" in text or "\x1a" in text
        return [""] * layout.width if options.keeps_blank_lines and not is_file_end else NoRow.BLANK
    more_lines = count_lines(record) if "\n" in text or "\r" in text else 0
    if not more_lines and _is_comment(text, cells, layout, options.comment):
        return NoRow.COMMENT if options.comment else NoRow.NOTE
    folded_cells = signature(cells)
    if folded_cells in layout.repeats and (layout.width > 1 or layout.families[0] != "text"):
        return NoRow.NOTE
    if sorted(folded_cells) == layout.sorted_header:
        raise LineError.of(
            line, "the header comes again in another order.", "Read the files that were joined one by one."
        )

    fits = layout.min_width <= len(cells) <= layout.width
    runs_on = f"runs on for {_counted(more_lines, 'more line')}"
    if misquoted and not _quotes_are_text(cells, text, quote, is_one_row=fits and not more_lines):
        reach = f" that {runs_on}" if more_lines else ""
        what = f"text follows the closing quote of a cell{reach}, in {quoted(text)}."
        advice = (
            'Write a quote within quotes twice, or pass quote="" if quotes are ordinary text in this file, or '
            'on_error="skip".'
        )
        return Problem.of(line, what, advice, quote="", on_error="skip")
    if not fits:
        reach = f" It {runs_on} because of a quote." if more_lines else ""
        what = f"expected {_counted(layout.width, 'cell')}, found {len(cells):,}, in {quoted(text)}.{reach}"
        advice = 'Fix the row, or pass on_error="skip"; if it is no row, pass skip_rows= or skip_footer=.'
        return Problem.of(line, what, advice, on_error="skip", skip_rows=..., skip_footer=...)
    return cells + [""] * (layout.width - len(cells))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _is_comment(record: str, cells: list[str], layout: FileLayout, comment: str | None) -> bool:
    if comment is not None:
        return bool(comment) and record.startswith(comment)
    if not record.startswith("#") or family_of(cells[0]) == "missing":
        return False
    if layout.families[0] not in ("text", "missing"):
        return True
    # Above a column of text, "#ff0000,red" and "#1,Ann" are rows.
    is_remark = record.startswith(("# ", "##")) or record == "#"
    return is_remark and layout.width > 1 and len(cells) < layout.min_width


def _quotes_are_text(cells: list[str], record: str, quote: str, *, is_one_row: bool) -> bool:
    """Whether cells such as `"Big" Jim` can be kept as typed, since their quotes enclose no delimiter or line end."""
    as_typed = [cell for cell in cells if cell.startswith(quote)]
    if not as_typed:  # Only spaces follow the closing quotes.
        return True
    return is_one_row and f"\\{quote}" not in record and all(cell.count(quote) > 1 for cell in as_typed)
