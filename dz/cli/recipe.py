"""The steps that `dz build` gives a source."""

import functools
import operator
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import dz
from dz.cli import survey as surveys
from dz.cli.calls import PythonCall, PythonExpression, call, literal
from dz.cli.formats import TABLE_READERS
from dz.cli.survey import TableSurvey
from dz.core import table as tables
from dz.core.schema import Batch, Field, Schema
from dz.errors import ArgumentError, SourceError, listed, printable, quoted, suggest
from dz.sources.base import Sample

_TABLE_ROWS = 50_000
_ARRAY_ROWS = 100
_CATEGORICAL = "Ob"  # The kinds of column that `dz.categorical()` selects.


@dataclass(frozen=True)
class RecipeOptions:
    """The options under "Recipe"."""

    target: str | None = None
    split: dict[str, float] | None = None
    by: str | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    skip_labels: tuple[str, ...] = ()
    max_categories: int | None = None
    shuffle: bool = False
    seed: int = 0
    as_is: bool = False
    stratify: str | None = None
    split_by: str | None = None
    codes: bool = False
    min_count: int | None = None
    image_size: int | None = None

    @property
    def split_columns(self) -> dict[str, str | None]:
        """The columns that decide the splits, by flag."""
        return {"--by": self.by, "--stratify": self.stratify, "--split-by": self.split_by}


@dataclass(frozen=True)
class _OptionUsage:
    """The `ColumnUsage` of the steps that the options will become, before the columns are known."""

    options: RecipeOptions

    def names(self, column: str) -> bool:
        return column in (self.options.target, *self.options.split_columns.values()) or not self.needs(column, None)

    def needs(self, column: str, field: Field | None) -> bool:
        is_dropped = any(column in (value, *map(str.strip, value.split(","))) for value in self.options.drop)
        return not is_dropped or column in self.options.split_columns.values()


def steps(
    read: PythonCall, options: RecipeOptions, base: "dz.Store | None", note: Callable[[str], None]
) -> list[PythonCall]:
    """The calls that follow `read`. `base` is the store that is being appended to."""
    if options.by is not None and not options.split:
        raise ArgumentError("--by keeps groups together in a split. Pass --split too, such as train=0.8,val=0.2.")
    if options.stratify is not None and not options.split:
        raise ArgumentError("--stratify divides each class in shares. Pass --split too, such as train=0.8,val=0.2.")
    if options.split_by is not None and options.split:
        raise ArgumentError("--split and --split-by are two ways to divide the rows. Choose one.")
    if options.skip_labels and options.target is None:
        raise ArgumentError("--skip-label needs --target.")
    target = options.target
    is_table, is_per_file = read.name in TABLE_READERS, read.name in ("read_files", "read_images")
    if base is not None:
        survey = surveys.of_store(base)
    else:
        may_be_table = is_table or (target is not None and not is_per_file)
        sample = _sample(read, options, _TABLE_ROWS if may_be_table else _ARRAY_ROWS)
        survey = TableSurvey(tables.schema_of(sample.table))
    schema = survey.schema
    drop, keep = _checked_columns(options, schema)
    is_flat = not any(field.shape for field in schema.values())
    if is_table and is_flat and target is None and not options.as_is:
        raise ArgumentError(
            f"A table needs --target, the column to predict: one of {listed(schema, 30)}. Or pass --as-is, to store "
            "the columns as they are."
        )
    is_usual = target is not None and (is_table or is_flat) and not is_per_file and not options.as_is
    features = [name for name in schema if name not in (target, options.by, options.split_by, *drop)]
    if target is not None and base is None:
        judged = features if is_usual else ()
        splits_blindly = bool(options.split) and options.stratify != target
        survey = surveys.of_sample(sample, target, judged, keep, options.skip_labels, splits_blindly, options.codes)
    for name, why in survey.left_out.items():
        if why:
            as_code = " --codes keeps it as codes for an embedding table." if name in survey.text_ids else ""
            keep_flag = f"--keep {shlex.quote(printable(name))}"
            note(f"Column {quoted(name)} {why}, so it is left out. {keep_flag} keeps it.{as_code}")
    for message in survey.notes:
        note(message)
    dropped = [name for name in schema if name in drop or (name in survey.left_out and name not in keep)]
    dropped = [name for name in dropped if name != options.split_by]  # split_by drops it.
    if is_usual and set(features) <= set(dropped):
        raise ArgumentError("No column is left for x. Pass --keep for one, or --as-is to store columns as they are.")
    kinds = {schema[name].kind for name in features if name not in dropped}
    if options.codes and not (is_usual and kinds & set(_CATEGORICAL)):
        raise ArgumentError(
            "--codes is for a table with --target and text columns. For numbered ids, pass --types too."
        )
    return _calls(options, survey, dropped, is_usual, has_numbers=bool(kinds - set(_CATEGORICAL)))


