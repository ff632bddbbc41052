"""Which bytes each task reads.

A task finds the ends of its span by looking a little way back from each, which is right unless a quoted cell is longer
than that. It reports where it began and ended, so that the wrong ones can be read again.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dz.sources.csv.content import PACKED_SUFFIXES, Content
from dz.sources.csv.footer import Footer, find_footer
from dz.sources.csv.layout import Layout
from dz.sources.csv.options import MAX_ROW_BYTES, TAIL_BYTES, Options
from dz.sources.csv.records import Fault, Records, count_lines, line_ends, pieces
from dz.storage import File

PIECE_BYTES = 8 << 20
_FILES_A_TASK = 200


class Span(NamedTuple):
    """The records of a file that start from `start` up to `stop`. `exact` says that one does at `start`, on `line`."""

    part: int
    file: File
    start: int
    stop: int
    exact: bool = False
    line: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.stop >= self.file.size


def default_block(total: int) -> int:
    """Tasks enough for a small input to keep all cores busy, and few enough for a huge one to be tracked."""
    return min(max(total // 16, 1 << 20), max(PIECE_BYTES, min(total // 2000, 512 << 20)))


def plan_tasks(files: Sequence[File], block: int) -> list[list[Span]]:
    """Large files are cut evenly, and small ones share a task."""
    tasks: list[list[Span]] = []
    room = 0
    for part, file in enumerate(files):
        packed = file.location.public_url.lower().endswith(PACKED_SUFFIXES)
        count = 1 if packed else -(-file.size // block)
        if count > 1:
            cuts = [file.size * index // count for index in range(count + 1)]
            tasks += [[Span(part, file, start, stop)] for start, stop in itertools.pairwise(cuts)]
            room = 0
            continue
        weight = file.size * (4 if packed else 1)
        if weight >= room or len(tasks[-1]) == _FILES_A_TASK:
            tasks.append([])
            room = block
        tasks[-1].append(Span(part, file, 0, file.size))
        room -= weight
    return tasks


class Reader:
    """The pieces of a span. `start` and `end` are the offsets that they cover, and `footer` is set once they do."""

    def __init__(
        self, content: Content, layout: Layout, span: Span, options: Options, block: int, piece_bytes: int
    ) -> None:
        self.content, self.layout, self.options, self.piece_bytes = content, layout, options, piece_bytes
        self.footer = Footer()
        self.start = self.end = self._limit = layout.start
        if content.seekable:
            self._limit, self._look = content.file.size, min(max(block // 64, 64), 64 << 10)
            tail = max(layout.start, self._limit - TAIL_BYTES)
            if (end := self._boundary(span.stop)) >= tail:
                self._cut_footer()
            self.start = min(span.start, self._limit) if span.exact else self._boundary(span.start)
            self.end = max(self.start, min(end, self._limit))

    def _cut_footer(self) -> None:
        size = self.content.file.size
        tail = max(self.layout.start, size - TAIL_BYTES)
        data = self.content.read(tail, size)
        self.footer = find_footer(data, self.layout, self.options, whole=tail == self.layout.start)
        self._limit = size - self.footer.size

    def _boundary(self, offset: int) -> int:
        """Most likely the first record start at or after `offset`."""
        if not self.layout.start < offset < self._limit:
            return min(max(offset, self.layout.start), self._limit)
        first, ahead = max(self.layout.start, offset - self._look), max(self._look // 4, 256)
        while True:
            stop = min(offset + ahead, self._limit)
            window = self.content.read(first, stop)
            # The last byte is left out, since it may be the CR of a CRLF.
            ends = Records(window, self.layout.dialect).ends + first
            if not ((ends >= offset) & (ends < stop)).any() and ahead > 4 * self._look:
                ends = line_ends(window) + first + 1
            if len(found := ends[(ends >= offset) & (ends < stop)]):
                return int(found[0])
            if stop == self._limit or ahead > MAX_ROW_BYTES:
                return stop
            ahead = min(4 * ahead, MAX_ROW_BYTES + 2)

    def __iter__(self) -> Iterator[bytes]:
        content, dialect = self.content, self.layout.dialect
        if not content.seekable:
            yield from pieces(self._stream(), dialect)
            return
        at = self.start
        inside = content.between(self.start, self.end, self.piece_bytes)
        for piece in pieces(inside, dialect, self._beyond()):
            at += len(piece)
            yield piece
        self.end = at

    def _beyond(self) -> Iterator[bytes]:
        self._cut_footer()
        at, step = self.end, 4 * self._look
        while at < self._limit:
            yield self.content.read(at, at := min(at + step, self._limit))
            step = min(4 * step, PIECE_BYTES)

    def _stream(self) -> Iterator[bytes]:
        """All below the header. The tail is held back until the end shows whether it has notes."""
        held, skip, whole = b"", self.layout.start, True
        with contextlib.closing(self.content.chunks(self.piece_bytes)) as chunks:
            for chunk in chunks:
                held, skip = held + chunk[skip:], max(0, skip - len(chunk))
                if len(held) > TAIL_BYTES and (not whole or len(held) > self.piece_bytes // 2):
                    yield held[:-TAIL_BYTES]
                    held, whole = held[-TAIL_BYTES:], False
        whole = whole and len(held) <= TAIL_BYTES
        self.footer = find_footer(held[-TAIL_BYTES:], self.layout, self.options, whole=whole)
        yield held[: len(held) - self.footer.size]

    @property
    def is_last(self) -> bool:
        return not self.content.seekable or self.end == self._limit

    def true_line(self) -> int | None:
        """The line at `start`, by reading all before it; nothing if no record starts there.

        A `Fault` from here has its true line.
        """
        line, at = self.layout.first_line, self.layout.start
        before = self.content.between(at, self.start, self.piece_bytes)
        after = self.content.between(self.start, self._limit, 1 << 20)
        try:
            for piece in pieces(before, self.layout.dialect, after):
                line, at = line + count_lines(piece), at + len(piece)
        except Fault as fault:
            raise fault.after(line) from None
        return line if at == self.start else None
