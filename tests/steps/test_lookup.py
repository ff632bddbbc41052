import pickle

import numpy as np
import pytest

from dz.core import packed
from dz.core.table import as_values, plain
from dz.steps import codec
from dz.steps.lookup import LookupColumn
from dz.storage import Location
from dz.store.side_arrays import SideArrays, SideArrayWriter

NUMBERS = np.random.default_rng(0).integers(-400, 400, 1500)
KEYS = {
    "text": np.array([f"é{number}" * (number % 3) for number in NUMBERS], object),
    "unpaired surrogates": np.array([f"\ud800{number}" for number in NUMBERS], object),
    "zero bytes": np.array([f"\0{number}" + "x" * 252 for number in NUMBERS], object),
    "int16": NUMBERS.astype("i2"),
    "uint64": NUMBERS.astype("u8"),
    "float32": np.where(NUMBERS % 7, NUMBERS / 4, np.nan).astype("f4") * np.where(np.arange(1500) % 2, 1, -1),
    "bool": NUMBERS > 0,
    "times": np.where(NUMBERS % 7, NUMBERS.astype("M8[D]"), np.datetime64("NaT")),
}
COLUMNS = {**KEYS, "complex": NUMBERS * 1j, "float16": NUMBERS.astype("f2")}


def stored_and_read(column, folder):
    store, writer = Location.of(folder), SideArrayWriter()
    record = writer.referenced(codec.dump(column))
    writer.put_chunks(store)
    return pickle.loads(pickle.dumps(codec.load(SideArrays(store).resolved(record))))


@pytest.mark.parametrize("shape", [(0,), (3,), (500, 3)])
@pytest.mark.parametrize("values", COLUMNS.values(), ids=COLUMNS)
def test_a_column_comes_back_from_a_store_as_it_was(values, shape, tmp_path):
    values = values[: np.prod(shape)].reshape(shape)
    column = stored_and_read(LookupColumn.of(as_values(values)), tmp_path)
    np.testing.assert_array_equal(plain(column.values), values, strict=True)
    rows = np.arange(len(values))[::-2]
    np.testing.assert_array_equal(plain(column.take(rows)), values[rows], strict=True)


@pytest.mark.parametrize("searched", [0, 10_000], ids=["hashed", "searched"])
@pytest.mark.parametrize("values", KEYS.values(), ids=KEYS)
def test_keys_are_found_as_a_dict_finds_them(values, searched, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_SEARCHED_NUMBERS", searched)
    present = {value for value in values[:1000].tolist() if value == value and value not in ("", None)}
    positions = {value: position for position, value in enumerate(sorted(present))}
    expected = [positions.get(value, -1) for value in values.tolist()]
    keys, numbers = LookupColumn.distinct(as_values(values[:1000]))
    assert numbers.tolist() == expected[:1000]
    keys = stored_and_read(keys, tmp_path)
    assert keys.find(as_values(values)).tolist() == expected
    assert keys.find(as_values(values[-9:])).tolist() == expected[-9:]


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        (np.array([-1, 2]), np.array([2, 2**64 - 1], "u8")),
        (np.array([-1, 2], "i1"), np.array([2, 258])),
        (np.array([-1, 2]), np.array([2, 2.5])),
        (np.array([1, 2.0**53]), np.array([2**53, 2**53 + 1])),
        (np.array([0, 2, 2**53 + 1]), np.array([2, 2.0**53])),
        (np.array([0, 1], "M8[D]"), np.array([24, 25], "M8[h]")),
    ],
)
def test_a_key_of_another_type_is_found_only_if_it_is_exactly_equal(keys, wanted):
    assert LookupColumn.of(keys).find(wanted).tolist() == [1, -1]
