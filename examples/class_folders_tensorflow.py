"""One .npz for each sample, in a folder for each class, augmented and fed to tf.data."""

import os

import inputs
import numpy as np
import tensorflow as tf

import dz


def jitter(row, copy, rng):
    """The first copy is the image itself, and the others are shifted and dimmed."""
    if copy == 0:
        return row
    image = np.roll(row["image"], rng.integers(-4, 5, 2), (0, 1))
    return {**row, "image": (image * rng.uniform(0.7, 1)).astype(np.uint8)}


arguments = inputs.parser(__doc__, "3MB").parse_args()
folder, rng = inputs.folder(arguments, "class-folders"), np.random.default_rng(0)
for kind in inputs.STRIPES:
    os.makedirs(f"{folder}/{kind}", exist_ok=True)
    for number in range(arguments.size // 10_000):
        np.savez(f"{folder}/{kind}/{number}.npz", image=inputs.striped(kind, rng))

# The split comes first, so that no copy of a validation image is trained on.
store = (
    dz.read_files(f"{folder}/{{label}}/*.npz")
    .target("label")
    .split({"train": 0.8, "val": 0.2})
    .augment(jitter, copies=4)
    .standardize("image", channel_axis=-1)
    .encode("label")
    .shuffle(seed=0)
    .write(f"{folder}.zarr", "overwrite")
)
print(store)

tf.keras.utils.set_random_seed(0)
layers, classes = tf.keras.layers, store.fields["label"].categories
model = tf.keras.Sequential(
    [layers.Conv2D(8, 5, 2, activation="relu"), layers.GlobalAveragePooling2D(), layers.Dense(len(classes), "softmax")]
)
model.compile(tf.keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
train = store["train"].loader(32, shuffle=True).tensorflow("image", "label")
model.fit(train, epochs=arguments.epochs, shuffle=False, verbose=2)
print(f"validation accuracy {model.evaluate(store['val'].loader(32).tensorflow('image', 'label'), verbose=0)[1]:.3f}")
