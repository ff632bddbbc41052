"""Click logs: the build against Polars and beside its limit, very many distinct values, opening, and serving."""

import math
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

import dz
from benchmarks import harness
from benchmarks.harness import report
from benchmarks.peers.runs import Result
from dz.core.units import format_bytes

ROWS = 4_000_000  # 1 GB
MIN_COUNT = 5
ID_RANGES = [
    3, 4, 10, 15, 18, 24, 27, 100, 300, 600, 600, 1500, 2000, 3000, 6000, 6000, 12_000, 15_000, 90_000, 140_000,
    300_000, 2_000_000, 5_000_000, 7_000_000, 8_000_000, 10_000_000,
]  # fmt: skip
COUNTS = [f"i{index}" for index in range(13)]
IDS = [f"c{index}" for index in range(len(ID_RANGES))]
BLOCK_ROWS = 500_000


def hexadecimal(numbers, mask=None):
    """Eight digits for each number, and different ones for numbers that differ below 2**32."""
    import pyarrow as pa

    digits = (numbers.astype("u8") * 2654435761 % 2**32).astype(">u4").tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8"), mask=mask).cast(pa.string())


def clicks_block(rng, rows):
    """A label, long-tailed counts (20% missing), and ids whose frequency falls as 1/rank (5% missing)."""
    import pyarrow as pa

    columns = {"label": (rng.random(rows) < 0.25).astype("i8")}
    for index, name in enumerate(COUNTS):
        counts = rng.lognormal(1 + index / 4, 1.5, rows).astype("i8") - 1
        columns[name] = pa.array(counts, mask=rng.random(rows) < 0.2)
    for index, (name, size) in enumerate(zip(IDS, ID_RANGES, strict=True)):
        ranks = np.power(size + 1.0, rng.random(rows)).astype("u8")
        columns[name] = hexadecimal(ranks + 7919 * index, rng.random(rows) < 0.05)
    return pa.table(columns)


def write_csv(path, rows, block):
    """`block(start, count)` gives that many rows as an Arrow table."""
    import pyarrow.csv

    with open(path, "wb") as file:
        for start in range(0, rows, BLOCK_ROWS):
            options = pyarrow.csv.WriteOptions(include_header=start == 0, quoting_style="none")
            pyarrow.csv.write_csv(block(start, min(BLOCK_ROWS, rows - start)), file, options)


def write_clicks(path, rows):
    rng = np.random.default_rng(0)
    write_csv(path, rows, lambda _, count: clicks_block(rng, count))


def build_with_dz(source, out):
    rows = dz.read_csv(source).target("label")
    rows = rows.impute(COUNTS, "constant", value=0).clip(COUNTS, min=0).log1p(COUNTS).standardize(COUNTS)
    rows.encode(IDS, min_count=MIN_COUNT).select(dense=COUNTS, ids=dz.stack(IDS), y="label").write(out)


def build_with_polars(source, out):
    """One `collect_all` of the statistics and of a `group_by` for each id, and then casts to `Enum`: its fastest."""
    import polars as pl

    frame = pl.scan_csv(source, schema_overrides=dict.fromkeys(IDS, pl.String))
    frame = frame.with_columns(pl.col(COUNTS).fill_null(0).clip(0).log1p())
    moments = frame.select(pl.col(COUNTS).mean().name.suffix(" mean"), pl.col(COUNTS).std(ddof=0).name.suffix(" std"))
    frequent = [
        frame.group_by(name).len().filter(pl.col("len") >= MIN_COUNT).select(name).drop_nulls().sort(name)
        for name in IDS
    ]
    moments, *vocabularies = pl.collect_all([moments, *frequent])
    found = moments.row(0, named=True)
    dense = [((pl.col(name) - found[f"{name} mean"]) / found[f"{name} std"]).cast(pl.Float32) for name in COUNTS]
    codes = [
        pl.col(name).cast(pl.Enum(kept[name]), strict=False).to_physical().cast(pl.Int64).fill_null(len(kept))
        for name, kept in zip(IDS, vocabularies, strict=True)
    ]
    frame.select(*dense, *codes, "label").sink_parquet(out, compression="lz4", statistics=False)


def check_same_rows(store, parquet):
    import pyarrow.parquet

    dataset, start = dz.open(store)["train"], 0
    for theirs in pyarrow.parquet.ParquetFile(parquet).iter_batches(200_000):
        ours = dataset[start : start + len(theirs)]
        np.testing.assert_array_equal(ours["ids"], np.column_stack([theirs[name] for name in IDS]))
        np.testing.assert_allclose(ours["dense"], np.column_stack([theirs[name] for name in COUNTS]), atol=1e-5)
        np.testing.assert_array_equal(ours["y"], theirs["label"])
        start += len(theirs)
    if start != len(dataset):
        raise RuntimeError("dz and Polars wrote different numbers of rows.")


