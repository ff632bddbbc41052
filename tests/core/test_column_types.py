"""Every column type does to its rows what NumPy does to the batch."""

import numpy as np
import pytest

import dz
from dz.core import table as tables
from dz.core.arrays import DictionaryArray
from dz.core.column_types import type_of
from dz.core.text import TextArray
from dz.storage import Location
from dz.storage.scratch import staged, write_frames
from tests.steps.series import tiny_blocks

TEXT = np.array(["", "a", "ünï", "a", "long" * 50, "\ud800"] * 2, object)
BATCHES = {
    "numbers": np.arange(12.0),
    "matrices": np.arange(48, dtype="u1").reshape(12, 2, 2),
    "times": np.arange(12).astype("M8[s]"),
    "text": TEXT,
    "rows of text": np.stack([TEXT, TEXT[::-1]], 1),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_taking_slicing_joining_and_staging_keep_the_values(batch, tmp_path):
    values, order = tables.as_values(batch), np.array([11, 2, 2, 5])
    field, column_type = tables.field_of(values), type_of(values)
    assert field.column_type is column_type
    parts = [values.take(order, 0), column_type.empty(field.dtype, field.shape), column_type.detach(values[3:5])]
    joined, expected = column_type.concat(parts), np.concatenate([batch[order], batch[3:5]])
    np.testing.assert_array_equal(column_type.to_batch(joined), expected, strict=True)
    out = Location.of(tmp_path / "frames")
    rows = staged(out, write_frames(out, [{"x": joined}]), {"x": field})
    np.testing.assert_array_equal(tables.plain(rows.read(1, 5, ["x"])["x"]), expected[1:5], strict=True)


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_each_row_is_measured_by_itself(batch):
    values = tables.as_values(batch)
    rows = batch.reshape(len(batch), -1)
    expected = [
        sum(4 + len(text.encode("utf-8", "surrogatepass")) for text in row) if batch.dtype == object else row.nbytes
        for row in rows
    ]
    assert type_of(values).row_bytes(values).tolist() == expected


def test_a_field_prints_its_first_categories_and_their_count(build):
    field = build(dz.from_numpy({"c": np.arange(9700)}).one_hot("c"), compact=True).fields["c"]
    assert len(repr(field)) < 300 and "[0, 1, 2" in repr(field) and "9,700" in repr(field)


@pytest.mark.parametrize("length", [1, 100])
@pytest.mark.parametrize("step", [2, 40])
def test_pruning_keeps_the_text_of_few_or_many_rows_short_or_long(length, step):
    strings = [f"é{number}" * length for number in range(200)]
    pruned = DictionaryArray(np.arange(0, 200, step), TextArray.from_strings(strings)).pruned()
    assert pruned.dictionary.tolist() == pruned.decode().tolist() == strings[::step]


def test_text_that_is_joined_with_its_repeats_is_shuffled_sorted_and_counted_as_before(build, monkeypatch, tmp_path):
    lines = "".join(f"name{number % 7},{number}\n" for number in range(3000))
    (tmp_path / "rows.csv").write_text(f"name,number\n{lines}")
    rows = dz.read_csv(tmp_path / "rows.csv").shuffle().lag("number", 1, by="name", order="number").encode("name")
    merged = build(rows)["train"][:]
    monkeypatch.setattr("dz.core.column_types._MOST_MERGED_BYTES", 0)
    with tiny_blocks():
        np.testing.assert_equal(build(rows, memory="100kB")["train"][:], merged)
    np.testing.assert_array_equal(merged["name"], merged["number"] % 7)
