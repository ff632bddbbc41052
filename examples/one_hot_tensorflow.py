"""A one-hot .npy that is larger than memory, into tf.data, through a store that is a fraction of its size."""

import os

import inputs
import numpy as np
import tensorflow as tf

import dz

LENGTH, LETTERS = 50, 20
rng = np.random.default_rng(0)
effects = rng.normal(0, 1, (10, LETTERS))
effects -= effects.mean(1, keepdims=True)


def sequences(rows):
    """One-hot sequences, whose label depends on their first ten letters."""
    letters = rng.integers(LETTERS, size=(rows, LENGTH))
    labels = effects[np.arange(10), letters[:, :10]].sum(1) > 0
    return np.eye(LETTERS, dtype=np.float32).take(letters, 0), labels.astype(np.int8)


arguments = inputs.parser(__doc__, "200MB").parse_args()
stem = f"{inputs.folder(arguments, 'one-hot')}/sequences"
inputs.write_arrays(stem, arguments.size, (LENGTH, LETTERS), sequences)

source = dz.read_npy({"x": f"{stem}.npy", "y": f"{stem}_labels.npy"})
store = source.target("y").split({"train": 0.9, "val": 0.1}).write(f"{stem}.zarr", "overwrite")
print(f"{store}\n{os.path.getsize(f'{stem}.npy') / store.nbytes:.0f} times smaller than the .npy")

tf.keras.utils.set_random_seed(0)
layers = tf.keras.layers
model = tf.keras.Sequential([layers.Flatten(), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")])
model.compile(tf.keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
train = store["train"].loader(512, shuffle=True).tensorflow("x", "y")
model.fit(train, epochs=arguments.epochs, shuffle=False, verbose=2)
print(f"validation accuracy {model.evaluate(store['val'].loader(512).tensorflow('x', 'y'), verbose=0)[1]:.3f}")
