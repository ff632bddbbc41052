"""Staged frames give back what was written, or say that they are damaged."""

import pickle

import numpy as np
import pytest

from dz.core import table as tables
from dz.storage import Location, scratch
from dz.storage.scratch import LostScratchError, staged, write_frames


def batch_of(rows):
    rng = np.random.default_rng(rows)
    return {
        "flag": rng.random(rows) < 0.5,
        "text": np.array([f"é{n}" * (n % 3) for n in rng.integers(0, 999, rows)], object),
        "blank": np.full(rows, "", object),
        "nothing": np.zeros((rows, 0), "f4"),
        "matrix": rng.random((rows, 3, 2)) * 1j,
        "time": rng.integers(0, 2**40, rows).astype("M8[us]"),
        **{f"n{index}": rng.integers(0, 99, rows).astype("i2") for index in range(5)},
    }


def stage(path, *batches):
    parts = [{name: tables.as_values(values) for name, values in batch.items()} for batch in batches]
    out = Location.of(path)
    return staged(out, write_frames(out, parts), tables.schema_of(parts[0]))


@pytest.mark.parametrize("in_steps", [False, True])
def test_any_rows_of_any_columns_come_back(tmp_path, monkeypatch, in_steps):
    if in_steps:
        monkeypatch.setattr(scratch, "_large_frame_bytes", lambda columns: 1 << 20)
        monkeypatch.setattr(scratch, "SCAN_BYTES", 1 << 10)
        monkeypatch.setattr("dz.core.rows.SCAN_BYTES", 1 << 17)
    batches = [batch_of(rows) for rows in (7, 20_001, 1, 8_192)]
    rows, rng = stage(tmp_path / "frames", *batches), np.random.default_rng(0)
    whole = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    for _ in range(60):
        start, stop = sorted(rng.choice([0, 7, len(rows), *rng.integers(0, len(rows), 3)], 2).tolist())
        columns = rng.permutation(list(whole))[: rng.choice([1, 1, 3, len(whole)])].tolist()
        found = tables.to_batch(rows.read(start, stop, columns))
        assert list(found) == columns
        for name in columns:
            assert found[name].flags.aligned
            np.testing.assert_array_equal(found[name], whole[name][start:stop], strict=True)


@pytest.mark.parametrize("count", [50, 20_000])
def test_a_changed_byte_anywhere_is_noticed(tmp_path, count):
    path = tmp_path / "frames"
    rows, sound = stage(path, batch_of(count)), path.read_bytes()
    for position in [*range(0, len(sound), len(sound) // 40), len(sound) - 1, len(sound) - 10]:
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        with pytest.raises(LostScratchError, match="frames is damaged"):
            rows.read(0, count, list(rows.schema))


@pytest.mark.parametrize("spoil", [lambda data: bytes(len(data)), lambda data: data[:-1]])
def test_what_a_crash_leaves_is_noticed_and_the_error_names_the_object(tmp_path, spoil):
    path = tmp_path / "frames"
    rows = stage(path, batch_of(20_000))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(LostScratchError) as caught:
        rows.read(5, 6, ["time"])
    assert pickle.loads(pickle.dumps(caught.value)).url == Location.of(path).url
