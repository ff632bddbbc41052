"""A loader as an iterable of JAX arrays."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from dz.core.schema import Array, Batch
from dz.errors import ArgumentError, listed, quoted, warn
from dz.loader.adapters.common import PREFETCH_BATCHES, FieldSelection, cast_for_jax, coordinates, is_sparse, prefetch
from dz.loader.collate import packed_schema
from dz.loader.runner import EpochRunner
from dz.steps.expressions import Expansion

_log = logging.getLogger(__name__)

DeviceBatch: TypeAlias = dict[str, Any]

_WIDE_DTYPES = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


class JaxBatches:
    """A loader's batches as JAX arrays, made by `Loader.jax`. Each `iter` begins the next epoch.

    With a sharding over several processes, each rank's batch is its share of one global array.

    Examples
    --------
    >>> dataset = dz.from_numpy({"x": np.arange(5, dtype="int32")}).dataset()
    >>> batches = dataset.loader(2).jax("x")
    >>> len(batches)
    3
    >>> next(iter(batches))
    (Array([0, 1], dtype=int32),)
    """

    def __init__(self, runner: EpochRunner, fields: Sequence[str], sharding: Any, device: Any) -> None:
        if sharding is not None and device is not None:
            raise ArgumentError("Pass sharding or device, not both.")
        self._runner = runner
        self._selection = FieldSelection(runner, fields, "JAX")
        self._sharding = _as_sharding(device if sharding is None else sharding)
        # How many different batches, each from another process, make one global array.
        self._shares = 1
        if self._sharding is not None and not self._sharding.is_fully_addressable:
            self._shares = _count_shares(self._sharding, *runner.ranks.place())

        padded = [name for name in self._selection.names if runner.form.is_padded(name)]
        if self._shares > 1 and padded:
            raise ArgumentError(
                f"Each process pads {listed(padded)} to its own longest list, and those do not make one global array. "
                "In place of pad=, use the step pad before write, or Ragged.pad(length) in a transform."
            )

        # There is no bus to the default CPU device, and the loader's own threads expand faster.
        on_host = self._sharding is None and jax.default_backend() == "cpu"
        self._prefetch_batches = 0 if on_host else PREFETCH_BATCHES
        # Wrapping takes half the time of `device_put`, but commits to a device, which matters if there are several.
        self._wraps = on_host and jax.device_count() == 1
        if not on_host and _splits_only_rows(self._sharding):
            expansions = runner.expansions(self._selection.names)
            self._selection.packed = {name: each for name, each in expansions.items() if _keeps_precision(each)}
        if self._selection.packed:
            _log.info("JAX expands %s on the device.", listed(self._selection.packed))

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._runner)

    def __iter__(self) -> Iterator[Any]:
        if self._shares > 1:
            self._require_equal_batches()
        # JAX's settings may hold for this thread alone, so they are read here and not in the loader's threads.
        narrower = {dtype: np.dtype(jax.dtypes.canonicalize_dtype(dtype)) for dtype in _WIDE_DTYPES}

        def convert(batch: Batch) -> Batch:
            arrays = self._selection.select(batch)
            for name, values in arrays.items():
                if values.dtype in narrower:
                    arrays[name] = cast_for_jax(name, values, narrower[values.dtype])
            return arrays

        return self._runner.epoch(self._selection.names, convert, self._selection.packed, self._deliver)

    def _require_equal_batches(self) -> None:
        """Raise, on every rank alike, unless the ranks' batches have one size at each step of the coming epoch."""
        share = self._runner.ranks.share()
        schedule, _ = self._runner.cursor.upcoming().resume(self._runner.order.epoch_size, share.batching)
        if self._runner.padded:
            return
        for step in range(schedule.full_steps, schedule.steps):
            firsts = range(0, share.batching.world_size, len(share.ranks))
            sizes = {schedule.joined_rows(range(first, first + len(share.ranks)), step) for first in firsts}
            if len(sizes) > 1:
                raise ArgumentError(
                    f"At the end of the epoch some ranks have {min(sizes):,} rows and others {max(sizes):,}, which do "
                    'not make one global array. Make the loader with last_batch="pad" or "drop".'
                )

    def _deliver(self, batches: Iterator[Batch]) -> Iterator[Any]:
        selection = self._selection
        expanders = {name: _jit_expand(expansion, self._sharding) for name, expansion in selection.packed.items()}
        for batch in prefetch(map(self._to_device, batches), self._prefetch_batches):
            for name, expander in expanders.items():
                batch[name] = expander(selection.packed_arrays(name, batch))
            yield selection.arrange(batch)

    def _to_device(self, batch: Batch) -> DeviceBatch:
        sparse = {name: self._sparse_to_device(name, rows) for name, rows in batch.items() if is_sparse(rows)}
        if not sparse:
            return self._arrays_to_device(batch)
        placed = sparse | self._arrays_to_device({name: batch[name] for name in batch if name not in sparse})
        return {name: placed[name] for name in batch}

    def _sparse_to_device(self, name: str, rows: Any) -> Any:
        from jax.experimental.sparse import BCOO

        if self._sharding is not None and len(self._sharding.device_set) > 1:
            raise ArgumentError(
                f"Field {quoted(name)} is sparse, and a sparse array cannot be cut by rows among devices. Leave out "
                "sparse=, and a compact store's field is expanded on the devices; or make it dense in a transform."
            )
        places = coordinates(rows, np.int32)
        parts = self._arrays_to_device({"values": rows.data, "places": places})
        return BCOO((parts["values"], parts["places"]), shape=rows.shape, indices_sorted=True, unique_indices=True)

    def _arrays_to_device(self, batch: Batch) -> DeviceBatch:
        if self._wraps:
            cpu = SingleDeviceSharding(jax.local_devices()[0])
            return {
                name: jax.make_array_from_callback(values.shape, cpu, values.__getitem__)
                for name, values in batch.items()
            }
        if self._sharding is None:
            return dict(zip(batch, jax.device_put(list(batch.values())), strict=True))
        return {name: self._shard(values) for name, values in batch.items()}

    def _shard(self, values: Array) -> Any:
        sharding = _for_axes(self._sharding, values.ndim)
        try:
            if sharding.is_fully_addressable:
                return jax.device_put(values, sharding)
            # Left to infer the shape, JAX would take the rows for a part of their columns where those are sharded.
            global_shape = (self._shares * len(values), *values.shape[1:])
            return jax.make_array_from_process_local_data(sharding, values, global_shape)
        except ValueError as error:
            raise ArgumentError(
                f"A batch of shape {values.shape} cannot be cut as the sharding says. Use a batch_size that the "
                'devices divide, with last_batch="pad" or "drop".'
            ) from error


