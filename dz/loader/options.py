"""Checks of a loader's arguments, and the options that give a batch's fields another form."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dz.core import ragged
from dz.core.arguments import check_int
from dz.core.ragged import Ragged
from dz.core.schema import Batch, Field, Schema
from dz.errors import ArgumentError, UnknownNameError, quoted, suggest
from dz.loader import buffers, forms
from dz.loader.collate import packed_key, packed_schema
from dz.steps.expressions import Expansion


def check_weight(value: Any, argument: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{argument}: expected weights of 0 or more, found {value!r}.")
    return float(value)


def check_fields(names: Iterable[Any], choices: Iterable[str]) -> None:
    choices = list(choices)
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"Expected the name of a field, found {name!r}.")
        if name not in choices:
            raise UnknownNameError(f"There is no field {quoted(name)}. {suggest(name, choices)}")


def mask_name(name: str) -> str:
    """The field that tells a padded list's items from what fills it."""
    return f"{name}_mask"


@dataclass(frozen=True)
class BatchForm:
    """The options `pad`, `pad_multiple` and `sparse`.

    Attributes
    ----------
    pad_values, pad_default
        What fills each list field that is padded; and any other list that a transform makes, unless None.
    """

    pad_values: Mapping[str, Any]
    pad_default: Any
    pad_multiple: int
    sparse: tuple[str, ...]

    @staticmethod
    def of(schema: Schema, pad: Any, pad_multiple: int, sparse: Any, has_transform: bool) -> "BatchForm":
        if check_int(pad_multiple, "pad_multiple", 1) > 1 and pad is None:
            raise ArgumentError("pad_multiple rounds the length of padded lists, and none is padded. Pass pad=0 too.")
        if isinstance(pad, bool | list | tuple):
            raise ArgumentError(f'pad: expected what fills a short list, such as 0 or {{"tokens": 0}}, found {pad!r}.')
        if isinstance(pad, Mapping):
            values, default = dict(pad), None
            if not has_transform:  # That may make further lists.
                check_fields(values, schema)
        else:
            values, default = {name: pad for name, field in schema.items() if field.is_list and pad is not None}, pad
        for name in values.keys() & schema.keys():
            values[name] = _pad_value(name, values[name], schema)
        names = tuple(sparse) if isinstance(sparse, list | tuple | set) else () if sparse is None else (sparse,)
        check_fields(names, schema)
        for name in names:
            _check_sparse(name, schema[name], is_padded=name in values)
        return BatchForm(
            values, default, int(pad_multiple), tuple(name for name in names if not schema[name].is_sparse)
        )

    def schema(self, fields: Schema) -> Schema:
        """The fields of a batch. A padded list keeps None as its length."""
        formed: Schema = {}
        for name, field in fields.items():
            formed[name] = Field(field.dtype, field.shape, is_sparse=True) if name in self.sparse else field
            if name in self.pad_values:
                formed[name] = Field(field.dtype, (None, *field.shape[1:]), is_bytes=field.is_bytes)
                formed[mask_name(name)] = Field(np.dtype(bool), (None,))
        return formed

    def is_padded(self, name: str) -> bool:
        """Whether this field is a padded list, or the mask of one."""
        return any(name in (padded, mask_name(padded)) for padded in self.pad_values)

    def apply(self, batches: list[Batch], packed: Mapping[str, Expansion]) -> list[Batch]:
        """Batches as they were read, with their sparse fields as CSR and all that is to be padded as lists.

        `packed` has the sparse fields that were read packed.
        """
        results: list[dict[str, Any]] = list(map(dict, batches))
        for name in self.sparse:
            if name in packed:
                keys = [packed_key(name, part) for part in packed_schema(packed[name])]
                for formed, matrix in zip(results, forms.to_csr(batches, name, packed[name]), strict=True):
                    formed[name] = matrix
                    for key in keys:
                        del formed[key]
            elif name in batches[0]:
                for formed in results:
                    formed[name] = ragged.scipy_sparse().csr_array(formed[name])
        for formed, name in itertools.product(results, self.pad_values):
            if isinstance(values := formed.get(name), np.ndarray):  # Lists that all have one length are stored dense.
                rows, length, *item_shape = values.shape
                formed[name] = ragged.of_lengths(values.reshape(rows * length, *item_shape), np.full(rows, length))
        return results

    def pad_lists(self, batches: list[Batch], new_array: buffers.NewArray = buffers.empty) -> list[Batch]:
        """Batches of the same fields, with their lists padded, each followed by its mask."""
        if not self.pad_values and self.pad_default is None:
            return batches
        results: list[dict[str, Any]] = [{} for _ in batches]
        for name, first in batches[0].items():
            value, field = self.pad_values.get(name, self.pad_default), [batch[name] for batch in batches]
            if isinstance(first, Ragged) and value is not None:
                padded = forms.pad_lists(cast(list[Ragged], field), value, self.pad_multiple, new_array)
                for result, (values, mask) in zip(results, padded, strict=True):
                    result[name], result[mask_name(name)] = values, mask
            else:
                for result, values in zip(results, field, strict=True):
                    result.setdefault(name, values)
        return results

    def join(self, parts: Sequence[Batch]) -> Batch:
        """What a transform made of each virtual rank's rows, as one batch."""
        if any(part.keys() != parts[0].keys() for part in parts):
            raise ArgumentError("With virtual_ranks, the transform must give the same fields each time that it runs.")
        fillers = {
            name: self.pad_values.get(name, self.pad_default) for name in parts[0] if mask_name(name) in parts[0]
        }
        fillers = {name: value for name, value in fillers.items() if value is not None}
        fillers |= {mask_name(name): False for name in fillers}
        return {name: _join(name, [part[name] for part in parts], fillers.get(name)) for name in parts[0]}


