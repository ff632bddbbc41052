"""What the adapters share: selecting fields, refusing what a framework cannot hold, and prefetching."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dz.core import ragged
from dz.core.ragged import Ragged
from dz.core.schema import Array, Batch
from dz.errors import ArgumentError, quoted
from dz.loader import buffers, options
from dz.loader.collate import MASK, packed_key, packed_schema
from dz.loader.runner import EpochRunner
from dz.steps.expressions import Expansion

T = TypeVar("T")

PREFETCH_BATCHES = 2  # On their way to a device while the model works on one.


class FieldSelection:
    """The fields that an adapter yields, and whether it yields them as a tuple or a dict.

    Attributes
    ----------
    names
        The fields to read, each once.
    packed
        Those of them that leave the loader packed, with how to expand each. An adapter that expands on a device sets
        this before it reads.
    """

    def __init__(
        self, runner: EpochRunner, fields: Sequence[str], framework: str, *, takes_lists: bool = False
    ) -> None:
        self._takes_lists = takes_lists
        self._requested = tuple(fields)
        self._framework = framework
        self._follows_transform = not fields and runner.transform is not None
        schema = runner.form.schema(runner.fields)
        available = [*schema, MASK] if runner.padded else list(schema)
        self.names = list(dict.fromkeys(fields or available))
        self.packed: dict[str, Expansion] = {}

        if runner.transform:
            # A transform's fields are known only from its batches, so until then any name will do.
            available = [name for name in fields if isinstance(name, str)]
        options.check_fields(fields, available)
        if runner.padded and MASK not in self.names:
            raise ArgumentError(
                f'With last_batch="pad", only "{MASK}" tells real rows from padding, and it is left out. Name it among '
                'the fields (in Keras, as sample_weight), or use last_batch="keep" or "drop".'
            )
        if not runner.transform:
            for name, field in schema.items():
                if name in self.names:
                    self._require_numbers(name, field.dtype, is_bytes=field.is_bytes)
                    if field.is_list and not runner.form.is_padded(name):
                        self._require_list_support(name)

    def select(self, batch: Batch) -> dict[str, Any]:
        """The selected fields of a batch. Arrays are laid out so that frameworks take them without a copy."""
        names = list(batch) if self._follows_transform else self.names
        keys = [key for name in names for key in self._keys(name)]
        if any(key not in batch for key in keys):
            options.check_fields(keys, batch)
        selected: dict[str, Any] = {}
        for key in keys:
            values: Any = batch[key]
            self._require_numbers(key, values.dtype)
            if isinstance(values, Ragged):
                self._require_list_support(key)
                values = ragged.unchecked(buffers.aligned(values.values), buffers.aligned(values.offsets))
            selected[key] = buffers.aligned(values) if isinstance(values, np.ndarray) else values
        return selected

    def packed_arrays(self, name: str, batch: Mapping[str, T]) -> dict[str, T]:
        """The arrays of one packed field, under the names that `Expansion.pack` gives them."""
        return {part: batch[packed_key(name, part)] for part in packed_schema(self.packed[name])}

    def arrange(self, batch: Mapping[str, T]) -> tuple[T, ...] | dict[str, T]:
        """What the caller gets: a tuple of the fields that it named, or a dict if it named none."""
        if self._requested:
            return tuple(batch[name] for name in self._requested)
        if self._follows_transform:
            return dict(batch)
        return {name: batch[name] for name in self.names}

    def _keys(self, name: str) -> list[str]:
        if name in self.packed:
            return [packed_key(name, part) for part in packed_schema(self.packed[name])]
        return [name]

    def _require_list_support(self, name: str) -> None:
        if not self._takes_lists:
            raise ArgumentError(
                f"Field {quoted(name)} holds lists, for which {self._framework} has no type. Make the loader with "
                "pad=0, and with pad_multiple=64 so that there are few shapes to compile for."
            )

    def _require_numbers(self, name: str, dtype: np.dtype[Any], *, is_bytes: bool = False) -> None:
        if dtype.kind in "biufc":
            return
        times = {"M": ("datetimes", "time_features"), "m": ("durations", "cast")}
        objects = ("bytes", "decode_image or map") if is_bytes else ("text", "encode, one_hot or hash_encode")
        content, steps = times.get(dtype.kind, objects)
        raise ArgumentError(
            f"Field {quoted(name)} holds {content}, which {self._framework} cannot train on. Turn it into numbers with "
            f"{steps} before write, or leave it out by naming the other fields."
        )


Choice = FieldSelection  # Its name in released pickles of `loader.torch()`.


def is_sparse(values: object) -> bool:
    """Whether a batch's field is a `csr_array`. SciPy need not be installed."""
    return hasattr(values, "indptr")


def coordinates(rows: Any, dtype: type[np.integer[Any]]) -> Array:
    """The row and the column of each of a `csr_array`'s values, in rising order."""
    rows.sum_duplicates()
    pairs = buffers.empty((rows.nnz, 2), np.dtype(dtype))
    pairs[:, 0], pairs[:, 1] = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr)), rows.indices
    return pairs


def cast_for_jax(name: str, values: Any, dtype: np.dtype[Any]) -> Any:
    """The values as `dtype`, to which JAX would narrow them. Unlike JAX, this raises if an integer would change."""
    if is_sparse(values):
        return type(values)((cast_for_jax(name, values.data, dtype), values.indices, values.indptr), values.shape)
    if dtype.kind in "iu" and dtype != values.dtype and values.size:
        limits = np.iinfo(dtype)
        for value in (int(values.min()), int(values.max())):
            if not limits.min <= value <= limits.max:
                raise ArgumentError(
                    f"Field {quoted(name)} holds {value}, which JAX would change, since it narrows {values.dtype} to "
                    f'{dtype}. Call jax.config.update("jax_enable_x64", True), or encode the field, or leave it out.'
                )
    return buffers.aligned(values, dtype)


def refuse_keras_sharding(world_size: int) -> None:
    """Raise if a Keras distribution is set that would shard the rows of one rank again."""
    keras = sys.modules.get("keras")
    distribution = keras.distribution.distribution() if keras and hasattr(keras, "distribution") else None
    if world_size > 1 and getattr(distribution, "auto_shard_dataset", False):
        raise ArgumentError(
            "The loader gives each rank its share, and Keras would take only a share of that. Make the "
            "distribution with auto_shard_dataset=False."
        )


def prefetch(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each taken from `items` when `count` others are still to come before it."""
    iterator = iter(items)
    taken = deque(itertools.islice(iterator, count))
    for item in iterator:
        taken.append(item)
        yield taken.popleft()
    while taken:
        yield taken.popleft()
