"""Every step against an independent oracle, and then against itself under other conditions."""

import pickle
from typing import NamedTuple

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn import impute, preprocessing

import dz
from tests.support import everything

ROWS = 600


def make_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "a": rng.normal(50, 7, ROWS).round(3),
            "b": np.where(rng.random(ROWS) < 0.1, np.nan, rng.exponential(2, ROWS).round(2)),
            "k": rng.integers(0, 5, ROWS),
            "c": rng.choice(["red", "green", "blue", "ünï", ""], ROWS, p=[0.5, 0.3, 0.1, 0.02, 0.08]),
            "t": np.datetime64("2025-12-20", "us") + np.arange(ROWS) * np.timedelta64(5, "h"),
        }
    )


FRAME = make_frame()
COLUMNS = {name: FRAME[name].to_numpy() for name in FRAME}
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


class Case(NamedTuple):
    steps: object
    expected: object
    served: bool = True  # Whether the preprocessor gives the stored rows.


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
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_close(actual, expected):
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-6 if values.itemsize == 4 else 1e-9)
        else:
            np.testing.assert_array_equal(actual[name], values)


def assert_close_stores(actual, expected):
    assert list(actual) == list(expected)
    for split in expected:
        assert actual[split].fields == expected[split].fields
        assert_close(everything(actual[split]), everything(expected[split]))


@pytest.fixture(scope="module")
def csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / "table.csv"
    FRAME.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.expected is not dict])
def test_a_step_equals_its_oracle_and_leaves_read_only_input_alone(name, build):
    columns = {key: values.copy() for key, values in COLUMNS.items()}
    for values in columns.values():
        values.flags.writeable = False
    assert_close(everything(build(CASES[name].steps(dz.from_numpy(columns)))["train"]), CASES[name].expected())


@each_case
def test_block_size_workers_pickling_and_compactness_change_nothing(case, csv, build, client, request):
    plain = build(case.steps(dz.read_csv(csv)))
    request.getfixturevalue("small_shards")
    small = pickle.loads(cloudpickle.dumps(case.steps(dz.read_csv(csv, block_size=4000))))
    assert_close_stores(build(small, memory="40kB", compact=True), plain)
    assert_close_stores(build(small, memory="80kB", client=client), plain)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.served])
def test_serving_gives_the_stored_rows_bit_for_bit_and_takes_an_empty_batch(name, build):
    pipeline = CASES[name].steps(dz.from_numpy(COLUMNS))
    store = build(pipeline)
    functions = {step.name: step.fn for step in pipeline.steps if hasattr(step, "fn")}
    preprocessor = pickle.loads(cloudpickle.dumps(store.preprocessor(functions)))
    stored = everything(store["train"])
    np.testing.assert_equal(preprocessor(FRAME), stored)
    np.testing.assert_equal(everything(build(dz.from_pandas(FRAME).apply(preprocessor))["train"]), stored)
    nothing = preprocessor({key: values[:0] for key, values in COLUMNS.items()})
    assert_close(nothing, {key: values[:0] for key, values in stored.items()})


@each_case
def test_head_shows_the_first_rows_of_the_build(case, build):
    pipeline = case.steps(dz.from_numpy(COLUMNS))
    assert_close(pipeline.head(4), build(pipeline)["train"][:4])
