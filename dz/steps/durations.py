"""Durations as users write them."""

import datetime
import math
import re
from typing import Any

import numpy as np

_DURATION = re.compile(r"\s*(\d+\.?\d*)?\s*([a-z]+?)s?\s*", re.IGNORECASE)
_SECONDS = {"w week": 604800, "d day": 86400, "h hr hour": 3600, "m min minute": 60, "s sec second": 1}
_NANOSECONDS: dict[str, float] = {
    name: seconds * 10**9 for names, seconds in _SECONDS.items() for name in names.split()
}
_SMALL_UNITS = {"ms": 10**6, "us": 10**3, "ns": 1}


def nanoseconds(duration: Any) -> float:
    """NaN for what is no duration."""
    if isinstance(duration, datetime.timedelta):
        duration = duration.to_timedelta64() if hasattr(duration, "to_timedelta64") else np.timedelta64(duration)
    if isinstance(duration, np.timedelta64):
        return int(duration.astype("m8[ns]").astype(np.int64))
    found = _DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if not found or found[2] == "M":
        return math.nan
    unit = _SMALL_UNITS.get(duration.strip()[-2:].lower()) if len(found[2]) == 1 else None
    return float(found[1] or 1) * (unit or _NANOSECONDS.get(found[2].lower(), math.nan))
