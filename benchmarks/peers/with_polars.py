"""Builds to one Parquet column for each feature, which is its fastest. Loads from rows, which training needs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from benchmarks.peers.common import CHECKED_ROWS, WINDOW_BYTES, columns_of, mixed

FILE_BYTES = 4 << 20


def _features(source):
    numbers, texts = columns_of(source)
    frame = pl.scan_csv(source, schema_overrides=dict.fromkeys(numbers, pl.Float64))
    found = frame.select(
        pl.len(),
        pl.col(numbers).mean().name.suffix(" mean"),
        pl.col(numbers).var(ddof=0).name.suffix(" var"),
        pl.col(numbers).count().name.suffix(" count"),
        *(pl.col(name).unique().implode() for name in texts),
    ).collect(engine="streaming").row(0, named=True)  # fmt: skip
    features = []
    for name in numbers:
        deviation = (found[f"{name} var"] * found[f"{name} count"] / found["len"]) ** 0.5
        features.append(((pl.col(name) - found[f"{name} mean"]) / deviation).fill_null(0).cast(pl.Float32))
    frame = frame.with_columns(pl.col(name).cast(pl.Enum(sorted(found[name]))).to_physical() for name in texts)
    for name in texts:
        features += [
            (pl.col(name) == code).cast(pl.Float32).alias(f"{name}={code}") for code in range(len(found[name]))
        ]
    return frame.select(*features, "label")


def build(source, out):
    out.mkdir()
    _features(source).sink_parquet(out / "all.parquet", compression="lz4", statistics=False)


def first_rows(out):
    frame = pl.scan_parquet(out / "all.parquet")
    return frame.select(pl.len()).collect().item(), frame.drop("label").head(CHECKED_ROWS).collect().to_numpy()


def prepare(source, out):
    out.mkdir()
    if source.suffix == ".npy":
        x, y = np.load(source, mmap_mode="r"), None
        x = x.reshape(len(x), -1)
    else:
        frame = _features(source).collect()
        x, y = frame.drop("label").to_numpy(order="c"), frame["label"].to_numpy()
    step = FILE_BYTES // x[0].nbytes
    for start in range(0, len(x), step):
        columns = {"x": x[start : start + step]} | ({} if y is None else {"y": y[start : start + step]})
        pl.DataFrame(columns).write_parquet(out / f"{start}.parquet", compression="lz4", statistics=False)


def batches(out, size):
    files = np.random.default_rng().permutation([str(path) for path in out.iterdir()]).tolist()
    step = WINDOW_BYTES // FILE_BYTES

    def read(start):
        frame = pl.read_parquet(files[start : start + step])
        return frame["x"].to_numpy(), frame["y"].to_numpy() if "y" in frame else None

    def windows():
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(read, 0)
            for start in range(step, len(files), step):
                ready, ahead = ahead, pool.submit(read, start)
                yield ready.result()
            yield ahead.result()

    return mixed(windows(), size)
