"""Counting that spills, and summaries that merge in a tree, against pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest

import dz
from dz.core.text import TextArray
from dz.execute import counting, fit, tasks
from dz.steps import categories
from dz.store import manifest, side_arrays
from tests.support import assert_same_store, everything

RANKS = np.power(20_000.0, np.random.default_rng(0).random(12_000)).astype(np.int64)
FRAME = pd.DataFrame(
    {
        "hex": [f"{rank * 2654435761 % 2**32:08x}" if rank % 20 else "" for rank in RANKS],
        "url": [f"https://example.org/é/{rank}" + "/x" * (rank % 5) for rank in RANKS],
        "int": (RANKS - 50) * 2**40,
        "float": np.where(RANKS % 20, (RANKS - 50) / 8, np.nan),
    }
)
NAMES = list(FRAME)


def expected_categories(column, min_count=1, max_categories=None):
    counts = column[column.notna() & (column != "")].value_counts().sort_index()
    counts = counts[counts >= min_count].sort_values(ascending=False, kind="stable")
    return sorted(counts.index[:max_categories])


def assert_codes_are_those_of_pandas(store, **options):
    batch = everything(store["train"])
    for name in NAMES:
        kept = expected_categories(FRAME[name], **options)
        codes = pd.Index(kept).get_indexer(FRAME[name])
        assert store.fields[name].categories == kept
        np.testing.assert_array_equal(batch[name], np.where(codes < 0, len(kept), codes))


@pytest.fixture
def small_limits(monkeypatch):
    """So that this table makes a dozen tasks, which spill, and are merged in three levels of several ranges each."""
    monkeypatch.setattr(tasks, "_STREAMED_BYTES", 64_000)
    monkeypatch.setattr(manifest, "LARGEST_ROOT_BYTES", 1000)
    for name, value in {
        "FAN_IN": 3,
        "_LARGEST_HELD_BYTES": 500,
        "_MOST_TALLY_BYTES": 30_000,
        "_BLOCK_KEYS": 100,
    }.items():
        monkeypatch.setattr(counting, name, value)


OPTIONS = [{}, {"min_count": 2}, {"max_categories": 1500}, {"min_count": 3, "max_categories": 70}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_codes_are_those_of_pandas_however_far_the_counting_is_divided(options, build, request):
    pipeline = dz.from_pandas(FRAME).encode(NAMES, **options)
    whole = build(pipeline)
    assert_codes_are_those_of_pandas(whole, **options)
    request.getfixturevalue("small_limits")
    assert_codes_are_those_of_pandas(build(pipeline), **options)


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_min_count_that_no_value_reaches_gives_the_unknown_code_and_a_warning(is_divided, build, request):
    if is_divided:
        request.getfixturevalue("small_limits")
    with pytest.warns(dz.DzWarning, match='no value of "hex", "url", "int", "float" occurs 1,000,000 times'):
        store = build(dz.from_pandas(FRAME).encode(NAMES, min_count=10**6))
    assert_codes_are_those_of_pandas(store, min_count=10**6)


def test_no_merge_holds_more_than_its_share_of_the_keys(build, small_limits, monkeypatch):
    sizes, merge = [], counting._merge
    monkeypatch.setattr(counting, "_merge", lambda *args: sizes.append(len((tally := merge(*args)).keys)) or tally)
    build(dz.from_pandas(FRAME).encode("url", min_count=3))
    assert len(sizes) > 8 and max(sizes) < FRAME["url"].nunique() / 3


def test_a_cluster_gives_the_same_codes_and_the_same_bits_as_threads(build, client, small_limits, tmp_path):
    FRAME.assign(x=np.sqrt(RANKS)).to_csv(tmp_path / "ids.csv", index=False)

    def steps(**options):
        rows = dz.read_csv(tmp_path / "ids.csv", types={"hex": "text"}, **options)
        return rows.encode(NAMES).impute("x", "median").standardize("x")

    on_cluster = build(steps(block_size=100_000), client=client)
    assert_codes_are_those_of_pandas(on_cluster)
    assert_same_store(on_cluster, build(steps()))
    np.testing.assert_allclose(
        everything(on_cluster["train"])["x"], (np.sqrt(RANKS) - np.sqrt(RANKS).mean()) / np.sqrt(RANKS).std()
    )
    on_cluster.verify()


def test_with_many_tasks_the_client_merges_nothing(build, client, small_limits, monkeypatch):
    read, parked = fit._Parked.read, []
    monkeypatch.setattr(fit._Parked, "read", lambda self: parked.append(self) or read(self))
    monkeypatch.setattr(fit._FitPass, "_merged", None)
    store = build(dz.from_pandas(FRAME).rescale("int"), client=client)
    assert len(parked) == 1 and everything(store["train"])["int"].max() == 1


@pytest.mark.parametrize("name", ["runs-0", "summaries"])
def test_a_damaged_spill_is_noticed(name, build, small_limits, monkeypatch):
    read = counting.read_scratch

    def flipping(location, start, stop):
        data = bytearray(read(location, start, stop))
        data[0] ^= location.url.endswith(name)
        return memoryview(data)

    monkeypatch.setattr(counting, "read_scratch", flipping)
    with pytest.raises(dz.StoreError, match="missing or damaged"):
        build(dz.from_pandas(FRAME).encode("hex"))


@pytest.mark.parametrize("options", [{}, {"min_count": 2}, {"max_categories": 501}], ids=str)
def test_more_categories_than_the_limit_are_refused_naming_hash_encode(options, build, small_limits, monkeypatch):
    monkeypatch.setattr(categories, "MAX_VOCABULARY", 500)
    rows = dz.from_pandas(FRAME)
    with pytest.raises(dz.StepError, match=r'"url" has more than 500 distinct values.*hash_encode'):
        build(rows.encode("url", **options))
    assert build(rows.encode("url", max_categories=500)).fields["url"].cardinalities == [501]


@pytest.mark.parametrize("compact", [False, True])
def test_no_category_becomes_a_python_string_from_the_fit_to_serving(compact, tmp_path, small_limits, monkeypatch):
    listed, tolist = [], TextArray.tolist
    monkeypatch.setattr(TextArray, "tolist", lambda text: listed.append(len(text)) or tolist(text))
    FRAME[["url"]].to_parquet(tmp_path / "first.parquet")
    FRAME[["url"]][:9].to_parquet(tmp_path / "later.parquet")
    rows = dz.read_parquet(tmp_path / "first.parquet")
    rows.encode("url").write(tmp_path / "s", compact=compact)
    dz.read_parquet(tmp_path / "later.parquet").encode("url").write(tmp_path / "s", mode="append")
    store, kept = dz.open(tmp_path / "s"), expected_categories(FRAME["url"])
    assert store.fields["url"].cardinalities == [len(kept) + 1] and repr(kept[0]) in repr(store.fields["url"])
    assert f"and {len(kept) - 3:,} more" in repr(store)
    serve = pickle.loads(pickle.dumps(store.preprocessor()))
    assert serve({"url": kept[77]})["url"].tolist() == [77]
    assert serve.inverse("url", [77, len(kept)]).tolist() == [kept[77], ""]
    applied = rows.apply(serve).write(tmp_path / "applied")
    assert everything(applied["train"])["url"].tolist() == store["train"][: len(FRAME)]["url"].tolist()
    assert max(listed) < 100


def test_a_worker_reads_a_vocabulary_once_and_tasks_carry_only_its_place(build, small_limits, monkeypatch):
    store = build(dz.from_pandas(FRAME).encode("url"))
    (op,) = store.manifest.fitted_program().ops
    reads, chunks = [], side_arrays.SideArray.chunks
    monkeypatch.setattr(side_arrays.SideArray, "chunks", lambda array: reads.append(array) or chunks(array))
    sent = pickle.dumps(op)
    assert len(sent) < 2000 and {len(pickle.loads(sent).categories.items) for _ in range(3)} == {FRAME["url"].nunique()}
    assert len(reads) == 1


def test_a_rerun_takes_its_vocabulary_from_the_run_that_stopped(tmp_path, small_limits, monkeypatch):
    FRAME.to_parquet(tmp_path / "ids.parquet")
    pipeline = dz.read_parquet(tmp_path / "ids.parquet").encode(NAMES)
    with monkeypatch.context() as patch:
        patch.setattr(categories.EncodeOp, "compute", None)
        with pytest.raises(TypeError):
            pipeline.write(tmp_path / "s")
    monkeypatch.setattr(fit, "fit", None)
    assert_codes_are_those_of_pandas(pipeline.write(tmp_path / "s"))
