"""The pipelines of the pinned stores and pickles, and what is recorded of each. They must not change.

Pickles refer to the functions of this module by name.
"""

import numpy as np

import dz

COLOURS = ["blue", "green", "red"]
SHARES = {"train": 0.7, "val": 0.3}

# The rows that a store is built from, that are appended to it, and that it serves.
BUILT, APPENDED, SERVED = (0, 120), (120, 168), (168, 216)


def table(start, stop):
    row = np.arange(start, stop)
    return {
        "id": row,
        "user": np.char.add("u", (row % 6).astype(str)),
        "size": np.where(row % 10 == 3, np.nan, row**2 % 11),
        "price": row * 37 % 101 / 4,
        "colour": np.array(COLOURS)[row // 2 % 3],
        "tag": np.array(["a", "a", "a", "b", "b", "", "é"])[row % 7],
        "kind": np.where(row < 120, np.array(["p", "p", "p", "q", "q", "r"])[row % 6], "new"),
        "flag": row % 4 == 0,
        "time": np.datetime64("2026-01-01T00:00:00") + (row * 5 + row // 60 * 100) * np.timedelta64(1, "h"),
        "image": ((row[:, None, None] * 7 + np.arange(6).reshape(2, 3) ** 2) % 251).astype(np.uint8),
    }


def doubled(batch):
    return {**batch, "price": batch["price"] * 2}


def twice(batch):
    return {name: np.repeat(values, 2, axis=0) for name, values in batch.items()}


def is_even(batch):
    return batch["id"] % 2 == 0


def jittered(row, copy, rng):
    return {**row, "price": row["price"] + copy + rng.random()}


def noisy(batch, rng):
    return {**batch, "noise": rng.integers(0, 1 << 30, len(batch["id"]))}


def keep(pipeline, name):
    return pipeline.select(id="id", x=name)


def tabular(source):
    pipeline = source.target("flag").split(SHARES, by="id", seed=2).impute("size").standardize(["size", "price"])
    pipeline = pipeline.one_hot("colour").polynomial(["size", "price"]).encode("user").shuffle(seed=1)
    return pipeline.select(id="id", x=["size", "price", "colour", "polynomial"], user="user", y="flag")


def by_selectors(source):
    pipeline = source.drop(["image", "kind"]).target("id").impute(dz.numeric()).rescale(dz.numeric() - "size")
    pipeline = pipeline.one_hot(dz.categorical() & dz.matching("c.*|flag")).time_features(dz.temporal())
    return pipeline.hash_encode(dz.matching("t.g") | "user", 5).select(id="id", x=dz.features())


def windowed(source):
    pipeline = source.split_at("time", {"val": "2026-01-22"}).standardize("price").one_hot("colour")
    pipeline = pipeline.window(["price", "colour"], 3, by="user", order="time", target="price")
    return pipeline.select(id="id", x=["price", "colour"], y="target")


STEPS = {
    "no-step": lambda p: p,
    "split": lambda p: keep(p.split(SHARES, seed=3), "price"),
    "split-by": lambda p: keep(p.split({"train": 0.5, "val": 0.3, "test": 0.2}, by="price"), "user"),
    "split-by-text": lambda p: keep(p.split({"train": 0.5, "val": 0.5}, by="user"), "user"),
    "split-at-number": lambda p: keep(p.split_at("price", {"val": 15, "test": 20.5}), "price"),
    "impute-mean": lambda p: keep(p.impute("size"), "size"),
    "impute-median": lambda p: keep(p.impute("size", "median"), "size"),
    "impute-most-frequent": lambda p: p.impute(["size", "tag"], "most_frequent").select(x="size", tag="tag"),
    "impute-constant": lambda p: keep(p.impute("size", "constant", value=-1), "size"),
    "standardize": lambda p: keep(p.standardize("size"), "size"),
    "standardize-channels": lambda p: keep(p.standardize("image", channel_axis=-1), "image"),
    "rescale": lambda p: keep(p.rescale("price"), "price"),
    "rescale-channels": lambda p: keep(p.rescale("image", channel_axis=0), "image"),
    "encode": lambda p: p.encode(["kind", "tag", "flag", "size"]).select(x="kind", a="tag", b="flag", c="size"),
    "encode-target": lambda p: p.target("colour").encode("colour").select(id="id", y="colour"),
    "one-hot": lambda p: keep(p.one_hot("tag"), "tag"),
    "one-hot-bucket": lambda p: keep(p.one_hot("kind", max_categories=2, unknown="bucket"), "kind"),
    "one-hot-min-count": lambda p: keep(p.one_hot("tag", min_count=30), "tag"),
    "one-hot-error": lambda p: keep(p.one_hot("colour", unknown="error"), "colour"),
    "one-hot-wide": lambda p: keep(p.one_hot("price"), "price"),
    "bucketize-quantiles": lambda p: keep(p.bucketize("price", 4), "price"),
    "bucketize-edges": lambda p: keep(p.bucketize("size", [1, 4.5]), "size"),
    "hash-encode": lambda p: p.hash_encode(["user", "id", "price"], 1000).select(x="user", a="id", b="price"),
    "polynomial": lambda p: keep(p.polynomial(["id", "price"], 3), "polynomial"),
    "time-features": lambda p: keep(p.time_features("time"), "time"),
    "time-features-hour": lambda p: keep(p.time_features("time", parts="hour"), "time"),
    "cast": lambda p: p.cast("price", "float16").cast("id", "text").cast("flag", "int8").drop("image"),
    "drop-rename": lambda p: p.drop(dz.categorical() | "image").rename({"price": "cost/€"}),
    "map": lambda p: keep(p.map(doubled, version=1).standardize("price"), "price"),
    "flat-map": lambda p: keep(p.flat_map(twice, name="copies", version="a").shuffle(), "price"),
    "filter": lambda p: keep(p.filter(is_even, version=1), "price"),
    "augment": lambda p: keep(p.split(SHARES, by="id").augment(jittered, 3, seed=4, version=1), "price"),
    "augment-all": lambda p: keep(p.split(SHARES).augment(jittered, 2, only=None, version=1).shuffle(), "price"),
    "shuffle": lambda p: keep(p.shuffle(seed=7), "user"),
    "window": lambda p: keep(p.window("price", 5, stride=2), "price"),
    "window-gap": lambda p: p.window("image", 2, by="user", order="time", max_gap="2d", target="id", horizon=2).select(
        x="image", y="target"
    ),
    "window-table": windowed,
    "selectors": by_selectors,
    "tabular": tabular,
}
STEP_NAMES = [*STEPS, "apply"]
FUNCTIONS = {"map": {"doubled": doubled}, "flat-map": {"copies": twice}}
INVERTED = {
    "standardize": "x",
    "rescale-channels": "x",
    "encode-target": "y",
    "one-hot-error": "x",
    "window-table": "x",
}
FORMS = {"dense": False, "compact": True}


def step_pipeline(name, rows, root):
    source = dz.from_numpy(table(*rows))
    if name == "apply":
        return source.apply(dz.open(root / "steps/tabular-dense").preprocessor())
    return STEPS[name](source)


# Each reads one of the folders `first` and `later`, which hold the rows `BUILT` and `APPENDED`.
SOURCES = {
    "csv": lambda folder: dz.read_csv(folder / "plain-*.csv"),
    "csv-options": lambda folder: dz.read_csv(
        folder / "german-*.csv", delimiter=";", decimal=",", missing=["-999"], date_format="%d.%m.%Y"
    ),
    "csv-detected": lambda folder: dz.read_csv(folder / "german-*.csv"),
    "csv-skip": lambda folder: dz.read_csv(folder / "ragged-*.csv", types={"price": "float"}, on_error="skip"),
    "parquet": lambda folder: dz.read_parquet(folder / "parquet"),
    "npy": lambda folder: dz.read_npy({"id": folder / "{part}-id.npy", "price": folder / "{part}-price.npy"}),
    "npz": lambda folder: dz.read_npz(folder / "*.npz"),
    "hdf5": lambda folder: dz.read_hdf5(folder / "*.h5", keys=["id", "price", "image"]),
    "zarr": lambda folder: dz.read_zarr(folder / "arrays.zarr"),
    "pickle": lambda folder: dz.read_pickle(folder / "*.pkl"),
    "files": lambda folder: dz.read_files(folder / "samples/{label}/{name}.npz"),
    "zip": lambda folder: dz.zip(
        dz.read_npy(folder / "*-id.npy").rename({"x": "id"}), dz.read_npy(folder / "*-price.npy").rename({"x": "price"})
    ),
}


def source_pipeline(name, folder):
    """Split by a key, since the place of a row that is appended from another folder depends on that folder's path."""
    return SOURCES[name](folder).split(SHARES, by="id").standardize("price")


def placed_pipeline(name, folder):
    """Split and shuffled by each row's place in its file."""
    return SOURCES[name](folder).split(SHARES).shuffle(seed=3)


def fields_of(fields):
    return {name: (str(field.dtype), field.shape, field.names, field.categories) for name, field in fields.items()}


def contents(store):
    return {
        "fields": fields_of(store.fields),
        "rows": {split: dataset[:] for split, dataset in store.items()},
        "skipped lines": [entry["line"] for entry in store.skipped],
    }


def served(name, preprocessor):
    batch = preprocessor(table(*SERVED))
    result = {"batch": batch, "fields": fields_of(preprocessor.fields), "columns": fields_of(preprocessor.columns)}
    if name in INVERTED:
        result["inverse"] = preprocessor.inverse(INVERTED[name], batch[INVERTED[name]])
    return result


def dataset_contents(dataset):
    return {
        "fields": fields_of(dataset.fields),
        "rows": dataset[:],
        "picked": dataset[[5, 0, 5, -1]],
        "shuffled": list(dataset.loader(16, shuffle=True, seed=2)),
    }


def two_epochs(batches):
    return [[{name: np.asarray(values) for name, values in batch.items()} for batch in batches] for _ in range(2)]


def loader_contents(load):
    """`load()` unpickles the loader. One copy is iterated as it is, and one resumes from its own state."""
    loader, resumed = load(), load()
    resumed.load_state_dict(resumed.state_dict())
    return {"length": len(loader), "epoch": loader.epoch, "next": two_epochs(loader), "rest": list(resumed)}


# What is recorded of a pickle, by the folder that it is in.
PICKLE_CONTENTS = {
    "dataset": lambda name, load: dataset_contents(load()),
    "mix": lambda name, load: {"length": len(load()), "epochs": two_epochs(load().loader(16, shuffle=True))},
    "store": lambda name, load: {"contents": contents(load()), "served": served(name, load().preprocessor())},
    "loader": lambda name, load: loader_contents(load),
    "torch": lambda name, load: two_epochs(load()),
    "preprocessor": lambda name, load: served(name, load()),
}