PLAIN_FORM = BatchForm({}, None, 1, ())


def _join(name: str, parts: list[Any], filler: Any) -> Any:
    """Rows end to end. With a `filler`, they are padded lists, which are first brought to one length."""
    if filler is not None:
        length = max(part.shape[1] for part in parts)
        fill = ragged.fill_value(filler, parts[0].dtype)
        lacking = [np.full((len(part), length - part.shape[1], *part.shape[2:]), fill, part.dtype) for part in parts]
        parts = [np.concatenate(pair, axis=1) for pair in zip(parts, lacking, strict=True)]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ArgumentError(
            f"With virtual_ranks, the transform runs on each virtual rank's rows, and its results for {quoted(name)} "
            "differ in shape, so they do not make one batch. Have it give rows of a fixed shape, or a dz.Ragged."
        )
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], Ragged):
        lengths = np.concatenate([part.lengths for part in parts])
        return ragged.of_lengths(np.concatenate([part.values for part in parts]), lengths)
    return ragged.scipy_sparse().vstack(parts, format="csr")


def _pad_value(name: str, value: Any, schema: Schema) -> Any:
    field = schema[name]
    if not field.shape or field.is_sparse:
        raise ArgumentError(f"pad: field {quoted(name)} is {field}. Name only fields that hold a list in each row.")
    if mask_name(name) in schema:
        raise ArgumentError(
            f"pad adds a field {quoted(mask_name(name))}, and the dataset has one. Leave that out with fields=, or "
            "give it another name in select."
        )
    try:
        fill = ragged.fill_value(value, field.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"pad: field {quoted(name)}: {error}") from None
    return b"" if field.is_bytes and fill == "" else fill if field.dtype.hasobject else value


def _check_sparse(name: str, field: Field, *, is_padded: bool) -> None:
    is_vector = len(field.shape) == 1 and field.kind in "biufc" and field.dtype != np.float16 and not is_padded
    if not (is_vector or field.is_sparse):
        raise ArgumentError(
            f"sparse: field {quoted(name)} is {field}. Name only fields whose row is one vector of numbers, such as a "
            "one-hot, and not of float16, which SciPy lacks."
        )
    ragged.scipy_sparse()  # It says what to install.
