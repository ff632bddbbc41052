"""Lists of tokens: building them from Parquet, loading padded batches, and `tokenize`.

Hugging Face datasets is measured too where `make peers` has made its environment.
"""

import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers.runs import Result

ROOT = Path(__file__).resolve().parents[1]
ROWS, BATCH_SIZE, TEXT_ROWS = 200_000, 64, 100_000
_GROUP_ROWS, _REPEATS = 20_000, 3
_PEERS_PYTHON = ROOT / ".venv-peers/bin/python"


def write_tokens(path: Path, rows: int) -> tuple[int, int]:
    """Lists of 300 token ids on average, and a label. Returns the number of tokens and their sum."""
    rng, count, total = np.random.default_rng(0), 0, 0
    schema = pa.schema({"tokens": pa.list_(pa.int32()), "label": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            lengths = rng.lognormal(5.3, 0.9, min(_GROUP_ROWS, rows - start)).clip(1, 4096).astype("i4")
            values = np.power(50_000.0, rng.random(lengths.sum())).astype("i4")
            tokens = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype("i4"), values)
            writer.write_table(pa.table({"tokens": tokens, "label": rng.integers(0, 10, len(lengths))}, schema))
            count, total = count + len(values), total + int(values.sum())
    return count, total


def padded(rows: list[np.ndarray], labels: np.ndarray) -> dict[str, np.ndarray]:
    """A batch as a collate function makes it."""
    lengths = np.array([len(row) for row in rows])
    tokens = np.zeros((len(rows), lengths.max()), np.int32)
    for out, row in zip(tokens, rows, strict=True):
        out[: len(row)] = row
    return {"tokens": tokens, "tokens_mask": np.arange(tokens.shape[1]) < lengths[:, None], "label": labels}


def epoch_seconds(batches: Iterable[dict]) -> float:
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


def totals(batches: Iterable[dict]) -> tuple[int, int, int]:
    """The tokens of an epoch, their sum, and the values that its batches hold with their padding."""
    found = [(batch["tokens_mask"].sum(), batch["tokens"].sum(), batch["tokens"].size) for batch in batches]
    return tuple(np.sum(found, 0).tolist())


def check(found: tuple[int, ...], expected: tuple[int, int]) -> None:
    if tuple(found[:2]) != expected:
        raise RuntimeError(f"Expected the tokens and the sum {expected}, found {found[:2]}.")


def with_datasets(source: str, cache: str) -> dict:
    """Runs in the peers' environment. Imports are left out of the time, as they are for dz."""
    import datasets

    datasets.disable_progress_bars()
    start = time.perf_counter()
    dataset = datasets.Dataset.from_parquet(source, cache_dir=cache)
    built = time.perf_counter() - start

    def batches() -> Iterator[dict]:
        for batch in dataset.with_format("numpy", dtype=np.int32).shuffle(seed=0).iter(BATCH_SIZE):
            yield padded(list(batch["tokens"]), batch["label"])

    return {"build": built, "epoch": epoch_seconds(batches()), "totals": totals(batches())}


def run_datasets(source: Path, expected: tuple[int, int]) -> dict | None:
    if not _PEERS_PYTHON.exists():
        return None
    code = "import sys, json; from benchmarks.lists import with_datasets as f; print(json.dumps(f(*sys.argv[1:])))"
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1", "HOME": str(source.parent)}
    command = ["unshare", "-rn", _PEERS_PYTHON, "-c", code, source, source.parent / "cache"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | offline, stdout=subprocess.PIPE, check=True)
    shutil.rmtree(source.parent / "cache")
    found = json.loads(done.stdout.splitlines()[-1])
    check(found["totals"], expected)
    return found


def build_seconds(source: Path, out: Path) -> float:
    import dask.threaded  # noqa: F401
    import pandas  # noqa: F401  # pyarrow imports it on first use, and `datasets` has by then too.

    import dz
    import dz.api.store
    import dz.execute.job
    import dz.sources.parquet

    start = time.perf_counter()
    dz.read_parquet(source).write(out)
    return time.perf_counter() - start


def tokens(scale: float) -> dict[str, Result]:
    import dz
    from benchmarks import harness

    rows = max(1000, int(ROWS * scale))
    with harness.folder() as folder:
        expected = write_tokens(source := folder / "tokens.parquet", rows)
        built = harness.isolated(build_seconds, source, folder / "store").result
        peer, dataset = run_datasets(source, expected), dz.open(folder / "store")["train"]
        table = pq.read_table(source)
        in_ram, labels = list(table["tokens"].to_numpy()), table["label"].to_numpy()

        def from_ram() -> Iterator[dict]:
            order = np.random.default_rng().permutation(rows)
            for start in range(0, rows, BATCH_SIZE):
                numbers = order[start : start + BATCH_SIZE]
                yield padded([in_ram[number] for number in numbers.tolist()], labels[numbers])

        loader = dataset.loader(BATCH_SIZE, shuffle=True, pad=0)
        plain, bucketed = totals(loader), totals(dataset.loader(BATCH_SIZE, shuffle=True, pad=0, bucket_by="tokens"))
        for found in (plain, bucketed, totals(from_ram())):
            check(found, expected)
        pairs = [(epoch_seconds(loader), epoch_seconds(from_ram())) for _ in range(_REPEATS)]
    ours, loop = map(statistics.median, zip(*pairs, strict=True))
    what = f"Shuffled, padded batches of {BATCH_SIZE}"
    measured = f"{loop / ours:.2f} times ({rows / ours:,.0f} and {rows / loop:,.0f} rows/s)"
    harness.report(f"{what}, against a Python loop over RAM", measured, "0.65", loop / ours >= 0.65)
    padding = 1 - bucketed[0] / bucketed[2]
    measured = f"{padding:.1%}; {1 - plain[0] / plain[2]:.0%} without"
    harness.report("Padding with `bucket_by`", measured, "under 15%", padding < 0.15)
    results = {"dz": Result(built, rows / ours), "loop": Result(load=rows / loop)}
    if not peer:
        harness.report(f"Build {rows:,} rows from Parquet", f"{built:.2f} s; Hugging Face datasets is not installed")
        return results
    measured = f"{peer['epoch'] / ours:.1f} times ({rows / peer['epoch']:,.0f} rows/s)"
    harness.report(f"{what}, against Hugging Face datasets", measured, "10", peer["epoch"] / ours >= 10)
    measured = f"{peer['build'] / built:.2f} times ({built:.2f} s and {peer['build']:.2f} s)"
    harness.report(f"Build {rows:,} rows from Parquet, against the same", measured, "1", peer["build"] >= built)
    return results | {"datasets": Result(peer["build"], rows / peer["epoch"])}


def write_texts(path: Path, rows: int):
    """Texts of 120 made-up words on average. Returns a byte-level BPE tokenizer that was trained on some of them."""
    import tokenizers

    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(2, 10)))) for _ in range(20_000)], object)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
        for start in range(0, rows, _GROUP_ROWS):
            ends = rng.lognormal(4.5, 0.8, min(_GROUP_ROWS, rows - start)).astype(int).cumsum()
            chosen = words[np.power(float(len(words)), rng.random(ends[-1])).astype(int)]
            texts = [" ".join(row) for row in np.split(chosen, ends[:-1])]
            writer.write_table(pa.table({"text": texts}))
            if not start:
                trainer = tokenizers.trainers.BpeTrainer(vocab_size=8000, show_progress=False)
                tokenizer.train_from_iterator(texts[:2000], trainer)
    return tokenizer


