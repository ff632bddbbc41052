"""Scaling, categories, derived columns, users' functions, windows, splits and shuffles."""

import numpy as np
from sklearn import impute, preprocessing

import dz
from tests.steps.contract import COLUMNS, FRAME, Case

CATEGORIES = ["blue", "green", "red", "ünï"]


def fitted(transformer, *names):
    return transformer.fit_transform(FRAME[list(names)].to_numpy())


def hot(categories, *, bucket=False):
    known = COLUMNS["c"][:, None] == np.array(categories, object)
    return np.column_stack([known, ~known.any(1)] if bucket else [known]).astype(np.float32)


def cycle(share):
    return [np.sin(2 * np.pi * np.asarray(share)), np.cos(2 * np.pi * np.asarray(share))]


def twice(batch):
    return {"id": np.repeat(batch["id"], 2), "half": np.repeat(batch["a"], 2) / 2}


def in_place(batch):
    batch["a"] *= 2
    return batch


times = FRAME["t"].dt
CASES = {
    "impute mean": Case(lambda p: p.impute("b"), lambda: {"b": fitted(impute.SimpleImputer(), "b")[:, 0]}),
    "impute median": Case(
        lambda p: p.impute(["b", "k"], strategy="median"),
        lambda: {"b": fitted(impute.SimpleImputer(strategy="median"), "b")[:, 0], "k": COLUMNS["k"]},
    ),
    "impute most_frequent": Case(
        lambda p: p.impute(["b", "c"], strategy="most_frequent"),
        lambda: {
            "b": fitted(impute.SimpleImputer(strategy="most_frequent"), "b")[:, 0],
            "c": FRAME["c"].replace("", "red").to_numpy(),
        },
    ),
    "impute constant": Case(
        lambda p: p.impute("b", strategy="constant", value=-1).impute("c", strategy="constant", value="?"),
        lambda: {"b": FRAME["b"].fillna(-1).to_numpy(), "c": FRAME["c"].replace("", "?").to_numpy()},
    ),
    "standardize": Case(
        lambda p: p.standardize(["a", "b", "k"]),
        lambda: dict(zip("abk", fitted(preprocessing.StandardScaler(), *"abk").T, strict=True)),
    ),
    "impute, then standardize": Case(
        lambda p: p.impute("b").standardize("b"),
        lambda: {"b": preprocessing.scale(fitted(impute.SimpleImputer(), "b")[:, 0])},
    ),
    "rescale": Case(
        lambda p: p.rescale(["a", "b"]),
        lambda: dict(zip("ab", fitted(preprocessing.MinMaxScaler(), *"ab").T, strict=True)),
    ),
    "encode": Case(
        lambda p: p.encode(["c", "k"]),
        lambda: {"c": np.array([[*CATEGORIES, ""].index(c) for c in COLUMNS["c"]]), "k": COLUMNS["k"]},
    ),
    "one_hot": Case(
        lambda p: p.one_hot(["c", "k"]), lambda: {"c": hot(CATEGORIES), "k": np.eye(5, dtype="f4")[COLUMNS["k"]]}
    ),
    "one_hot max_categories": Case(
        lambda p: p.one_hot("c", max_categories=2, unknown="bucket"), lambda: {"c": hot(["green", "red"], bucket=True)}
    ),
    "one_hot min_count": Case(lambda p: p.one_hot("c", min_count=30), lambda: {"c": hot(CATEGORIES[:3])}),
    "bucketize": Case(
        lambda p: p.bucketize("a", 7),
        lambda: {"a": np.digitize(COLUMNS["a"], np.quantile(COLUMNS["a"], np.arange(1, 7) / 7))},
    ),
    "polynomial": Case(
        lambda p: p.polynomial(["a", "k"], degree=3),
        lambda: {"polynomial": fitted(preprocessing.PolynomialFeatures((2, 3), include_bias=False), "a", "k")},
    ),
    "time_features": Case(
        lambda p: p.time_features(dz.temporal()),
        lambda: {
            "t": np.column_stack(
                cycle(times.hour / 24)
                + cycle(times.day_of_week / 7)
                + cycle((times.day - 1) / times.days_in_month)
                + cycle((times.month - 1) / 12)
            ).astype(np.float32)
        },
    ),
    "cast": Case(
        lambda p: p.cast("k", "uint8").cast("a", np.float32).cast("id", "text"),
        lambda: {"k": COLUMNS["k"].astype("u1"), "a": COLUMNS["a"].astype("f4"), "id": FRAME["id"].map(str).to_numpy()},
    ),
    "drop and rename": Case(lambda p: p.drop("a").rename({"k": "a"}), lambda: {"a": COLUMNS["k"], "t": COLUMNS["t"]}),
    "select": Case(
        lambda p: p.one_hot("c").select(x=["k", "c", "a"], y="id"),
        lambda: {"x": np.column_stack([COLUMNS["k"], hot(CATEGORIES), COLUMNS["a"]]).astype("f4"), "y": COLUMNS["id"]},
    ),
    "map": Case(lambda p: p.map(in_place), lambda: {"a": COLUMNS["a"] * 2, "c": COLUMNS["c"]}),
    "flat_map": Case(lambda p: p.flat_map(twice), lambda: twice(COLUMNS)),
    "filter": Case(
        lambda p: p.filter(lambda b: b["c"] == "red"), lambda: {"id": FRAME.query("c == 'red'")["id"].to_numpy()}, False
    ),
    "augment": Case(
        lambda p: p.augment(lambda row, copy, rng: {**row, "a": row["a"] + copy, "b": rng.random()}, 3),
        lambda: {"a": (COLUMNS["a"][:, None] + np.arange(3)).ravel(), "c": np.repeat(COLUMNS["c"], 3)},
        False,
    ),
    "window": Case(
        lambda p: p.window(["a"], 5, stride=2),
        lambda: {"a": np.lib.stride_tricks.sliding_window_view(COLUMNS["a"], 5)[::2], "id": COLUMNS["id"][4::2]},
    ),
    "split_at": Case(lambda p: p.split_at("id", {"val": 450}), lambda: {"id": np.arange(450)}, False),
    # These three have no oracle for their hash; test_hashing.py holds them to their promises.
    "hash_encode": Case(lambda p: p.hash_encode(["c", "k"], 64), lambda: {"id": COLUMNS["id"]}),
    "split": Case(lambda p: p.split({"train": 0.7, "val": 0.3}), dict, False),
    "shuffle": Case(lambda p: p.shuffle(seed=3), dict, False),
}
