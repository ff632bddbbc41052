import datetime
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import dz
from dz.core.hashing import digest
from dz.steps.apply import Apply
from dz.steps.program import Program
from dz.store.side_arrays import inlined
from tests.support import assert_same_batch, everything, python

FRAME = pd.DataFrame(
    {
        "user": np.arange(60) // 2,
        "age": np.arange(60) % 17 + 20,
        "spend": np.linspace(0, 5, 60),
        "zip": ["02134", "7", "x"] * 20,
        "when": np.arange(60).astype("M8[D]").astype("M8[us]"),
        "label": ["no", "yes", "yes"] * 20,
    }
)
ROW = {"age": 21, "spend": 0.5, "zip": "7", "when": np.datetime64("1970-01-02")}


def recipe(source):
    return (
        source.target("label")
        .split({"train": 0.7, "val": 0.3}, by="user")
        .filter(lambda batch: batch["age"] < 35)
        .impute(dz.numeric())
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .time_features(dz.temporal(), parts="weekday")
        .encode("label")
        .shuffle()
        .select(x=dz.features(), y="label")
    )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return recipe(dz.from_pandas(FRAME)).write(tmp_path_factory.mktemp("serving") / "store")


def test_a_frame_a_batch_and_single_rows_agree_in_any_column_order(store):
    serve = store.preprocessor()
    whole = serve(FRAME)
    assert len(whole["x"]) == 60
    assert {row.tobytes() for row in everything(store["val"])["x"]} <= {row.tobytes() for row in whole["x"]}
    assert_same_batch(serve({name: FRAME[name].tolist() for name in FRAME.columns[::-1]}), whole)
    assert_same_batch(serve(FRAME.iloc[7].to_dict()), {name: values[7:8] for name, values in whole.items()})


def test_an_absent_target_leaves_its_field_out_and_another_absent_column_is_named(store):
    assert list(store.preprocessor()(ROW)) == ["x"]
    with pytest.raises(dz.StepError, match='no column "spend", which field "x"'):
        store.preprocessor()({name: value for name, value in ROW.items() if name != "spend"})


@pytest.mark.parametrize(
    "change",
    [
        {"age": "21"},
        {"age": 21.0},
        {"spend": " 0.5"},
        {"zip": 7},
        {"zip": 7.0},
        {"when": "1970-01-02"},
        {"when": "1970-01-01T19:00-05:00"},
        {"when": datetime.date(1970, 1, 2)},
        {"when": pd.Timestamp("1970-01-02 01:00", tz="Europe/Paris")},
    ],
    ids=str,
)
def test_input_is_coerced_to_the_stored_types(store, change):
    assert_same_batch(store.preprocessor()(ROW | change), store.preprocessor()(ROW))


@pytest.mark.parametrize("gap", [None, np.nan, "", pd.NA])
def test_a_gap_is_imputed_even_in_a_column_that_had_none(store, gap):
    assert store.preprocessor()(ROW | {"age": gap, "spend": gap, "zip": gap})["x"][0, :5].tolist() == [0] * 5


@pytest.mark.parametrize("change", [{"age": 21.5}, {"spend": "cheap"}, {"when": 5}, {"spend": [[1, 2]]}], ids=str)
def test_input_that_does_not_fit_names_its_column(store, change):
    with pytest.raises(dz.StepError, match=f'"{next(iter(change))}"'):
        store.preprocessor()(ROW | change)


def test_inverse_undoes_scaling_and_encoding(store):
    serve = store.preprocessor()
    batch = serve(FRAME)
    assert serve.inverse("y", batch["y"]).tolist() == FRAME["label"].tolist()
    assert serve.inverse("zip", batch["x"][:, 2:5]).tolist() == FRAME["zip"].tolist()
    np.testing.assert_allclose(serve.inverse("age", batch["x"][:, 0]), FRAME["age"], rtol=1e-6)
    np.testing.assert_allclose(serve.inverse("x", batch["x"])[:, :2], FRAME[["age", "spend"]], atol=1e-5)
    for name, values, message in [("when", 0, "cannot be undone"), ("y", [0.3], "argmax"), ("agee", 0, '"age"')]:
        with pytest.raises(dz.StepError, match=message):
            serve.inverse(name, values)


