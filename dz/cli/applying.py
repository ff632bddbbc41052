"""`dz apply`: a store's fitted steps on new files, which are read as the store's own were."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dz
from dz.cli import formats, script, terminal
from dz.cli.calls import PythonCall
from dz.cli.writing import WriteOptions, lies_within
from dz.core import cells
from dz.errors import ArgumentError

# Options that say what values mean. Others say how one file was saved, which the next need not share.
_MEANING_OPTIONS = ("missing", "decimal", "date_format", "skip_blank_lines", "decode", "squeeze")
_FIRST_ROWS = 1_000


def apply(
    path: str, sources: Sequence[str], functions: str | None, output: WriteOptions, reading: formats.ReadOptions
) -> None:
    """Write `sources` through the steps of the store at `path`. `functions` is the Python file that it was built by."""
    storage_options = reading["storage_options"]
    fitted = dz.open(path, storage_options=storage_options)
    if lies_within(output.store, fitted):
        raise ArgumentError(f"The new store would take the place of {fitted.location}. Give it another path.")
    preprocessor = _preprocessor(fitted, functions)
    read = formats.read_call(sources, reading)
    # An append goes on as its store began, whatever the new files would suggest.
    base = output.base(storage_options)
    earlier = (fitted if base is None else base).manifest.recipe["source"]
    kept = {name: earlier[name] for name in _MEANING_OPTIONS if name in earlier and formats.takes(read.name, name)}
    if read.name == "read_csv":
        kept = _csv_options(read, kept, preprocessor, None if base is None else earlier)
    types = {**kept.get("types", {}), **read.kwargs.get("types", {})}
    read = replace(read, kwargs={**kept, **read.kwargs, **({"types": types} if types else {})})
    terminal.result(output.run(read.on(dz).apply(preprocessor), storage_options))


def _preprocessor(fitted: "dz.Store", functions: str | None) -> "dz.Preprocessor":
    needed = {step["step"] for step in fitted.manifest.recipe["steps"]} & {"map", "flat_map", "fit_map"}
    if needed and functions is None:
        raise ArgumentError(
            f"{fitted.location} has a {min(needed)} step, and a store holds no code. Pass --functions with the Python "
            "file that defines its pipeline."
        )
    steps = script.load(functions).steps if functions else ()
    return fitted.preprocessor({name: function for step in steps for name, function in step.functions().items()})


def _csv_options(
    read: PythonCall, kept: Mapping[str, Any], preprocessor: "dz.Preprocessor", appended: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`kept`, and what else makes cells mean what they meant to the fit: the category `7.50` is still text."""
    if appended is not None:
        return {**kept, "types": appended.get("types") or {}}
    options = dict(kept)
    found = _detect(replace(read, kwargs={"missing": options.get("missing"), **read.kwargs}))
    kinds = {name: field.dtype.kind for name, field in preprocessor.columns.items() if name in found.columns}
    if isinstance(date_formats := options.get("date_format"), Mapping):
        options["date_format"] = {name: date_formats[name] for name in date_formats if name in found.columns} or None
    options["types"] = {name: "text" if kind == "O" else "datetime" for name, kind in kinds.items() if kind in "OM"}

    # What the build worked out from its files decides where the new ones leave it open.
    value_formats = {name: each for name, each in preprocessor.value_formats.items() if name in kinds}
    if found.doubts and not options.get("date_format") and "date_format" not in read.kwargs:
        # The preprocessor reads a date that comes as text in the build's order of day and month.
        options["types"] |= {name: "text" for name, each in value_formats.items() if each.day_order}
    numbers = [name for name in value_formats if kinds[name] in "iuf"]
    signs = {sign for name in numbers for sign in value_formats[name].decimals}
    is_open = signs == {","} or (signs == {"."} and found.doubts)
    is_given = "decimal" in options or "decimal" in read.kwargs
    if is_open and not is_given and not _shows_sign(read, numbers, "." if signs == {","} else ","):
        (options["decimal"],) = signs
    return options


def _detect(read: PythonCall) -> Any:
    """What `dz.detect_csv` finds in the first file of a `dz.read_csv` call."""
    (paths,) = read.args
    given = {name: value for name, value in read.kwargs.items() if name != "on_error"}
    return PythonCall("detect_csv", (paths[0] if isinstance(paths, list) else paths,), given).on(dz)


def _shows_sign(read: PythonCall, columns: Sequence[str], sign: str) -> bool:
    """Whether the first rows of these columns have a number whose decimal sign can only be `sign`."""
    as_text = {"columns": columns, "types": dict.fromkeys(columns, "text"), "date_format": None, "on_error": "skip"}
    with warnings.catch_warnings(action="ignore", category=dz.DzWarning):  # The build gives those that hold.
        first = replace(read, kwargs={**read.kwargs, **as_text}).on(dz).head(_FIRST_ROWS)
    shapes = {cells.shape_of(cell) for values in first.values() for cell in values}
    return any(cells.kind_of(shape) in cells.DECIMAL_PROOFS[sign] for shape in shapes)