def against_polars(rows, rounds):
    from benchmarks.build import parsing

    with harness.folder() as folder:
        source, store, parquet = folder / "clicks.csv", folder / "clicks.zarr", folder / "clicks.parquet"
        write_clicks(source, rows)
        limit, _ = parsing(source)
        ours, theirs = [], []
        for _ in range(rounds):
            shutil.rmtree(store, ignore_errors=True)
            ours.append(harness.isolated(build_with_dz, source, store))
            theirs.append(harness.isolated(build_with_polars, source, parquet))
        check_same_rows(store, parquet)
        what = f"{format_bytes(source.stat().st_size)} of `clicks`"
    seconds, peak = statistics.median(run.seconds for run in ours), max(run.peak for run in ours)
    peer_seconds, peer_peak = statistics.median(run.seconds for run in theirs), max(run.peak for run in theirs)
    times = f"{peer_seconds / seconds:.2f} times its speed ({seconds:.1f} s against {peer_seconds:.1f} s)"
    report(f"Build {what}, against Polars", times, "1.5", peer_seconds / seconds >= 1.5)
    report("Its memory", f"{format_bytes(peak)} against {format_bytes(peer_peak)}", "under 1 GB", peak < 1e9)
    report("Its limit: parsing and hashing alone", f"{limit:.1f} s; the build takes {seconds / limit:.1f} times that")
    return {"dz": Result(seconds, peak=peak), "polars": Result(peer_seconds, peak=peer_peak)}


def encode_ids(source, out, min_count):
    dz.read_csv(source).encode("id", min_count=min_count).write(out)


def write_ids(path, distinct, repeated):
    """`distinct` ids, and then the first `repeated` of them again."""
    import pyarrow as pa

    def block(start, count):
        numbers = np.arange(start, start + count) % distinct
        return pa.table({"id": hexadecimal(numbers), "label": numbers % 2})

    write_csv(path, distinct + repeated, block)


def check_codes(store, distinct, kept):
    """The first `kept` ids have their ranks as codes, wherever they are, and all others the code after those."""
    import pyarrow.compute as pc

    ranks = pc.rank(hexadecimal(np.arange(kept))).to_numpy().astype(np.int64) - 1
    dataset, codes = dz.open(store)["train"], np.append(ranks, kept)
    for start in range(0, len(dataset), 1_000_000):
        numbers = np.arange(start, min(start + 1_000_000, len(dataset))) % distinct
        np.testing.assert_array_equal(dataset[start : start + 1_000_000]["id"], codes[np.minimum(numbers, kept)])


def distinct_values(scale):
    distinct, repeated = int(50_000_000 * scale), int(5_000_000 * scale)
    with harness.folder() as folder:
        write_ids(folder / "ids.csv", distinct, repeated)
        run = harness.isolated(encode_ids, folder / "ids.csv", folder / "ids.zarr", 2)
        check_codes(folder / "ids.zarr", distinct, repeated)
    what = f"`encode(min_count=2)` of {distinct:,} distinct values, of which {repeated:,} are kept"
    report(what, f"{run.seconds:.1f} s, {format_bytes(run.peak)}", "under 2 GB", run.peak < 2e9)


def open_and_size(store):
    """The seconds to open a store and learn its cardinalities, and then to serve a first row. Imports are left out."""
    opener = dz.open
    start = time.perf_counter()
    opened = opener(store)
    cardinalities = opened.fields["id"].cardinalities
    ready = time.perf_counter()
    opened.preprocessor()({"id": "unseen", "label": 0})
    return cardinalities, ready - start, time.perf_counter() - ready


def million_categories(scale):
    count = int(1_000_000 * scale)
    with harness.folder() as folder:
        write_ids(folder / "ids.csv", count, 0)
        encode_ids(folder / "ids.csv", folder / "ids.zarr", 1)
        check_codes(folder / "ids.zarr", count, count)
        root = (folder / "ids.zarr/zarr.json").stat().st_size
        cardinalities, opening, first_row = harness.isolated(open_and_size, folder / "ids.zarr").result
    if cardinalities != [count + 1]:
        raise RuntimeError(f"The cardinalities are {cardinalities}.")
    report(f"{count:,} categories: the root", format_bytes(root), "under 1 MB", root < 1e6)
    report("`dz.open`, and the field's cardinalities", f"{opening:.3f} s", "under 0.1 s", opening < 0.1)
    report("The preprocessor, up to its first row", f"{first_row:.2f} s")


def first_rows(source: Path, count: int) -> list[dict]:
    """As a server gets them from JSON: whole numbers, text, and None."""
    with open(source) as file:
        names = next(file).replace('"', "").strip().split(",")
        lines = [next(file).rstrip("\n").split(",") for _ in range(count)]
    kinds = [str if name in IDS else int for name in names]
    return [
        {name: kind(cell) if cell else None for name, kind, cell in zip(names, kinds, cells, strict=True)}
        for cells in lines
    ]


def serving(scale):
    rows = math.ceil(ROWS / 4 * scale)
    with harness.folder() as folder:
        write_clicks(folder / "clicks.csv", rows)
        build_with_dz(folder / "clicks.csv", folder / "clicks.zarr")
        store, requests = dz.open(folder / "clicks.zarr"), first_rows(folder / "clicks.csv", min(rows, 2000))
        serve, stored = store.preprocessor(), store["train"][: len(requests)]
    seconds = []
    for index, request in enumerate(requests):
        del request["label"]
        start = time.perf_counter()
        served = serve(request)
        seconds.append(time.perf_counter() - start)
        for name in ("dense", "ids"):
            np.testing.assert_array_equal(served[name][0], stored[name][index])
    median, slow = np.quantile(seconds, [0.5, 0.99]) * 1000
    measured = f"{median:.2f} ms; {slow:.2f} ms at the 99th percentile"
    report("One `clicks` row through the preprocessor", measured, "under 1 ms", median < 1)


CASES = {
    "quarter": lambda scale: against_polars(int(ROWS / 4 * scale), 3),
    "gigabyte": lambda scale: against_polars(int(ROWS * scale), 3),
    "distinct": distinct_values,
    "categories": million_categories,
    "serving": serving,
}

if __name__ == "__main__":
    harness.main(__doc__, CASES)
