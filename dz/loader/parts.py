"""The parts that a loader draws from: datasets, and with `balance` their classes."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dz.core.schema import Array, Field, Schema
from dz.errors import ArgumentError, listed, quoted
from dz.loader import options
from dz.store import ranges
from dz.store.reader import Reader

MOST_CLASSES = 100_000
_LABEL_BYTES = 8 << 20

Balance: TypeAlias = str | tuple[str, Mapping[Any, float]]


class Share(NamedTuple):
    """The rows `members` of a reader (None for all), and their weight."""

    reader: Reader
    members: Array | None
    weight: float = 1.0

    @property
    def rows(self) -> int:
        return len(self.reader if self.members is None else self.members)

    def identity(self) -> list[str]:
        if self.members is None:
            return [self.reader.identity]
        members = np.ascontiguousarray(self.members, "<i8")
        return [self.reader.identity, hashlib.blake2b(members.data, digest_size=16).hexdigest()]


def common_fields(shares: Sequence[Share], names: str | Sequence[str] | None) -> Schema:
    """The fields to load, which must mean the same in every dataset."""
    first = shares[0].reader.fields
    if names is None:
        names = list(dict.fromkeys(name for share in shares for name in share.reader.fields))
        if odd := [name for name in names if any(name not in share.reader.fields for share in shares)]:
            raise ArgumentError(f"Not every dataset of the mix has {listed(odd)}. Name the common ones with fields=.")
    names = list(names) if isinstance(names, list | tuple | set | Mapping) else [names]  # type: ignore[list-item]
    if not names:
        raise ArgumentError("fields is empty. Name at least one field, or leave it out to load all.")
    for number, share in enumerate(shares):
        options.known(names, share.reader.fields)
        for name in names:
            ours, theirs = first[name], share.reader.fields[name]
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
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


def balanced(shares: Sequence[Share], balance: Balance, read: Callable[[Reader, Array, str], Array]) -> list[Share]:
    """Each dataset's weight, spread over its classes. `read` gives a field of some rows."""
    name, given = balance if isinstance(balance, tuple | list) and len(balance) == 2 else (balance, None)
    if not isinstance(name, str) or not isinstance(given, Mapping | None):
        raise ArgumentError(f"balance: expected a field's name, or (name, {{class: weight}}), found {balance!r}.")
    field = common_fields(shares, name)[name]
    if field.dtype.kind not in "biufO" or (field.size > 1 and (len(field.shape) > 1 or field.is_text)):
        raise ArgumentError(
            f"balance: field {quoted(name)} is {field}. Pass a field that holds one class for each row."
        )
    classes = [_classes(share, name, field, read) for share in shares]
    present = sorted({label for found in classes for label in found})
    weights = dict.fromkeys(present, 1.0) if given is None else _weights(name, field, given, present)
    parts = []
    for share, found in zip(shares, classes, strict=True):
        if not (total := math.fsum(weights[label] for label in found)):
            raise ArgumentError(
                f"balance: there is no row to draw, since no class of {quoted(name)} has rows and weight."
            )
        drawn = (label for label in sorted(found) if weights[label])
        parts += [Share(share.reader, found[label], share.weight * weights[label] / total) for label in drawn]
    return parts


def _classes(share: Share, name: str, field: Field, read: Callable[[Reader, Array, str], Array]) -> dict[Any, Array]:
    found: dict[Any, list[Array]] = {}
    dtype = np.int32 if len(share.reader) < 2**31 else np.int64
    for rows in _blocks(share, max(1, _LABEL_BYTES // max(8, field.row_bytes))):
        labels, codes = np.unique(_labels(name, read(share.reader, rows, name)), return_inverse=True)
        if len(found.keys() | labels.tolist()) > MOST_CLASSES:
            raise ArgumentError(
                f"balance: field {quoted(name)} has over {MOST_CLASSES:,} different values. Pass a field of classes."
            )
        order = np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")
        for code, start, stop in ranges.groups(codes[order]):
            found.setdefault(labels.item(code), []).append(rows[order[start:stop]].astype(dtype))
    return {label: np.concatenate(parts) for label, parts in found.items()}


def _blocks(share: Share, size: int) -> Iterator[Array]:
    for start in range(0, share.rows, size):
        stop = min(start + size, share.rows)
        yield np.arange(start, stop) if share.members is None else share.members[start:stop]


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
    weights = {label: options.share_of(weight, "balance") for label, weight in given.items()}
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
