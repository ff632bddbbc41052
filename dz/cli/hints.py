"""The hint of an error or warning names Python arguments. These are the same remedies as flags."""

import shlex
from collections.abc import Iterable, Mapping

import click

from dz.errors import Hint

_MODES: dict[object, str] = {...: "--overwrite or --append", "overwrite": "--overwrite", "append": "--append"}


def flags_for(hint: Hint, options: Iterable[click.Parameter]) -> list[str]:
    """What to type for each argument of a hint. One that none of `options` stands for is left out."""
    by_name = {option.name: option for option in options if isinstance(option, click.Option)}
    flags = []
    for name, value in hint.items():
        if name == "mode":
            flags.append(_MODES.get(value, ""))
        elif option := by_name.get(_option_name(name, value)):
            flags.append(_switch(option, value) if option.is_flag else _with_value(option, value))
    return [flag for flag in flags if flag]


def _option_name(argument: str, value: object) -> str:
    if argument == "header" and type(value) is int:
        return "header_rows"
    return "skip_labels" if argument == "skip_label" else argument


def _switch(option: click.Option, value: object) -> str:
    """`False` is the switch that turns an option off, if it has one."""
    if value is ...:
        return " or ".join([*option.opts, *option.secondary_opts])
    return "".join(option.opts if value else option.secondary_opts)


def _with_value(option: click.Option, value: object) -> str:
    flag = max(option.opts, key=len)
    if value is ...:
        return f"{flag} {option.metavar}" if option.metavar else flag
    if isinstance(value, Mapping):
        items = [f"{key}={'VALUE' if item is ... else item}" for key, item in value.items()]
    else:
        items = [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
    return " ".join(f"{flag} {shlex.quote(item)}" for item in items)
