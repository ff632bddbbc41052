"""A `Ragged` does what a Python list of its rows does."""

import pickle

import numpy as np
import pytest

import dz
from dz.core import table as tables


def random_rows(seed):
    rng = np.random.default_rng(seed)
    longest = [3, 400][seed % 2]
    return [rng.integers(0, 99, rng.integers(0, longest)).tolist() for _ in range(rng.integers(1, 30))] + [[1]]


@pytest.mark.parametrize("seed", range(6))
def test_indexing_is_that_of_an_array_of_rows(seed):
    rows, rng = random_rows(seed), np.random.default_rng(seed)
    lists, numbers = pickle.loads(pickle.dumps(dz.Ragged.from_rows(rows))), np.arange(len(rows))
    assert lists.tolist() == rows and lists.lengths.tolist() == list(map(len, rows))
    assert lists[-1].tolist() == rows[-1] and lists[np.int32(0)].tolist() == rows[0]
    picks = rng.integers(-len(rows), len(rows), 9)
    for index in (
        np.s_[1:],
        np.s_[3:1],
        np.s_[::-2],
        np.s_[-2:99],
        picks,
        list(picks),
        [],
        rng.random(len(rows)) < 0.5,
    ):
        found = lists[index]
        assert found.tolist() == [rows[row] for row in numbers[index]]
        assert (found.offsets[0], found.offsets[-1], found.offsets.dtype) == (0, len(found.values), np.int64)
    with pytest.raises(IndexError):
        lists[len(rows)]


@pytest.mark.parametrize("length", [None, 0, 2, 500])
def test_pad_cuts_and_fills_at_the_end(length):
    rows = random_rows(1)
    width = max(map(len, rows)) if length is None else length
    assert dz.Ragged.from_rows(rows).pad(length, -1).tolist() == [(row + [-1] * width)[:width] for row in rows]


def test_text_and_items_with_axes_are_padded():
    assert dz.Ragged.from_rows([["a\0", "b"], []]).pad().tolist() == [["a\0", "b"], ["", ""]]
    assert dz.Ragged.from_rows([np.ones((2, 3)), []]).pad().sum((1, 2)).tolist() == [6, 0]


@pytest.mark.parametrize("value", [-1, 256, 0.5, np.nan, "a", None, [1, 2]])
def test_a_pad_value_that_the_type_would_change_is_refused(value):
    with pytest.raises(dz.ArgumentError, match="cannot be padded"):
        dz.Ragged(np.ones(3, "u1"), [0, 1, 3]).pad(value=value)


@pytest.mark.parametrize(
    "rows", [[[2**63 + 1], [1, 2]], [[2**63 + 1, 1]], [[2**60 + 1], [0.5]], [[[2**60 + 1]], [[0.5]]]]
)
def test_whole_numbers_that_a_common_type_would_round_are_refused(rows):
    with pytest.raises(dz.ArgumentError, match="too large to keep exactly"):
        dz.Ragged.from_rows(rows)


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 4, 3], [0.0, 3.0], [[0, 3]], np.array([0, 4, 3], "u1")])
def test_offsets_that_do_not_fit_are_refused(offsets):
    with pytest.raises(dz.ArgumentError, match="offsets"):
        dz.Ragged([1, 2, 3], offsets)


@pytest.mark.parametrize(
    ("data", "field", "rows"),
    [
        ([[1, 2], [], None], "int64 (None,)", [[1, 2], [], []]),
        ([[1], [2.5, 3]], "float64 (None,)", [[1.0], [2.5, 3.0]]),
        ([["a"], ["b", None]], "text (None,)", [["a"], ["b", ""]]),
        ([np.ones((1, 2), "u1"), np.ones((0, 2), "u1")], "uint8 (None, 2)", [[[1, 1]], []]),
        ([[b"\xff"], [b"a", b""]], "bytes (None,)", [[b"\xff"], [b"a", b""]]),
        ([b"\xff\0", b"a"], "bytes", [b"\xff\0", b"a"]),
        ([[1, 2], [3, 4]], "int64 (2,)", [[1, 2], [3, 4]]),
    ],
)
def test_python_rows_get_the_type_that_holds_them(data, field, rows):
    values = tables.as_values(data)
    assert (str(tables.field_of(values)), tables.plain(values).tolist()) == (field, rows)


@pytest.mark.parametrize("data", [[[[1], [2, 3]], []], [[1], 2], [[1], ["a", "b"]], [[2**63 + 1, 0.5], []]])
def test_rows_that_no_type_holds_are_refused(data):
    with pytest.raises(TypeError):
        tables.as_values(data)
