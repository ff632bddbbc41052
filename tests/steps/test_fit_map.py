import collections
import pickle

import numpy as np
import pytest
from sklearn.decomposition import PCA

import dz
from dz.execute import tasks
from tests.support import assert_same_store, everything

X = np.random.default_rng(0).normal(size=(900, 3)) @ [[3, 1, 0], [0, 1, 0], [0, 2, 0.5]]


class FirstComponent:
    def summarize(self, batch):
        return len(batch["x"]), batch["x"].sum(0), batch["x"].T @ batch["x"]

    def merge(self, a, b):
        return tuple(ours + theirs for ours, theirs in zip(a, b, strict=True))

    def finalize(self, summary):
        rows, total, products = summary
        mean = total / rows
        return {"mean": mean, "axis": np.linalg.eigh(products / rows - np.outer(mean, mean))[1][:, -1]}

    def transform(self, batch, state):
        return {**batch, "x": np.abs(((batch["x"] - state["mean"]) * state["axis"]).sum(1))}


class Fixed:
    """Its state is given, and it notes the one that `transform` gets."""

    def __init__(self, state):
        self.state, self.given = state, None

    def summarize(self, batch):
        return None

    def merge(self, a, b):
        return None

    def finalize(self, summary):
        return self.state

    def transform(self, batch, state):
        self.given = state
        return batch


def projected(start=0, stop=900):
    rows = dz.from_numpy({"id": np.arange(start, stop), "x": X[start:stop]})
    return rows.split_at("id", {"val": 600}).fit_map(FirstComponent(), name="pca")


EXPECTED = np.abs(PCA(1).fit(X[:600]).transform(X)[:, 0])


def test_it_is_fitted_on_train_alone_by_any_workers_and_served(build, client, monkeypatch):
    monkeypatch.setattr(tasks, "_LEAST_TASK_BYTES", 1)
    store = build(projected())
    np.testing.assert_allclose(np.concatenate([everything(rows)["x"] for rows in store.values()]), EXPECTED, atol=1e-9)
    assert_same_store(build(projected(), client=client, memory="50kB"), store)
    serve = pickle.loads(pickle.dumps(store.preprocessor({"pca": FirstComponent()})))
    np.testing.assert_array_equal(serve({"id": np.arange(300), "x": X[600:]})["x"], everything(store["val"])["x"])
    with pytest.raises(dz.StepError, match="cannot be undone"):
        serve.inverse("x", [1.0])
    with pytest.raises(dz.StepError, match=r'functions=\{"pca"'):
        store.preprocessor()({"id": 0, "x": X[0]})
    with pytest.warns(dz.DzWarning, match="not the one"), pytest.raises(dz.StepError, match="needs the object"):
        store.preprocessor({"pca": len})({"id": 0, "x": X[0]})


def test_an_append_uses_the_stored_state(tmp_path):
    projected(0, 700).write(tmp_path / "s")
    store = projected(700, 900).write(tmp_path / "s", mode="append")
    np.testing.assert_allclose(everything(store["val"])["x"], EXPECTED[600:], atol=1e-9)


@pytest.mark.parametrize("other", [np.zeros(100), dz.Ragged(np.zeros(200), [*range(100), 200])], ids=["dense", "list"])
def test_summaries_are_merged_in_the_order_of_the_rows(other, build, monkeypatch):
    class Ids(Fixed):
        def summarize(self, batch):
            return batch["id"].tolist()

        def merge(self, a, b):
            return a + b

        def finalize(self, summary):
            return {"ids": summary}

    monkeypatch.setattr(tasks, "_LEAST_TASK_BYTES", 1)
    build(dz.from_numpy({"id": np.arange(100), "other": other}).fit_map(step := Ids(None), version=1))
    assert step.given == {"ids": list(range(100))}


def test_a_state_comes_back_from_the_store_as_it_was(build):
    arrays = {
        "matrix": np.arange(60_000, dtype="f4").reshape(3, -1).T,
        "half": np.array([np.nan, 1], "f2"),
        "complex": np.array([1j]),
        "empty": np.zeros((0, 3), "i2"),
        "no axes": np.array(True),
        "words": np.array(["a", "", "ü"]),
        "objects": np.array([["a"], ["b"]], object),
        "days": np.array(["NaT", "2026-01-01"], "M8[D]"),
    }
    plain = {
        "kind": "slot",
        "values": [None, True, 2**70, float("inf"), "text", (1, [2.0]), {3, 4}, np.float32(0.1), np.str_("a")],
        "counts": collections.Counter({1: 2, ("a", "b"): 3}),
        "long": [number / 3 for number in range(5000)],
    }
    built, served = Fixed(arrays | plain), Fixed(None)
    store = build(dz.from_numpy({"x": [1]}).fit_map(built, version=1))
    dz.open(store.path).preprocessor({"fit_map": served})({"x": 1})
    for state in (built.given, served.given):
        assert list(state) == [*arrays, *plain]
        assert repr({name: state[name] for name in plain}) == repr({**plain, "counts": dict(plain["counts"])})
        for name, array in arrays.items():
            np.testing.assert_array_equal(state[name], array, strict=True)
            assert not state[name].flags.writeable


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([1], "finalize returned list. It must return a dict"),
        ({"model": {"pca": PCA()}}, r"state\['model'\]\['pca'\] is a PCA, which a store cannot keep"),
        ({"mixed": np.array([1, "a"], object)}, "neither numbers, text nor times"),
    ],
)
def test_a_state_that_cannot_be_stored_is_refused(state, message):
    with pytest.raises(dz.StepError, match=message):
        dz.from_numpy({"x": [1]}).fit_map(Fixed(state)).head()


def test_faults_name_the_step_and_show_the_users_line():
    with pytest.raises(dz.StepError, match=r'(?s)fit_map "pca" raised KeyError.*in summarize'):
        dz.from_numpy({"z": [1]}).fit_map(FirstComponent(), name="pca").head()


def test_a_transform_that_looks_across_rows_is_refused():
    class Centred(Fixed):
        def transform(self, batch, state):
            return {"x": batch["x"] - batch["x"].mean(0)}

    with pytest.raises(dz.StepError, match="looks across rows"):
        dz.from_numpy({"x": X}).fit_map(Centred({})).head()


def test_bad_arguments_and_an_order_that_leaks_are_refused_at_once():
    rows = dz.from_numpy({"x": X})
    for step, message in ((FirstComponent, r"Pass FirstComponent\(\)"), (PCA(), 'no "summarize", "merge", "finalize"')):
        with pytest.raises(dz.ArgumentError, match=message):
            rows.fit_map(step)
    with pytest.raises(dz.StepError, match="Put split first"):
        rows.fit_map(FirstComponent()).split({"train": 0.5, "val": 0.5})
