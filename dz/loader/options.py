"""Checks of a loader's arguments."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from dz.errors import ArgumentError, UnknownNameError, quoted, suggest


def check_weight(value: Any, argument: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{argument}: expected weights of 0 or more, found {value!r}.")
    return float(value)


def check_fields(names: Iterable[Any], choices: Iterable[str]) -> None:
    choices = list(choices)
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"Expected the name of a field, found {name!r}.")
        if name not in choices:
            raise UnknownNameError(f"There is no field {quoted(name)}. {suggest(name, choices)}")
