"""The backend for a URL: one for each filesystem and set of options in a process."""

import os
import pickle
import threading
from collections.abc import Hashable, Mapping
from typing import Any

from dz.errors import DzError
from dz.storage.backend import Backend, RefusedError
from dz.storage.secrets import scrub

_backends: dict[Hashable, Backend] = {}
_making = threading.Lock()
# A forked child never uses its parent's connections, and keeps them so that no finaliser closes them.
_inherited: list[Backend] = []


def backend_for(url: str, options: Mapping[str, Any]) -> Backend:
    from fsspec.config import conf

    protocol, _, rest = url.partition("://")
    if conf:
        options = {**conf.get(protocol, {}), **(conf.get("gcs", {}) if protocol == "gs" else {}), **options}
    # Other filesystems take a host, a login or the archive that they open from the URL.
    host = "" if protocol == "gs" else (rest.partition("/")[0], rest.partition("::")[2])
    key = protocol, host, *((name, _frozen(value)) for name, value in options.items())
    if backend := _backends.get(key):
        return backend
    with _making:
        if key not in _backends:
            _backends[key] = _make(protocol, url, options)
        return _backends[key]


def _frozen(value: object) -> Hashable:
    """By content, since every task on a worker brings a copy of its own."""
    if value is None or isinstance(value, str | int | float):
        return value
    try:
        return pickle.dumps(value)
    except Exception:
        return id(value), repr(value)


def _make(protocol: str, url: str, options: Mapping[str, Any]) -> Backend:
    try:
        if protocol == "gs":
            from dz.storage.gcs import GcsBackend

            return GcsBackend(options)
        if protocol in ("http", "https"):
            from dz.storage.web import WebBackend

            return WebBackend(options)
        from dz.storage.generic import GenericBackend

        return GenericBackend(url, options)
    except DzError:
        raise
    except Exception as error:
        problem = scrub(f"{type(error).__name__}: {error}", url, options).rstrip(". ")
    raise RefusedError(f"its filesystem does not open ({problem}). Check the URL, the credentials and storage_options")


def _start_afresh() -> None:
    global _making
    _making = threading.Lock()
    _inherited.extend(_backends.values())
    _backends.clear()


os.register_at_fork(after_in_child=_start_afresh)
