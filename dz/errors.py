"""Errors and warnings, and the helpers that put users' text into them safely."""

import difflib
import inspect
import sys
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import TypeAlias

Hint: TypeAlias = Mapping[str, object]


class DzError(Exception):
    """The base of every error that dz raises on purpose.

    Attributes
    ----------
    hint
        The arguments that the message offers as a way out, each with its value, or with `...` where the user chooses
        one: `{"on_error": "skip", "encoding": ...}`. The `dz` command shows them as its own flags.

    Examples
    --------
    >>> _ = dz.from_numpy({"x": [1]}).write("x.zarr")
    >>> try:
    ...     dz.from_numpy({"x": [2]}).write("x.zarr")
    ... except dz.DzError as error:
    ...     print(error.hint)
    {'mode': 'overwrite'}
    """

    def __init__(self, *args: object, hint: Hint | None = None) -> None:
        super().__init__(*args)
        self.hint: Hint = hint or {}


class SourceError(DzError):
    """An input cannot be read as asked.

    Examples
    --------
    >>> dz.read_csv("absent.csv").head()
    Traceback (most recent call last):
    dz.errors.SourceError: There is no file, ...
    """


class StepError(DzError):
    """A step cannot be applied, or a user's function failed in it.

    Examples
    --------
    >>> dz.from_numpy({"age": [20]}).standardize("aeg").head()
    Traceback (most recent call last):
    dz.errors.UnknownColumnError: standardize: there is no column "aeg". Did you mean "age"?
    """


class UnknownColumnError(StepError):
    """A step names a column that is not there. Unlike most faults, this one shows on a sample too.

    Examples
    --------
    >>> dz.from_numpy({"age": [20]}).drop("height").head()
    Traceback (most recent call last):
    dz.errors.UnknownColumnError: drop: there is no column "height". The choices are "age".
    """


class BadRowError(StepError):
    """A fault in one row of a table. Whoever knows where the table came from adds the source's row."""

    def __init__(self, message: str, row: int = 0, *, hint: Hint | None = None) -> None:
        super().__init__(message, hint=hint)
        self.row = row


class StoreError(DzError):
    """A store cannot be written or opened.

    Examples
    --------
    >>> dz.open("absent.zarr")
    Traceback (most recent call last):
    dz.errors.StoreError: There is no dz store at ...
    """


class IncompleteStoreError(StoreError):
    """The build of a store has not finished.

    Examples
    --------
    >>> try:
    ...     dz.from_numpy({"x": [1, 300]}).cast("x", "int8").write("x.zarr")
    ... except dz.StepError:
    ...     dz.open("x.zarr")
    Traceback (most recent call last):
    dz.errors.IncompleteStoreError: The build of ... has not finished: ...
    """


class CorruptStoreError(StoreError):
    """A shard or the metadata is missing, damaged, or from another store.

    Examples
    --------
    >>> import os
    >>> store = dz.from_numpy({"x": [1]}).write("x.zarr")
    >>> os.remove("x.zarr/train/x/c/0")
    >>> store["train"][0]
    Traceback (most recent call last):
    dz.errors.CorruptStoreError: Split "train", field "x": ...
    """


class ArgumentError(DzError, ValueError):
    """An argument has a value that cannot work.

    Examples
    --------
    >>> dz.from_numpy({"x": [1]}).write("x.zarr", memory="plenty")
    Traceback (most recent call last):
    dz.errors.ArgumentError: memory='plenty' is not a size. ...
    """


class UnknownNameError(DzError, KeyError):
    """A split or field does not exist. It is a `KeyError`, as mappings require.

    Examples
    --------
    >>> dz.from_numpy({"x": [1]}).write("x.zarr")["val"]
    Traceback (most recent call last):
    dz.errors.UnknownNameError: ... has no split "val". The choices are "train".
    """

    __str__ = Exception.__str__


class DzWarning(UserWarning):
    """dz went on, but the result may not be what was meant. Its `hint` is as a `DzError`'s.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=dz.DzWarning):
    ...     dz.from_numpy({"a": [np.nan]}).select(x=["a"]).write("x.zarr")
    Traceback (most recent call last):
    dz.errors.DzWarning: NaN was joined into a field from the column "a" ...
    """

    def __init__(self, *args: object, hint: Hint | None = None) -> None:
        super().__init__(*args)
        self.hint: Hint = hint or {}


def printable(text: object) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, limit: int = 80) -> str:
    """A name or a cell as it stands in a message."""
    text = str(value)
    return f'"{printable(text[:limit])}{"…" if len(text) > limit else ""}"'


def listed(values: Iterable[object], limit: int = 8) -> str:
    """The first few values, quoted, and a count of the rest."""
    values = list(values)
    rest = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(quoted(value) for value in values[:limit]) + rest


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    if near:
        return f"Did you mean {quoted(by_folded[near[0]])}?"
    return f"The choices are {listed(by_folded.values(), 20)}." if by_folded else "There are none."


def warn(message: str, *, hint: Hint | None = None) -> None:
    """Issue a `DzWarning` at the user's line: the first caller that is neither dz nor the standard library."""
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and _package_of(frame) in ("dz", *sys.stdlib_module_names):
        frame, level = frame.f_back, level + 1
    warnings.warn(DzWarning(message, hint=hint), stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
