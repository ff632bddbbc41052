"""A bounded sample of a store, cut into the columns that the page draws."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dz.api.store import Store
from dz.errors import StepError
from dz.schema import Array, Field
from dz.steps.categories import UNKNOWN
from dz.steps.expand import Slot
from dz.steps.kernels import Encode, Fill, Scale
from dz.steps.program import Program
from dz.store.reader import StoreReader
from dz.table import objects, plain

ROWS = 10_000  # Of each split.
SPLITS = 4
_BYTES = 32 << 20  # Of one field of one split.
_PLACES = 125  # Each costs a chunk, and in a bucket a request.
_NAMED_COLUMNS = 20_000


@dataclass(frozen=True)
class Column:
    """A field, or a part of a joined one.

    Attributes
    ----------
    values
        For each split, in the source's units. What is missing is NaN, NaT or `""`.
    absent
        What the page calls the missing values.
    """

    name: str
    field: str
    kind: str
    values: dict[str, Array]
    absent: str = "missing"


def rows_of(length: int, wanted: int) -> Array:
    """Short runs at a random place in each of many equal stretches, which a sorted or periodic store cannot fool."""
    if length <= wanted:
        return np.arange(length)
    places = min(_PLACES, wanted)
    run, edges = wanted // places, np.arange(places + 1) * length // places
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - run + 1)
    return np.asarray(starts[:, None] + np.arange(run)).ravel()


def columns(store: Store) -> Iterator[Column]:
    """Targets first. One field's sample is held at a time."""
    preprocessor = store.preprocessor()
    program = preprocessor.program
    readers = {split: StoreReader(store.location, store.manifest, split) for split in list(store)[:SPLITS]}
    hot = {op.column for op in program.ops if isinstance(op, Encode) and op.step == "one_hot"}
    codes = {op.column: op.categories for op in program.ops if isinstance(op, Encode) and op.step == "encode"}
    fills = _fills(program)
    for name, field in sorted(store.fields.items(), key=lambda item: item[0] not in program.targets):
        wanted = max(1, min(ROWS, _BYTES // max(1, field.row_bytes)))
        stored = {split: reader.take(rows_of(len(reader), wanted), [name])[name] for split, reader in readers.items()}
        original = stored
        if field.dtype.kind == "f" and not field.categories:
            with contextlib.suppress(StepError):
                original = {split: preprocessor.inverse(name, values) for split, values in stored.items()}
        if field.names and len(field.names) <= _NAMED_COLUMNS:
            yield from _parts(name, field.names, stored, original, hot, codes, fills)
        elif field.categories and not field.names:
            yield Column(name, name, "encoded", {s: _labels(field.categories, v) for s, v in stored.items()})
        else:
            yield _plain(name, name, str(field), stored, original, fills)


def _parts(
    field: str,
    names: list[str],
    stored: dict[str, Array],
    original: dict[str, Array],
    hot: set[str],
    codes: dict[str, tuple[Any, ...]],
    fills: dict[str, float],
) -> Iterator[Column]:
    known = set(names)
    # A product of one-hots, such as `a=1*b=2`, begins like one of them.
    products = {name for name in names if "*" in name and name.partition("*")[2].partition("*")[0] in known}

    def group(index: int) -> tuple[str, bool]:
        name = names[index]
        owners = [name[:at] for at, sign in enumerate(name) if sign == "=" and name[:at] in hot]
        return (owners[-1], True) if owners and name not in products else (name, False)

    for (name, is_hot), members in itertools.groupby(range(len(names)), group):
        indices = list(members)
        span = slice(indices[0], indices[-1] + 1)
        if is_hot:
            labels = [label[len(name) + 1 :] for label in names[span]]
            hottest = {
                s: np.where(v[..., span].any(-1), v[..., span].argmax(-1), len(labels)) for s, v in stored.items()
            }
            values = {split: _labels(labels, found).ravel() for split, found in hottest.items()}
            yield Column(name, field, f"one-hot of {len(labels):,}", values, "missing or unseen")
            continue
        own, theirs = ({s: v[..., indices[0]].ravel() for s, v in each.items()} for each in (stored, original))
        if name in codes and all(np.isin(v, np.arange(len(codes[name]) + 1)).all() for v in theirs.values()):
            yield Column(name, field, "encoded", {s: _labels(codes[name], v) for s, v in theirs.items()})
        else:
            yield _plain(name, field, "number", own, theirs, fills)


def _plain(
    name: str, field: str, kind: str, stored: dict[str, Array], original: dict[str, Array], fills: dict[str, float]
) -> Column:
    if name not in fills:
        return Column(name, field, kind, original)
    filled = {split: values == values.dtype.type(fills[name]) for split, values in stored.items()}
    return Column(name, field, kind, {s: np.where(filled[s], np.nan, v) for s, v in original.items()}, "imputed")


def _labels(categories: Any, codes: Array) -> Array:
    labels = ["" if label == UNKNOWN else str(label) for label in categories]
    return objects([*labels, ""]).take(codes.astype(np.intp), mode="clip")


def _fills(program: Program) -> dict[str, float]:
    """What an imputed gap has become in each column, where that is a fraction that no real value is likely to equal.

    A store keeps no mark of its gaps, and a median or a constant cannot be told from a value that was there.
    """
    table: dict[str, Any] = {}
    found = {}
    for op in program.ops:
        if (
            isinstance(op, Fill)
            and op.target.field == Field(op.target.field.dtype)
            and op.source.type.dtype.kind == "f"
        ):
            if isinstance(op.value, float) and round(op.value, 6) != op.value:
                table[op.target.name] = np.array([op.value], op.target.field.dtype)
                found[op.column] = float(table[op.target.name][0])
        elif isinstance(op, Scale) and isinstance(op.source, Slot) and op.source.name in table:
            table |= op.apply(table)
            found[op.column] = float(plain(table[op.target.name])[0])
    return found
