"""A bounded sample of a store, cut into the columns that the page draws."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dz.api.store import Store
from dz.core.column_types import objects
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import StepError
from dz.steps.categories import UNKNOWN
from dz.steps.expand import Slot
from dz.steps.kernels import Cycles, Encode, Fill, Scale
from dz.steps.program import Program
from dz.store.reader import StoreReader

ROWS = 10_000  # Of each split.
SPLITS = 4
_BYTES = 32 << 20  # Of one field of one split.
_PLACES = 125  # Each costs a chunk, and in a bucket a request.
_INDEXED = re.compile(r"\[\d+\]$")
_CYCLES = {"hour": (24, "hour"), "weekday": (7, "1 is Monday"), "day": (31, "of 31"), "month": (12, "month")}

Samples: TypeAlias = dict[str, Array]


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
    values: Samples
    absent: str = "missing"


def rows_of(length: int, wanted: int) -> Array:
    """Short runs at a random place in each of many equal stretches, which a sorted or periodic store cannot fool."""
    if length <= wanted:
        return np.arange(length)
    places = min(_PLACES, wanted)
    run, edges = wanted // places, np.arange(places + 1) * length // places
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - run + 1)
    return np.asarray(starts[:, None] + np.arange(run)).ravel()


@dataclass(frozen=True)
class _Fit:
    """What the store's steps did, by the name of the column.

    Attributes
    ----------
    fills
        What an imputed gap has become, where that is a fraction that no real value is likely to equal, and else NaN.
        A store keeps no mark of its gaps, and a median or a constant cannot be told from a value that was there.
    """

    hot: set[str]
    codes: dict[str, tuple[Any, ...]]
    cycles: set[str]
    fills: dict[str, float]

    @staticmethod
    def of(program: Program) -> "_Fit":
        fit, gaps = _Fit(set(), {}, set(), {}), Table()
        for op in program.ops:
            if isinstance(op, Encode) and op.step == "one_hot":
                fit.hot.add(op.column)
            elif isinstance(op, Encode):
                fit.codes[op.column] = op.categories
            elif isinstance(op, Cycles):
                fit.cycles.update(f"{op.column}.{part}" for part in op.parts)
            elif isinstance(op, Fill) and op.source.type.dtype.kind not in "biu":
                fit.fills[op.column] = np.nan
                if isinstance(op.value, float) and round(op.value, 6) != op.value and not op.source.type.shape:
                    gaps[op.target.name] = gap = np.array([op.value], op.target.field.dtype)
                    fit.fills[op.column] = float(gap[0])
            elif isinstance(op, Scale) and isinstance(op.source, Slot) and op.source.name in gaps:
                gaps |= op.apply(gaps)
                fit.fills[op.column] = float(plain(gaps[op.target.name])[0])
        return fit

    def absent(self, name: str, otherwise: str = "missing") -> str:
        return f"{otherwise}, after impute" if name in self.fills else otherwise


def columns(store: Store) -> Iterator[Column]:
    """Targets first. One field's sample is held at a time."""
    preprocessor = store.preprocessor()
    fit, targets = _Fit.of(preprocessor.program), preprocessor.program.targets
    readers = {split: StoreReader(store.location, store.manifest, split) for split in list(store)[:SPLITS]}
    for name, field in sorted(store.fields.items(), key=lambda item: item[0] not in targets):
        wanted = max(1, min(ROWS, _BYTES // max(1, field.row_bytes)))
        stored = {split: reader.take(rows_of(len(reader), wanted), [name])[name] for split, reader in readers.items()}
        original = stored
        if field.dtype.kind == "f" and not field.categories:
            with contextlib.suppress(StepError):
                original = {split: preprocessor.inverse(name, values) for split, values in stored.items()}
        # An embedding joined into a field has a name for each index, and is better seen whole.
        if field.names and not all(_INDEXED.search(each) for each in field.names):
            yield from _parts(name, field.names, stored, original, fit)
        elif field.categories and not field.names:
            yield Column(name, name, "encoded", {s: _labels(field.categories, v) for s, v in stored.items()})
        else:
            yield _plain(name, name, str(field), stored, original, fit)


def _parts(field: str, names: list[str], stored: Samples, original: Samples, fit: _Fit) -> Iterator[Column]:
    known = set(names)

    def group(index: int) -> tuple[str, str]:
        name = names[index]
        if name[:-4] in fit.cycles and name[-4:] in ("_sin", "_cos"):
            return name[:-4], "cycle"
        if _INDEXED.search(name) and "=" not in name and "*" not in name:
            return _INDEXED.sub("", name), "numbers"
        owners = [name[:at] for at, sign in enumerate(name) if sign == "=" and name[:at] in fit.hot]
        # A product of one-hots, such as `a=1*b=2`, begins like one of them.
        product = "*" in name and name.split("*")[1] in known
        return (owners[-1], "one-hot") if owners and not product else (name, "number")

    for (name, kind), members in itertools.groupby(range(len(names)), group):
        indices = list(members)
        span = slice(indices[0], indices[-1] + 1)
        own, theirs = (
            {s: v[..., span].reshape(-1, len(indices)) for s, v in each.items()} for each in (stored, original)
        )
        if kind == "one-hot":
            labels = [label[len(name) + 1 :] for label in names[span]]
            values = {s: _labels(labels, np.where(v.any(1), v.argmax(1), len(labels))) for s, v in own.items()}
            yield Column(name, field, f"one-hot of {len(labels):,}", values, fit.absent(name, "missing or unseen"))
        elif kind == "cycle" and len(indices) == 2:
            column, _, part = name.rpartition(".")
            values = {split: _phases(part, waves) for split, waves in theirs.items()}
            yield Column(name, field, _CYCLES[part][1], values, fit.absent(column))
        elif name in fit.codes and all(np.isin(v, np.arange(len(fit.codes[name]) + 1)).all() for v in theirs.values()):
            yield Column(name, field, "encoded", {s: _labels(fit.codes[name], v.ravel()) for s, v in theirs.items()})
        else:
            yield _plain(name, field, kind, own, theirs, fit)


def _plain(name: str, field: str, kind: str, stored: Samples, original: Samples, fit: _Fit) -> Column:
    if np.isnan(fill := fit.fills.get(name, np.nan)):
        return Column(name, field, kind, original, fit.absent(name))
    values = {split: np.where(v == v.dtype.type(fill), np.nan, original[split]) for split, v in stored.items()}
    return Column(name, field, kind, values, "missing, imputed")


def _labels(categories: Any, codes: Array) -> Array:
    labels = ["" if label == UNKNOWN else str(label) for label in categories]
    return objects([*labels, ""]).take(codes.astype(np.intp), mode="clip")


def _phases(part: str, waves: Array) -> Array:
    """From the sine and cosine of a part of a time back to the part."""
    period = _CYCLES[part][0]
    return np.asarray(np.round(np.arctan2(*waves.T) / (2 * np.pi) * period) % period + (part != "hour"))
