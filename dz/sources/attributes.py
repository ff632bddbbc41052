"""Attributes that change what an array's numbers mean: those of the CF conventions, of xarray and of MATLAB."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dz.core.schema import Array
from dz.errors import DzWarning, SourceError, printable, quoted

_MISSING = ("_FillValue", "missing_value")
_PACKING = ("scale_factor", "add_offset")
_RANGE = ("valid_range", "valid_min", "valid_max")
_TEXT = ("_Unsigned", "units", "calendar", "dtype", "MATLAB_class")
_MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")
_UNITS = {
    "D": "days?|d",
    "h": "hours?|hrs?|h",
    "m": "minutes?|mins?",
    "s": "seconds?|secs?|s",
    "ms": "milliseconds?|ms",
    "us": "microseconds?|us",
    "ns": "nanoseconds?|ns",
}
_EPOCH = re.compile(
    r"(?P<year>\d{1,4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"(?:[ T]+(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?)?)?"
    r" *(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?"
)
_NAT = np.iinfo(np.int64).min


def meaningful_attributes(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Those that `decode_values` would act on: text as `str`, and the others as flat arrays."""
    found: dict[str, Any] = {}
    for name in (*_MISSING, *_PACKING, *_RANGE, *_TEXT) if dtype.kind in "iuf" else ("MATLAB_class",):
        if attributes.get(name) is not None and (values := np.ravel(attributes[name])).size:
            text = values[0].decode("latin-1") if isinstance(values[0], bytes) else str(values[0])
            found[name] = text.strip() if name in _TEXT else values
    is_time, is_duration = " since " in found.get("units", ""), found.get("dtype", "").startswith("timedelta64")
    idle = {name: name in found and str(found[name]).lower() in ("[nan]", "['nan']") for name in _MISSING}
    idle["_Unsigned"] = (dtype.kind, found.get("_Unsigned", "").lower()) not in (("i", "true"), ("u", "false"))
    idle["units"] = not is_time and not is_duration
    idle["calendar"] = not is_time
    idle["dtype"] = found.get("dtype") != "bool" and not is_duration
    return {name: value for name, value in found.items() if not idle.get(name)}


def undecoded_warnings(attributes: Mapping[str, Mapping[str, Any]], place: object) -> list[DzWarning]:
    """`attributes` has the meaningful ones of each array."""
    named = [f"{quoted(key)} ({', '.join(found)})" for key, found in attributes.items() if found]
    matlab = any("MATLAB_class" in found for found in attributes.values())
    message = (
        f"{place}: dz gives the values as they are stored, but attributes change their meaning in {len(named):,} of "
        f"the arrays: {', '.join(named[:8])}{', …' if named[8:] else ''}. "
        f"{'MATLAB stores the axes in reverse. ' if matlab else ''}Pass decode=True to apply them."
    )
    return [DzWarning(message, hint={"decode": True})] if named else []


def decode_values(stored: Array, attributes: Mapping[str, Any], place: object) -> Array:
    """What the values mean. The result's dtype does not depend on them, and its axes are as they were."""
    try:
        return _decode(stored, attributes) if attributes else stored
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise SourceError(
            f"{place} cannot be decoded: {printable(error)}. Leave it out with keys=, or read it without decode=True.",
            hint={"keys": ...},
        ) from None


def _decode(stored: Array, attributes: Mapping[str, Any]) -> Array:
    matlab_class = attributes.get("MATLAB_class")
    if matlab_class and not _MATLAB_NUMBERS.fullmatch(matlab_class):
        raise ValueError(f"MATLAB's class {quoted(matlab_class)} is not numbers")
    if "NAME" in attributes:
        raise ValueError("it is a dimension of netCDF, which has no values")
    if matlab_class == "logical" or attributes.get("dtype") == "bool":
        return stored.astype(bool)
    values = stored
    if "_Unsigned" in attributes:
        values = stored.astype(f"{'u' if stored.dtype.kind == 'i' else 'i'}{stored.dtype.itemsize}")
    missing = np.zeros(stored.shape, bool)
    for name in attributes.keys() & _MISSING:
        for marker in _numbers(attributes[name], stored.dtype):
            missing |= (stored == marker) | (values == marker)
    unpacked = _unpack(values, attributes)
    for name in attributes.keys() & _RANGE:
        limits = _numbers(attributes[name], stored.dtype)
        # Limits are in the stored units, but some files give floats for packed whole numbers, and mean unpacked ones.
        compared = unpacked if limits.dtype.kind == "f" and stored.dtype.kind != "f" else values
        limits = limits.astype(values.dtype) if limits.dtype == stored.dtype else limits
        missing |= (compared < limits[0]) & (name != "valid_max")
        missing |= (compared > limits[-1]) & (name != "valid_min")
    if "units" in attributes:
        return _times(unpacked, missing | np.isnan(unpacked) | (unpacked == _NAT), attributes)
    if not attributes.keys() & {*_MISSING, *_RANGE}:
        return unpacked
    floats = unpacked.astype(np.promote_types(unpacked.dtype, np.float32))
    if unpacked.dtype.kind != "f" and (np.abs(floats[~missing]) >= 2**53).any():
        raise ValueError("marking its missing values takes float64, which would change its large whole numbers")
    floats[missing] = np.nan
    return floats


