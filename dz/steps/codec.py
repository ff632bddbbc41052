"""Ops, expressions and inverses as JSON. Each class spells out the names that it is stored under."""

import dataclasses
import importlib
import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np

from dz.core.schema import Field

Functions: TypeAlias = Mapping[str, Callable[..., Any]]

_PLAIN = {str, int}  # What JSON holds as it is.
_CLASSES: dict[str, type["Serializable"]] = {}


class Serializable:
    """A frozen dataclass that `dump` and `load` know.

    Its class statement gives its `kind` and the names of the fields that are `stored`. Both are part of the store's
    format. A store that holds it has the format version `since_format` at least.
    """

    kind: ClassVar[str]
    stored: ClassVar[list[str]]
    since_format: ClassVar[int]

    def __init_subclass__(cls, kind: str | None = None, stored: str = "", since_format: int = 1) -> None:
        if kind:
            cls.kind, cls.stored, cls.since_format = kind, stored.split(), since_format
            _CLASSES[kind] = cls


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function. A store keeps its name alone, so `call` is None until it is handed back in."""

    name: str
    call: Callable[..., Any] | None


def dump(value: Any) -> Any:
    """Strict JSON, with no NaN, from which `load` gives back exactly the same values."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Serializable):
        record = {"kind": value.kind}
        for name in value.stored:
            record[name] = dump(getattr(value, name))
        return record
    if isinstance(value, Function):
        return {"function": value.name}
    if isinstance(value, Field):
        return {"field": {"dtype": value.type_name, "shape": list(value.shape)}}
    if isinstance(value, tuple | list):
        # A vocabulary may be millions long, and text needs no change.
        return list(value) if set(map(type, value)) <= _PLAIN else [dump(item) for item in value]
    if isinstance(value, np.generic):
        return dump(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def load(data: Any, functions: Functions | None = None) -> Any:
    """The inverse of `dump`. Lists come back as tuples."""
    if isinstance(data, list):
        return tuple(data) if set(map(type, data)) <= _PLAIN else tuple(load(item, functions) for item in data)
    if not isinstance(data, dict):
        return data
    if "kind" in data:
        fields = {name: load(value, functions) for name, value in data.items() if name != "kind"}
        return _class_of(data["kind"])(**fields)
    if "function" in data:
        return Function(data["function"], (functions or {}).get(data["function"]))
    return Field.from_json(data["field"]) if "field" in data else float(data["float"])


def oldest_format(value: Any) -> int:
    """The first format version in which everything in `value` may be stored."""
    oldest, waiting = 1, [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Serializable):
            oldest = max(oldest, value.since_format)
            waiting += [getattr(value, name) for name in value.stored]
        elif isinstance(value, Field) and (value.is_list or value.is_bytes or value.is_sparse):
            oldest = max(oldest, 2)
        elif isinstance(value, tuple | list) and not set(map(type, value)) <= {str, int, float}:
            waiting += value
    return oldest


def _class_of(kind: str) -> type[Serializable]:
    if kind not in _CLASSES:
        package = importlib.import_module("dz.steps")
        for module in pkgutil.iter_modules(package.__path__, "dz.steps."):
            importlib.import_module(module.name)
    return _CLASSES[kind]
