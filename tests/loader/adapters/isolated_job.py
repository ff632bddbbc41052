"""A job of two workers under tf.distribute and keras.distribution. As a script: STORE FOLDER.

Their servers listen on every interface, so this is run in a network namespace that has nothing but loopback.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

import dz

ROWS, EPOCHS = 499, 3  # With 100 in a step, an epoch has five.
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def under_tf_distribute(dataset, rank):
    """For each way to make the dataset: each step's ids, in an unbroken run and in one resumed after seven steps."""
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def run(size, distribute, **place):
        def steps(loader, epochs):
            data = distribute(loader.tensorflow("id"))
            local = (strategy.experimental_local_results(ids) for _ in range(epochs) for (ids,) in data)
            return [ids.numpy().tolist() for (ids,) in local]

        loader, resumed = (dataset.loader(size, shuffle=True, **place) for _ in range(2))
        unbroken = steps(loader, 2)
        resumed.load_state_dict(loader.state_dict(batches=2))
        return unbroken + steps(loader, 1), steps(resumed, 2)

    def from_function(data):
        return strategy.distribute_datasets_from_function(lambda context: data)

    return {
        "tf.distribute, all rows": run(100, strategy.experimental_distribute_dataset, world_size=1),
        "tf.distribute, a share": run(50, strategy.experimental_distribute_dataset, rank=rank, world_size=2),
        "tf.distribute, from a function": run(50, from_function, rank=rank, world_size=2),
    }


def under_keras_distribution(dataset, rank):
    """The same, of the global batches as the model meets them. The first rank reports them all."""
    import jax

    loaders = [dataset.loader(50, shuffle=True, last_batch="pad") for _ in range(4)]  # Before the job starts.
    jax.distributed.initialize("127.0.0.1:7000", 2, rank, cluster_detection_method="deactivate")
    import keras

    class Noting(keras.layers.Layer):
        """`met[step, row]` counts how often that step had that row."""

        def build(self, shapes):
            self.met = self.add_weight((5 * EPOCHS, ROWS), "zeros", trainable=False)
            self.step = self.add_weight((), "zeros", "int32", trainable=False)

        def call(self, inputs, training=False):
            ids, mask = (keras.ops.cast(inputs[name], "int32") for name in ("id", "mask"))
            if training:
                self.met.assign(self.met.value.at[self.step.value, ids].add(mask))
                self.step.assign_add(1)
            return keras.ops.cast(ids[:, None], "float32") * 0

    def steps(batches, epochs, callbacks=()):
        keras.utils.set_random_seed(0)
        inputs, noting = {name: keras.Input((), dtype="int32") for name in ("id", "mask")}, Noting()
        model = keras.Model(inputs, keras.layers.Dense(1)(noting(inputs)))
        model.compile("sgd", "mse")
        model.fit(batches, epochs=epochs, callbacks=list(callbacks), verbose=0)
        met = np.asarray(noting.met.value)[: int(noting.step.value)].astype(int)
        return [np.repeat(np.arange(ROWS), counts).tolist() if rank == 0 else [] for counts in met]

    def run(adapt, loader, resumed):
        def save(epoch, logs):
            if epoch == 1:
                resumed.load_state_dict(loader.state_dict(batches=2))

        unbroken = steps(adapt(loader), EPOCHS, [keras.callbacks.LambdaCallback(on_epoch_end=save)])
        return unbroken, steps(adapt(resumed), 2)

    def as_tf_data(loader):
        return loader.tensorflow("id", "mask", "y").map(lambda ids, mask, y: ({"id": ids, "mask": mask}, y))

    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    return {
        "keras.distribution": run(lambda loader: loader.keras({"id": "id", "mask": "mask"}, "y"), *loaders[:2]),
        "keras.distribution, tf.data": run(as_tf_data, *loaders[2:]),
    }


def work(store, folder, rank):
    dataset = dz.open(store)["train"].subset(range(ROWS))
    runs = under_tf_distribute(dataset, rank) | under_keras_distribution(dataset, rank)
    (Path(folder) / f"{rank}.json").write_text(json.dumps(runs))


def start_workers(store, folder):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    socket.sethostname("localhost")  # Gloo listens on the address of that name.
    cluster, workers = {"worker": ["127.0.0.1:7001", "127.0.0.1:7002"]}, []
    for rank in range(2):
        environment = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [sys.executable, "-m", __spec__.name, store, folder, str(rank)]
        workers.append(subprocess.Popen(command, env=inherited | environment))
    try:
        for _ in workers:
            if os.wait()[1]:
                raise SystemExit("A worker failed.")
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        start_workers(*sys.argv[1:])
    else:
        work(sys.argv[1], sys.argv[2], int(sys.argv[3]))
