"""The `storage_options` that dz reads itself. They travel with a location, and so reach the workers."""

import math
import random
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dz.errors import ArgumentError


@dataclass(frozen=True)
class StorageSettings:
    """How often a request is tried, and how long a silent writer keeps its lease.

    `retry_delay` is the first pause in seconds. Each later one is twice as long, up to 32 times the first.
    """

    retry_attempts: int = 8
    retry_delay: float = 0.5
    lease_seconds: float = 30.0

    def pause(self, failures: int) -> float:
        """The seconds before the next attempt, spread so that workers which failed together do not retry together."""
        return self.retry_delay * 2.0 ** min(failures - 1, 5) * random.Random().uniform(0.75, 1.25)


def split_options(options: Mapping[str, Any]) -> tuple[StorageSettings, dict[str, Any]]:
    """dz's own settings, and the rest for the filesystem."""
    rest = dict(options)
    own: dict[str, Any] = {}
    for name, default in asdict(StorageSettings()).items():
        value = rest.pop(name, default)
        try:
            own[name] = type(default)(value)
        except (TypeError, ValueError, OverflowError):
            own[name] = 0
        if not 0 < own[name] < math.inf:
            raise ArgumentError(f'storage_options["{name}"]: expected a number above 0, found {value!r}.')
    return StorageSettings(**own), rest
