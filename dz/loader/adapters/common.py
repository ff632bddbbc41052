"""What the adapters share: selecting fields, refusing what a framework cannot hold, and prefetching."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dz.core.schema import Array, Batch
from dz.errors import ArgumentError, quoted
from dz.loader import buffers, options
from dz.loader.collate import MASK, packed_key, packed_schema
from dz.loader.runner import EpochRunner
from dz.steps.expand import Expansion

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

    def __init__(self, runner: EpochRunner, fields: Sequence[str], framework: str) -> None:
        self._requested = tuple(fields)
        self._framework = framework
        self._follows_transform = not fields and runner.transform is not None
        available = [*runner.fields, MASK] if runner.padded else list(runner.fields)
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
            for name, field in runner.fields.items():
                if name in self.names:
                    self._require_numbers(name, field.dtype)

    def select(self, batch: Batch) -> Batch:
        """The selected arrays of a batch, laid out so that frameworks take them without a copy."""
        names = list(batch) if self._follows_transform else self.names
        keys = [key for name in names for key in self._keys(name)]
        if any(key not in batch for key in keys):
            options.check_fields(keys, batch)
        for key in keys:
            self._require_numbers(key, batch[key].dtype)
        return {key: buffers.aligned(batch[key]) for key in keys}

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

    def _require_numbers(self, name: str, dtype: np.dtype[Any]) -> None:
        if dtype.kind in "biufc":
            return
        times = {"M": ("datetimes", "time_features"), "m": ("durations", "cast")}
        content, steps = times.get(dtype.kind, ("text", "encode, one_hot or hash_encode"))
        raise ArgumentError(
            f"Field {quoted(name)} holds {content}, which {self._framework} cannot train on. Turn it into numbers with "
            f"{steps} before write, or leave it out by naming the other fields."
        )


Choice = FieldSelection  # Its name in released pickles of `loader.torch()`.


def cast_for_jax(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """The values as `dtype`, to which JAX would narrow them. Unlike JAX, this raises if an integer would change."""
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
