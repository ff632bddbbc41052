"""What must not grow with the data: memory and shards when long text begins late, and the cost of opening a store."""

import hashlib
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import dz
from benchmarks import harness
from benchmarks.harness import report
from dz.core.units import format_bytes


def build_notes(source: Path, target: Path, shuffle: bool) -> None:
    pipeline = dz.read_csv(source) if source.suffix == ".csv" else dz.read_parquet(source)
    (pipeline.shuffle() if shuffle else pipeline).write(target, mode="overwrite")


def checksum(notes) -> int:
    return sum(hashlib.blake2b(note.encode(), digest_size=1).digest()[0] for note in notes)


def epoch_of_notes(target: Path) -> int:
    return sum(checksum(batch["note"]) for batch in dz.open(target)["train"].loader(64, shuffle=True))


def late_notes(scale: float) -> None:
    rng = np.random.default_rng(0)
    long_notes = [rng.bytes(5000).hex() for _ in range(int(40_000 * scale))]
    inputs = {
        "notes.csv": [""] * 40_000 + long_notes,
        "notes.parquet": [""] * 64 + long_notes,
        "huge.csv": ["".join(long_notes[at : at + 10]) for at in range(0, len(long_notes), 10)],
    }
    for name, notes in inputs.items():
        with harness.folder() as folder:
            write = pyarrow.csv.write_csv if name.endswith(".csv") else pyarrow.parquet.write_table
            write(pa.table({"id": np.arange(len(notes)), "note": notes}), folder / name)
            shuffled, plain = (
                harness.isolated(build_notes, folder / name, folder / "s", each) for each in (True, False)
            )
            epoch = harness.isolated(epoch_of_notes, folder / "s")
            np.testing.assert_equal(epoch.result, checksum(notes))
            shard = max(path.stat().st_size for path in folder.glob("s/train/note/c/*"))
        peaks = [run.peak for run in (plain, shuffled, epoch)]
        what = f"{name}, {len(notes):,} rows: memory of the build; with `shuffle`; of an epoch"
        report(what, "; ".join(map(format_bytes, peaks)), "under 800 MB", max(peaks) < 800e6)
        report("Its largest shard", format_bytes(shard), "at most 256 MB", shard <= 256e6)


def time_opening(path: Path) -> float:
    opened = dz.open
    start = time.perf_counter()
    store = opened(path)
    _ = len(store["train"]), list(store.fields)
    return time.perf_counter() - start


def small_root(scale: float) -> None:
    words, files = int(1_000_000 * scale), int(100_000 * scale)
    with harness.folder() as folder:
        (folder / "in").mkdir()
        for number in range(files):
            np.save(folder / f"in/{number}.npy", np.arange(3))
        pipelines = {
            f"{words:,} categories": dz.from_numpy({"word": [f"{n:08x}" for n in range(words)]}).encode("word"),
            f"{files:,} source files": dz.read_files(folder / "in/*.npy"),
        }
        for what, pipeline in pipelines.items():
            pipeline.write(folder / "s", mode="overwrite")
            root, seconds = (folder / "s/zarr.json").stat().st_size, harness.isolated(time_opening, folder / "s").result
            measured = f"{format_bytes(root)}; {seconds * 1000:.1f} ms"
            report(f"{what}: the root; `dz.open`", measured, "1 MB; 0.1 s", root < 1e6 and seconds < 0.1)


if __name__ == "__main__":
    harness.main(__doc__, {"late_notes": late_notes, "small_root": small_root})
