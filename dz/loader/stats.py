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

    Examples
    --------
    >>> loader = dz.from_numpy({"x": np.arange(10)}).dataset().loader(4)
    >>> _ = list(loader)
    >>> loader.stats.rows, loader.stats.batches
    (10, 3)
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
    """Adds to `Stats` from many threads."""

    def __init__(self) -> None:
        self._stats = Stats()
        self._lock = threading.Lock()
        self.batch_bytes = 0  # Of what has been collated. Only the caller's thread adds to it.

    def snapshot(self) -> Stats:
        return replace(self._stats)

    def count_batch(self, rows: int, waited_seconds: float) -> None:
        # Only the caller's thread comes here, so it need not queue for the lock.
        self._stats.batches += 1
        self._stats.rows += rows
        self._stats.wait_seconds += waited_seconds

    def count_read(self, nbytes: int, seconds: float, requests: int = 1) -> None:
        with self._lock:
            self._stats.bytes += nbytes
            self._stats.requests += requests
            self._stats.fetch_seconds += seconds

    def count_hit(self) -> None:
        with self._lock:
            self._stats.cache_hits += 1

    def count_work(self, seconds: float, stalled_seconds: float = 0.0) -> None:
        """A task took `seconds`, some of them waiting for storage."""
        with self._lock:
            self._stats.decode_seconds += seconds - stalled_seconds
            self._stats.stall_seconds += stalled_seconds
