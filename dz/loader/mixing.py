"""What a loader draws from: datasets by weight, their classes for `balance`, and their lengths for `bucket_by`."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dz.core.schema import Array, Field, Schema, bare
from dz.errors import ArgumentError, listed, quoted
from dz.loader import options
from dz.loader.chunks import ChunkSource
from dz.loader.reader import Reader
from dz.loader.sampler.length_buckets import length_keys
from dz.steps.expressions import Slot
from dz.store import ranges
from dz.store.layout import spans_slot
from dz.store.manifest import Reading

MOST_CLASSES = 100_000
_LABEL_BYTES = 8 << 20

Balance: TypeAlias = str | tuple[str, Mapping[Any, float]]
FieldOpener: TypeAlias = Callable[[Reader, list[str]], ChunkSource]


class WeightedRows(NamedTuple):
    """The rows `members` of a reader (None for all), and their weight."""

    reader: Reader
    members: Array | None
    weight: float = 1.0

    @property
    def rows(self) -> int:
        return len(self.reader if self.members is None else self.members)

    def identity(self) -> list[str]:
        """What a saved state is matched by."""
        if self.members is None:
            return [self.reader.identity]
        members = np.ascontiguousarray(self.members, "<i8")
        return [self.reader.identity, hashlib.blake2b(members.data, digest_size=16).hexdigest()]


def common_fields(datasets: Sequence[WeightedRows], names: str | Sequence[str] | None) -> Schema:
    """The fields to load, which must mean the same in every dataset."""
    first = datasets[0].reader.fields
    if names is None:
        names = list(dict.fromkeys(name for dataset in datasets for name in dataset.reader.fields))
        if odd := [name for name in names if any(name not in dataset.reader.fields for dataset in datasets)]:
            raise ArgumentError(f"Not every dataset of the mix has {listed(odd)}. Name the common ones with fields=.")
    names = list(names) if isinstance(names, list | tuple | set | Mapping) else [names]  # type: ignore[list-item]
    if not names:
        raise ArgumentError("fields is empty. Name at least one field, or leave it out to load all.")
    for number, dataset in enumerate(datasets):
        options.check_fields(names, dataset.reader.fields)
        for name in names:
            ours, theirs = first[name], dataset.reader.fields[name]
            if ours is theirs:
                continue  # To compare categories may read them.
            if bare(ours) != bare(theirs):
                problem = f"is {ours} in the first dataset of the mix, and {theirs} in dataset {number}"
            elif ours.categories != theirs.categories or (ours.names and theirs.names and ours.names != theirs.names):
                problem = f"has other columns or categories in dataset {number} of the mix than in the first"
            else:
                continue
            raise ArgumentError(
                f"Field {quoted(name)} {problem}. Build one store with apply(other.preprocessor()), or leave the field "
                "out with fields=."
            )
    return {name: first[name] for name in names}


def balanced(datasets: Sequence[WeightedRows], balance: Balance, open_field: FieldOpener) -> list[WeightedRows]:
    """Each dataset's weight, spread over its classes."""
    name, given = balance if isinstance(balance, tuple | list) and len(balance) == 2 else (balance, None)
    if not isinstance(name, str) or not isinstance(given, Mapping | None):
        raise ArgumentError(f"balance: expected a field's name, or (name, {{class: weight}}), found {balance!r}.")
    field = common_fields(datasets, name)[name]
    if field.kind not in "biufO" or (field.size > 1 and (len(field.shape) > 1 or field.is_text)):
        raise ArgumentError(
            f"balance: field {quoted(name)} is {field}. Pass a field that holds one class for each row."
        )
    classes = [_classes(dataset, name, field, open_field) for dataset in datasets]
    present = sorted({label for found in classes for label in found})
    weights = dict.fromkeys(present, 1.0) if given is None else _weights(name, field, given, present)
    components = []
    for dataset, found in zip(datasets, classes, strict=True):
        if not (total := math.fsum(weights[label] for label in found)):
            raise ArgumentError(
                f"balance: there is no row to draw, since no class of {quoted(name)} has rows and weight."
            )
        drawn = (label for label in sorted(found) if weights[label])
        components += [
            WeightedRows(dataset.reader, found[label], dataset.weight * weights[label] / total) for label in drawn
        ]
    return components


