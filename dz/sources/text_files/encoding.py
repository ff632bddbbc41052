"""From bytes to text. Where the user names no encoding, charset-normalizer chooses it."""

import codecs
import math
import re
from collections.abc import Sequence

# What stands in `to_utf8`'s result for a byte that could not be decoded: a lone surrogate, which UTF-8 never holds.
UNDECODABLE = re.compile(rb"\xed[\xb2\xb3]")

_ASCII_BASED = ("utf_8", "cp1252")


def _best_match(data: bytes, candidates: Sequence[str], judged_bytes: int) -> str | None:
    from charset_normalizer import from_bytes

    matches = from_bytes(
        data,
        steps=1,
        chunk_size=judged_bytes,
        threshold=math.inf,
        cp_isolation=list(candidates),
        preemptive_behaviour=False,
    )
    best = matches.best()
    return None if best is None else codecs.lookup(best.encoding).name


def wide_encoding(head: bytes) -> str | None:
    """The UTF-16 or UTF-32 that a file's first bytes are in, if any. A delimiter or line end has a NUL in those."""
    if b"\0" not in head:
        return None
    candidates = [*_ASCII_BASED, "utf_16", "utf_32"]  # The last two need a byte order mark.
    if head.rstrip(b"\0").count(0) > len(head) // 8:  # Nearly any bytes with a stray NUL are also Chinese in UTF-16.
        candidates += ["utf_16_le", "utf_16_be"]
    # The library refuses bytes that end within a character, so they must not end with the first of a surrogate pair.
    end = len(head)
    while end > 4 and re.search(rb"[\xd8-\xdb]", head[end - 2 : end]):
        end -= 4
    found = _best_match(head[:end], candidates, judged_bytes=1024)
    return None if found in ("utf-8", "cp1252") else found


def encoding_of(lines: bytes) -> str | None:
    """`"utf-8"` or `"cp1252"` for whole lines, or nothing if they are neither."""
    # Judged by how much it looks like prose, valid UTF-8 that is rich in signs would pass for Windows-1252.
    return "utf-8" if lines.isascii() else _best_match(lines, _ASCII_BASED, judged_bytes=1)


def readable(line: bytes, encoding: str | None) -> str:
    """A line as text, for detection. Bytes that fit no encoding are refused later, when they are parsed."""
    return line.decode(encoding or encoding_of(line) or "utf-8", "replace").lstrip("\ufeff")


def to_utf8(lines: bytes, encoding: str) -> bytes:
    """Whole lines as UTF-8, without the byte order marks that joining files leaves at their starts."""
    lines = lines.decode(encoding, "surrogateescape").encode(errors="surrogatepass")
    return re.sub(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+", b"", lines) if codecs.BOM_UTF8 in lines else lines
