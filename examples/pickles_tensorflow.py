"""Pickles that each hold an (image, label) tuple, into tf.data. Reading them runs no code."""

import pickle

import inputs
import numpy as np
import tensorflow as tf

import dz

arguments = inputs.parser(__doc__, "5MB").parse_args()
folder, rng = inputs.folder(arguments, "pickles"), np.random.default_rng(0)
for number in range(arguments.size // 3_200):
    label = number % len(inputs.STRIPES)
    with open(f"{folder}/{number}.pkl", "wb") as file:
        pickle.dump((inputs.striped(list(inputs.STRIPES)[label], rng), label), file)

# For pickles that each hold a list of such tuples, dz.read_pickle takes the same arguments.
source = dz.read_files(f"{folder}/*.pkl", names=["image", "label"])
store = source.target("label").split({"train": 0.8, "val": 0.2}).write(f"{folder}.zarr", "overwrite")
print(store)


def batches(split):
    """Images are stored as bytes, a quarter of the size of floats, and tf.data scales them."""
    dataset = store[split].loader(16, shuffle=split == "train").tensorflow("image", "label")
    return dataset.map(lambda image, label: (tf.cast(image, tf.float32) / 64 - 2, label))


tf.keras.utils.set_random_seed(0)
features = [tf.keras.layers.Conv2D(8, 7, 3, activation="relu"), tf.keras.layers.GlobalMaxPooling2D()]
model = tf.keras.Sequential([*features, tf.keras.layers.Dense(len(inputs.STRIPES), "softmax")])
model.compile(tf.keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(batches("train"), epochs=arguments.epochs, shuffle=False, verbose=2)
_, accuracy = model.evaluate(batches("val"), verbose=0)
print(f"validation accuracy {accuracy:.3f}")
