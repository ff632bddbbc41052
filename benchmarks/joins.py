"""join, target_encode and a stratified split, from a CSV to files, against the same jobs in Polars.

The CSV has an `item` among a million, a `user` among 100,000 as text, ten numbers, and a `label` of five classes.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import harness
from benchmarks.harness import report
from dz.core.units import format_bytes

ROWS, ITEMS, USERS = 11_000_000, 1_000_000, 100_000  # The rows make 1 GB.
BLOCK_ROWS = 500_000
SMOOTHING, FOLDS, VAL_SHARE = 20, 5, 0.2
PARQUET = {"compression": "lz4", "statistics": False}


def write_inputs(folder: Path, rows: int, items: int) -> None:
    rng = np.random.default_rng(0)
    item_ids = rng.choice(10**9, items, replace=False)
    brands = pa.array([f"brand{number}" for number in range(1000)])
    table = {"item": item_ids, "price": item_ids % 1000 / 4, "weight": rng.random(items).round(3)}
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.table({**table, "brand": brands.take(item_ids % 1000)}), folder / "items.csv", options)
    users = pa.array([f"u{number:06x}" for number in range(USERS)])
    with open(folder / "rows.csv", "wb") as file:
        for start in range(0, rows, BLOCK_ROWS):
            count = min(BLOCK_ROWS, rows - start)
            columns = {"item": rng.choice(item_ids, count), "user": users.take(rng.integers(USERS, size=count))}
            columns |= {f"n{number}": rng.normal(number, 1, count).round(4) for number in range(10)}
            columns["label"] = rng.choice(5, count, p=[0.6, 0.25, 0.1, 0.049, 0.001])
            options = pyarrow.csv.WriteOptions(include_header=start == 0, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def dz_join(folder: Path) -> None:
    import dz

    dz.read_csv(folder / "rows.csv").join(dz.read_csv(folder / "items.csv"), on="item").write(folder / "store")


def polars_join(folder: Path) -> None:
    import polars as pl

    rows, items = pl.scan_csv(folder / "rows.csv"), pl.scan_csv(folder / "items.csv")
    rows.join(items, "item", "left", maintain_order="left").sink_parquet(folder / "train.parquet", **PARQUET)


def check_join(folder: Path) -> None:
    for name in ("item", "price", "weight"):
        np.testing.assert_array_equal(stored(folder, "train", name), sunk(folder, "train", name))


def dz_target_encode(folder: Path) -> None:
    import dz

    rows = dz.read_csv(folder / "rows.csv")
    rows.target_encode(["item", "user"], "label", smoothing=SMOOTHING, folds=FOLDS).write(folder / "store")


def polars_target_encode(folder: Path) -> None:
    """One pass for the sums of each value and fold, and one that joins the means of the other folds."""
    import polars as pl

    rows = pl.scan_csv(folder / "rows.csv").with_row_index("fold").with_columns(pl.col("fold") % FOLDS)
    keys, total, count = ["item", "user"], pl.col("total"), pl.col("count")
    sums = [rows.group_by(key, "fold").agg(total=pl.col("label").sum(), count=pl.len()) for key in keys]
    mean_of_all = (total.sum() - total.sum().over("fold")) / (count.sum() - count.sum().over("fold"))
    for key, cells in zip(keys, pl.collect_all(sums, engine="streaming"), strict=True):
        mean = (total.sum().over(key) - total + SMOOTHING * mean_of_all) / (count.sum().over(key) - count + SMOOTHING)
        means = cells.select(key, "fold", mean.alias(f"{key}_target"))
        rows = rows.join(means.lazy(), [key, "fold"], "left", maintain_order="left")
    rows.drop("fold").sink_parquet(folder / "train.parquet", **PARQUET)


def check_target_encode(folder: Path) -> None:
    """The two draw other folds, so dz's values are checked against its own folds."""
    from dz.core.rows import ORIGIN
    from dz.steps.target_encoding import fold_of

    labels, items = sunk(folder, "train", "label"), np.unique(sunk(folder, "train", "item"), return_inverse=True)[1]
    is_other = fold_of({ORIGIN: np.arange(len(labels))}, FOLDS) != 0
    total, count = np.bincount(items, labels * is_other), np.bincount(items, is_other)
    means = (total + SMOOTHING * labels[is_other].mean()) / (count + SMOOTHING)
    np.testing.assert_allclose(stored(folder, "train", "item_target")[~is_other], means[items[~is_other]])


def dz_stratify(folder: Path) -> None:
    import dz

    rows = dz.read_csv(folder / "rows.csv")
    rows.split({"train": 1 - VAL_SHARE, "val": VAL_SHARE}, stratify="label").write(folder / "store")


def polars_stratify(folder: Path) -> None:
    import polars as pl

    is_val = (pl.int_range(pl.len()).shuffle(seed=0) < VAL_SHARE * pl.len()).over("label")
    rows = pl.scan_csv(folder / "rows.csv").with_columns(is_val=is_val)
    splits = {"train": rows.filter(~pl.col("is_val")), "val": rows.filter(pl.col("is_val"))}
    pl.collect_all(
        [
            each.drop("is_val").sink_parquet(folder / f"{name}.parquet", lazy=True, **PARQUET)
            for name, each in splits.items()
        ]
    )


def check_stratify(folder: Path) -> None:
    for split in ("train", "val"):
        ours, theirs = (np.bincount(read(folder, split, "label"), minlength=5) for read in (stored, sunk))
        np.testing.assert_allclose(ours, theirs, atol=1, rtol=0)


def stored(folder: Path, split: str, field: str) -> np.ndarray:
    import dz

    return np.concatenate([batch[field] for batch in dz.open(folder / "store")[split].loader(1 << 18, fields=field)])


def sunk(folder: Path, split: str, column: str) -> np.ndarray:
    import pyarrow.parquet

    return pyarrow.parquet.read_table(folder / f"{split}.parquet", columns=[column])[column].to_numpy()


Job = Callable[[Path], None]


def compare(what: str, ours: Job, theirs: Job, check: Job, scale: float) -> None:
    rows, items = max(10_000, int(ROWS * scale)), max(1000, int(ITEMS * scale))
    with harness.folder() as folder:
        write_inputs(folder, rows // 10, items)
        tenth = harness.isolated(ours, folder)
    with harness.folder() as folder:
        write_inputs(folder, rows, items)
        size = format_bytes((folder / "rows.csv").stat().st_size)
        run, polars = harness.isolated(ours, folder), harness.isolated(theirs, folder)
        check(folder)
    ratio, growth = run.seconds / polars.seconds, run.seconds / tenth.seconds
    times = f"{ratio:.2f} times Polars' time ({run.seconds:.1f} s and {polars.seconds:.1f} s)"
    report(f"{what} on {size}", times, "at most 2", ratio <= 2)
    report("Its memory", f"{format_bytes(run.peak)}; Polars {format_bytes(polars.peak)}", "under 1 GB", run.peak < 1e9)
    report("Its time against a tenth of the rows", f"{growth:.1f} times", "at most 12", growth <= 12)


def join(scale: float) -> None:
    compare("`join` with a million keys", dz_join, polars_join, check_join, scale)


def target_encode(scale: float) -> None:
    compare("`target_encode` of items and users", dz_target_encode, polars_target_encode, check_target_encode, scale)


def stratify(scale: float) -> None:
    compare("A stratified split", dz_stratify, polars_stratify, check_stratify, scale)


if __name__ == "__main__":
    harness.main(__doc__, {case.__name__: case for case in (join, target_encode, stratify)})