def test_serving_needs_neither_the_data_nor_dask_nor_pandas(store, tmp_path):
    shutil.copy(f"{store.path}/zarr.json", tmp_path)
    code = """if True:
        import sys, dz
        row = {"age": 21, "spend": 0.5, "zip": "7", "when": "1970-01-02"}
        print(dz.open(sys.argv[1]).preprocessor()(row)["x"].tolist(), {"dask", "pandas"} & set(sys.modules))
    """
    assert python(code, tmp_path).strip() == f"{store.preprocessor()(ROW)['x'].tolist()} set()"


def test_apply_stores_new_rows_with_the_old_fit(store, build):
    new = FRAME.drop(columns=["label", "user"]).assign(age=[np.nan] + [90] * 59, zip=7)
    for compact in (False, True):
        applied = build(dz.from_pandas(new).apply(store.preprocessor()), compact=compact)
        assert list(applied) == ["train"]
        assert applied["train"].fields["x"] == store["train"].fields["x"]
        assert_same_batch(everything(applied["train"]), store.preprocessor()(new))


def test_functions_are_handed_back_by_name_and_serve_without_the_label(build):
    def ratio(batch):
        return {"r": batch["spend"] / batch["age"], "y": batch["label"]}

    store = build(dz.from_pandas(FRAME[["age", "spend", "label"]]).target("label").map(ratio).target("y").rescale("r"))
    with pytest.raises(dz.StepError, match=r'functions=\{"ratio"'):
        store.preprocessor()(ROW)
    with pytest.raises(dz.DzError, match='Did you mean "ratio"'):
        store.preprocessor(functions={"ration": ratio})
    served = store.preprocessor(functions={"ratio": ratio})(FRAME[["age", "spend"]])
    assert_same_batch(served, {"r": everything(store["train"])["r"]})


def test_a_feature_that_is_made_from_an_absent_label_raises(build):
    def leaky(batch):
        return {"z": batch["age"] + batch["user"]}

    store = build(dz.from_pandas(FRAME[["age", "user"]]).target("user").map(leaky))
    with pytest.raises(dz.StepError, match='"z" from "user"'):
        store.preprocessor({"leaky": leaky})({"age": 3})


def test_every_complete_window_is_served_up_to_the_last_row(build):
    series = {"t": np.arange(20), "x": np.arange(20.0) ** 2}
    pipeline = dz.from_numpy(series).standardize("x").window("x", 4, order="t", target="x").select(x=["x"], y="target")
    store = build(pipeline)
    serve, stored = store.preprocessor(), everything(store["train"])
    served = serve({name: values[::-1] for name, values in series.items()})
    assert (list(served), served["x"].shape) == (["x"], (17, 4, 1))
    np.testing.assert_array_equal(served["x"][:16], stored["x"])
    assert len(serve({name: values[:4] for name, values in series.items()})["x"]) == 1
    with pytest.warns(dz.DzWarning, match="needs 4 rows, and the input has 3"):
        assert len(serve({name: values[:3] for name, values in series.items()})["x"]) == 0
    np.testing.assert_allclose(serve.inverse("y", stored["y"]), series["x"][4:])
    assert_same_batch(everything(build(dz.from_numpy(series).apply(serve))["train"]), stored)