def _sample(read: PythonCall, options: RecipeOptions, rows: int) -> Sample:
    """The first rows, with the columns that only a path gives if an option names them, and without those dropped."""
    source = read.on(dz).source.for_usage(_OptionUsage(options))
    sample: Sample = source.sample(source.list().parts, rows)
    if not tables.length(sample.table):
        raise SourceError(f"{source} has no rows. Check the input.")
    return sample


def _calls(
    options: RecipeOptions, survey: TableSurvey, dropped: list[str], is_usual: bool, *, has_numbers: bool
) -> list[PythonCall]:
    """The steps. They pick columns by selector, since only the whole input decides their types."""
    target, made = options.target, []
    if target is not None:
        made.append(call("target", target))
        labels = sorted({*options.skip_labels, ""} if survey.unlabelled else set(options.skip_labels))
        if labels:
            test = _label_filter(target, labels, survey.schema[target].dtype.kind)
            made.append(call("filter", test, name="labelled", version=repr(labels)))
    if options.split:
        made.append(call("split", options.split, by=options.by, seed=options.seed or None, stratify=options.stratify))
    if options.split_by is not None:
        made.append(call("split_by", options.split_by))
    if dropped:
        made.append(call("drop", dropped))
    if options.image_size is not None:
        if not (files := [name for name, field in survey.schema.items() if field.is_bytes and name not in dropped]):
            raise ArgumentError("--image-size needs a column of image files. For a table that has one, pass --as-is.")
        made.append(call("decode_image", files, options.image_size))
    if is_usual:
        made += [call("impute", dz.numeric()), call("standardize", dz.numeric())]
        limits = {"max_categories": options.max_categories, "min_count": options.min_count}
        made.append(call("encode" if options.codes else "one_hot", dz.categorical(), **limits))
        if survey.times:
            made += [call("impute", dz.temporal(), "median"), call("time_features", dz.temporal())]
    if survey.classes and not options.as_is:
        made.append(call("encode", target))
    if options.shuffle:
        made.append(call("shuffle", seed=options.seed))
    if is_usual and options.codes:
        numbers = dz.features() - dz.codes() if has_numbers else None
        made.append(call("select", x=numbers, ids=dz.stack(dz.codes()), y=target))
    elif is_usual:
        made.append(call("select", x=dz.features(), y=target))
    return made


def _label_filter(target: str, labels: Sequence[str], kind: str) -> PythonExpression:
    """A function that keeps the rows with none of these labels."""
    try:
        parsed = [_parse_label(label, kind) for label in labels]
    except (KeyError, ValueError):
        raise ArgumentError(f"--skip-label: column {quoted(target)} cannot hold {listed(labels)}.") from None
    values = [value for value in parsed if value is not None]
    skips_nan = len(values) < len(parsed)

    def labelled(rows: Batch) -> Any:
        tests = [rows[target] != value for value in values]
        if skips_nan:
            tests.append(~np.isnan(rows[target]))
        return functools.reduce(operator.and_, tests)

    column = f"rows[{literal(target)}]"
    terms = [f"{column} != {literal(value)}" for value in values]
    if skips_nan:
        terms.append(f"~np.isnan({column})")
    text = " & ".join(f"({term})" for term in terms) if len(terms) > 1 else terms[0]
    return PythonExpression(f"lambda rows: {text}", labelled, ("import numpy as np",) if skips_nan else ())


def _parse_label(label: str, kind: str) -> str | float | None:
    """A label as a value of a column of this NumPy kind; None for NaN."""
    if kind == "O":
        return label
    if label.lower() in ("", "nan"):
        return None
    if kind == "b":
        return {"true": True, "false": False}[label.lower()]
    # As a float, a large whole number would equal its neighbours too.
    return int(label) if kind in "iu" and label.lstrip("+-").isdigit() else float(label)


def _checked_columns(options: RecipeOptions, schema: Schema) -> tuple[list[str], list[str]]:
    """The columns of `--drop` and of `--keep`. Every column that an option names must exist."""
    for flag, name in {"--target": options.target, **options.split_columns}.items():
        if name is not None:
            _check(flag, name, schema)
    drop, keep = _columns("--drop", options.drop, schema), _columns("--keep", options.keep, schema)
    if both := [name for name in drop if name == options.target or name in keep]:
        raise ArgumentError(f"--drop names {listed(both)}, which --target or --keep needs. Choose one.")
    return drop, keep


def _columns(flag: str, values: Sequence[str], schema: Schema) -> list[str]:
    """Each value is a column's name, or else several with commas between them."""
    names = [name for value in values for name in ([value] if value in schema else value.split(","))]
    return [_check(flag, name if name in schema else name.strip(), schema) for name in names]


def _check(flag: str, name: str, schema: Schema) -> str:
    if name not in schema:
        raise ArgumentError(f"{flag}: there is no column {quoted(name)}. {suggest(name, schema)}")
    return name