def encode_alone(source: Path, tokenizer) -> tuple[float, tuple[int, int]]:
    """The seconds spent inside `encode_batch`, and the tokens and their sum."""
    seconds, count, total = 0.0, 0, 0
    for batch in pq.ParquetFile(source).iter_batches(1000):
        texts, start = batch["text"].to_pylist(), time.perf_counter()
        encodings = tokenizer.encode_batch(texts)
        seconds += time.perf_counter() - start
        count, total = count + sum(map(len, encodings)), total + sum(sum(each.ids) for each in encodings)
    return seconds, (count, total)


def tokenize_seconds(source: Path, tokenizer, out: Path) -> float:
    import dask.threaded  # noqa: F401

    import dz
    import dz.execute.job
    import dz.sources.parquet

    start = time.perf_counter()
    dz.read_parquet(source).tokenize("text", tokenizer).rename({"text": "tokens"}).write(out)
    return time.perf_counter() - start


def tokenize(scale: float) -> None:
    import dz
    from benchmarks import harness

    with harness.folder() as folder:
        tokenizer = write_texts(source := folder / "texts.parquet", max(1000, int(TEXT_ROWS * scale)))
        alone, expected = harness.isolated(encode_alone, source, tokenizer).result
        ours = harness.isolated(tokenize_seconds, source, tokenizer, folder / "store").result
        check(totals(dz.open(folder / "store")["train"].loader(BATCH_SIZE, pad=0)), expected)
    measured = f"{alone / ours:.2f} times ({ours:.1f} s and {alone:.1f} s for {expected[0]:,} tokens)"
    harness.report(
        "`tokenize` from Parquet to a store, against `encode_batch` alone", measured, "0.8", alone >= 0.8 * ours
    )


def growth(scale: float) -> None:
    from benchmarks import harness

    runs = []
    for rows in (max(1000, int(ROWS * scale)), max(10_000, int(10 * ROWS * scale))):
        with harness.folder() as folder:
            write_tokens(folder / "tokens.parquet", rows)
            runs.append(harness.isolated(build_seconds, folder / "tokens.parquet", folder / "store"))
    ratio, peak = runs[1].result / runs[0].result, runs[1].peak
    measured = f"{ratio:.1f} times the time, {peak / 1e6:,.0f} MB"
    harness.report(f"Build ten times as many, {rows:,} rows", measured, "12 times; 1 GB", ratio <= 12 and peak < 1e9)


if __name__ == "__main__":
    from benchmarks import harness

    harness.main(__doc__, {"tokens": tokens, "tokenize": tokenize, "growth": growth})
