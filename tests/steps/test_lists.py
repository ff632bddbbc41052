"""The steps for lists against plain Python, and what the contract suite's dense table cannot show."""

import importlib.util
import json
import pickle

import numpy as np
import pandas as pd
import pytest

import dz

RNG = np.random.default_rng(0)
LISTS = [RNG.integers(1, 20, RNG.choice([0, 1, 3, 40])).tolist() for _ in range(300)]
TEXTS = [" ".join(f"w{item}" for item in row) for row in LISTS]


def source(rows=slice(None)):
    return dz.from_numpy({"x": dz.Ragged.from_rows(LISTS[rows]), "text": np.array(TEXTS[rows], object)})


@pytest.fixture
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=22, special_tokens=["?", "[END]"]))
    made.post_processor = tokenizers.processors.TemplateProcessing("$A [END]", special_tokens=[("[END]", 1)])
    return made


@pytest.mark.parametrize("max_length", [None, 5])
def test_tokenize_gives_what_the_tokenizer_does_and_the_store_keeps_it(tokenizer, tmp_path, monkeypatch, max_length):
    monkeypatch.setattr("dz.steps.tokenize._BATCH_CHARACTERS", 500)
    tokenizer.enable_padding()
    tokenizer.save(str(file := tmp_path / "tokenizer.json"))
    store = source().drop("x").tokenize("text", file, max_length=max_length).write(tmp_path / "s")
    file.unlink()
    if max_length:
        tokenizer.enable_truncation(max_length)
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    assert store["train"][:]["text"].tolist() == expected
    assert (store.fields["text"].dtype, store.fields["text"].cardinalities) == ("i4", [tokenizer.get_vocab_size()])
    serve = pickle.loads(pickle.dumps(dz.open(store.path).preprocessor()))
    assert serve({"text": TEXTS[:9]})["text"].tolist() == expected[:9]


def test_an_append_with_another_tokenizer_is_refused(tokenizer, tmp_path):
    source(slice(9)).tokenize("text", tokenizer).write(tmp_path / "s")
    assert len(source(slice(9, 20)).tokenize("text", tokenizer).write(tmp_path / "s", mode="append")["train"]) == 20
    tokenizer.add_tokens(["new"])
    with pytest.raises(dz.DzError, match="tokenize"):
        source(slice(20, 30)).tokenize("text", tokenizer).write(tmp_path / "s", mode="append")


def test_tokenize_names_what_is_wrong(tokenizer, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"a": 1}))
    with pytest.raises(dz.ArgumentError, match="cannot read"):
        source().tokenize("text", tmp_path / "absent.json")
    for rows, message in [
        (source().tokenize("text", tmp_path / "other.json"), "cannot read the tokenizer"),
        (source().tokenize("text", tokenizer, max_length=1), "leaves none"),
        (source().tokenize("x", tokenizer), r"int64 \(None,\)"),
        (dz.from_numpy({"text": np.array(["a", "\ud800"], object)}).tokenize("text", tokenizer), "Unicode.*row 1"),
    ]:
        with pytest.raises(dz.StepError, match=message):
            rows.head()


