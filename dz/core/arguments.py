"""Checks of the arguments that users pass."""

import operator
from typing import Any

from dz.errors import ArgumentError


def check_flag(value: object, argument: str) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{argument}={value!r} cannot work. Pass True or False.")
    return value


def check_int(value: Any, argument: str, least: int | None = None) -> int:
    """`value` as an `int`, if it is a whole number of any library's, and not below `least`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise ArgumentError(f"{argument} must be a whole number{bound}, not {value!r}.")
    return number
