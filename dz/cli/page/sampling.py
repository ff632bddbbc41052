"""A bounded sample of a store, cut into the columns that the page draws."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import dz
from dz.core import images
from dz.core.arrays import BytesArray, objects
from dz.core.schema import Array, Field
from dz.core.table import Table, plain
from dz.errors import StepError
from dz.loader.reader import StoreReader
from dz.steps.categories import UNKNOWN, EncodeOp
from dz.steps.derived import TimeFeaturesOp
from dz.steps.expressions import Slot
from dz.steps.program import Program
from dz.steps.scaling import FillOp, ScaleOp

ROWS = 10_000  # Of each split.
SPLITS = 4
THUMBNAILS, THUMBNAIL_PIXELS = 6, 64
_BYTES = 32 << 20  # Of one field of one split.
_PLACES = 125  # Each costs a chunk, and in a bucket a request.
_INDEXED = re.compile(r"\[\d+\]$")
_CYCLES = {"hour": (24, "hour"), "weekday": (7, "1 is Monday"), "day": (31, "of 31"), "month": (12, "month")}

Samples: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class SampledColumn:
    """A field, or a part of a joined one.

    Attributes
    ----------
    values
        For each split, in the source's units. What is missing is NaN, NaT or `""`.
    absent
        What the page calls the missing values.
    thumbnails
        Of a field of files: the pixels of some that are images.
    """

    name: str
    field: str
    kind: str
    values: Samples
    absent: str = "missing"
    thumbnails: Array | None = None


def rows_of(length: int, wanted: int) -> Array:
    """The rows to sample: a few at a random place in each of many equal ranges, which no order of the store fools."""
    if length <= wanted:
        return np.arange(length)
    places = min(_PLACES, wanted)
    per_place, edges = wanted // places, np.arange(places + 1) * length // places
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - per_place + 1)
    return np.asarray(starts[:, None] + np.arange(per_place)).ravel()


@dataclass(frozen=True)
class _FittedSteps:
    """What the store's steps did, by the name of the column.

    Attributes
    ----------
    one_hots, cycles
        The columns of `one_hot`, and the parts of times that `time_features` made.
    codes
        The categories of each column of `encode`.
    fills
        What a missing value became, where that is a fraction that no real value is likely to equal, and else NaN.
        A store does not record what was imputed, and a median or a constant looks like a value that was there.
    """

    one_hots: set[str]
    codes: dict[str, Any]
    cycles: set[str]
    fills: dict[str, float]

    @staticmethod
    def of(program: Program) -> "_FittedSteps":
        fit, imputed = _FittedSteps(set(), {}, set(), {}), Table()
        for op in program.ops:
            if isinstance(op, EncodeOp) and op.step == "one_hot":
                fit.one_hots.add(op.column)
            elif isinstance(op, EncodeOp):
                fit.codes[op.column] = op.categories
            elif isinstance(op, TimeFeaturesOp):
                fit.cycles.update(f"{op.column}.{part}" for part in op.parts)
            elif isinstance(op, FillOp) and op.source.type.dtype.kind not in "biu":
                fit.fills[op.column] = np.nan
                if isinstance(op.value, float) and round(op.value, 6) != op.value and not op.source.type.shape:
                    imputed[op.target.name] = filled = np.array([op.value], op.target.field.dtype)
                    fit.fills[op.column] = float(filled[0])
            elif isinstance(op, ScaleOp) and isinstance(op.source, Slot) and op.source.name in imputed:
                imputed |= op.apply(imputed)
                fit.fills[op.column] = float(plain(imputed[op.target.name])[0])
        return fit

    def absent(self, name: str, otherwise: str = "missing") -> str:
        """What the page calls a column's missing values."""
        return f"{otherwise}, after impute" if name in self.fills else otherwise


