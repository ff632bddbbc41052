"""Where the table starts among the first lines of a file, and what its columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dz.core.cells import shape_of
from dz.errors import listed, quoted
from dz.sources.csv.layout import folded
from dz.sources.csv.lines import Line, agreement, body_of, column_families, stands_out, usual_width
from dz.sources.csv.options import MAX_LEADING_LINES, CsvOptions
from dz.sources.text_files.problems import LineError, Problem

_UNIT = re.compile(
    r"[(\[].*[)\]]|[%$€£°#].{0,8}|\w{1,4}/\w{1,4}.?|[kmcµnM]?(?:g|m|s|l|W|Wh|V|A|Hz|Pa|J|N)[23²³]?|hPa|mbar|deg ?\w?"
    r"|units?|EUR|USD|GBP|CHF|years?|days?|hours?|min|sec|ppm|count|pcs|\d+[sdn]|"
    r"str(?:ing)?|int(?:eger)?|float|double|[-/:. ]*(?:[yY]{4}|[dD]{2}).*"
)
_YEAR = re.compile(r"(?:1[7-9]|2[01])\d\d")
_RULE = re.compile(r"[-=:+| ]*[-=]{2}[-=:+| ]*")


class Heading(NamedTuple):
    """The top of a table."""

    first: int  # The index of its first line.
    rows: int  # Its header rows: none, the names, or the names and rows such as units.
    names: list[str]  # One for each cell of a row; empty where the file gives none.
    min_width: int  # The fewest cells that a row may have.
    families: list[str]  # What most cells of each column are.
    doubts: list[Problem]


def find_heading(lines: Sequence[Line], options: CsvOptions, like: Sequence[str] | None) -> Heading:
    """`like` are the names in the first file's header, if this is a later file; they are empty if it has none."""
    return _HeadingFinder(lines, options, like).find()


