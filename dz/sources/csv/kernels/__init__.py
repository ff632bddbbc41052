"""The kernels that parse a segment of a CSV file, and what they and their caller agree on."""

from dz.core.kernels.library import KernelLibrary

LIBRARY = KernelLibrary("dz.sources.csv.kernels.table", "dz.sources.csv.kernels.texts")

WHOLE, FRACTION, TEXT, UNUSED = range(4)  # How a column is read.
IRREGULAR = -1

# The parts of a cell's key, which `texts` describes.
LONG, SHORT = 0xF7, 0xF8
PLACE_BITS = 28
MAX_BYTES = 1 << PLACE_BITS  # Of the data that keys point into.


def short_key(text: bytes) -> int:
    """The key of up to seven bytes."""
    return int.from_bytes(text.ljust(7, b"\0") + bytes([SHORT + len(text)]), "little", signed=True)
