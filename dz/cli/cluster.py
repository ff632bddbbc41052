"""The Dask client that `--workers` or `--scheduler` asks for."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

from dz.errors import DzError, printable

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def client_for(workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """None, for the threaded scheduler, if neither is given."""
    if workers is None and scheduler is None:
        yield None
        return
    from distributed import Client

    with contextlib.ExitStack() as stack:
        # Dask logs each cancelled task, and each connection that closes with it, with a traceback.
        stack.callback(logging.disable, logging.root.manager.disable)
        address = scheduler if workers is None else stack.enter_context(_local(workers))
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise DzError(
                f"No Dask scheduler answers at {printable(address)} ({error}). Check that one runs there, and that "
                "the address is like tcp://HOST:8786."
            ) from None
        stack.callback(logging.disable, logging.CRITICAL)
        yield client


def _local(workers: int) -> Any:
    from dask.system import CPU_COUNT
    from distributed import LocalCluster

    # Ctrl-C reaches every process of the terminal. Workers inherit this, and so are stopped by the client instead.
    in_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if in_main else None
    try:
        # Whoever reaches a scheduler can run code on it, so nothing listens beyond this machine.
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=max(1, CPU_COUNT // workers),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        )
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
