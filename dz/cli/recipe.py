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
from dz.cli.calls import Call, Code, call, literal
from dz.cli.survey import Survey
from dz.core import table as tables
from dz.core.schema import Batch, Schema
from dz.errors import ArgumentError, SourceError, listed, printable, quoted, suggest
from dz.store.manifest import Manifest

_TABLE_ROWS = 50_000
_ARRAY_ROWS = 100


@dataclass(frozen=True)
class Wishes:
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


def steps(read: Call, wishes: Wishes, base: Manifest | None, note: Callable[[str], None]) -> list[Call]:
    """The calls that follow `read`. `base` is the store that is being appended to."""
    if wishes.by is not None and not wishes.split:
        raise ArgumentError("--by keeps groups together in a split. Pass --split too, such as train=0.8,val=0.2.")
    if wishes.skip_labels and wishes.target is None:
        raise ArgumentError("--skip-label needs --target.")
    tabular, target = read.name in ("read_csv", "read_parquet"), wishes.target
    if base:
        survey = surveys.of_store(base)
    else:
        source = read.on(dz).source
        many = tabular or (target is not None and read.name != "read_files")
        sample = source.sample(source.list().parts, _TABLE_ROWS if many else _ARRAY_ROWS)
        if not tables.length(sample.table):
            raise SourceError(f"{source} has no rows. Check the input.")
        survey = Survey(tables.schema_of(sample.table))
    schema = survey.schema
    for flag, name in {"--target": target, "--by": wishes.by}.items():
        if name is not None:
            _check(flag, name, schema)
    drop, keep = _columns("--drop", wishes.drop, schema), _columns("--keep", wishes.keep, schema)
    if both := [name for name in drop if name == target or name in keep]:
        raise ArgumentError(f"--drop names {listed(both)}, which --target or --keep needs. Choose one.")
    flat = not any(field.shape for field in schema.values())
    usual = not wishes.as_is and (tabular or flat) and read.name != "read_files" and target is not None
    if tabular and flat and target is None and not wishes.as_is:
        raise ArgumentError(
            f"A table needs --target, the column to predict: one of {listed(schema, 30)}. Or pass --as-is, to store "
            "the columns as they are."
        )
    features = [name for name in schema if name not in (target, wishes.by, *drop)]
    if target is not None and not base:
        survey = surveys.of_sample(
            sample, target, features if usual else (), keep, wishes.skip_labels, bool(wishes.split)
        )
    for name, why in survey.left_out.items():
        if why:
            note(f"Column {quoted(name)} {why}, so it is left out. --keep {shlex.quote(printable(name))} keeps it.")
    for message in survey.notes:
        note(message)
    dropped = [name for name in schema if name in drop or (name in survey.left_out and name not in keep)]
    if usual and set(features) <= set(dropped):
        raise ArgumentError("No column is left for x. Pass --keep for one, or --as-is to store columns as they are.")
    return _calls(wishes, survey, dropped, usual)


def _calls(wishes: Wishes, survey: Survey, dropped: list[str], usual: bool) -> list[Call]:
    """Columns are picked by selector, since only the whole input settles their types."""
    target, made = wishes.target, []
    if target is not None:
        made.append(call("target", target))
        if labels := sorted({*wishes.skip_labels, *[""] * survey.unlabelled}):
            test = _without(target, labels, survey.schema[target].dtype.kind)
            made.append(call("filter", test, name="labelled", version=repr(labels)))
    if wishes.split:
        made.append(call("split", wishes.split, by=wishes.by, seed=wishes.seed or None))
    if dropped:
        made.append(call("drop", dropped))
    if usual:
        made += [call("impute", dz.numeric()), call("standardize", dz.numeric())]
        made.append(call("one_hot", dz.categorical(), max_categories=wishes.max_categories))
        if survey.times:
            made += [call("impute", dz.temporal(), "median"), call("time_features", dz.temporal())]
    if survey.classes and not wishes.as_is:
        made.append(call("encode", target))
    if wishes.shuffle:
        made.append(call("shuffle", seed=wishes.seed))
    return made + [call("select", x=dz.features(), y=target)] * usual


def _without(target: str, labels: Sequence[str], kind: str) -> Code:
    """A filter of the rows with none of these labels."""
    column = f"rows[{literal(target)}]"
    gaps = "" in labels and kind != "O"
    try:
        read: Any = {"O": str, "b": {"true": True, "false": False}.__getitem__}.get(kind, float)
        values = [read(label.lower() if kind == "b" else label) for label in labels if label or kind == "O"]
    except (KeyError, ValueError):
        raise ArgumentError(f"--skip-label: column {quoted(target)} cannot hold {listed(labels)}.") from None

    def labelled(rows: Batch) -> Any:
        tests = [rows[target] != value for value in values] + ([~np.isnan(rows[target])] if gaps else [])
        return functools.reduce(operator.and_, tests)

    terms = [f"{column} != {literal(value)}" for value in values] + [f"~np.isnan({column})"] * gaps
    text = " & ".join(f"({term})" for term in terms) if len(terms) > 1 else terms[0]
    return Code(f"lambda rows: {text}", labelled, ("import numpy as np",) * gaps)


def _columns(flag: str, values: Sequence[str], schema: Schema) -> list[str]:
    """Each value is a column's name, or else several with commas between them."""
    names = [name for value in values for name in ([value] if value in schema else value.split(","))]
    return [_check(flag, name if name in schema else name.strip(), schema) for name in names]


def _check(flag: str, name: str, schema: Schema) -> str:
    if name not in schema:
        raise ArgumentError(f"{flag}: there is no column {quoted(name)}. {suggest(name, schema)}")
    return name