class _HeadingFinder:
    """Judges the first lines against `body`, which are later lines that are very likely rows.

    Attributes
    ----------
    width, used
        The cells of a row, with and without those at its end that are always empty.
    typed
        Whether some column holds numbers, dates or bools. If none does, only wording tells titles from rows.
    known
        The folded names that the first file or the user gave.
    """

    def __init__(self, lines: Sequence[Line], options: CsvOptions, like: Sequence[str] | None) -> None:
        self.lines, self.options, self.like = lines, options, like
        self.width = usual_width(lines)
        self.body = body_of(lines, self.width)
        self.families = column_families(self.body, self.width)
        self.typed = any(family not in ("text", "missing") for family in self.families)
        self.used = max(line.used for line in self.body)
        self.known = {folded(name) for name in like or options.names or ()} - {""}
        self.doubts: list[Problem] = []
        self._agreements: dict[int, tuple[list[int], list[int]]] = {}  # By the line's number.

    def find(self) -> Heading:
        lines, given = self.lines, self.options.header
        first = self._first_line() if self.options.skip_rows is None else 0
        top = lines[first]
        rows = given if given is not None else self._header_rows(first)
        names, min_width = [""] * self.width, self.used
        if rows:
            cells = [re.sub(r"^#+\s+(?=\S)", "", top.cells[0]), *top.cells[1:]]
            if top.width == self.width + 1 and top.cells[0] == "#" and len(top.text.split()) == top.width:
                cells = cells[1:]
            if len(cells) == self.width - 1 and self.used == self.width and self._has_row_names(first):
                cells = ["", *cells]
            used = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
            # The header or the rows may end in delimiters that the others lack.
            matches = self.used <= len(cells) and used <= self.width
            matches &= len(cells) <= self.width + 1 or used == self.used
            rows_have_one_cell = used > 1 and {line.width for line in lines[first + 1 :]} == {1}
            if matches and not rows_have_one_cell:
                names, min_width = (cells + names)[: self.width], max(used, self.used)
            else:
                names, min_width = cells, self._width_below(first, rows, cells)
        elif not self._fits(top):
            names, min_width = [""] * top.width, top.width
        families = (self.families + ["missing"] * len(names))[: len(names)]
        return Heading(first, rows, [name.lstrip("\0") for name in names], max(min_width, 1), families, self.doubts)

    def _width_below(self, first: int, header_rows: int, names: list[str]) -> int:
        """The fewest cells that a row may have, under a header whose width is not the usual one."""
        rows = [line for line in self.lines[first + header_rows :] if not (line.is_comment or line.is_note)]
        width = max((line.width for line in rows), default=0)
        if len(rows) < 2 or width >= len(names) or (width == 1 and not all(line.typed for line in rows)):
            return len(names)
        absent = [name for name in names[width:] if not self.options.columns or name in self.options.columns]
        if absent:
            what = f"the header has {len(names):,} cells and the first rows {width:,}, so they lack {listed(absent)}."
            advice = "Pass columns= with the other names to confirm, or mend the header if they lack other columns."
            self.doubts.append(Problem.of(self.lines[first].number, what, advice, columns=...))
        return width

    def _doubt_header(self, line: Line, *, is_header: bool) -> None:
        what = "this was taken for a header." if is_header else "this was read as a row."
        otherwise = "a row" if is_header else "a header"
        advice = f"Pass header={not is_header} if it is {otherwise}, or header={is_header} to confirm."
        self.doubts.append(Problem.of(line.number, what, advice, header=...))

    def _agreement(self, line: Line) -> tuple[list[int], list[int]]:
        if line.number not in self._agreements:
            self._agreements[line.number] = agreement(line, self.families)
        return self._agreements[line.number]

    def _fits(self, line: Line) -> bool:
        return line.width == self.width or (line.width >= self.used and line.used <= self.width)

    def _is_known(self, line: Line) -> bool:
        return bool(self.known) and 2 * len(self.known & set(map(folded, line.cells))) > len(self.known)

    def _is_names(self, line: Line) -> bool:
        """Whether it differs from the rows as a header would."""
        if not self.typed:
            cells = [cell for cell in line.cells if cell]
            return self._is_numbered(line, quietly=True) or (
                len(set(cells)) == len(cells) >= self.used and not line.typed
            )
        same, other = self._agreement(line)
        return (bool(other) and len(other) >= len(same)) or self._is_numbered(line, quietly=True)

    def _is_commented_names(self, line: Line) -> bool:
        return line.is_comment and self._is_names(line) and line.width == self.width > 2

    def _is_row(self, line: Line) -> bool:
        same, other = self._agreement(line)
        return self._fits(line) and bool(same) and not other and not self._is_names(line)

    def _first_line(self) -> int:
        lines = self.lines
        details = self._detail_lines()
        for index, line in enumerate(lines[details : MAX_LEADING_LINES + 1], details):
            if (self._is_known(line) and (self._fits(line) or line.filled > 1)) or not self._is_title(index):
                break
        else:
            if len(lines) <= MAX_LEADING_LINES:
                return 0
            what = f"no table starts in the first {MAX_LEADING_LINES:,} lines, the limit."
            raise LineError.of(0, what, "Pass skip_rows=.", skip_rows=...)
        if index and self.options.header != 0 and not self._is_known(lines[index]):
            if self._is_header_after_all(lines[index - 1], index):
                index -= 1
            # The names and their units may both be comments.
            if index and all(map(self._is_commented_names, lines[index - 1 : index + 1])):
                index -= 1
        if title := next(
            (line for title_index, line in enumerate(lines[:index]) if self._may_belong(line, title_index, index)), None
        ):
            advice = "Pass skip_rows= if it is part of the table."
            self.doubts.append(Problem.of(title.number, "this was taken for a title.", advice, skip_rows=...))
        return index

    def _detail_lines(self) -> int:
        """The number of first lines that form a block such as `Exported by,Eve` and `Date,…`, above a blank line."""
        count = next((index for index, line in enumerate(self.lines[:60]) if index and line.after_blank), 0)
        block = self.lines[:count]
        if count < 2 or any(line.filled > 2 for line in block) or self.lines[count].typed:
            return 0
        return count if block[0].is_note and 2 * sum(line.is_note for line in block) > count else 0

    def _may_belong(self, title: Line, title_index: int, first: int) -> bool:
        """Whether a line that was taken for a title could as well be a row or the header."""
        top = self.lines[first]
        if title.is_comment or title.is_prose or (title.is_note and top.after_blank) or self._is_known(top):
            return False
        if title.families[0] == "number" and title.filled > 1:
            return True
        adjacent = title_index == first - 1 and not top.after_blank
        if self.typed:
            alone = first == 1 and title.filled >= self.used > 1 and self._fits(title) and not adjacent
            return alone or (adjacent and title.filled > 1 and self._is_row(top))
        return adjacent and self._fits(title) and len(title.cells[0].split()) == 1

    def _is_header_after_all(self, above: Line, index: int) -> bool:
        """Whether the last title is the header after all, with a width that the rows do not have, or a # before it."""
        line = self.lines[index]
        if above.filled < min(2, self.width):
            return False
        if above.is_comment:
            hashed = above.cells[0] == "#" and above.width == self.width + 1 and self.width == len(line.text.split())
            plain = not above.typed and ":" not in above.text and (self.width > 1 or len(above.text.split()) < 3)
            return (above.width == self.width or hashed) and plain and self._is_row(line) and not line.after_blank
        if self._fits(above):
            return False
        if above.width == self.width - 1 and self._has_row_names(index - 1):
            return True
        if line.after_blank or above.is_prose or above.is_note or self._is_sentence(above):
            return False
        return not self._is_names(line) if self.typed else index == 1 and above.width >= self.width - 1

    def _is_sentence(self, line: Line) -> bool:
        """Whether its commas are those of prose, or its spaces those between the words of a title."""
        if self.body[0].text.split() == self.body[0].cells and self.width > 1:
            return abs(line.width - self.width) > 1 or line.width == 2
        return line.text.count(", ") == line.width - 1 > self.body[0].text.count(", ")

    def _is_title(self, index: int) -> bool:
        line, rest = self.lines[index], self.lines[index + 1 : index + 60]
        if line.is_comment and self.options.comment is None:
            # "#,name" and "#id,name" are headers, and "#ff0000,red" is a row.
            remark = re.match(r"#+\s|##|#$", line.text) or not self._fits(line)
            return bool(rest) and bool(remark or (self.typed and rest[0].is_comment and self.families[0] != "text"))
        if not self._fits(line):
            return self.width > 1 or line.filled > 1
        if not rest:
            return False
        if self.width == 1:
            title = rest[0].after_blank or (self.typed and rest[0].families[0] == "text" and line.is_prose)
            if self.typed:
                return line.families[0] == "text" and title and any(other.families[0] == "text" for other in rest[:10])
            return title and (line.is_prose or line.is_note) and not any(other.after_blank for other in rest[3:])
        if self._names_groups(line, rest[0]):
            return True
        # A spreadsheet pads titles to the table's width, so only a header further down shows what they are.
        between = [line]
        for other in rest:
            if self._fits(other) and self._is_names(other) and other.filled > 1 and not other.is_comment:
                if self._are_titles(between, other):
                    return True
                if other.filled >= self.used and not self.typed:
                    break
            if sum(self._is_row(each) and each.filled > 2 for each in between[-2:]) == 2:
                break
            between.append(other)
        alone = line.filled == 1 and line.families[0] == "text" and self.used > 1 and self.typed
        return alone and (line.is_prose or line.is_note or (self.families[0] != "text" and self.used > 2))

    def _names_groups(self, line: Line, below: Line) -> bool:
        """Whether it names groups of the columns that the next line names."""
        if not (self.typed and self._fits(below) and self._is_names(line) and self._is_names(below)):
            return False
        if 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in below.cells) >= below.filled and below.filled <= line.filled:
            return False
        distinct = [len(set(each.cells) - {""}) for each in (line, below)]
        return below.filled >= self.used and distinct[0] < distinct[1] and distinct[0] <= (self.used + 1) // 2 + 1

    def _are_titles(self, lines: Sequence[Line], header: Line) -> bool:
        fitting = [line for line in lines if self._fits(line)]
        if any(set(map(folded, line.cells)) == set(map(folded, header.cells)) for line in fitting):
            return False
        sparse = all(line.filled < header.filled and line.filled <= max(2, self.used // 2) for line in fitting)
        if self.typed:
            rows = sum(self._is_row(line) and line.filled >= self.used for line in fitting)
            if sparse:
                return not all(map(self._is_row, fitting)) and (header.after_blank or not self._is_units(header, 2))
            parted = (header.after_blank and self.used <= 3) or not self._fits(lines[-1])
            return parted and 2 * rows < len(fitting) - self._is_row(lines[-1]) and not self._is_units(header, 2)
        if sparse and lines[0].cells[0]:
            worded = lines[0].is_prose or lines[0].is_note
            return worded or header.after_blank or (self.used > 2 and lines[0].filled == 1) or self.used > 3
        return (
            header.after_blank
            and not lines[-1].after_blank
            and lines[0].is_note
            and (lines[0].is_prose or len(lines) > 1)
        )

    def _has_row_names(self, first: int) -> bool:
        """R's write.table gives each row a name, and that column none."""
        top, rows = self.lines[first], [line for line in self.lines[first + 1 :] if line.width == self.width]
        labels = [line.cells[0] for line in rows]
        if top.typed or len(rows) < 2 or len(set(labels)) < len(labels) or self.lines[first + 1] is not rows[0]:
            return False
        if rows[0].after_blank or (self.typed and self._is_names(rows[0])):
            return False
        if all(line.text.startswith('"') for line in (top, *rows)):
            return True
        counted = len(rows) > 2 and labels[1:] == [str(n + (labels[0] == "1")) for n in range(1, len(rows))]
        return (
            "," not in top.text
            and top.width > 1
            and (counted or set(self.families[1:]) == {"number"} != {self.families[0]})
        )

    def _header_rows(self, first: int) -> int:
        if not self._has_header(first):
            return 0
        below = self.lines[first + 1 : first + 5]
        extra = len(list(itertools.takewhile(lambda line: self._is_units(line, 1), below)))
        return 1 + extra if extra < len(below) else 1

    def _is_units(self, line: Line, least: int) -> bool:
        """Whether it is a further header row. With `least` above 1, only its words can show that."""
        if "---" in line.text and all(_RULE.fullmatch(cell) for cell in line.cells if cell):
            return line.filled >= self.used or line.width == 1 or line.text.startswith("|")
        if not self._fits(line) or (line.is_comment and (line.filled < self.used or self.width < 3)):
            return False
        same, other = self._agreement(line)
        units = sum(bool(_UNIT.fullmatch(line.cells[index])) for index in other)
        if set(line.cells) == {"", "-"} and not line.cells[0]:  # Units, none of which applies.
            return self.typed and least == 1
        if same or not other:
            return False
        if least > 1:
            return 2 * units > len(other)
        unlabelled = not any(cell for cell, family in zip(line.cells, self.families, strict=False) if family == "text")
        distinct = len({line.cells[index] for index in other})
        return units > 0 or distinct > 1 or (unlabelled and self.width > 1 and (len(other) > 1 or line.filled == 1))

    def _has_header(self, first: int) -> bool:
        top, rest = self.lines[first], [line for line in self.lines[first + 1 :] if line.width == self.width]
        if self._is_known(top) or not self._fits(top):
            return self._is_known(top) or top.typed < top.filled
        if not rest:
            return not top.typed and (self.like is None or bool(self.known)) and not self.options.names
        same, other = self._agreement(top)
        if top.cells[: top.used] == [str(number) for number in range(top.used)] and "text" in self.families[: top.used]:
            return top.used > 1 or not self.typed
        if (other and not same) or self._is_numbered(top, quietly=bool(other)):
            return True
        if same:
            # A column of mixed values says nothing about the first one.
            pure = [
                i
                for i in other
                if sum(line.families[i] == top.families[i] for line in rest[:50]) <= len(rest[:50]) // 20
            ]
            if len(pure) >= len(same) or (pure and pure[0] < same[0]):
                return True
            if pure and self.like is None:
                what = (
                    f"this line may be a header or a row: it has {quoted(top.cells[pure[0]])} above a column of "
                    f"{self.families[pure[0]]}s, but {quoted(top.cells[same[0]])} too."
                )
                raise LineError.of(top.number, what, "Pass header=True or header=False.", header=...)
            return False
        if self.like is not None:
            return bool(self.known)
        above_values = [
            cell for cell, family in zip(top.cells, self.families, strict=False) if family not in ("text", "missing")
        ]
        if above_values and top.cells[0]:  # A row that lacks its numbers, or a header that lacks those names.
            if not all(above_values):
                self._doubt_header(top, is_header=False)
            return False
        return self._has_text_header(top, rest)

    def _has_text_header(self, top: Line, rest: Sequence[Line]) -> bool:
        """Where no column tells by its type, a first line is a header unless its cells are like those below."""
        rest = [line for line in rest[:200] if list(map(folded, line.cells)) != list(map(folded, top.cells))]
        filled = [index for index, cell in enumerate(top.cells[: self.width]) if cell]
        recurring = sum(any(line.cells[index] == top.cells[index] for line in rest) for index in filled)
        often = sum(sum(line.cells[index] == top.cells[index] for line in rest) > 1 for index in filled)
        if (
            recurring + often > len(filled)
            or 2 * recurring > len(filled)
            or (top.typed and not self.typed and top.typed == top.filled > 1)
        ):
            return False
        coded = [index for index in filled if re.search(r"\d\d|@|://", top.cells[index])]
        shapes = [Counter(shape_of(line.cells[index][:80]) for line in rest[:20]) for index in coded]
        alike = any(counts[shape_of(top.cells[i][:80])] for i, counts in zip(coded, shapes, strict=True))
        if alike or 2 * often >= len(filled) > 0 or self.options.names:
            self._doubt_header(top, is_header=False)
            return False
        looks_like_data = recurring or any(len(cell) > 100 or "@" in cell or "://" in cell for cell in top.cells)
        if looks_like_data or not (self.doubts or stands_out(top, rest)):
            self._doubt_header(top, is_header=True)
        return True

    def _is_numbered(self, line: Line, *, quietly: bool = False) -> bool:
        """Whether its numbers are years, or count up as pandas' names do, over columns of other values."""
        columns = [index for index, family in enumerate(line.families[: self.width]) if family == "number"]
        rows = [row for row in self.body if row is not line]
        if not columns or not rows or not all(re.fullmatch(r"[0-9]{1,6}", line.cells[index]) for index in columns):
            return False
        values = [int(line.cells[index]) for index in columns]
        steps = {b - a for a, b in itertools.pairwise(values)}
        if not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
            return False
        below = [[row.cells[index] for row in rows if row.families[index] == "number"] for index in columns]
        wholes = [sum(cell.lstrip("-").isdigit() for cell in cells) for cells in below]
        fractions = any(below) and all(2 * whole <= len(cells) for whole, cells in zip(wholes, below, strict=True))
        if all(1700 <= value <= 2200 for value in values):
            if any(2 * sum(bool(_YEAR.fullmatch(cell)) for cell in cells) > len(cells) for cells in below):
                return False
            verdict = sure = len(values) > 2 or (len(values) == 2 and (fractions or max(map(abs, steps)) <= 10))
            if len(values) == 1 and any(below):
                # One year shows itself only against values of quite another size or kind.
                verdict = sure = fractions and not any(re.match(r"\d{4}", cell) for cell in below[0]) and not wholes[0]
        elif values == list(range(len(values))) and len(values) == line.filled:
            verdict = sure = (fractions and len(values) > 2) or (
                not line.cells[0] and all(row.cells[0] for row in rows)
            )
            if not (sure or (fractions and len(values) > 1)):
                return False
        elif (
            len(steps) == 1 and len(values) > 2 and (fractions or (line.families[0] == "text" and values[0] in (0, 1)))
        ):
            verdict, sure = fractions and not any(wholes) and min(values) > 1, False
        else:
            return False
        if not sure and not quietly:
            self._doubt_header(line, is_header=verdict)
        return verdict
