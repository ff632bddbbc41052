"""Steps that expand or must see everything, in bounded memory; serving one row; and starting up."""

import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np

import dz
from benchmarks import harness
from benchmarks.harness import report
from dz.core.units import format_bytes

TELCO = Path(__file__).resolve().parents[2] / "shared/public/telco-churn/Telco-Customer-Churn.csv"


def bounded(what: str, run: harness.Run) -> None:
    report(what, f"{run.seconds:.1f} s, {format_bytes(run.peak)}", "under 1 GB", run.peak < 1e9)


def grow(batch):
    return {"x": batch["x"][:, None] * np.arange(1000, dtype=np.float32)}


def build_map(folder: Path) -> None:
    dz.read_npy(folder / "x.npy").map(grow).write(folder / "store")


def expanding_map(scale: float) -> None:
    with harness.folder() as folder:
        np.save(folder / "x.npy", x := np.random.default_rng(0).random(int(750_000 * scale), np.float32))
        run = harness.isolated(build_map, folder)
        np.testing.assert_array_equal(dz.open(folder / "store")["train"][-100:]["x"], grow({"x": x[-100:]})["x"])
    bounded("A `map` from 3 MB to 3 GB", run)


def build_windows(folder: Path, compact: bool) -> int:
    pipeline = dz.read_npy(folder / "series.npy").window("x", 96, by="group", order="time", target="x")
    return pipeline.select(x="x", y="target").write(folder / f"compact-{compact}", compact=compact).nbytes


def windows(scale: float) -> None:
    steps = max(100, int(10_000 * scale))
    series = np.empty(steps * 1000, [("group", "i8"), ("time", "i8"), ("x", "f4")])
    series["time"], series["group"] = np.divmod(np.arange(len(series)), 1000)
    series["x"] = np.random.default_rng(0).random(len(series))
    with harness.folder() as folder:
        np.save(folder / "series.npy", series)
        dense, compact = (harness.isolated(build_windows, folder, each) for each in (False, True))
        for each in (False, True):
            dataset = dz.open(folder / f"compact-{each}")["train"]
            np.testing.assert_equal(
                (len(dataset), dataset[-1]["x"]), (1000 * (steps - 96), series["x"][999::1000][-97:-1])
            )
        stored = sum(path.stat().st_size for path in (folder / "compact-True").rglob("*") if path.is_file())
    bounded("`window` of 96 over 10 M rows in 1,000 interleaved groups", dense)
    bounded("The same as a compact store", compact)
    share = stored / series.nbytes
    report("Size of that compact store", f"{share:.2f} times the source", "at most 2", share <= 2)


def build_median(folder: Path) -> float:
    return dz.read_npy(folder / "x.npy").impute("x", strategy="median").write(folder / "store")["train"][0]["x"]


def median(scale: float) -> None:
    with harness.folder() as folder:
        x = np.random.default_rng(0).normal(size=int(200_000_000 * scale) + 1)
        x[0] = np.nan
        np.save(folder / "x.npy", x)
        run = harness.isolated(build_median, folder)
    np.testing.assert_allclose(run.result, np.median(x[1:], overwrite_input=True), rtol=1e-15)
    bounded("An exact `median` of 200 M values, and the store", run)


def serving(scale: float) -> None:
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    if not TELCO.exists():
        return report("One row through the preprocessor", "skipped: IBM's Telco churn file is not beside the checkout")
    with harness.folder() as folder:
        pipeline = dz.read_csv(TELCO).drop("customerID").target("Churn").impute(dz.numeric()).standardize(dz.numeric())
        pipeline = pipeline.one_hot(dz.categorical()).select(x=[dz.numeric(), dz.features() - dz.numeric()], y="Churn")
        serve = pipeline.write(folder / "store").preprocessor()
    frame = pd.read_csv(TELCO, na_values=" ").drop(columns=["customerID", "Churn"])
    numbers = list(frame.select_dtypes("number"))
    theirs = ColumnTransformer(
        [("numbers", make_pipeline(SimpleImputer(), StandardScaler()), numbers)],
        remainder=OneHotEncoder(sparse_output=False),
    ).fit(frame)
    row, one = frame.iloc[0].to_dict(), frame[:1]
    np.testing.assert_allclose(serve(row)["x"], theirs.transform(one), atol=1e-6)
    ours, other = (
        min(timeit.repeat(call, number=50, repeat=5)) * 20
        for call in (lambda: serve(row), lambda: theirs.transform(one))
    )
    measured = f"{ours:.2f} ms; scikit-learn's `ColumnTransformer` {other:.2f} ms"
    report("One row of the Telco churn table through the preprocessor", measured, "under 1 ms", ours < 1)


def start_up(scale: float) -> None:
    for what, arguments in (("`import dz`", ["-c", "import dz"]), ("`dz --help`", ["-m", "dz", "--help"])):
        command = [sys.executable, *arguments]
        seconds = min(timeit.repeat(lambda: subprocess.run(command, check=True, capture_output=True), number=1))  # noqa: B023
        report(what, f"{seconds:.2f} s, with Python's own start", "under 0.3 s", seconds < 0.3)


if __name__ == "__main__":
    harness.main(__doc__, {case.__name__: case for case in (expanding_map, windows, median, serving, start_up)})
