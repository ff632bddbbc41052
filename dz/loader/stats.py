"""What a loader has done."""

import threading
from dataclasses import dataclass, replace


@dataclass
class Stats:
    """Totals over all of a loader's epochs in this process.

    Attributes
    ----------
    rows, batches
        Handed out, without padding.
    bytes, requests
        Read from storage, past the cache.
    cache_hits
        Reads that the cache served.
    wait_seconds
        How long the caller waited for batches.
    fetch_seconds
        Time in reads, added over threads. Many run at once in a bucket, so it can exceed the time that has passed.
    stall_seconds
        Time that the decoding threads spent reading or waiting for a read, added over those threads.
    decode_seconds
        Time that they spent decoding, shuffling, expanding and transforming. Storage is what limits a loader if
        `stall_seconds` is the larger of the two.
    """

    rows: int = 0
    batches: int = 0
    bytes: int = 0
    requests: int = 0
    cache_hits: int = 0
    wait_seconds: float = 0.0
    fetch_seconds: float = 0.0
    stall_seconds: float = 0.0
    decode_seconds: float = 0.0


class Meter:
    """Counts from many threads. The caller's own thread adds to `rows`, `batches` and `wait_seconds` directly."""

    def __init__(self) -> None:
        self.stats = Stats()
        self._lock = threading.Lock()
        self._quick = 1.0  # The share of recent reads that the page cache could have served.

    def snapshot(self) -> Stats:
        return replace(self.stats)

    def read(self, size: int, seconds: float, requests: int = 1) -> None:
        with self._lock:
            self.stats.bytes += size
            self.stats.requests += requests
            self.stats.fetch_seconds += seconds
            quick = seconds < 3e-4 + size * 2e-9
            self._quick += (quick - self._quick) * (1 if self.stats.requests == requests else 0.1)

    def hit(self) -> None:
        with self._lock:
            self.stats.cache_hits += 1

    def worked(self, seconds: float, stalled: float = 0.0) -> None:
        """A decoding thread took `seconds`, of which it was `stalled` for some."""
        with self._lock:
            self.stats.decode_seconds += seconds - stalled
            self.stats.stall_seconds += stalled

    @property
    def slow(self) -> bool:
        """Whether reads take longer than the page cache would, as from a cold disk or a network filesystem."""
        return self._quick < 0.05
