"""A pipeline as a list of calls, which is both run and printed, so that the two cannot differ."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dz
from dz.storage.secrets import public, scrub


@dataclass(frozen=True)
class Code:
    """A value that has no literal, and the Python that gives it."""

    text: str
    value: Any
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def on(self, owner: Any, **more: Any) -> Any:
        return getattr(owner, self.name)(*_value(self.args), **_value(self.kwargs), **more)

    def __str__(self) -> str:
        named = (f"{name}={literal(value)}" for name, value in self.kwargs.items())
        return f"{self.name}({', '.join([*map(literal, self.args), *named])})"


def call(name: str, /, *args: Any, **kwargs: Any) -> Call:
    """Keyword arguments that are None are left to their defaults."""
    return Call(name, args, {key: value for key, value in kwargs.items() if value is not None})


def pipeline(calls: Sequence[Call]) -> "dz.Pipeline":
    made: Any = dz
    for each in calls:
        made = each.on(made)
    return made  # type: ignore[no-any-return]


def program(calls: Sequence[Call], write: Call) -> str:
    """A file for `python` or `dz build`."""
    codes = _codes([[each.args, each.kwargs] for each in [*calls, write]])
    imports = sorted({line for code in codes for line in code.imports}, reverse=True)
    chain = [f"    dz.{calls[0]}", *(f"    .{each}" for each in calls[1:])]
    ending = ['if __name__ == "__main__":', f"    pipeline.{write}", ""]
    return "\n".join([*imports, "import dz", "", "pipeline = (", *chain, ")", "", *ending])


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value.text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    # Python reads a file as UTF-8, whatever the terminal writes.
    text = repr(value) if (sys.stdout.encoding or "").lower().startswith("utf-8") else ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def path(url: str, variable: str) -> str | Code:
    """A path, or where to put a URL that holds a password or a signature, which is never printed."""
    return url if public(url) == url else _from_environment(variable, url)


def storage(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Storage options, of which those that may be secrets are read from the environment."""
    shown: dict[str, Any] = {}
    for key, value in (options or {}).items():
        harmless = scrub(repr(value), "", {key: value}) == repr(value)
        shown[key] = value if harmless else _from_environment("STORAGE_" + re.sub(r"\W", "_", key).upper(), value)
    return shown or None


def _from_environment(variable: str, value: Any) -> Code:
    text = f"os.environ[{literal(variable)}]"
    if isinstance(value, str):
        return Code(text, value, ("import os",))
    return Code(f"json.loads({text})", value, ("import json", "import os"))


def _value(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _value(each) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return [_value(each) for each in item]
    return item.value if isinstance(item, Code) else item


def _codes(item: Any) -> list[Code]:
    if isinstance(item, Mapping | list | tuple):
        return [code for each in (item.values() if isinstance(item, Mapping) else item) for code in _codes(each)]
    return [item] if isinstance(item, Code) else []