def columns(store: "dz.Store") -> Iterator[SampledColumn]:
    """The columns to draw, targets first. One field's sample is held at a time."""
    preprocessor = store.preprocessor()
    fit, targets = _FittedSteps.of(preprocessor.program), preprocessor.program.targets
    readers = {split: StoreReader(store.location, store.manifest, split) for split in list(store)[:SPLITS]}
    for name, field in sorted(store.fields.items(), key=lambda item: item[0] not in targets):
        wanted = max(1, min(ROWS, _BYTES // next(iter(readers.values())).row_bytes([name])))
        stored = {split: reader.take(rows_of(len(reader), wanted), [name])[name] for split, reader in readers.items()}
        if field.kind in "LSC":
            yield _sizes(name, field, stored)
            continue
        original = stored
        if field.dtype.kind == "f" and not field.categories:
            with contextlib.suppress(StepError):
                original = {split: preprocessor.inverse(name, values) for split, values in stored.items()}
        # An embedding joined into a field has a name for each index, and is better seen whole.
        if field.names and not all(_INDEXED.search(each) for each in field.names):
            yield from _joined_columns(name, field.names, stored, original, fit)
        elif field.categories and not field.names:
            yield SampledColumn(name, name, "encoded", {s: _labels(field.categories, v) for s, v in stored.items()})
        else:
            yield _plain(name, name, str(field), stored, original, fit)


def _sizes(name: str, field: Field, stored: Mapping[str, Any]) -> SampledColumn:
    """A field whose rows vary in size, by those sizes."""
    if field.is_list:
        return SampledColumn(name, name, f"{field}: items in a row", {s: rows.lengths for s, rows in stored.items()})
    if field.is_sparse:
        counts = {split: np.diff(rows.indptr) for split, rows in stored.items()}
        return SampledColumn(name, name, f"{field}: values in a row", counts)
    sizes = {split: BytesArray(files).lengths for split, files in stored.items()}
    files, thumbnails = next(iter(stored.values())).ravel(), []
    for data in files[:: max(1, len(files) // THUMBNAILS)][:THUMBNAILS]:
        with contextlib.suppress(images.BadImageError, dz.DzError):  # It is no image, or Pillow is not installed.
            thumbnails.append(images.decode(data, THUMBNAIL_PIXELS, THUMBNAIL_PIXELS, "RGB", crop=True))
    return SampledColumn(name, name, "bytes in a row", sizes, thumbnails=np.array(thumbnails))


def _joined_columns(
    field: str, names: list[str], stored: Samples, original: Samples, fit: _FittedSteps
) -> Iterator[SampledColumn]:
    """The columns that a field was joined from, with each one-hot and each sine and cosine as one."""
    known = set(names)

    def group(index: int) -> tuple[str, str]:
        """The column that one index belongs to, and its kind."""
        name = names[index]
        if name[:-4] in fit.cycles and name[-4:] in ("_sin", "_cos"):
            return name[:-4], "cycle"
        if _INDEXED.search(name) and "=" not in name and "*" not in name:
            return _INDEXED.sub("", name), "numbers"
        owners = [name[:at] for at, sign in enumerate(name) if sign == "=" and name[:at] in fit.one_hots]
        # A product of one-hots, such as `a=1*b=2`, begins like one of them.
        product = "*" in name and name.split("*")[1] in known
        return (owners[-1], "one-hot") if owners and not product else (name, "number")

    for (name, kind), members in itertools.groupby(range(len(names)), group):
        indices = list(members)
        span = slice(indices[0], indices[-1] + 1)
        own_stored, own_original = (
            {s: v[..., span].reshape(-1, len(indices)) for s, v in each.items()} for each in (stored, original)
        )
        if kind == "one-hot":
            labels = [label[len(name) + 1 :] for label in names[span]]
            values = {s: _labels(labels, np.where(v.any(1), v.argmax(1), len(labels))) for s, v in own_stored.items()}
            yield SampledColumn(
                name, field, f"one-hot of {len(labels):,}", values, fit.absent(name, "missing or unseen")
            )
        elif kind == "cycle" and len(indices) == 2:
            column, _, part = name.rpartition(".")
            values = {split: _phases(part, waves) for split, waves in own_original.items()}
            yield SampledColumn(name, field, _CYCLES[part][1], values, fit.absent(column))
        elif name in fit.codes and all(
            np.isin(v, np.arange(len(fit.codes[name]) + 1)).all() for v in own_original.values()
        ):
            yield SampledColumn(
                name, field, "encoded", {s: _labels(fit.codes[name], v.ravel()) for s, v in own_original.items()}
            )
        else:
            yield _plain(name, field, kind, own_stored, own_original, fit)


def _plain(name: str, field: str, kind: str, stored: Samples, original: Samples, fit: _FittedSteps) -> SampledColumn:
    """A column in the source's units, in which imputed values that can be recognised are missing again."""
    if np.isnan(fill := fit.fills.get(name, np.nan)):
        return SampledColumn(name, field, kind, original, fit.absent(name))
    values = {split: np.where(v == v.dtype.type(fill), np.nan, original[split]) for split, v in stored.items()}
    return SampledColumn(name, field, kind, values, "missing, imputed")


def _labels(categories: Any, codes: Array) -> Array:
    labels = ["" if label == UNKNOWN else str(label) for label in categories]
    return objects([*labels, ""]).take(codes.astype(np.intp), mode="clip")


def _phases(part: str, waves: Array) -> Array:
    """From the sine and cosine of a part of a time back to the part."""
    period = _CYCLES[part][0]
    return np.asarray(np.round(np.arctan2(*waves.T) / (2 * np.pi) * period) % period + (part != "hour"))
