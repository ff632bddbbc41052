"""Child processes that end with their test, and waiting for what they do."""

import contextlib
import os
import signal
import subprocess
import time


def wait_until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def started(command, **options):
    """A process in a group of its own, all of which is killed at the end."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