def test_serving_and_apply_read_values_as_the_source_did(tmp_path, build):
    (tmp_path / "a.csv").write_text("a;n;day\n1,5;1;31/01/2024\n-999;2;01/02/2024\n1.003,5;6;13/02/2024\n")
    source = dz.read_csv(tmp_path / "a.csv", missing=["-999"], decimal=",")
    store = build(source.impute(["a", "n"]).standardize("a"))
    serve, stored = store.preprocessor(), everything(store["train"])
    assert stored["a"][1] == 0
    as_text = {"a": ["1,5", "-999", "1.003,5"], "n": ["1", "2", "6"], "day": ["31/01/2024", "01/02/2024", "13/02/2024"]}
    as_numbers = {"a": [1.5, -999, 1003.5], "n": [1, 2, 6], "day": stored["day"]}
    for rows in (as_text, as_numbers):
        np.testing.assert_equal(pickle.loads(pickle.dumps(serve))(rows), stored)
        applied = build(dz.from_numpy(rows).apply(serve))
        np.testing.assert_equal(everything(applied["train"]), stored)
        np.testing.assert_equal(applied.preprocessor()(rows), stored)
    assert serve({**as_numbers, "n": [-999, 2, 6]})["n"].tolist() == [3, 2, 6]


@pytest.mark.parametrize("field", ["y", ["y"]])
def test_inverse_refuses_a_column_that_a_function_made_from_scaled_ones(build, field):
    scaled = dz.from_numpy({"v": [1.0, 3.0], "w": [5.0, 6.0]}).standardize("v")
    serve = build(scaled.map(lambda batch: {**batch, "y": batch["v"]}).select(y=field, v="v", w="w")).preprocessor()
    with pytest.raises(dz.StepError, match='"y" went through map'):
        serve.inverse("y", [[1.0]])
    assert (serve.inverse("v", 1.0), serve.inverse("w", 1.0)) == (3, 1)


@pytest.mark.parametrize("apply_first", [True, False])
def test_a_lambda_inside_apply_and_one_outside_stay_apart(tmp_path, build, apply_first):
    plus_one, times_ten = (lambda batch: {"x": batch["x"] + 1}), (lambda batch: {"x": batch["x"] * 10})
    serve = build(dz.from_numpy({"x": [0]}).map(plus_one)).preprocessor({"map": plus_one})
    for value in (1, 2):
        source = dz.from_numpy({"x": [value]})
        pipeline = source.apply(serve).map(times_ten) if apply_first else source.map(times_ten).apply(serve)
        store = pipeline.write(tmp_path / "s", mode="append")
    expected = [20, 30] if apply_first else [11, 21]
    assert everything(store["train"])["x"].tolist() == expected
    functions = dict(zip(["map", "map_2"], [plus_one, times_ten][:: 1 if apply_first else -1], strict=True))
    assert store.preprocessor(functions)({"x": [1, 2]})["x"].tolist() == expected


@pytest.mark.parametrize("other_steps", [lambda p: p, lambda p: p.log1p("n")], ids=["released", "newer"])
def test_an_append_by_apply_takes_the_same_fit_wherever_its_vocabulary_is_kept(other_steps, build, tmp_path):
    ids = np.array([f"é-{number:060}" for number in range(20_000)], object)
    store = build(other_steps(dz.from_numpy({"id": ids, "n": np.ones(len(ids))}).encode("id")))
    serve = store.preprocessor()
    assert store.manifest.format == 2
    same_fits = [serve, pickle.loads(pickle.dumps(serve))]
    if serve.program.oldest_format == 1:  # Release 0.1 kept every vocabulary in the root, and gave it back as a tuple.
        same_fits.insert(0, dz.Preprocessor(Program.from_json(inlined(serve.program.to_json())), serve.fields))
        assert Apply(serve).describe()["fit"] == digest([same_fits[0].program.to_json(), []])
    for row, fit in enumerate(same_fits):
        applied = dz.from_numpy({"id": ids[[row]], "n": [1.0]}).apply(fit).write(tmp_path / "new", mode="append")
    assert applied["train"][:]["id"].tolist() == list(range(len(same_fits)))
    other = build(other_steps(dz.from_numpy({"id": ids + "x", "n": np.ones(len(ids))}).encode("id"))).preprocessor()
    with pytest.raises(dz.StoreError, match="another fit"):
        dz.from_numpy({"id": ids[[9]], "n": [1.0]}).apply(other).write(tmp_path / "new", mode="append")
