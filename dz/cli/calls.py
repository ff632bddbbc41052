"""A pipeline as a list of calls, which is both run and printed, so that the two cannot differ."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dz
from dz.storage.secrets import public, scrub


@dataclass(frozen=True)
class PythonExpression:
    """A value that has no literal, and the Python that gives it."""

    text: str
    value: Any
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class PythonCall:
    """A call of a function or method by its name, which can be made and printed."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def on(self, owner: Any, **more: Any) -> Any:
        """Make the call on a module or an object. `more` are arguments that are not printed."""
        return getattr(owner, self.name)(*_value(self.args), **_value(self.kwargs), **more)

    def __str__(self) -> str:
        named = (f"{name}={literal(value)}" for name, value in self.kwargs.items())
        return f"{self.name}({', '.join([*map(literal, self.args), *named])})"


def call(name: str, /, *args: Any, **kwargs: Any) -> PythonCall:
    """A call in which keyword arguments that are None are left to their defaults."""
    return PythonCall(name, args, {key: value for key, value in kwargs.items() if value is not None})


def pipeline(calls: Sequence[PythonCall]) -> "dz.Pipeline":
    """The pipeline of a `dz.read_*` call and the steps that follow it."""
    made: Any = dz
    for each in calls:
        made = each.on(made)
    return made  # type: ignore[no-any-return]


def program(calls: Sequence[PythonCall], write: PythonCall) -> str:
    """The text of a file for `python` or `dz build`."""
    expressions = _expressions([[each.args, each.kwargs] for each in [*calls, write]])
    imports = sorted({line for expression in expressions for line in expression.imports}, reverse=True)
    chain = [f"    dz.{calls[0]}", *(f"    .{each}" for each in calls[1:])]
    ending = ['if __name__ == "__main__":', f"    pipeline.{write}", ""]
    return "\n".join([*imports, "import dz", "", "pipeline = (", *chain, ")", "", *ending])


def literal(value: Any) -> str:
    """A value as Python source."""
    if isinstance(value, PythonExpression):
        return value.text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    # Python reads a file as UTF-8, whatever the terminal writes.
    text = repr(value) if (sys.stdout.encoding or "").lower().startswith("utf-8") else ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def path(url: str, variable: str) -> str | PythonExpression:
    """A path, or where to put a URL that holds a password or a signature, which is never printed."""
    return url if public(url) == url else _from_environment(variable, url)


def storage(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Storage options, of which those that may be secrets are read from the environment."""
    shown: dict[str, Any] = {}
    for key, value in (options or {}).items():
        harmless = scrub(repr(value), "", {key: value}) == repr(value)
        shown[key] = value if harmless else _from_environment("STORAGE_" + re.sub(r"\W", "_", key).upper(), value)
    return shown or None


def _from_environment(variable: str, value: Any) -> PythonExpression:
    text = f"os.environ[{literal(variable)}]"
    if isinstance(value, str):
        return PythonExpression(text, value, ("import os",))
    return PythonExpression(f"json.loads({text})", value, ("import json", "import os"))


def _value(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _value(each) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return [_value(each) for each in item]
    return item.value if isinstance(item, PythonExpression) else item


def _expressions(item: Any) -> list[PythonExpression]:
    if isinstance(item, Mapping | list | tuple):
        members = item.values() if isinstance(item, Mapping) else item
        return [found for member in members for found in _expressions(member)]
    return [item] if isinstance(item, PythonExpression) else []