def _as_sharding(target: Any) -> Any:
    """A sharding from a sharding, a device or the name of a platform. None stays None."""
    if target is None or isinstance(target, Sharding):
        return target
    try:
        device = jax.local_devices(backend=target)[0] if isinstance(target, str) else target
    except RuntimeError:
        device = None
    if not isinstance(device, jax.Device):
        raise ArgumentError(f"Expected a sharding or one of {jax.local_devices()}, found {target!r}.")
    return SingleDeviceSharding(device)


def _for_axes(sharding: Any, axes: int) -> Any:
    """The sharding without the axes that an array lacks, so that one sharding serves fields of any shape."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > axes:
        spec = PartitionSpec(*tuple(sharding.spec)[:axes])
        return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
    return sharding


def _count_shares(sharding: Any, rank: int, world_size: int) -> int:
    """How many different sets of rows the processes of a sharding hold. Raises if the loader's ranks do not match.

    JAX trusts processes that hold the same rows of a global array to supply the same values, and does not check.
    """
    first_rows = defaultdict(set)
    for device, (rows,) in _for_axes(sharding, 1).devices_indices_map((len(sharding.device_set),)).items():
        first_rows[device.process_index].add(rows.start or 0)
    shares = sorted({tuple(sorted(rows)) for rows in first_rows.values()})
    if sum(map(len, shares)) > len(set().union(*shares)):
        raise ArgumentError(
            "The sharding gives two processes some of the same rows, but not all. Order the mesh so that the devices "
            "of each process are side by side."
        )
    if len(shares) < len(first_rows):
        own_share = shares.index(tuple(sorted(first_rows[jax.process_index()])))
        if (rank, world_size) != (own_share, len(shares)):
            raise ArgumentError(
                f"The sharding gives several processes the same rows, so they must read the same batches, but this "
                f"loader is rank {rank} of {world_size}. In this process, make it with rank={own_share}, "
                f"world_size={len(shares)}."
            )
    elif world_size < len(shares):
        warn(
            f"The sharding joins the batches of {len(shares)} processes, but the loader has world_size={world_size}. "
            "Unless each process has a dataset of its own, global batches repeat rows. Make the loader without rank "
            "and world_size."
        )
    return len(shares)


def _splits_only_rows(sharding: Any) -> bool:
    """Whether only the first axis is sharded, so that packed rows can be placed like the rows that they become."""
    if isinstance(sharding, NamedSharding):
        return all(axis is None for axis in tuple(sharding.spec)[1:])
    return sharding is None or len(sharding.device_set) == 1


def _keeps_precision(expansion: Expansion) -> bool:
    """Whether JAX holds the packed arrays and the result in their own dtypes, and so gives the host's values."""
    dtypes = [expansion.type.dtype, *(part.dtype for part in packed_schema(expansion).values())]
    return all(jax.dtypes.canonicalize_dtype(dtype) == dtype for dtype in dtypes)


def _jit_expand(expansion: Expansion, sharding: Any) -> Callable[[DeviceBatch], Any]:
    # As a static argument of one function, an expansion is compiled once, however often `Loader.jax` is called.
    compiled = jax.jit(_expand, static_argnums=0, out_shardings=_for_axes(sharding, 1 + len(expansion.type.shape)))
    return functools.partial(compiled, expansion)


def _expand(expansion: Expansion, packed: DeviceBatch) -> Any:
    """`Expansion.fill` for `jit`. Comparing and joining needs no scatter, and so suits every device and sharding."""
    dtype = expansion.type.dtype
    columns = {}  # Runs of the output's last axis, by the index at which each starts.
    for start, packed_start, width in expansion.runs:
        columns[start] = packed["dense"][:, :, packed_start : packed_start + width]
    for index, (products, start, _) in enumerate(expansion.products):
        level = factors = packed[f"factors{index}"]
        for parents, last_factors in products.levels:
            level = level[:, :, parents] * factors[:, :, last_factors]
            columns[start] = level.astype(dtype)
            start += len(last_factors)
    for index, (_, start, width) in enumerate(expansion.bits):
        if width:
            columns[start] = jnp.unpackbits(packed[f"bits{index}"], 2, width, "little").astype(dtype)

    # A one-hot reaches to whatever starts next. One with no categories starts where that does, and is left out.
    one_hots = {start: index for index, (_, start) in enumerate(expansion.hot) if start not in columns}
    for start, stop in itertools.pairwise(sorted({*columns, *one_hots, expansion.width})):
        if start in one_hots:
            codes = packed["hot"][:, :, one_hots[start], None]
            columns[start] = (codes == np.arange(start, stop, dtype=np.int32)).astype(dtype)

    expanded = jnp.concatenate([columns[start] for start in sorted(columns)], axis=2)
    return expanded.reshape(len(expanded), *expansion.type.shape)
