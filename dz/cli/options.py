"""The options that several subcommands share, and the parsing of their values."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from dz.core.units import parse_bytes
from dz.errors import ArgumentError, quoted

Command = TypeVar("Command", bound=Callable[..., Any])

FORMATS = ("csv", "parquet", "npy", "npz", "hdf5", "zarr", "pickle", "json", "images")


RECIPE, READING, WRITING, GENERAL = "Recipe", "Reading (what is not given is detected)", "Writing", "Options"
FOR_DATA_FILES = (RECIPE, READING)  # A Python file says these things in its pipeline.


class SectionedOption(click.Option):
    """An option that `--help` lists under a heading."""

    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


def section_of(parameter: click.Parameter) -> str:
    """The heading under which `--help` lists an option."""
    return parameter.section if isinstance(parameter, SectionedOption) else GENERAL


class SectionedCommand(click.Command):
    """A command whose `--help` lists its options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                flags, text = record
                text = re.sub(r"(  \[x>=\d\]|; x>=\d(?=\]))$", "", text)  # Click's note of a number's range.
                sections.setdefault(section_of(parameter), []).append((flags, text))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _group(section: str, *options: tuple[str, str, dict[str, Any]]) -> Callable[[Command], Command]:
    """A decorator that adds options, each given as its flags, its help, and click's settings."""

    def decorate(command: Command) -> Command:
        for flags, text, settings in reversed(options):
            command = click.option(*flags.split(), cls=SectionedOption, section=section, help=text, **settings)(command)
        return command

    return decorate


def _pair(text: str, form: str) -> tuple[str, str]:
    key, sign, value = text.rpartition("=")
    if not sign or not key:
        raise click.BadParameter(f"expected {form}, found {quoted(text)}.")
    return key, value


