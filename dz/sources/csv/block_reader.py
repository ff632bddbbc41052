"""Reading one block of a file as segments of whole records.

A task finds the ends of its block by looking a little way back from each, which is right unless a quoted cell is longer
than that. It reports where it began and ended, so that the wrong ones can be read again.
"""

import contextlib
from collections.abc import Iterator

from dz.core.units import ceil_div
from dz.sources.csv.footer import Footer, find_footer
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.options import TAIL_BYTES, CsvOptions
from dz.sources.csv.records import Records, line_ends, segments
from dz.sources.text_files.blocks import SEGMENT_BYTES, FileBlock
from dz.sources.text_files.content import FileContent
from dz.sources.text_files.limits import MAX_ROW_BYTES


class BlockReader:
    """The segments of a block. `start` and `end` are the offsets that they cover, and `footer` is set once they do."""

    def __init__(
        self,
        content: FileContent,
        layout: FileLayout,
        block: FileBlock,
        options: CsvOptions,
        block_bytes: int,
        segment_bytes: int,
    ) -> None:
        self.content, self.layout, self.options, self.segment_bytes = content, layout, options, segment_bytes
        self.footer = Footer(0, [])
        self.bytes_read = 0
        self.start = self.end = self._table_end = layout.start
        if content.seekable:
            self._table_end = content.file.size
            self._look_back = min(max(block_bytes // 64, 64), 64 << 10)
            self._tail_start = max(layout.start, content.file.size - TAIL_BYTES)
            end = self._record_start(block.stop)
            if end >= self._tail_start:
                self._find_footer()
            self.start = min(block.start, self._table_end) if block.starts_record else self._record_start(block.start)
            self.end = max(self.start, min(end, self._table_end))

    @property
    def is_last(self) -> bool:
        return not self.content.seekable or self.end == self._table_end

    @property
    def bytes_left(self) -> int:
        """About how much of the file is still unread, for a block that is all of it."""
        return self.content.file.size - (self.bytes_read if self.content.seekable else self.content.streamed_bytes)

    def __iter__(self) -> Iterator[bytes]:
        if self.content.seekable:
            supply = segments(self._own_bytes(), self.layout.dialect, self._later_bytes())
        else:
            supply = segments(self._streamed_bytes(), self.layout.dialect)
        for segment in supply:
            self.bytes_read += len(segment)
            yield segment
        if self.content.seekable:
            self.end = self.start + self.bytes_read

    def _find_footer(self) -> None:
        size = self.content.file.size
        tail = self.content.read(self._tail_start, size)
        self.footer = find_footer(tail, self.layout, self.options, whole=self._tail_start == self.layout.start)
        self._table_end = size - self.footer.size

    def _record_start(self, offset: int) -> int:
        """Most likely the first record start at or after `offset`."""
        if not self.layout.start < offset < self._table_end:
            return min(max(offset, self.layout.start), self._table_end)
        first, ahead = max(self.layout.start, offset - self._look_back), max(self._look_back // 4, 256)
        while True:
            stop = min(offset + ahead, self._table_end)
            window = self.content.read(first, stop)
            # The last byte is left out, since it may be the CR of a CRLF.
            ends = Records(window, self.layout.dialect).ends + first
            if not ((ends >= offset) & (ends < stop)).any() and ahead > 4 * self._look_back:
                ends = line_ends(window) + first + 1
            if len(found := ends[(ends >= offset) & (ends < stop)]):
                return int(found[0])
            if stop == self._table_end or ahead > MAX_ROW_BYTES:
                return stop
            ahead = min(4 * ahead, MAX_ROW_BYTES + 2)

    def _own_bytes(self) -> Iterator[bytes]:
        """The block, in even steps."""
        size = self.end - self.start
        step = max(1, ceil_div(size, max(1, round(size / self.segment_bytes))))
        for start in range(self.start, self.end, step):
            yield self.content.read(start, min(start + step, self.end))

    def _later_bytes(self) -> Iterator[bytes]:
        """What follows the block, in growing steps, for a last record that runs on."""
        self._find_footer()
        start, step = self.end, 4 * self._look_back
        while start < self._table_end:
            yield self.content.read(start, min(start + step, self._table_end))
            start, step = start + step, min(4 * step, SEGMENT_BYTES)

    def _streamed_bytes(self) -> Iterator[bytes]:
        """All below the header. The tail is held back until the end shows whether it has notes."""
        held, skip, whole = b"", self.layout.start, True
        with contextlib.closing(self.content.stream(self.segment_bytes)) as chunks:
            for chunk in chunks:
                held, skip = held + chunk[skip:], max(0, skip - len(chunk))
                if len(held) > TAIL_BYTES and (not whole or len(held) > self.segment_bytes // 2):
                    yield held[:-TAIL_BYTES]
                    held, whole = held[-TAIL_BYTES:], False
        whole = whole and len(held) <= TAIL_BYTES
        self.footer = find_footer(held[-TAIL_BYTES:], self.layout, self.options, whole=whole)
        yield held[: len(held) - self.footer.size]
