"""Ops and expansions as JSON. A `kind` and its fields' names are part of the store's format."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from dz.core.schema import Field, Json

_KINDS: dict[str, type["Stored"]] = {}


class Stored:
    """A frozen dataclass that `dump` and `load` know by the `kind` in its class statement."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            _KINDS[kind] = cls


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's function. A store keeps its name alone, so `call` is None until it is handed back in."""

    name: str
    call: Callable[..., Any] | None


def dump(value: Any) -> Json:
    """Strict JSON, with no NaN, from which `load` gives back exactly the same values."""
    if isinstance(value, Stored):
        fields = dataclasses.fields(value)  # type: ignore[arg-type]
        return {"kind": value.kind, **{field.name: dump(getattr(value, field.name)) for field in fields}}
    if isinstance(value, Function):
        return {"function": value.name}
    if isinstance(value, Field):
        return {"field": {"dtype": value.type_name, "shape": list(value.shape)}}
    if isinstance(value, tuple | list):
        return [dump(item) for item in value]
    if isinstance(value, np.generic):
        return dump(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def load(data: Json, functions: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """The inverse of `dump`. Lists come back as tuples."""
    if isinstance(data, list):
        return tuple(load(item, functions) for item in data)
    if not isinstance(data, dict):
        return data
    if "kind" in data:
        if data["kind"] not in _KINDS:
            for module in ("expand", "kernels", "calls", "ops"):
                importlib.import_module(f"dz.steps.{module}")
        return _KINDS[data["kind"]](**{key: load(value, functions) for key, value in data.items() if key != "kind"})
    if "function" in data:
        return Function(data["function"], (functions or {}).get(data["function"]))
    return Field.from_json(data["field"]) if "field" in data else float(data["float"])