def _fractions(ctx: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    form = "shares such as train=0.8,val=0.2"
    pairs = [_pair(item.strip(), form) for item in text.split(",")]
    with contextlib.suppress(ValueError):
        if len(fractions := {name.strip(): float(share) for name, share in pairs}) == len(pairs):
            return fractions
    raise click.BadParameter(f"expected {form}, with each name once, found {quoted(text)}.")


def _types(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    items = [item for value in values for item in (value.split(",") if value.count("=") > 1 else [value])]
    return dict(_pair(item, "COLUMN=TYPE") for item in items) or None


def _date_formats(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    if len(values) == 1 and "=" not in values[0]:
        return values[0]
    return dict(_pair(value, "one FORMAT, or COLUMN=FORMAT for each") for value in values) or None


def _delimiter(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """A control character is hard to type, so `\\x01` stands for one."""
    escape = re.fullmatch(r"\\x([0-9a-fA-F]{2})", text or "")
    return chr(int(escape[1], 16)) if escape else text


def _names(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    import csv

    return [name for value in values for name in next(csv.reader([value], skipinitialspace=True), [])] or None


def _size(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    try:
        parse_bytes(text or 1, "")
    except ArgumentError:
        raise click.BadParameter(f"expected a size such as 512MB, found {quoted(text)}.") from None
    return text


def _storage(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for item in values:
        key, sign, text = item.partition("=")
        if not (key and sign):
            # The value is not repeated, since it may be a secret.
            raise click.BadParameter("expected KEY=VALUE.")
        try:
            options[key] = json.loads({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            options[key] = text
    return options or None


_FLAG: dict[str, Any] = {"is_flag": True}
_COUNT: dict[str, Any] = {"type": click.IntRange(0), "metavar": "N"}
POSITIVE: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}
SIZE: dict[str, Any] = {"metavar": "SIZE", "callback": _size}
_NAMES: dict[str, Any] = {"multiple": True, "metavar": "A,B", "callback": _names}
_COLUMNS: dict[str, Any] = {"multiple": True, "metavar": "A,B"}

recipe = _group(
    RECIPE,
    ("--target", "The label, which becomes the field y.", {"metavar": "COLUMN"}),
    ("--split", "Shares, such as train=0.8,val=0.2.", {"metavar": "NAME=SHARE,…", "callback": _fractions}),
    ("--by", "Keep rows with the same value in one split.", {"metavar": "COLUMN"}),
    ("--stratify", "Divide each class of this column in those shares.", {"metavar": "COLUMN"}),
    ("--split-by", "Take each row's split from this column, as of '{split}.csv'.", {"metavar": "COLUMN"}),
    ("--drop", "Leave these columns out.", _COLUMNS),
    ("--keep", "Keep these, though they look like ids or free text.", _COLUMNS),
    (
        "--skip-label skip_labels",
        "Leave out rows with this label; '' for none.",
        {"multiple": True, "metavar": "VALUE"},
    ),
    ("--codes", "Make text columns into the field ids of codes, not into one-hots. Ids are kept.", _FLAG),
    ("--max-categories", "Keep only the most frequent N values of each text column.", POSITIVE),
    ("--min-count", "Keep only the values that occur N times or more.", POSITIVE),
    ("--image-size", "Decode images to this many pixels a side.", POSITIVE),
    ("--shuffle", "Shuffle each split on disk.", _FLAG),
    ("--seed", "For the split and the shuffle.", {**_COUNT, "default": 0}),
    ("--as-is", "Store a table's columns without encoding them.", _FLAG),
)

reading = _group(
    READING,
    ("--format", f"{', '.join(FORMATS)}.", {"type": click.Choice(FORMATS), "metavar": "FORMAT"}),
    ("--on-error", "skip leaves bad rows or files out.", {"type": click.Choice(["raise", "skip"])}),
    ("--columns", "CSV, Parquet, JSON Lines: read only these.", _NAMES),
    ("--names", "Names for all columns, or for a file's items.", _NAMES),
    (
        "--types",
        "CSV: int, float, bool, text or datetime.",
        {"multiple": True, "metavar": "COLUMN=TYPE", "callback": _types},
    ),
    ("--delimiter", r"CSV: such as ';', '::', '\t' or '\x01'.", {"metavar": "SIGN", "callback": _delimiter}),
    ("--header/--no-header", "CSV: whether a row holds the names.", {"default": None}),
    ("--header-rows", "CSV: the names and the rows of units below.", POSITIVE),
    ("--skip-rows", "CSV: lines above the table.", _COUNT),
    ("--skip-footer", "CSV: lines below the table.", _COUNT),
    (
        "--skip-blank-lines/--keep-blank-lines",
        "CSV: leave them out, or read them as missing values.",
        {"default": None},
    ),
    ("--encoding", "CSV: such as cp1252.", {"metavar": "NAME"}),
    ("--decimal", "CSV: '.' or ','.", {"metavar": "SIGN"}),
    ("--missing", "CSV: a cell that stands for no value.", {"multiple": True, "metavar": "TEXT"}),
    (
        "--date-format",
        "CSV: such as %d/%m/%Y.",
        {"multiple": True, "metavar": "[COLUMN=]FORMAT", "callback": _date_formats},
    ),
    ("--quote", "CSV: what encloses cells; '' for nothing.", {"metavar": "SIGN"}),
    ("--comment", "CSV: what comment lines start with.", {"metavar": "TEXT"}),
    ("--keys", "npz, HDF5, Zarr, pickle: read only these.", _NAMES),
    ("--decode", "Parquet, HDF5, Zarr: apply fill values, scales and other metadata.", _FLAG),
    ("--per-file", "npy, npz, pickle: each file is one row.", _FLAG),
    ("--squeeze", "Per file: drop a leading axis of length 1.", _FLAG),
    ("--max-side", "Images: scale larger ones down to this many pixels.", POSITIVE),
    ("--trusted", "Let pickles run code.", _FLAG),
)

writing = _group(
    WRITING,
    ("--dry-run", "Print the plan, and write nothing.", _FLAG),
    ("--append", "Add the files that the store does not hold yet.", _FLAG),
    ("--overwrite", "Replace the store.", _FLAG),
    ("--compact", "Leave one-hots, windows and images for the loader to expand.", _FLAG),
    ("--workers", "Run on a LocalCluster of N processes.", POSITIVE),
    ("--scheduler", "Run on this Dask cluster.", {"metavar": "ADDRESS"}),
    ("--memory", "What one task may use. [default: 256MB]", SIZE),
    ("--scratch", "For staged files. [default: inside the store]", {"metavar": "FOLDER"}),
    ("--progress/--no-progress", "Bars on stderr. [default: on a terminal]", {"default": None}),
)

storage = _group(
    GENERAL,
    (
        "-o --storage-option storage_options",
        "For URLs, such as token=anon. The value is JSON or text.",
        {"multiple": True, "metavar": "KEY=VALUE", "callback": _storage},
    ),
)
