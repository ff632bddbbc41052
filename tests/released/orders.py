"""The loaders whose orders and states are pinned. They must not change.

The stores differ in the weight of a row, so that each limit on a shuffle buffer decides the order of at least one.
Most loaders read only the narrow fields, which gives the same order and is quick.
"""

import functools
import itertools

import numpy as np

import dz
from tests.released.archives import digest
from tests.released.recipes import noisy

SOURCE_ROWS = 140_000


def numbered(rows, padding, first=0):
    row = np.arange(first, first + rows, dtype=np.int32)
    label = np.array([0, 0, 0, 0, 1, 1, 2, 0], np.int8)[row % 8]
    return {"id": row, "label": label, "padding": np.zeros((rows, padding), np.uint8)}


@functools.cache
def npy_dataset(root):
    """The padding is a file with a hole, which takes no room."""
    np.save(root / "id.npy", np.arange(SOURCE_ROWS, dtype="<i4"))
    np.lib.format.open_memmap(root / "padding.npy", "w+", np.uint8, (SOURCE_ROWS, 1000)).flush()
    return dz.read_npy({"id": root / "id.npy", "padding": root / "padding.npy"}).dataset()


def memory_dataset(root):
    return dz.from_numpy(numbered(600_000, 120)).dataset()


def stored(name):
    return lambda root: dz.open(root / name)["train"]


dense, compact = stored("dense"), stored("compact")


def subset(index):
    return lambda root: dense(root).subset(index)


def mixed(weights):
    return lambda root: dz.mix([dense(root), stored("other")(root)], weights)


def mixed_subsets(root):
    dataset = dense(root)
    return dz.mix([dataset.subset(slice(0, 150_000)), dataset.subset(slice(200_000, 200_300))], [0.9, 0.1])


DEFAULTS = {"batch_size": 5000, "shuffle": True, "seed": 11, "fields": ["id"]}

# The dataset, and the options that differ from `DEFAULTS`.
CASES = {
    "dense": (dense, {}),
    "in-order": (dense, {"shuffle": False}),
    "in-order-ranks": (dense, {"shuffle": False, "rank": 1, "world_size": 3}),
    "rank-0-of-3": (dense, {"rank": 0, "world_size": 3}),
    "rank-1-of-3": (dense, {"rank": 1, "world_size": 3}),
    "rank-2-of-3": (dense, {"rank": 2, "world_size": 3}),
    "drop": (dense, {"last_batch": "drop"}),
    "drop-ranks": (dense, {"last_batch": "drop", "rank": 1, "world_size": 4}),
    "pad": (dense, {"last_batch": "pad"}),
    "pad-ranks": (dense, {"last_batch": "pad", "rank": 3, "world_size": 4}),
    "small-batches": (dense, {"batch_size": 32, "rank": 5, "world_size": 8}),
    "short-epoch": (dense, {"epoch_size": 90_001}),
    "long-epoch": (dense, {"epoch_size": 300_001}),
    "transform": (dense, {"transform": noisy}),
    "transform-ranks": (dense, {"transform": noisy, "rank": 1, "world_size": 2}),
    "subset-mask": (subset(np.arange(210_007) % 3 > 0), {}),
    "subset-slice": (subset(slice(100_000, 180_000)), {"rank": 1, "world_size": 2}),
    "subset-repeats": (subset(np.arange(90_000) ** 2 % 210_007), {}),
    "subset-in-order": (subset(slice(None, None, -5)), {"shuffle": False}),
    "balance": (dense, {"balance": "label"}),
    "balance-weights": (dense, {"balance": ("label", {0: 1, 1: 2, 2: 0.5}), "rank": 0, "world_size": 2}),
    "balance-text": (stored("text"), {"balance": "word", "epoch_size": 80_000}),
    "mix": (mixed(None), {}),
    "mix-weights": (mixed([3, 1]), {"epoch_size": 150_000, "rank": 1, "world_size": 2}),
    "mix-in-order": (mixed([1, 2]), {"shuffle": False, "epoch_size": 100_000}),
    "mix-subsets": (mixed_subsets, {}),
    "medium-rows": (stored("medium"), {"batch_size": 50_000}),
    "narrow-rows": (stored("narrow"), {"batch_size": 100_000}),
    "huge-rows": (stored("huge"), {"batch_size": 16}),
    "compact": (compact, {"fields": ["id", "label"]}),
    "windows": (stored("windows"), {}),
    "windows-ranks": (stored("windows"), {"rank": 1, "world_size": 2, "last_batch": "pad"}),
    "text": (stored("text"), {"fields": ["id", "word"]}),
    "npy": (npy_dataset, {}),
    "npy-ranks": (npy_dataset, {"rank": 1, "world_size": 2}),
    "memory": (memory_dataset, {"batch_size": 50_000}),
}

# States that are resumed with another batch size and world size.
RESHAPED = ["dense", "rank-1-of-3", "pad-ranks", "mix-weights"]
NEW_SHAPE = {"batch_size": 3001, "rank": 2, "world_size": 5}


def loader_factory(name, root):
    make_dataset, options = CASES[name]
    return functools.partial(make_dataset(root).loader, **{**DEFAULTS, **options})


def first_epochs(loader):
    return [digest(loader), digest(loader)]


def advance(loader, batches):
    """The state after some more batches."""
    iterator = iter(loader)
    for _ in itertools.islice(iterator, batches):
        pass
    state = loader.state_dict()
    iterator.close()
    return state


def rest(loader, state):
    loader.load_state_dict(state)
    return digest(loader)
