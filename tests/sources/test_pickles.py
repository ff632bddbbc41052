import gzip
import pickle

import numpy as np
import pandas as pd
import pytest

import dz
from tests.support import assert_same_batch

X, Y = np.arange(12, dtype="f4").reshape(3, 2, 2), np.array([4, 5, 6])
NAMES = {"names": ["x", "y"]}


@pytest.fixture
def saved(tmp_path):
    def save(data, **options):
        (tmp_path / "a.pkl").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
        return dz.read_pickle(tmp_path / "a.pkl", **options)

    return save


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"x": X, b"y": Y.tolist()}, {}),
        ({"y": Y, "note": "left out", "x": list(X), "other": {1: 2}}, {"keys": ["x", "y"]}),
        ((X, Y), NAMES),
        ([X, Y], NAMES),
        ((X, pd.Series(Y, [7, 8, 9], name="label")), NAMES),
        (list(zip(X, Y.tolist(), strict=True)), NAMES),
        ([[x, y] for x, y in zip(X, Y, strict=True)], NAMES),
        ([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], {}),
        (pd.DataFrame({"y": Y, "x": list(X), "bad": [{}, {}, {}]}), {"keys": ["x", "y"]}),
        (pd.DataFrame({0: list(X), 1: Y}), NAMES),
        (gzip.compress(pickle.dumps((X, Y))), NAMES),
    ],
    ids=range(11),
)
def test_each_layout_gives_the_same_columns(saved, data, options, trusted):
    assert_same_batch(saved(data, **options, trusted=trusted).head(), {"x": X, "y": Y})


@pytest.mark.parametrize("data", [X, list(X)])
def test_a_lone_array_is_x(saved, data):
    assert_same_batch(saved(data).head(), {"x": X})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y), {}, "2 items.*names="),
        ((X, Y, Y), NAMES, "3 items, and names= has 2"),
        ({"x": X, "y": Y[:2]}, {}, '"x" has 3, "y" has 2.*keys='),
        ([(X, 1), (X,)], NAMES, "sample 1"),
        ([{"a": 1}, {"b": 2}], {}, 'sample 1.*lacks "a" and adds "b"'),
        ([1, "a"], {}, "int, str"),
        ([X, X[0]], {}, "different shapes"),
        (X, {"keys": "x"}, "keys="),
        (pickle.dumps(X) * 2, {}, "2 pickles"),
        (7, {}, "single value"),
    ],
    ids=range(10),
)
def test_what_cannot_be_rows_is_refused_by_name(saved, data, options, message):
    with pytest.raises(dz.SourceError, match=f"a.pkl.*{message}"):
        saved(data, **options).head()


def test_a_python_2_pickle_is_read_as_latin_1_with_text_keys(saved, rows):
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\2K\2\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89U\4\xff\x80\0\1tb"
    )
    data = b"\x80\2}(U\4data" + array + b"U\6labels](K\6K\x09eU\5files](U\2\xe9aU\1beU\5batchU\3oneu."
    oracle = pickle.loads(data, encoding="latin-1")
    wanted = {"data": oracle["data"], "labels": np.array([6, 9]), "files": np.array(["éa", "b"], object)}
    with pytest.warns(dz.DzWarning, match='left out "batch"'):
        assert_same_batch(rows(saved(data)), wanted)


def test_dicts_within_a_dict_are_named_like_groups(saved):
    data = {"train": {"x": X}, "test": {"x": X[:1]}}
    assert_same_batch(saved(data, keys="test/x").head(), {"test/x": X[:1]})


def test_a_frame_and_its_labels_keep_one_index(saved):
    frame = pd.DataFrame({"id": Y, "a": Y / 2, "label": Y * 2}).set_index("id")
    assert_same_batch(saved((frame[["a"]], frame["label"]), **NAMES).head(), {"id": Y, "a": Y / 2, "y": Y * 2})


def test_an_empty_file_among_others_adds_no_rows(tmp_path, rows):
    for name, data in {"a": [], "b": [{"x": 1.5}]}.items():
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(data))
    assert_same_batch(rows(dz.read_pickle(tmp_path)), {"x": np.array([1.5])})


@pytest.mark.filterwarnings("ignore:dtype")
def test_the_public_python_2_array_is_read(public, rows):
    path = public / "numpy" / "astype_copy.pkl"
    oracle = pickle.loads(path.read_bytes(), encoding="latin-1")
    assert (oracle.shape, oracle.dtype) == ((73,), "f8")
    assert_same_batch(rows(dz.read_pickle(path)), {"x": oracle})


@pytest.mark.parametrize("trusted", [False, True])
def test_the_public_joblib_file_is_named_for_what_it_is(public, trusted):
    with pytest.raises(dz.SourceError, match=r"np17\.pkl is in joblib's format"):
        dz.read_pickle(public / "joblib" / "joblib_0.10.0_pickle_py27_np17.pkl", trusted=trusted).head()
