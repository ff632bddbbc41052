"""`lag` with `rolling` over 1,000 interleaved groups, from a CSV to a file, against Polars; and over one huge group."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import harness
from benchmarks.harness import report
from dz.core.units import format_bytes

GROUPS = 1000
ROWS_IN_A_GB = 26_000_000
LAGS, ROLLING_ROWS = (1, 24), 24
_BLOCK_ROWS = 500_000
_CHECKED_ROWS = 100


def write_csv(path: Path, rows: int, groups: int = GROUPS, *, newest_first: bool = False) -> None:
    """A log with one reading a minute from each sensor."""
    rng, names = np.random.default_rng(0), pa.array([f"s{number:04d}" for number in range(groups)])
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            minute, sensor = np.divmod(np.arange(start, min(start + _BLOCK_ROWS, rows)), groups)
            block = {
                "sensor": names.take(sensor),
                "time": np.datetime64("2020-01-01", "s") + 60 * (-minute if newest_first else minute),
                "load": rng.normal(50, 10, len(minute)).round(3),
                "heat": rng.normal(15, 5, len(minute)).round(2),
            }
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(block), file, options)


def with_dz(source: Path, out: Path) -> None:
    import dz

    keys = {"by": "sensor", "order": "time"}
    dz.read_csv(source).lag("load", LAGS, **keys).rolling("load", ROLLING_ROWS, **keys).write(out)


def with_polars(source: Path, out: Path) -> None:
    import polars as pl

    made = {f"load_lag{steps}": pl.col("load").shift(steps) for steps in LAGS}
    made[f"load_mean{ROLLING_ROWS}"] = pl.col("load").rolling_mean(ROLLING_ROWS)
    # Polars is much faster with the format of the times given, and with the groups as categories.
    rows = pl.scan_csv(source, schema_overrides={"sensor": pl.Categorical})
    rows = rows.with_columns(pl.col("time").str.to_datetime("%Y-%m-%d %H:%M:%S"))
    rows = rows.with_columns(**{name: column.over("sensor", order_by="time") for name, column in made.items()})
    rows.sink_parquet(out, compression="lz4", statistics=False)


def check_last_rows(store: Path, parquet: Path, rows: int) -> None:
    """The store is sorted by sensor and time, so it ends with the last sensor's newest rows."""
    import polars as pl

    import dz

    dataset = dz.open(store)["train"]
    ours = dataset[-_CHECKED_ROWS:]
    of_sensor = pl.scan_parquet(parquet).filter(pl.col("sensor") == ours["sensor"][-1])
    theirs = of_sensor.top_k(_CHECKED_ROWS, by="time").sort("time").collect()
    np.testing.assert_equal((len(dataset), list(ours)), (rows, theirs.columns))
    np.testing.assert_array_equal(ours["time"], theirs["time"].to_numpy())
    for name in theirs.columns[2:]:
        np.testing.assert_allclose(ours[name], theirs[name].to_numpy(), rtol=1e-9, err_msg=name)


def both(rows: int, groups: int = GROUPS, *, newest_first: bool = False) -> tuple[harness.Run, harness.Run]:
    rows = max(rows, _CHECKED_ROWS * groups) // groups * groups
    with harness.folder() as folder:
        source, store, parquet = folder / "log.csv", folder / "log.zarr", folder / "log.parquet"
        write_csv(source, rows, groups, newest_first=newest_first)
        harness.isolated(with_dz, source, store)  # The first run on a machine compiles the CSV kernels.
        shutil.rmtree(store)
        runs = harness.isolated(with_dz, source, store), harness.isolated(with_polars, source, parquet)
        check_last_rows(store, parquet, rows)
    return runs


def report_memory(what: str, ours: harness.Run, theirs: harness.Run) -> None:
    report(what, f"{format_bytes(ours.peak)}; Polars {format_bytes(theirs.peak)}", "under 1 GB", ours.peak < 1e9)


def lags(scale: float) -> None:
    rows = int(ROWS_IN_A_GB * scale)
    (ours, theirs), (tenth, _) = both(rows), both(rows // 10)
    ratio, growth = ours.seconds / theirs.seconds, ours.seconds / tenth.seconds
    times = f"{ours.seconds:.1f} s, {ratio:.2f} times the {theirs.seconds:.1f} s of Polars"
    report("`lag` with `rolling` over 1,000 interleaved groups, 1 GB of CSV", times, "at most 2", ratio <= 2)
    report_memory("Its memory", ours, theirs)
    report("Its time against that of 100 MB", f"{growth:.1f} times {tenth.seconds:.1f} s", "at most 12", growth <= 12)


def one_group(scale: float) -> None:
    ours, theirs = both(int(ROWS_IN_A_GB * scale), 1, newest_first=True)
    report("The same over one group, newest row first", f"{ours.seconds:.1f} s; Polars {theirs.seconds:.1f} s")
    report_memory("Its memory", ours, theirs)


if __name__ == "__main__":
    harness.main(__doc__, {case.__name__: case for case in (lags, one_group)})