def _numbers(attribute: Array, stored: np.dtype[Any]) -> Array:
    """Numbers to compare with stored ones. 1e20 is another number in float32 than in float64."""
    numbers = attribute if attribute.dtype.kind in "iuf" else attribute.astype(np.float64)
    with np.errstate(over="ignore"):
        return numbers.astype(stored) if stored.kind == "f" else numbers


def _unpack(values: Array, attributes: Mapping[str, Any]) -> Array:
    """In float32 if the attributes are, and it holds the stored numbers; otherwise in float64."""
    if not (given := [attributes[name].dtype for name in _PACKING if name in attributes]):
        return values
    dtype = np.promote_types(values.dtype, np.float32 if all(each.char == "f" for each in given) else np.float64)
    scale = np.asarray(attributes.get("scale_factor", 1), dtype).item()
    offset = np.asarray(attributes.get("add_offset", 0), dtype).item()
    with np.errstate(over="ignore"):  # Only a marker of missing values is that large.
        return np.asarray(values.astype(dtype) * scale + offset)


def _times(numbers: Array, missing: Array, attributes: Mapping[str, Any]) -> Array:
    unit, _, epoch = attributes["units"].partition(" since ")
    code = next((code for code, names in _UNITS.items() if re.fullmatch(names, unit.strip().lower())), None)
    if code is None:
        raise ValueError(f"{quoted(unit)} is not a unit of time with a fixed length")
    unit_ns = int(np.array(1, f"m8[{code}]").astype("m8[ns]").astype(np.int64))
    epoch_units, epoch_ns = divmod(_epoch_ns(epoch.strip(), attributes) if epoch else 0, unit_ns)
    numbers = np.where(missing, 0, numbers)
    if (np.abs(numbers[~missing].astype(np.float64) + epoch_units) >= 2**63 // unit_ns - 2).any():
        raise ValueError("it has times outside the years 1678 to 2261")
    whole = numbers.astype(np.int64)
    nanoseconds = (whole + epoch_units) * unit_ns + epoch_ns
    if numbers.dtype.kind == "f":
        nanoseconds += np.rint((numbers.astype(np.float64) - whole) * unit_ns).astype(np.int64)
    return np.where(missing, _NAT, nanoseconds).view("M8[ns]" if epoch else "m8[ns]")


def _epoch_ns(epoch: str, attributes: Mapping[str, Any]) -> int:
    match = _EPOCH.fullmatch(epoch)
    if not match:
        raise ValueError(f"{quoted(epoch)} is not a date")
    part = match.groupdict("0")
    day = np.datetime64(f"{part['year']:0>4}-{part['month']:0>2}-{part['day']:0>2}")
    # The standard calendar is the Julian one before this day.
    calendars = ("proleptic_gregorian", *(("standard", "gregorian") if day >= np.datetime64("1582-10-15") else ()))
    if (calendar := attributes.get("calendar", "standard").lower()) not in calendars:
        raise ValueError(f"days since {day} in the calendar {quoted(calendar)} are not NumPy's days")
    zone_minutes = int(part["zone_hours"]) * 60 + int(part["zone_minutes"])
    minutes = (int(day.astype(np.int64)) * 24 + int(part["hour"])) * 60 + int(part["minute"])
    minutes += zone_minutes if part["sign"] == "-" else -zone_minutes
    return (minutes * 60 + int(part["second"])) * 10**9 + int(f"{part['fraction']:0<9.9}")
