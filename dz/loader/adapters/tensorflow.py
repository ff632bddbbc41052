"""A loader as a `tf.data.Dataset`."""

import contextlib
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from dz.core.ragged import Ragged
from dz.core.schema import Batch
from dz.core.units import ceil_div
from dz.errors import ArgumentError, listed, quoted
from dz.loader import options
from dz.loader.adapters.common import PREFETCH_BATCHES, FieldSelection, coordinates, is_sparse, refuse_keras_sharding
from dz.loader.adapters.trainers import keras_is_probing
from dz.loader.collate import MASK
from dz.loader.runner import EpochRunner
from dz.loader.sampler.schedule import Position

_log = logging.getLogger(__name__)

RowShapes: TypeAlias = Mapping[str, Sequence[int | None]]

SAMPLE_BATCHES = 8  # From these the shapes that a transform returns are learned.


def dataset(runner: EpochRunner, fields: Sequence[str], device: Any = None, shapes: RowShapes | None = None) -> Any:
    """The dataset that `Loader.tensorflow` returns. Each pass over it is the loader's next epoch."""
    world_size = runner.ranks.place().world_size
    refuse_keras_sharding(world_size)
    selection = FieldSelection(runner, fields, "TensorFlow", takes_lists=True)
    specs = _sampled_specs(runner, selection) if runner.transform else _stored_specs(runner, selection)
    if shapes is not None:
        specs = _with_row_shapes(specs, shapes)
    _log.info("The signature of the tf.data.Dataset is %s.", specs)

    def convert(batch: Batch) -> Any:
        arrays = selection.select(batch)
        if runner.transform:
            _require_shapes(arrays, specs)
        return selection.arrange({name: as_tensor(values) for name, values in arrays.items()})

    def epoch() -> Iterator[Any]:
        if (now := runner.ranks.place().world_size) != world_size:
            raise ArgumentError(
                f"This dataset got its length when the loader had world_size={world_size}, and now it has {now}. Call "
                "loader.tensorflow after the job has started."
            )
        if keras_is_probing():  # That must cost no epoch, nor the rest of one that is being resumed.
            yield from runner.read(Position(runner.cursor.upcoming().epoch), slice(None), selection.names, convert)
            return
        batches: Generator[Any] = runner.epoch(selection.names, convert)
        with contextlib.closing(batches):
            progress = runner.cursor.progress
            for batch in batches:
                if progress.handed == progress.batches:
                    next(batches, None)  # TensorFlow will not ask again, and the epoch must count as ended.
                yield batch

    data = tf.data.Dataset.from_generator(epoch, output_signature=selection.arrange(specs))
    data = _with_length(data, len(runner))

    data_options = tf.data.Options()
    # The end of an epoch would wait for the tuner's thread to wake, which can take as long again as the epoch did.
    data_options.autotune.enabled = False
    if world_size > 1:
        # These rows are one rank's share already. A loader of all rows is left for tf.distribute to shard.
        data_options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    data = data.with_options(data_options)

    if device is not None:
        data = data.apply(tf.data.experimental.prefetch_to_device(_device_name(device), PREFETCH_BATCHES))
    return data


def as_tensor(values: Any) -> Any:
    """Lists and sparse rows in TensorFlow's types. It converts an array by itself."""
    if isinstance(values, Ragged):
        return tf.RaggedTensor.from_row_splits(values.values, values.offsets, validate=False)
    if is_sparse(values):
        places = coordinates(values, np.int64)
        return tf.SparseTensor(places, values.data, values.shape)
    return values


def _spec(shape: Any, dtype: Any, *, is_list: bool, is_sparse: bool) -> Any:
    if is_list:
        return tf.RaggedTensorSpec(shape, dtype, ragged_rank=1)
    return tf.SparseTensorSpec(shape, dtype) if is_sparse else tf.TensorSpec(shape, dtype)


def _with_length(data: Any, length: int) -> Any:
    """The same batches, with `length` as their cardinality, even if a pass turns out to have fewer.

    `assert_cardinality` would fail on the shorter epoch after a resume. An empty dataset that is repeated for ever
    counts as infinite and yet ends at once, and the first `length` batches of an infinite dataset count as `length`.
    """
    endless_nothing = data.take(0).filter(lambda *_: True).repeat()
    return data.concatenate(endless_nothing).take(length)