@pytest.mark.parametrize(("length", "separator"), [(1, None), (7, 0), (700, None)])
def test_pack_gives_the_same_rows_however_the_lists_are_cut_into_tasks(build, monkeypatch, length, separator):
    monkeypatch.setattr("dz.execute.tasks._LEAST_TASK_BYTES", 1)
    monkeypatch.setattr("dz.core.rows.SCAN_BYTES", 2000)
    lists = [row for row in ([*row, 0] if separator == 0 else row for row in LISTS) if row]
    stream = np.array([(item, number) for number, row in enumerate(lists) for item in row])
    items, numbers = stream[: len(stream) // length * length].T.reshape(2, -1, length)
    rows = build(source().pack("x", length, separator=separator))["train"][:]
    assert list(rows) == ["x", "x_segment"]
    assert (rows["x"].tolist(), rows["x_segment"].tolist()) == (items.tolist(), (numbers - numbers[:, :1]).tolist())


def test_pack_keeps_splits_apart_and_appends(tmp_path):
    def write(numbers, mode):
        lists = dz.Ragged.from_rows([[number] * (number % 7) for number in numbers])
        rows = dz.from_numpy({"x": lists}).split({"train": 0.5, "val": 0.5}).pack("x", 4).shuffle()
        store = rows.write(tmp_path / "s", mode=mode)
        return [set(store[split][:]["x"].flat) for split in store]

    write(range(100), "create")
    train, val = write(range(100, 200), "append")
    assert not train & val and len(train | val) > 160


def test_a_fault_after_pack_names_a_source_row():
    rows = dz.from_numpy({"x": dz.Ragged.from_rows([[1, 2], [3], [], [4, 999], [5]])}).pack("x", 2)
    with pytest.raises(dz.StepError, match=r"999.*row 4"):
        rows.cast("x", "int8").head()


@pytest.mark.parametrize("compact", [False, True])
def test_multi_hot_is_fitted_on_train_and_joins_other_columns(build, compact):
    rows = source().split({"train": 0.05, "val": 0.95}).map(lambda b: {**b, "list": b["x"], "n": b["x"].lengths})
    rows = rows.multi_hot("x", max_categories=9).one_hot("n").select(x=["n", "x"], list="list")
    store = build(rows, compact=compact)
    kept = [int(name[2:]) for name in store.fields["x"].names if name.startswith("x=")]
    assert len(kept) == 9 and set(kept) <= set(store["train"][:]["list"].values)
    for batch in store["val"].loader(100):
        assert batch["x"][:, -9:].tolist() == [[item in row for item in kept] for row in batch["list"]]
    if importlib.util.find_spec("scipy"):
        (batch,) = store["val"].loader(1000, sparse=["x"])
        assert batch["x"].toarray().tolist() == store["val"][:]["x"].tolist() and batch["x"].has_canonical_format


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_device_expands_a_multi_hot(build, framework):
    pytest.importorskip(framework)
    dataset = build(source().multi_hot("x").select(x="x"), compact=True)["train"]
    loader = dataset.loader(len(LISTS), shuffle=False)
    (batch,) = loader.torch(device="cpu") if framework == "torch" else loader.jax()
    assert np.asarray(batch["x"]).tolist() == [[item in row for item in range(1, 20)] for row in LISTS]


def test_a_compact_store_keeps_the_lists_that_it_pads(tmp_path):
    def write(rows, mode):
        padded = source(rows).pad("x", 500).encode("text").shuffle()
        return padded.write(tmp_path / "s", mode=mode, compact=True)

    write(slice(100), "create")
    rows = write(slice(100, None), "append")["train"][:]
    assert (tmp_path / "s/train/x.spans").is_dir()
    assert sorted(row[mask].tolist() for row, mask in zip(rows["x"], rows["x_mask"], strict=True)) == sorted(LISTS)


def test_cast_works_item_by_item_and_names_the_row_that_does_not_fit():
    rows = dz.from_numpy({"x": dz.Ragged([1, 2, 300], [0, 2, 2, 3])})
    assert rows.cast("x", "text").head()["x"].tolist() == [["1", "2"], [], ["300"]]
    with pytest.raises(dz.StepError, match=r"300.*row 2 "):
        rows.cast("x", "int8").head()


def test_encode_works_item_by_item_and_is_undone(build):
    store = build(source().split_text("text", " ").encode("text").hash_encode("x", 1000))
    rows, categories = store["train"][:], store.fields["text"].categories
    assert [[categories[code] for code in row] for row in rows["text"]] == [text.split() for text in TEXTS]
    assert store.preprocessor().inverse("text", rows["text"]).tolist() == [text.split() for text in TEXTS]
    flat = dz.from_numpy({"x": np.concatenate(LISTS).astype(int)}).hash_encode("x", 1000).head(10**4)
    assert rows["x"].values.tolist() == flat["x"].tolist()


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ([1, "2"], [[1, 2]]),
        ([], [[]]),
        (None, [[]]),
        ([[], [1.0], None], [[], [1], []]),
        ([[], []], [[], []]),
        (np.ones((2, 1)), [[1], [1]]),
        (dz.Ragged([1, 2], [0, 0, 2]), [[], [1, 2]]),
        (pd.Series([[1], None]), [[1], []]),
        (np.array([], object), []),
    ],
)
def test_serving_takes_lists_as_a_batch_or_as_one_row(serve_lists, given, rows):
    served = serve_lists({"x": given})["x"]
    assert (served.tolist(), served.dtype) == (rows, np.int64)


@pytest.mark.parametrize("given", [3, "ab", [[1], 2], [[1], [2.5]], [[[1, 2]]]])
def test_serving_refuses_what_is_no_list_of_that_type(serve_lists, given):
    with pytest.raises(dz.StepError, match='Column "x"'):
        serve_lists({"x": given})


@pytest.fixture(scope="module")
def serve_lists(tmp_path_factory):
    return source(slice(9)).drop("text").write(tmp_path_factory.mktemp("lists") / "s").preprocessor()


def test_bytes_and_sparse_rows_are_served_and_applied(build):
    sparse = pytest.importorskip("scipy.sparse")
    columns = {"file": np.array([b"\xff", b"a"], object), "x": sparse.csr_array(np.eye(2, dtype="f4"))}
    serve = build(dz.from_numpy(columns)).preprocessor()
    one = serve({"file": b"text\0", "x": [0, 3]})
    assert (one["file"].tolist(), one["x"].toarray().tolist(), one["x"].dtype) == ([b"text\0"], [[0, 3]], "f4")
    applied = dz.from_numpy({"file": np.array([b"a"], object), "x": np.ones((1, 2))}).apply(serve).head()
    assert (applied["file"].tolist(), applied["x"].nnz) == ([b"a"], 2)


def test_a_function_may_return_python_lists_of_any_lengths(build, monkeypatch):
    monkeypatch.setattr("dz.execute.derived._MOST_CALL_ROWS", 2)
    rows = source().map(lambda batch: {"x": [row[:1].tolist() for row in batch["x"]]})
    assert build(rows)["train"][:]["x"].tolist() == [row[:1] for row in LISTS]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.standardize("x"), "does not take.*pad"),
        (lambda p: p.one_hot("x"), "does not take"),
        (lambda p: p.select(x=["x"]), "does not take"),
        (lambda p: p.window("x", 2), "window"),
        (lambda p: p.multi_hot("text"), "separator"),
        (lambda p: p.pad("text", 3), "takes lists"),
        (lambda p: p.pad("x", 3, value=0.5), "cannot hold"),
        (lambda p: p.rename({"text": "x_mask"}).pad("x", 3), "already"),
        (lambda p: p.pack("x", 3).split({"train": 0.5, "val": 0.5}), "leak"),
        (lambda p: p.pack("x", 10**6), "fewer than"),
        (lambda p: p.split_text("text", ""), "separator"),
    ],
)
def test_a_step_that_cannot_take_a_column_says_so(build, steps, message):
    with pytest.raises(dz.StepError, match=message):
        build(steps(source()))