def row_lengths(
    datasets: Sequence[WeightedRows], readers: Sequence[Reader], name: str, open_field: FieldOpener
) -> Array | None:
    """The `length_keys` of a list field, for the rows of all readers end to end. None if its rows have one length."""
    if not isinstance(name, str):
        raise ArgumentError(f"bucket_by: expected the name of a list field, found {name!r}.")
    field = common_fields(datasets, name)[name]
    if not field.shape or field.is_sparse:
        raise ArgumentError(f"bucket_by: field {quoted(name)} is {field}. Pass a field that holds a list in each row.")
    if not field.is_list:
        return None  # Lists that all have one length are stored dense.
    starts = np.cumsum([0, *map(len, readers)])
    keys = np.zeros(starts[-1], np.uint16)
    for dataset in datasets:
        reader = _spans_reader(dataset.reader, name) or dataset.reader
        source = open_field(reader, [name])
        for rows in _blocks(dataset, max(1, _LABEL_BYTES // reader.row_bytes([name]))):
            found: Any = source.take(rows)[name]
            lengths = found.lengths if reader is dataset.reader else found[:, 1]
            keys[starts[readers.index(dataset.reader)] + rows] = length_keys(lengths)
    return keys


def _spans_reader(reader: Reader, name: str) -> Reader | None:
    """The same rows, with each one's start and length in place of a list, if the store holds those."""
    expr = reader.reading.exprs[name]
    if reader.reading.mapping or not isinstance(expr, Slot) or spans_slot(expr.name) not in reader.stored:
        return None
    spans = Slot(spans_slot(expr.name), reader.stored[spans_slot(expr.name)])
    of_spans = copy.copy(reader)
    of_spans.fields, of_spans.reading = {name: spans.field}, Reading(None, (), {name: spans})
    return of_spans


def _classes(dataset: WeightedRows, name: str, field: Field, open_field: FieldOpener) -> dict[Any, Array]:
    found: dict[Any, list[Array]] = {}
    source = open_field(dataset.reader, [name])
    dtype = np.int32 if len(dataset.reader) < 2**31 else np.int64
    for rows in _blocks(dataset, max(1, _LABEL_BYTES // max(8, field.row_bytes))):
        labels, codes = np.unique(_labels(name, source.take(rows)[name]), return_inverse=True)
        if len(found.keys() | labels.tolist()) > MOST_CLASSES:
            raise ArgumentError(
                f"balance: field {quoted(name)} has over {MOST_CLASSES:,} different values. Pass a field of classes."
            )
        order = np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")
        for code, start, stop in ranges.groups(codes[order]):
            found.setdefault(labels.item(code), []).append(rows[order[start:stop]].astype(dtype))
    return {label: np.concatenate(rows) for label, rows in found.items()}


def _blocks(dataset: WeightedRows, size: int) -> Iterator[Array]:
    for start in range(0, dataset.rows, size):
        stop = min(start + size, dataset.rows)
        yield np.arange(start, stop) if dataset.members is None else dataset.members[start:stop]


def _labels(name: str, values: Array) -> Array:
    if values.size > len(values):
        if not ((values == 0) | (values == 1)).all() or (values.sum(axis=1) != 1).any():
            raise ArgumentError(
                f"balance: field {quoted(name)} has several values in a row, and is not a one-hot. Pass a field that "
                "holds one class for each row."
            )
        values = values.argmax(axis=1)
    if values.dtype.kind == "f" and (odd := values[~np.isfinite(values) | (values != np.round(values))]).size:
        raise ArgumentError(
            f"balance: field {quoted(name)} holds {odd[0]}, which is not a class. Use encode or bucketize first."
        )
    return values.reshape(-1)


def _weights(name: str, field: Field, given: Mapping[Any, float], present: list[Any]) -> dict[Any, float]:
    """Classes are named as batches hold them, or else by the categories that their codes stand for."""
    weights = {label: options.check_weight(weight, "balance") for label, weight in given.items()}
    shown = {label: label for label in present}
    if field.categories and weights.keys() != shown.keys() and weights.keys() <= set(field.categories):
        shown = {c: field.categories[c] if c < len(field.categories) else c for c in present}
    if unknown := [label for label, weight in weights.items() if weight and label not in shown.values()]:
        raise ArgumentError(
            f"balance: no row of {quoted(name)} has the class {listed(map(repr, unknown))}. Its classes are "
            f"{listed(map(repr, shown.values()))}."
        )
    if missing := [label for label in shown.values() if label not in weights]:
        raise ArgumentError(
            f"balance: there is no weight for the class {listed(missing)} of {quoted(name)}. Give each class one; "
            "0 leaves it out."
        )
    return {label: weights[shown[label]] for label in present}