def _stored_specs(runner: EpochRunner, selection: FieldSelection) -> dict[str, Any]:
    rows = None if runner.ranks.last_batch == "keep" else runner.ranks.batch_size
    specs, schema = {}, runner.form.schema(runner.fields)
    for name in selection.names:
        if runner.padded and name == MASK:
            specs[name] = tf.TensorSpec([rows], tf.bool)
        else:
            field = schema[name]
            is_list = field.is_list and not runner.form.is_padded(name)
            specs[name] = _spec([rows, *field.shape], field.dtype, is_list=is_list, is_sparse=field.is_sparse)
    return specs


def _sampled_specs(runner: EpochRunner, selection: FieldSelection) -> dict[str, Any]:
    """The types that a transform returns. An axis whose length differs among a few batches is left unknown."""
    # The first batches of a shuffle are a fair sample. Rows in their stored order may be sorted by length.
    stride = 1 if runner.order.shuffle else max(1, ceil_div(len(runner), SAMPLE_BATCHES))
    steps = slice(0, stride * SAMPLE_BATCHES, stride)
    specs: dict[str, Any] = {}
    for batch in runner.read(Position(), steps, selection.names, selection.select):
        for name, values in batch.items():
            shape = tf.TensorShape([None, *values.shape[1:]])
            if runner.form.is_padded(name) and values.ndim > 1:
                shape = tf.TensorShape([None, None, *values.shape[2:]])
            if name in specs:
                shape = shape.most_specific_compatible_shape(specs[name].shape)
            specs[name] = _spec(shape, values.dtype, is_list=isinstance(values, Ragged), is_sparse=is_sparse(values))
    if not specs:
        raise ArgumentError("The loader has no batch from which to learn what its transform returns. Check batch_size.")
    return specs


def _with_row_shapes(specs: dict[str, Any], shapes: RowShapes) -> dict[str, Any]:
    if not isinstance(shapes, Mapping):
        raise ArgumentError(f'shapes: expected a dict such as {{"tokens": (None,)}}, found {shapes!r}.')
    options.check_fields(shapes, specs)
    specs = dict(specs)
    for name, row_shape in shapes.items():
        found = specs[name]
        try:
            is_list, sparse = isinstance(found, tf.RaggedTensorSpec), isinstance(found, tf.SparseTensorSpec)
            specs[name] = _spec([found.shape[0], *row_shape], found.dtype, is_list=is_list, is_sparse=sparse)
            found.shape.assert_is_compatible_with(specs[name].shape)
        except (TypeError, ValueError):
            raise ArgumentError(
                f"shapes: the rows of field {quoted(name)} have the shape {found.shape[1:]}, not {row_shape!r}. Give "
                "the length of each axis of a row, or None where it varies."
            ) from None
    return specs


def _require_shapes(batch: Batch, specs: dict[str, Any]) -> None:
    for name, values in batch.items():
        if name in specs and not specs[name].shape.is_compatible_with(values.shape):
            relaxed = specs[name].shape.most_specific_compatible_shape(values.shape)
            advice = f"Pass shapes={{{quoted(name)}: {relaxed[1:]}}}." if relaxed.rank else "Keep the number of axes."
            raise ArgumentError(
                f"The transform gave field {quoted(name)} rows of shape {values.shape[1:]}, where the dataset's "
                f"signature has {specs[name].shape[1:]}. {advice}"
            )


def _device_name(device: Any) -> str:
    """The full name of a logical device, given as itself or by a name such as "/GPU:0"."""
    names = [str(logical.name) for logical in tf.config.list_logical_devices()]
    wanted = str(getattr(device, "name", device)).lstrip("/").upper()
    for name in names:
        if name.upper().endswith((f":{wanted}", f"/{wanted}", f":{wanted}:0")):
            return name
    raise ArgumentError(f"device={device!r} is not a TensorFlow device here. The choices are {listed(names)}.")
