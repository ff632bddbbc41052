"""The limits that every text file must keep."""

MAX_ROW_BYTES = 32 << 20  # And so of a cell.
MAX_SKIPPED = 100_000  # Each is listed in the store's manifest.
