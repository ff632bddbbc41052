"""Padded lists and CSR, against plain Python and SciPy."""

import numpy as np
import pytest

from dz.core.ragged import Ragged
from dz.loader import forms
from dz.loader.collate import packed_key
from dz.loader.stats import Meter
from tests.loader.stores import table

pytestmark = pytest.mark.usefixtures("either_loops")


@pytest.mark.parametrize(
    ("rows", "value", "multiple", "width"),
    [
        ([[1, 2, 3], [], [4]], -1, 1, 3),
        ([list(range(256)), [7]], 0, 1, 256),
        ([[0.5], [1.5, 2.5, 3.5]], 9.0, 8, 8),
        ([[[1, 2]], [[3, 4], [5, 6]]], 7, 1, 2),
        ([["a"], ["b", "c"]], "-", 3, 3),
        ([[], []], 0, 4, 0),
    ],
)
def test_lists_are_padded_to_a_multiple_and_masked(rows, value, multiple, width):
    lists = Ragged.from_rows(rows)
    _, (padded, mask) = forms.pad_lists([lists[:1], lists], value, multiple)
    filler = np.full(lists.shape[2:], value).tolist()
    assert padded.tolist() == [row + [filler] * (width - len(row)) for row in rows] and padded.dtype == lists.dtype
    assert mask.tolist() == [[place < len(row) for place in range(width)] for row in rows]


@pytest.mark.parametrize(
    "columns", [["colour", "a", "polynomial", "size", "b"], ["a", "colour", "b", "size"], ["colour"]]
)
def test_packed_rows_become_the_csr_of_their_dense_rows(build, columns):
    scipy = pytest.importorskip("scipy.sparse")
    dataset = build(table(200, columns), compact=True)["train"]
    reader = dataset._reader
    expansion = reader.reading.exprs["x"].expansion
    batch = reader.chunk_source(["x"], Meter(), packed=["x"]).take(np.arange(200))
    dense = dataset[:]["x"]
    if "a" in columns:
        batch[packed_key("x", "dense")][5, 0, 0] = dense[5, expansion.runs[0][0]] = 0
    head = {key: values[:7] for key, values in batch.items()}
    (_, found), expected = forms.to_csr([head, batch], "x", expansion), scipy.csr_array(dense)
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part), strict=True)
