"""Slowing all requests of a process to the rate that a server takes."""

import logging
import threading
import time

_log = logging.getLogger(__name__)

_RECOVERY = 0.9  # What a success leaves of the spacing. At a server's limit, about one request in eight is refused.


class Throttle:
    """The least time between the starts of two requests: doubled by a 429 or 503, and shortened by each success.

    Every worker has its own, and they share a bucket's rate as TCP connections share a line, with no word between them.

    Attributes
    ----------
    spacing
        In seconds; 0 while the server has not complained.
    successes
        A count of the requests that got through.
    """

    def __init__(self, retry_delay: float) -> None:
        self._least_spacing, self._most_spacing = retry_delay / 500, 4 * retry_delay
        self.spacing, self.successes = 0.0, 0
        self._last_start = self._last_slowed = float("-inf")
        self._turn = threading.Lock()

    def wait(self) -> float:
        """Wait for a request's turn, and return the time at which it begins."""
        if not self.spacing:
            return time.monotonic()
        with self._turn:
            time.sleep(max(0.0, self._last_start + self.spacing - time.monotonic()))
            self._last_start = time.monotonic()
            return self._last_start

    def slow_down(self, began: float) -> None:
        """A request that began before the last slowing says nothing about the present rate."""
        if began > self._last_slowed:
            self._last_slowed = time.monotonic()
            self.spacing = min(self._most_spacing, 2 * max(self.spacing, self._least_spacing))
            _log.debug("The server is busy, so requests now start %.3f s apart", self.spacing)

    def speed_up(self) -> None:
        self.successes += 1
        self.spacing = self.spacing * _RECOVERY if self.spacing > self._least_spacing else 0.0
