"""What the adapters share: choosing fields, refusing what a framework cannot hold, and reading ahead."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dz.core.schema import Array, Batch
from dz.errors import ArgumentError, quoted
from dz.loader import buffers, options
from dz.loader.form import packed_key, packed_schema
from dz.loader.passes import MASK, Passes
from dz.steps.expand import Expansion

T = TypeVar("T")

DEVICE_BATCHES = 2  # On their way to a device while the model works on one.


class Choice:
    """The fields that an adapter hands out. With a transform, they are only known from its batches."""

    def __init__(self, passes: Passes, fields: Sequence[str], framework: str) -> None:
        self.fields, self.framework = tuple(fields), framework
        self.packed: dict[str, Expansion] = {}
        stored = [*passes.fields, *[MASK] * passes.padded]
        self.names = list(dict.fromkeys(fields or stored))
        self._all = not fields and passes.transform is not None
        options.known(fields, [name for name in fields if isinstance(name, str)] if passes.transform else stored)
        if passes.padded and MASK not in self.names:
            raise ArgumentError(
                f'With last_batch="pad", only "{MASK}" tells real rows from padding, and it is left out. Name it among '
                'the fields (in Keras, as sample_weight), or use last_batch="keep" or "drop".'
            )
        for name, field in () if passes.transform else passes.fields.items():
            if name in self.names:
                self._check(name, field.dtype)

    def arrays(self, batch: Batch) -> Batch:
        """The chosen arrays, in a form that frameworks take without a copy."""
        names = list(batch) if self._all else [key for name in self.names for key in self._keys(name)]
        if any(name not in batch for name in names):
            options.known(names, batch)
        for name in names:
            self._check(name, batch[name].dtype)
        return {name: buffers.aligned(batch[name]) for name in names}

    def parts(self, name: str, arrays: Mapping[str, T]) -> dict[str, T]:
        """The arrays of a packed field, as `Expansion.pack` names them."""
        return {part: arrays[packed_key(name, part)] for part in packed_schema(self.packed[name])}

    def arrange(self, arrays: Mapping[str, T]) -> tuple[T, ...] | dict[str, T]:
        if self.fields:
            return tuple(arrays[name] for name in self.fields)
        return dict(arrays) if self._all else {name: arrays[name] for name in self.names}

    def _keys(self, name: str) -> list[str]:
        return [packed_key(name, part) for part in packed_schema(self.packed[name])] if name in self.packed else [name]

    def _check(self, name: str, dtype: np.dtype[Any]) -> None:
        if dtype.kind in "biufc":
            return
        kind, steps = {"M": ("datetimes", "time_features"), "m": ("durations", "cast")}.get(
            dtype.kind, ("text", "encode, one_hot or hash_encode")
        )
        raise ArgumentError(
            f"Field {quoted(name)} holds {kind}, which {self.framework} cannot train on. Turn it into numbers with "
            f"{steps} before write, or leave it out by naming the other fields."
        )


def narrowed(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """The values as the 32-bit type that JAX would give them without a word."""
    if dtype.kind in "iu" and dtype != values.dtype and values.size:
        limits = np.iinfo(dtype)
        for value in (int(values.min()), int(values.max())):
            if not limits.min <= value <= limits.max:
                raise ArgumentError(
                    f"Field {quoted(name)} holds {value}, which JAX would change, since it narrows {values.dtype} to "
                    f'{dtype}. Call jax.config.update("jax_enable_x64", True), or encode the field, or leave it out.'
                )
    return buffers.aligned(values, dtype)


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each taken `count` items early."""
    iterator = iter(items)
    held = deque(itertools.islice(iterator, count))
    for item in iterator:
        held.append(item)
        yield held.popleft()
    while held:
        yield held.popleft()
