"""JAX."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dz.core.schema import Batch
from dz.errors import ArgumentError
from dz.loader.adapters.common import DEVICE_BATCHES, Choice, ahead, narrowed
from dz.loader.form import packed_schema
from dz.loader.passes import Passes
from dz.steps.expand import Expansion

Arrays = dict[str, Any]


class JaxBatches:
    """Batches of device arrays. With a sharding over several processes, each rank's batch is its share of one array."""

    def __init__(self, passes: Passes, fields: Sequence[str], sharding: Any, device: Any) -> None:
        if sharding is not None and device is not None:
            raise ArgumentError("Pass sharding or device, not both.")
        self._passes, self._choice = passes, Choice(passes, fields, "JAX")
        self._place = _placement(device if sharding is None else sharding)
        on_cpu = self._place is None and jax.default_backend() == "cpu"
        # There is no bus to the default CPU device, and the loader's own threads expand faster.
        for name, expansion in {} if on_cpu else passes.expansions(self._choice.names).items():
            dtypes = [expansion.type.dtype, *(part.dtype for part in packed_schema(expansion).values())]
            if all(jax.dtypes.canonicalize_dtype(dtype) == dtype for dtype in dtypes) and self._by_rows():
                self._choice.packed[name] = expansion
        self._expanders = {
            name: jax.jit(functools.partial(expand, expansion), out_shardings=self._place)
            for name, expansion in self._choice.packed.items()
        }
        # This route takes half the time of `device_put`, but commits to a device, which matters if there are several.
        self._only = _placement("cpu") if on_cpu and jax.device_count() == 1 else None
        self._ahead = 0 if on_cpu else DEVICE_BATCHES

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[Any]:
        # JAX's settings may hold for this thread alone, so they are read here.
        wide = map(np.dtype, ("int64", "uint64", "float64", "complex128"))
        dtypes = {dtype: np.dtype(jax.dtypes.canonicalize_dtype(dtype)) for dtype in wide}

        def convert(batch: Batch) -> Batch:
            arrays = self._choice.arrays(batch)
            return {n: narrowed(n, v, dtypes[v.dtype]) if v.dtype in dtypes else v for n, v in arrays.items()}

        return self._passes.epoch(self._choice.names, convert, self._choice.packed, self._deliver)

    def _by_rows(self) -> bool:
        """Whether only the first axis is cut, so that packed rows can be placed like the rows that they become."""
        if isinstance(self._place, jax.sharding.NamedSharding):
            return all(axis is None for axis in tuple(self._place.spec)[1:]) and len(self._place.spec) <= 3
        return self._place is None or len(self._place.device_set) == 1

    def _deliver(self, batches: Iterator[Batch]) -> Iterator[Any]:
        for batch in ahead(map(self._send, batches), self._ahead):
            for name, expander in self._expanders.items():
                batch[name] = expander(self._choice.parts(name, batch))
            yield self._choice.arrange(batch)

    def _send(self, batch: Batch) -> Arrays:
        if self._only:
            return {n: jax.make_array_from_callback(v.shape, self._only, v.__getitem__) for n, v in batch.items()}
        if self._place is None:
            return dict(zip(batch, jax.device_put(list(batch.values())), strict=True))
        sent = {}
        for name, values in batch.items():
            place = self._place
            if isinstance(place, jax.sharding.NamedSharding) and len(place.spec) > values.ndim:
                place = jax.sharding.NamedSharding(
                    place.mesh, jax.sharding.PartitionSpec(*tuple(place.spec)[: values.ndim])
                )
            put = _put if place.is_fully_addressable else jax.make_array_from_process_local_data
            try:
                sent[name] = put(place, values)
            except ValueError as error:
                raise ArgumentError(
                    f"A batch of shape {values.shape} cannot be cut as the sharding says. Use a batch_size that the "
                    'devices divide, with last_batch="pad" or "drop".'
                ) from error
        return sent


def _put(sharding: Any, values: Any) -> Any:
    return jax.device_put(values, sharding)


def _placement(place: Any) -> Any:
    if place is None or isinstance(place, jax.sharding.Sharding):
        return place
    try:
        device = jax.local_devices(backend=place)[0] if isinstance(place, str) else place
    except RuntimeError:
        device = None
    if not isinstance(device, jax.Device):
        raise ArgumentError(f"Expected a sharding or one of {jax.local_devices()}, found {place!r}.")
    return jax.sharding.SingleDeviceSharding(device)


def expand(expansion: Expansion, packed: Arrays) -> Any:
    """`Expansion.fill` for `jit`. Comparing and joining needs no scatter, and so suits every device and sharding."""
    dtype = expansion.type.dtype
    parts = {at: packed["dense"][:, :, first : first + width] for at, first, width in expansion.runs}
    for index, (products, at, _) in enumerate(expansion.products):
        previous = factors = packed[f"factors{index}"]
        for parents, last in products.levels:
            previous = previous[:, :, parents] * factors[:, :, last]
            parts[at] = previous.astype(dtype)
            at += len(last)
    edges = sorted({*parts, *(at for _, at in expansion.hot), expansion.width})
    for index, (_, at) in enumerate(expansion.hot):
        end = edges[edges.index(at) + 1] if at < expansion.width else at
        if all(later != at for _, later in expansion.hot[index + 1 :]) and at not in parts:
            parts[at] = (packed["hot"][:, :, index : index + 1] == np.arange(at, end, dtype=np.int32)).astype(dtype)
    out = jnp.concatenate([parts[at] for at in sorted(parts)], axis=2)
    return out.reshape(len(out), *expansion.type.shape)
