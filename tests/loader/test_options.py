"""The options `pad`, `pad_multiple` and `sparse`."""

import pickle

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, UnknownNameError
from tests.loader.stores import table
from tests.support import everything

TOKENS = [[5, 6, 7], [], [8], [], [], [], [9, 10, 11, 12, 13]]


@pytest.fixture
def lists():
    points = dz.Ragged.from_rows([np.ones((len(row), 2), "f4") for row in TOKENS])
    words = dz.Ragged.from_rows([[f"w{token}" for token in row] for row in TOKENS])
    return dz.from_numpy({"tokens": dz.Ragged.from_rows(TOKENS), "points": points, "words": words}).dataset()


def test_lists_are_padded_to_the_longest_of_their_batch(lists):
    first, empty, last = lists.loader(3, pad=0)
    assert list(first) == ["tokens", "tokens_mask", "points", "points_mask", "words", "words_mask"]
    assert first["tokens"].tolist() == [[5, 6, 7], [0, 0, 0], [8, 0, 0]]
    assert first["words"].tolist() == [["w5", "w6", "w7"], ["", "", ""], ["w8", "", ""]]
    np.testing.assert_array_equal(first["tokens_mask"], first["tokens"] > 0, strict=True)
    assert first["points"].shape == (3, 3, 2) and (first["points"].all(axis=2) == first["points_mask"]).all()
    assert empty["tokens"].shape == empty["tokens_mask"].shape == (3, 0) and last["tokens"].tolist() == TOKENS[-1:]


def test_only_the_named_lists_are_padded_to_a_multiple_with_their_own_value(lists):
    loader = lists.loader(4, pad={"tokens": -100}, pad_multiple=4, last_batch="pad")
    _, last = pickle.loads(pickle.dumps(loader))
    assert last["tokens"].tolist() == [[-100] * 8] * 2 + [[9, 10, 11, 12, 13, -100, -100, -100]] + [[-100] * 8]
    assert last["tokens_mask"].sum(axis=1).tolist() == [0, 0, 5, 0] and last["mask"].tolist() == [1, 1, 1, 0]
    assert last["points"].lengths.tolist() == [0, 0, 5, 0]


def test_lists_that_were_stored_dense_get_their_mask_when_they_are_named():
    dataset = dz.from_numpy({"tokens": np.ones((3, 3), "i4")}).dataset()
    (batch,) = dataset.loader(4, pad={"tokens": 7}, pad_multiple=2, last_batch="pad")
    assert batch["tokens"].tolist() == [[1, 1, 1, 7]] * 3 + [[7] * 4]
    np.testing.assert_array_equal(batch["tokens_mask"], batch["tokens"] == 1)


def dropped_out(batch, rng):
    kept = rng.random(batch["tokens"].shape) < 0.7
    made = dz.Ragged.from_rows([row[mask] for row, mask in zip(batch["tokens"], batch["tokens_mask"], strict=True)])
    return {"tokens": batch["tokens"] * kept, "tokens_mask": batch["tokens_mask"], "made": made}


def test_a_transform_sees_padded_lists_and_those_that_it_makes_are_padded_too(lists):
    options = {"pad": 0, "fields": "tokens", "transform": dropped_out, "virtual_ranks": 4}
    (whole,) = lists.loader(8, **options)
    rows = [row[mask].tolist() for row, mask in zip(whole["made"], whole["made_mask"], strict=True)]
    assert rows == TOKENS and (whole["tokens_mask"] == whole["made_mask"]).all()
    shares = [next(iter(lists.loader(2, rank=rank, world_size=4, **options))) for rank in range(4)]
    items = np.concatenate([share["tokens"][share["tokens_mask"]] for share in shares])
    assert whole["tokens"][whole["tokens_mask"]].tolist() == items.tolist()


def test_padding_rows_of_a_bytes_field_are_empty_bytes():
    dataset = dz.from_numpy({"file": np.array([b"\xff\x00"], object)}).dataset()
    assert next(iter(dataset.loader(2, last_batch="pad")))["file"].tolist() == [b"\xff\x00", b""]


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"transform": lambda batch, rng: batch, "virtual_ranks": 2}], ids=["", "parts"]
)
def test_a_sparse_field_has_the_values_of_the_dense_one(small, build, monkeypatch, compact, options):
    pytest.importorskip("scipy")
    expected, dataset = everything(build(table(300))["train"])["x"], build(table(300), compact=compact)["train"]
    if compact:
        monkeypatch.delattr("dz.steps.expressions.Expansion.fill")
    for batch in dataset.loader(64, shuffle=True, sparse=["x"], last_batch="pad", **options):
        assert batch.keys() == {"x", "id", "mask"} and type(batch["x"]).__name__ == "csr_array"
        wanted = np.where(batch["mask"][:, None], expected[batch["id"]], 0)
        np.testing.assert_array_equal(batch["x"].toarray(), wanted, strict=True)


def test_a_compact_multi_hot_is_never_dense_on_its_way_to_csr(build, monkeypatch):
    pytest.importorskip("scipy")
    cells = [f"t{number:02}|t{number + 20}" for number in range(20)]
    pipeline = dz.from_numpy({"tags": np.array([*cells, ""])}).multi_hot("tags", separator="|")
    dataset = build(pipeline, compact=True)["train"]
    monkeypatch.delattr("dz.steps.expressions.Expansion.fill")
    (batch,) = dataset.loader(21, sparse=["tags"])
    np.testing.assert_array_equal(batch["tags"].toarray(), np.hstack([np.eye(21, 20)] * 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": True}, "pad: expected what fills"),
        ({"pad": ["tokens"]}, "pad: expected what fills"),
        ({"pad": {"tokens": 0.5}}, r'"tokens".*cannot be padded with 0.5'),
        ({"pad": -1}, r'"words".*cannot be padded with -1'),
        ({"pad": {"token": 0}}, 'no field "token"'),
        ({"pad_multiple": 8}, "Pass pad=0 too"),
        ({"pad": 0, "pad_multiple": 0}, "pad_multiple"),
        ({"sparse": "tokens"}, "one vector of numbers"),
        ({"sparse": [3]}, "name of a field"),
        ({"balance": "tokens"}, "one class for each row"),
    ],
)
def test_a_bad_option_is_named(lists, options, message):
    with pytest.raises((ArgumentError, UnknownNameError), match=message):
        lists.loader(4, **options)


def test_a_mask_does_not_replace_a_field_of_its_name():
    dataset = dz.from_numpy({"x": dz.Ragged.from_rows(TOKENS), "x_mask": np.ones(7), "y": np.ones(7)}).dataset()
    with pytest.raises(ArgumentError, match=r'"x_mask".*fields='):
        dataset.loader(4, pad=0)
    with pytest.raises(ArgumentError, match="a list in each row"):
        dataset.loader(4, pad={"y": 0})
