"""Durations and time zones as users write them."""

import datetime
import math
import re
import zoneinfo
from typing import Any

import numpy as np

from dz.core.schema import Array
from dz.steps.base import StepArgumentError

_DURATION = re.compile(r"\s*(\d+\.?\d*)?\s*([a-z]+?)s?\s*", re.IGNORECASE)
_SECONDS = {"w week": 604800, "d day": 86400, "h hr hour": 3600, "m min minute": 60, "s sec second": 1}
_NANOSECONDS: dict[str, float] = {
    name: seconds * 10**9 for names, seconds in _SECONDS.items() for name in names.split()
}
_SMALL_UNITS = {"ms": 10**6, "us": 10**3, "ns": 1}
_DAY_SECONDS = 86_400
# In seconds from 1970: the years that `datetime` has, less a margin for any zone's offset.
_DATETIME_RANGE = (-62_135_000_000, 253_402_000_000)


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


def zone_named(name: Any) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        raise StepArgumentError(
            f'time_features: there is no time zone {name!r}. Pass a name such as "Europe/Oslo". On a system that has '
            "no zones at all, install the package tzdata."
        ) from None


def local_times(times: Array, zone: zoneinfo.ZoneInfo) -> Array:
    """What the zone's clocks show at these times in UTC, to the second."""

    def offsets_at(seconds: Array) -> Array:
        moments = (datetime.datetime.fromtimestamp(at, zone) for at in seconds.clip(*_DATETIME_RANGE).tolist())
        return np.array([moment.utcoffset() for moment in moments], "m8[s]")

    utc = times.astype("M8[s]").reshape(-1)
    seconds = np.where(np.isnat(utc), 0, utc.view(np.int64))
    days, day_of_time = np.unique(seconds // _DAY_SECONDS, return_inverse=True)
    at_day_start = offsets_at(days * _DAY_SECONDS)
    offsets = at_day_start[day_of_time]
    # Only on a day when the clocks change must each time be looked up by itself.
    on_changing_day = (at_day_start != offsets_at((days + 1) * _DAY_SECONDS))[day_of_time]
    distinct, places = np.unique(seconds[on_changing_day], return_inverse=True)
    offsets[on_changing_day] = offsets_at(distinct)[places]
    return np.asarray(utc + offsets).reshape(times.shape)
