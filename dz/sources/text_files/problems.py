"""What a task has to say about lines of a file, before it knows their true numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from dz.errors import DzWarning, Hint, SourceError, printable, quoted
from dz.storage import File

LINES_SHOWN = 5


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bad input, or a guess. Its `line` counts from 0 at the start of the bytes in which it was found."""

    line: int
    what: str
    advice: str = ""
    options: dict[str, Any] = {}  # Those that the advice names. JSON has no `...`, so `None` stands for it.
    column: str | None = None

    @staticmethod
    def of(line: int, what: str, advice: str, column: str | None = None, **hint: Any) -> "Problem":
        options = {name: None if value is ... else value for name, value in hint.items()}
        return Problem(line, what, advice, options, column)

    def after(self, lines: int) -> "Problem":
        return msgspec.structs.replace(self, line=self.line + lines)

    @property
    def hint(self) -> Hint:
        return {name: ... if value is None else value for name, value in self.options.items()}

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {quoted(self.column)}"
        return f"line {self.line:,}{column}: {self.what} {self.advice}".rstrip()

    def error(self, file: object) -> SourceError:
        """For a problem whose line counts from 1 at the start of the file, as does `warning`."""
        return SourceError(f"{file}, {self}", hint=self.hint)

    def warning(self, file: object) -> DzWarning:
        return DzWarning(f"{file}, {self}", hint=self.hint)


class LineError(Exception):
    """A `Problem` that ends the reading. Whoever knows the true line turns it into a `SourceError`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem

    @staticmethod
    def of(line: int, what: str, advice: str, **hint: Any) -> "LineError":
        return LineError(Problem.of(line, what, advice, **hint))

    def after(self, lines: int) -> "LineError":
        return LineError(self.problem.after(lines))


class Excerpt(NamedTuple):
    """A line's number, and the start of its text."""

    line: int
    text: str


class LineTally(msgspec.Struct, omit_defaults=True):
    """How many lines there are of some sort, and the first few."""

    count: int = 0
    first: list[Excerpt] = []

    @staticmethod
    def of(lines: Sequence[Excerpt]) -> "LineTally":
        return LineTally(len(lines), sorted(lines)[:LINES_SHOWN])

    def add(self, later: "LineTally", offset: int) -> None:
        self.count += later.count
        self.first += [Excerpt(line + offset, text) for line, text in later.first[: LINES_SHOWN - len(self.first)]]

    def __str__(self) -> str:
        shown = ", ".join(f"line {line:,} {quoted(text, 60)}" for line, text in self.first)
        return shown + (f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else "")


def files_named(files: Sequence[File]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (with {len(files) - 1:,} more)"


def first_skipped(skipped: Sequence[Mapping[str, Any]]) -> str:
    return f"The first is {printable(skipped[0]['file'])}, line {skipped[0]['line']:,}: {skipped[0]['reason']}"
