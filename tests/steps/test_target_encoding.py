import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import TargetEncoder

import dz
from dz.core.rows import ORIGIN
from dz.execute import fit, tasks
from dz.steps import target_encoding
from tests.support import assert_same_store, everything

ROWS, TRAIN = 1200, 900
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": np.arange(ROWS),
        "city": [f"city{number}" for number in RNG.zipf(1.5, ROWS)],
        "shop": RNG.integers(-5, 40, ROWS),
        "y": RNG.normal(3, 1, ROWS),
    }
)
KEYS, ENCODED = ["city", "shop"], ["city_target", "shop_target"]


def encoded(frame, **options):
    rows = dz.from_pandas(frame).target("y").split_at("id", {"val": TRAIN})
    return rows.target_encode(KEYS, "y", **options)


def oracle(fitted, rows, smoothing):
    return (
        TargetEncoder(smooth=smoothing, target_type="continuous").fit(fitted[KEYS], fitted["y"]).transform(rows[KEYS])
    )


@pytest.fixture
def many_merges(monkeypatch):
    monkeypatch.setattr(tasks, "_LEAST_TASK_BYTES", 1)
    monkeypatch.setattr(fit, "_SUMMED_ROWS", 16)
    monkeypatch.setattr(target_encoding, "_LEAST_GROUPED_ROWS", 1)


@pytest.mark.usefixtures("many_merges")
@pytest.mark.parametrize(("smoothing", "folds"), [(20, 5), (0, 2), (0.5, 7)])
def test_train_is_encoded_from_the_other_folds_and_the_rest_from_all_as_in_scikit_learn(smoothing, folds, build):
    store = build(encoded(FRAME, smoothing=smoothing, folds=folds))
    train, val = FRAME[:TRAIN], FRAME[TRAIN:]
    np.testing.assert_allclose(store["val"].to_pandas()[ENCODED], oracle(train, val, smoothing), rtol=1e-12)
    fold_of_row = target_encoding.fold_of({ORIGIN: np.arange(TRAIN)}, folds)
    assert np.ptp(np.bincount(fold_of_row)) <= 1
    for fold in range(folds):
        own = fold_of_row == fold
        expected = oracle(train[~own], train[own], smoothing)
        np.testing.assert_allclose(store["train"].to_pandas()[own][ENCODED], expected, rtol=1e-12)
    served = store.preprocessor()(FRAME.drop(columns="y"))
    np.testing.assert_allclose(served["city_target"], oracle(train, FRAME, smoothing)[:, 0], rtol=1e-12)
    np.testing.assert_array_equal(served["shop_target"][TRAIN:], everything(store["val"])["shop_target"])


@pytest.mark.parametrize("label", [1e15, np.nan])
def test_a_rows_own_target_leaves_no_trace_in_its_value_and_vals_none_in_any(label, build):
    before = build(encoded(FRAME))["train"].to_pandas()[ENCODED]
    changed = FRAME.assign(y=np.where((FRAME["id"] == 17) | (FRAME["id"] >= TRAIN), label, FRAME["y"]))
    after = build(encoded(changed))["train"].to_pandas()[ENCODED]
    assert after.loc[17].tolist() == before.loc[17].tolist()
    assert (after != before).all(axis=1).sum() == TRAIN * 4 / 5


def test_copies_of_a_row_do_not_give_one_another_its_label(build):
    def own_values(labels):
        rows = dz.from_numpy({"user": np.arange(50), "y": labels}).augment(lambda row, copy, rng: row, 6)
        return everything(build(rows.target_encode("user", "y"))["train"])["user_target"][:6].tolist()

    assert own_values(np.arange(50.0)) == own_values(np.array([1000.0, *range(1, 50)]))
    with pytest.raises(dz.StepError, match="after flat_map"):
        build(dz.from_pandas(FRAME).flat_map(dict).target_encode("city", "y"))


@pytest.mark.usefixtures("many_merges")
def test_a_missing_value_gets_the_mean_of_all_and_a_missing_target_does_not_count(build):
    frame = FRAME.assign(city=FRAME["city"].mask(FRAME["id"] % 7 == 0, ""), y=FRAME["y"].mask(FRAME["id"] % 5 == 0))
    train = frame[:TRAIN]
    mean, groups = train["y"].mean(), train[train["city"] != ""].groupby("city")["y"]
    expected = frame["city"].map((groups.sum() + 20 * mean) / (groups.count() + 20)).fillna(mean)
    np.testing.assert_allclose(everything(build(encoded(frame))["val"])["city_target"], expected[TRAIN:], rtol=1e-12)


