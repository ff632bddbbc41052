"""From a file to chunks of whole lines, and from one line to its object."""

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from dz.errors import SourceError, quoted
from dz.sources.text_files.content import HEAD_BYTES, FileContent
from dz.sources.text_files.encoding import wide_encoding
from dz.sources.text_files.limits import MAX_ROW_BYTES
from dz.sources.text_files.problems import LineError
from dz.storage import File

MAX_DEPTH = 32  # Of objects and lists within each other, the row included.

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|$)', re.DOTALL)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DOCUMENT = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1


def open_content(file: File) -> FileContent:
    """A file's text as UTF-8. One JSON document is refused, lest `on_error="skip"` take some of its lines for rows."""
    content = FileContent(file, "utf-8")
    if wide := wide_encoding(content.head(4096)):
        content = FileContent(file, wide)
    if _DOCUMENT.match(content.head(4096).removeprefix(codecs.BOM_UTF8)):
        raise SourceError(
            f"{file} starts with a list, or with an object of several lines, and read_json takes one object on each "
            'line. Load it with pandas.read_json, and use dz.from_pandas or to_json(orient="records", lines=True).'
        )
    return content


def chunks(content: FileContent, start: int, stop: int, size: int) -> Generator[bytes, None, None]:
    """The lines that start from `start` up to `stop`, about `size` bytes at a time, each with its line feed.

    A file that cannot be cut belongs to its first block. A `LineError` counts lines from the start of the block.
    """
    if content.seekable:
        pieces = _own_bytes(content, start, stop, size)
    elif start == 0:
        pieces = content.stream(size)
    else:
        return
    held, count = b"", 0
    with contextlib.closing(pieces):
        for piece in pieces:
            first_end = piece.find(b"\n")
            if len(held) + (len(piece) if first_end < 0 else first_end) > MAX_ROW_BYTES:
                what = f"the line is longer than {MAX_ROW_BYTES >> 20} MiB, the limit."
                raise LineError.of(count, what, "Check that the file has one object on each line.")
            if cut := piece.rfind(b"\n") + 1:
                yield _without_marks(held + piece[:cut])
                held, count = b"", count + count_feeds(piece)
            held += piece[cut:]
    if held:
        yield _without_marks(held + b"\n")


def _own_bytes(content: FileContent, start: int, stop: int, size: int) -> Generator[bytes, None, None]:
    def line_start(offset: int) -> int:
        """The first at or after `offset`, or else a place within a line that is too long."""
        position, step = offset - 1, HEAD_BYTES
        while 0 <= position < min(content.file.size, offset + MAX_ROW_BYTES):
            data = content.read(position, min(position + step, content.file.size))
            if (found := data.find(b"\n")) >= 0:
                return position + found + 1
            position, step = position + len(data), 2 * step
        return max(position, 0)

    first, last = line_start(start), content.file.size if stop >= content.file.size else line_start(stop)
    for position in range(first, last, size):
        yield content.read(position, min(position + size, last))


def _without_marks(lines: bytes) -> bytes:
    """Joining files leaves their byte order marks at the starts of lines."""
    if lines.isascii():
        return lines
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def count_feeds(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def numbered(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, counted from 0."""
    return ((number, line) for number, line in enumerate(chunk.split(b"\n")) if line.strip(b" \t\r"))


def halves(chunk: bytes) -> tuple[bytes, bytes]:
    """Whole lines in two parts. The second is empty only if there is one line."""
    middle = len(chunk) // 2
    cut = chunk.rfind(b"\n", 0, middle) + 1 or chunk.find(b"\n", middle) + 1
    return chunk[:cut], chunk[cut:]


def decode(line: bytes) -> dict[str, Any]:
    """A line's object. Raises a `ValueError` that says what is wrong with it."""
    if line.count(b"[") + line.count(b"{") > MAX_DEPTH and _depth(line) > MAX_DEPTH:
        raise ValueError(f"its objects and lists nest more than {MAX_DEPTH} deep, the limit")
    try:
        text = line.decode()
        row = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeDecodeError:
        raise ValueError("its bytes are not UTF-8") from None
    except UnicodeEncodeError as error:
        raise ValueError(f"{error.object[error.start]!a} is half of a character") from None
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20].strip()
        raise ValueError(f"it is not JSON ({error.msg}: character {error.pos + 1:,}, in {quoted(near)})") from None
    if not isinstance(row, dict):
        raise ValueError(f"expected an object, found {quoted(text.strip())}")
    return row


def _depth(line: bytes) -> int:
    brackets = np.frombuffer(_STRING.sub(b"", line), np.uint8)
    return int(np.cumsum(_DEPTH_STEPS[brackets], dtype=np.int32).max(initial=0))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = next(a for a, b in itertools.pairwise(sorted(key for key, _ in pairs)) if a == b)
        raise ValueError(f"an object has the key {quoted(repeated)} twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
