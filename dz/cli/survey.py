"""What the first rows of a table say about the recipe that it needs."""

import ast
import collections
import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

import dz
from dz.core import table as tables
from dz.core.schema import Array, Schema, schema_from_json
from dz.errors import listed, quoted
from dz.sources.base import Sample
from dz.steps.categories import MAX_CATEGORIES
from dz.steps.values import missing

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)s?$|^(id[\W_]|index$|unnamed: \d+$))|[a-z](Id|ID)$")
_FEW = 20  # So many different values may well be categories, or counts.
_WIDE = 1_000  # A one-hot of more values gets a note.
_RARE = 5  # So does a class of fewer rows.
_NO_VALUE = ("na", "n/a", "nan", "null", "?", "")


@dataclass
class TableSurvey:
    """What the usual recipe must know of a table, from its first rows or from the store that it is added to.

    Attributes
    ----------
    left_out
        For each column that the usual recipe should not take, why, as the end of a sentence.
    text_ids
        Those of them that `--codes` would keep.
    classes, unlabelled, times
        Whether the target is text, whether some rows lack it, and whether any column may hold times.
    """

    schema: Schema
    left_out: dict[str, str] = field(default_factory=dict)
    text_ids: set[str] = field(default_factory=set)
    classes: bool = False
    unlabelled: bool = False
    times: bool = False
    notes: list[str] = field(default_factory=list)


def of_sample(
    sample: Sample,
    target: str,
    judged: Collection[str],
    kept: Collection[str],
    skipped: Collection[str],
    split: bool,
    codes: bool,
) -> TableSurvey:
    """Look at the `target`, less its `skipped` labels, and at the `judged` columns, of which the `kept` always stay."""
    survey = TableSurvey(tables.schema_of(sample.table))
    count = tables.length(sample.table)
    rows = f"its {count:,} rows" if count >= sample.rows else f"the first {count:,} rows"
    for name in judged:
        if survey.schema[name].kind in "LSC":
            survey.left_out[name] = f"is {survey.schema[name]}, which the usual recipe has no step for"
            continue
        values = tables.plain(sample.table[name])
        present = _present(values)
        distinct = len(set(present.tolist())) if values.dtype.kind in "Oiu" and values.ndim == 1 else 0
        why = None if name in kept else _why_left_out(name, values, present, distinct, rows)
        is_text_id = bool(why) and distinct > 0 and values.dtype.kind == "O" and not _is_prose(present)
        if why and not (is_text_id and codes):
            survey.left_out[name] = why
            if is_text_id:
                survey.text_ids.add(name)
            continue
        survey.times |= values.dtype.kind == "M" or not len(present)
        if values.dtype.kind == "O" and distinct > _WIDE and not codes:
            survey.notes.append(
                f"Column {quoted(name)} has {distinct:,} different values in {rows}, and each becomes a column of x. "
                "--codes makes it one code, --max-categories limits it, and --drop leaves the column out."
            )
    if survey.schema[target].kind in "LSC":
        return survey
    labels = tables.plain(sample.table[target])
    survey.classes = labels.dtype.kind == "O"
    if labels.ndim == 1 and (missing_count := count - len(_present(labels))):
        survey.unlabelled = True
        survey.notes.append(
            f"The target {quoted(target)} is missing in {missing_count:,} of {rows}. Such rows are left out."
        )
    if survey.classes:
        counts = collections.Counter(label for label in _present(labels).tolist() if label not in skipped)
        survey.notes += _about_classes(target, counts, rows, split and count >= sample.rows)
    return survey


def _about_classes(target: str, counts: "collections.Counter[str]", rows: str, all_split: bool) -> list[str]:
    notes = []
    if markers := [label for label in counts if label.strip().lower() in _NO_VALUE]:
        notes.append(f"{listed(markers)} counts as a class of {quoted(target)}. --skip-label leaves a class out.")
    if len(counts) > max(_FEW, counts.total() / 2):
        notes.append(
            f"The target {quoted(target)} is text, and has {len(counts):,} classes in {rows}. If it holds numbers, "
            "--types COLUMN=float finds the cell that is none."
        )
    elif all_split and (rare := [label for label, seen in counts.items() if seen < _RARE]):
        notes.append(
            f"These classes of {quoted(target)} have fewer than {_RARE} rows, so a split may lack them: "
            f"{listed(rare, 5)}. --skip-label leaves a class out."
        )
    return notes


def of_store(store: "dz.Store") -> TableSurvey:
    """What was decided when the store was created. An append must decide the same, whatever its files hold."""
    all_steps = store.manifest.recipe["steps"]
    steps = {step["step"]: step for step in all_steps}
    try:
        dropped = ast.literal_eval(steps["drop"]["cols"])
    except (KeyError, ValueError, SyntaxError):
        dropped = []
    return TableSurvey(
        schema_from_json(store.manifest.program["schema"]),
        left_out=dict.fromkeys(dropped, ""),
        classes=any(step["step"] == "encode" and step["cols"] != repr(dz.categorical()) for step in all_steps),
        unlabelled=steps.get("filter", {}).get("version", "").startswith("[''"),
        times="time_features" in steps,
    )


def _present(values: Array) -> Array:
    """The values that are not missing."""
    absent = values == "" if values.dtype.kind == "O" else missing(values)
    return values.ravel() if absent is None else values[~absent]


def _is_prose(texts: Array) -> bool:
    return bool(np.mean([text.count(" ") for text in texts[:1000]]) >= 2)


def _why_left_out(name: str, values: Array, present: Array, distinct: int, rows: str) -> str | None:
    """Why the usual recipe should not take a column, if it should not. `rows` says in words what was looked at."""
    kind, count = values.dtype.kind, len(present)
    max_axes = 2 if kind in "iuf" else 1  # A vector of numbers joins x as it is.
    if kind in "mc" or values.ndim > max_axes:
        return f"is {tables.field_of(values)}, which the usual recipe has no step for"
    if not count:
        return f"is empty in {rows}"
    counted = f"({distinct:,} different values in {rows})"
    if _ID_NAME.search(name) and (distinct > 5 * _FEW or distinct == count > 1):
        return f"looks like an id {counted}"
    if kind == "O" and distinct > min(MAX_CATEGORIES, max(_FEW, count / 2)):
        return f"looks like {'free text' if _is_prose(present) else 'an id'} {counted}"
    if kind in "iu" and distinct == count > _FEW and present[0] in (0, 1) and (np.diff(present) == 1).all():
        return "looks like an id (it numbers the rows)"
    return None