def test_the_values_follow_their_rows_through_later_steps_and_into_a_compact_store(build):
    expected = everything(build(encoded(FRAME))["train"])["city_target"]
    shuffled = everything(build(encoded(FRAME).one_hot("city").shuffle(), compact=True)["train"])
    np.testing.assert_array_equal(shuffled["city_target"], expected[shuffled["id"]])
    windows = dz.from_pandas(FRAME).window("id", 3).target_encode("city", "y")
    assert_same_store(build(windows, compact=True), build(windows))


def test_appended_rows_get_the_means_of_all_that_was_fitted(tmp_path):
    def write(frame, mode):
        return dz.from_pandas(frame.reset_index(drop=True)).target_encode(KEYS, "y").write(tmp_path / "s", mode)

    write(FRAME[:TRAIN], "create")
    appended = write(FRAME[TRAIN:], "append")["train"].to_pandas()[TRAIN:]
    np.testing.assert_allclose(appended[ENCODED], oracle(FRAME[:TRAIN], FRAME[TRAIN:], 20), rtol=1e-12)


def test_a_selector_leaves_the_target_out_and_two_classes_may_be_codes():
    rows = dz.from_numpy({"city": ["a", "b"] * 5, "paid": ["yes", "no"] * 5}).encode("paid")
    head = rows.target_encode(dz.features(), "paid", smoothing=0).head(2)
    assert list(head) == ["city", "paid", "city_target"]
    assert head["city_target"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.target_encode("shop", "city"), 'target "city" is text'),
        (lambda p: p.encode("shop").target_encode("city", "shop"), "codes of 45 classes"),
        (lambda p: p.rename({"id": "city_target"}).target_encode("city", "y"), '"city_target" already'),
        (lambda p: p.one_hot("city").target_encode("city", "y"), "ahead of the step that expands"),
        (lambda p: p.map(lambda b: {**b, "y": b["y"] * np.inf}).target_encode("city", "y"), "infinity"),
        (lambda p: p.split_at("id", {"val": 1}).target_encode("city", "y"), r"too few rows with a target \(1\)"),
        (lambda p: p.target_encode("city", "y").kfold(5, 0), "Put kfold first"),
    ],
)
def test_what_cannot_be_encoded_says_why(steps, message, build):
    with pytest.raises(dz.StepError, match=message):
        build(steps(dz.from_pandas(FRAME)))


@pytest.mark.parametrize(
    ("steps", "field"),
    [
        (lambda p: p.lag("shop_target", 1, by="shop", order="id"), "shop_target_lag1"),
        (lambda p: p.rolling("shop_target", 3, by="shop", order="id"), "shop_target_mean3"),
        (lambda p: p.rename({"shop_target": "x"}).window("x", 3, by="shop", order="id"), "x"),
        (lambda p: p.select(id="id", shop="shop", x=ENCODED).window("x", 3, by="shop", order="id"), "x"),
        (lambda p: p.cast("shop_target", "float32").window("shop_target", 3, by="shop", order="id"), "shop_target"),
        (lambda p: p.cross(ENCODED, 1000, name="x").lag("x", 1, by="shop", order="id"), "x_lag1"),
    ],
)
def test_a_step_on_series_that_gives_a_row_its_own_label_warns(steps, field, build):
    def inputs_of_the_row(frame):
        with pytest.warns(dz.DzWarning, match="a row's own label leaks back"):
            batch = everything(build(steps(encoded(frame)))["train"])
        return batch[field][batch["id"] == row]

    row = TRAIN - 1
    relabelled = FRAME.assign(y=FRAME["y"].where(FRAME["id"] != row, 1000))
    assert not np.allclose(inputs_of_the_row(FRAME), inputs_of_the_row(relabelled))


def test_an_encoding_beside_a_lag_of_the_label_is_left_as_it_is(build):
    plain = everything(build(encoded(FRAME))["train"])
    lagged = everything(build(encoded(FRAME).lag("y", 1, by="shop", order="id"))["train"])
    np.testing.assert_array_equal(lagged["shop_target"][np.argsort(lagged["id"])], plain["shop_target"])


def test_too_many_values_are_refused(build, monkeypatch):
    monkeypatch.setattr(target_encoding, "MAX_MEANS", 100)
    with pytest.raises(dz.StepError, match='"shop" has more than 20 distinct values'):
        build(dz.from_pandas(FRAME).target_encode("shop", "y"))


@pytest.mark.parametrize(
    "arguments",
    [{"target": ["y"]}, {"cols": ["y"]}, {"smoothing": -1}, {"smoothing": "auto"}, {"folds": 1}, {"folds": 101}],
    ids=str,
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(dz.ArgumentError, match="target_encode"):
        dz.from_pandas(FRAME).target_encode(**{"cols": "city", "target": "y", **arguments})
