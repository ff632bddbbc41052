"""Large .npy files of volumes, on disk or in a bucket, into Keras: straight from the files, and through a store."""

import inputs
import keras
import numpy as np

import dz

SHAPE = (50, 50, 50, 1)
rng = np.random.default_rng(0)


def volumes(rows):
    """Noise, which is a little brighter in one of four slabs."""
    x, y = rng.random((rows, *SHAPE), np.float32), rng.integers(4, size=rows)
    x -= 0.5
    for volume, slab in zip(x, y, strict=True):
        volume[12 * slab : 12 * slab + 12] += 0.25
    return x, y


def fit(train, val, epochs):
    keras.utils.set_random_seed(0)
    # The same few filters for each slice: a matrix product, which a CPU does far faster than a 3-D convolution.
    slices = [keras.layers.Reshape((50, 2500)), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input(SHAPE), *slices, keras.layers.Flatten(), keras.layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train.loader(16, shuffle=True).keras("x", "y"), epochs=epochs, verbose=2)
    return model.evaluate(val.loader(16).keras("x", "y"), verbose=0)[1]


parser = inputs.parser(__doc__, "100MB", "a folder or a gs:// URL, for the input and the store")
parser.add_argument("--files", type=int, default=2, help="how many files, each of that size")
arguments = parser.parse_args()
folder = inputs.folder(arguments, f"volumes-{arguments.files}")
for part in range(arguments.files):
    inputs.write_arrays(f"{folder}/part{part}", arguments.size, SHAPE, volumes)

source = dz.read_npy({"x": f"{folder}/{{part}}.npy", "y": f"{folder}/{{part}}_labels.npy"})

# No copy is made: the loader reads ranges of the files.
files = source.dataset()
cut = len(files) * 4 // 5
score = fit(files.subset(slice(cut)), files.subset(slice(cut, None)), arguments.epochs)
print(f"from the files: validation accuracy {score:.3f}")

# A store adds a stable split, fitted steps and checksums.
store = source.target("y").split({"train": 0.8, "val": 0.2}).standardize("x").write(f"{folder}.zarr", "overwrite")
print(f"from the store: validation accuracy {fit(store['train'], store['val'], arguments.epochs):.3f}")
