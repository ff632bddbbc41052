"""tf.data."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dz.core.schema import Field, Schema
from dz.errors import ArgumentError
from dz.loader.adapters.common import DEVICE_BATCHES, Choice
from dz.loader.passes import MASK, Passes


def dataset(passes: Passes, fields: Sequence[str]) -> Any:
    choice = Choice(passes, fields, "TensorFlow")
    schema = _schema(passes, choice)
    fixed = passes.cursor.batching.last_batch != "keep" and not passes.transform
    rows = passes.cursor.batching.batch_size if fixed else None
    signature = choice.arrange({name: tf.TensorSpec([rows, *f.shape], f.dtype) for name, f in schema.items()})

    def batches() -> Iterator[Any]:
        made: Generator[Any] = passes.epoch(choice.names, lambda batch: choice.arrange(choice.arrays(batch)))
        with contextlib.closing(made):
            progress = passes.cursor.progress
            for batch in made:
                if progress.handed == progress.batches:
                    next(made, None)  # TensorFlow will not ask again, and the epoch must count as ended.
                yield batch

    data = tf.data.Dataset.from_generator(batches, output_signature=signature)
    # An asserted cardinality would fail on the shorter epoch after a resume. Nothing, repeated for ever, makes the
    # length count as infinite and yet ends at once; the first batches of that have the length of a whole epoch.
    data = data.concatenate(data.take(0).filter(lambda *_: True).repeat()).take(len(passes))
    # The end of an epoch would wait for the tuner's thread to wake, which can take as long again as the epoch did.
    options = tf.data.Options()
    options.autotune.enabled = False
    data = data.with_options(options)
    if gpus := tf.config.list_logical_devices("GPU"):
        return data.apply(tf.data.experimental.prefetch_to_device(gpus[0].name, DEVICE_BATCHES))
    return data


def _schema(passes: Passes, choice: Choice) -> Schema:
    if passes.transform is None:
        schema = {**passes.fields, **({MASK: Field(np.dtype(bool))} if passes.padded else {})}
        return {name: schema[name] for name in choice.names}
    for batch in passes.sample(choice.names, choice.arrays):
        return {name: Field(values.dtype, values.shape[1:]) for name, values in batch.items()}
    raise ArgumentError("The loader has no batch from which to learn what its transform returns. Check batch_size.")
