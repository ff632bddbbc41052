"""Sizes in bytes, as people write and read them."""

import re

from dz.errors import ArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: int | float | str, argument: str) -> int:
    """Bytes from a number or from text such as `"512MB"` (10**6) or `"2GiB"` (2**30)."""
    match = None if isinstance(size, bool) else _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(float(number) * (1024 if binary else 1000) ** power)
        if count > 0:
            return count
    raise ArgumentError(f'{argument}={size!r} is not a size. Pass a positive number of bytes, or text like "512MB".')


def format_bytes(count: float) -> str:
    """A size to three digits, such as `30.0 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    digits = 0 if unit == "B" or count >= 99.95 else 1 if count >= 9.995 else 2
    return f"{count:,.{digits}f} {unit}"


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` it takes to hold `count`."""
    return -(-count // size)
