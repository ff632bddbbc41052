"""Chunks, shards and tasks follow the measured size of text, wherever in the input it is long."""

import numpy as np
import pytest

import dz
from dz.execute import measure, shuffle
from dz.store import layout
from tests.support import everything


@pytest.fixture
def late_notes(monkeypatch):
    """20,000 empty notes and then 4 MB of long ones, under limits that are a hundredth of the usual."""
    monkeypatch.setattr(layout, "VARYING_BYTES", 640_000)
    monkeypatch.setattr(layout, "SHARD_BYTES", 2_560_000)
    monkeypatch.setattr(measure, "_MILESTONE_BYTES", 40_000)
    rng = np.random.default_rng(0)
    return np.array([""] * 20_000 + [rng.bytes(1000).hex() for _ in range(2000)], object)


def largest_shard(store, tmp_path):
    return max(path.stat().st_size for path in tmp_path.glob(f"{store.path.rpartition('/')[2]}/train/note/c/*"))


@pytest.mark.parametrize("made_by_a_function", [False, True])
def test_notes_that_begin_late_get_the_shards_of_even_notes(late_notes, build, tmp_path, made_by_a_function):
    source = dz.from_numpy({"note": late_notes})
    if made_by_a_function:
        source = dz.from_numpy({"i": np.arange(len(late_notes))}).map(lambda b: {"note": late_notes[b["i"]]}, version=1)
    late, even = build(source), build(dz.from_numpy({"note": late_notes[20_000:]}))
    assert everything(late["train"])["note"].tolist() == late_notes.tolist()
    assert largest_shard(late, tmp_path) < 1.1 * largest_shard(even, tmp_path) < 1.2 * layout.VARYING_BYTES


@pytest.mark.parametrize("step", [lambda rows: rows.shuffle(), lambda rows: rows.window("i", 2, order="i")])
def test_no_task_of_a_sort_holds_much_more_than_its_share(late_notes, build, monkeypatch, step):
    held, read_whole = [], shuffle._read_whole

    def measuring(rows, columns):
        table = read_whole(rows, columns)
        held.append(sum(map(len, table["note"].decode())))
        return table

    monkeypatch.setattr(shuffle, "_read_whole", measuring)
    build(step(dz.from_numpy({"note": late_notes, "i": -np.arange(len(late_notes))})), memory="4MB")
    assert 0 < max(held) < 2_000_000


def test_one_huge_note_does_not_make_every_shard_tiny(late_notes, build, monkeypatch):
    monkeypatch.setattr(measure, "_LARGEST_COUNTED_ROW", 160_000)
    notes = np.array(["a"] * 20_000 + ["b" * 2_000_000] + ["a"] * 20_000, object)
    assert build(dz.from_numpy({"note": notes})).manifest.layout.shard_rows > 4000


def test_an_append_of_much_longer_notes_says_what_that_costs(late_notes, tmp_path):
    dz.from_numpy({"note": late_notes[:100]}).write(tmp_path / "s")
    with pytest.warns(dz.DzWarning, match="much larger than those"):
        store = dz.from_numpy({"note": late_notes[20_000:]}).write(tmp_path / "s", mode="append")
    assert store["train"][-1]["note"] == late_notes[-1]
