"""`read_json` against the standard library's reading of each line."""

import gzip
import json
import random
import warnings

import numpy as np
import pytest

import dz
from dz.core import table as tables
from dz.sources.json_lines import lines, parser, source
from tests.sources.csv.reading import InOrder


@pytest.fixture(autouse=True)
def short_head(monkeypatch):
    """So that a small file has lines which only its tasks see, and needs several rounds."""
    monkeypatch.setattr(source, "_HEAD_LINES", 2)
    monkeypatch.setattr(source, "_HEAD_CHUNK_BYTES", 16)
    monkeypatch.setattr(source, "_FIRST_ROUND_TASKS", 2)
    monkeypatch.setattr(parser, "_PYTHON_BYTES", 64)


def dumped(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def listed(values):
    """As nested lists, with None for NaN."""
    return json.loads(json.dumps(values.tolist()), parse_constant=lambda name: None if name == "NaN" else float(name))


@pytest.fixture
def read(tmp_path):
    """The columns and the skipped lines, which must be the same in one block and in many."""

    def read_alike(*contents, **options):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        results = []
        for block_size in (None, max(7, len(contents[0]) // 6)):
            reader = dz.read_json(paths, block_size=block_size, **options).source
            try:
                opened = reader.open(reader.list().parts, InOrder(tmp_path / "out"))
            except dz.SourceError as error:
                results.append(error)
                continue
            batch = tables.to_batch(opened.rows.read(0, len(opened.rows), list(opened.rows.schema)))
            results.append(({name: listed(values) for name, values in batch.items()}, opened.skipped))
        assert str(results[0]) == str(results[1])
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]

    return read_alike


def test_objects_give_dotted_columns_and_what_a_row_lacks_is_missing(read):
    rows = [
        {"n": 1, "when": "2026-01-31", "a": {"b": True}, "ids": [1, 2], "pair": [0.5, 1], "none": None},
        {"n": 2, "when": "2026-02-01", "a": None, "ids": [], "pair": [2, 3], "empty": {}},
        {"n": 3, "a": {"c": {"d": "é😀"}}, "pair": [4, 5], "turns": [{"role": "x"}, {"role": "y", "score": 2}]},
    ]
    assert read(dumped(rows))[0] == {
        "n": [1, 2, 3],
        "when": ["2026-01-31", "2026-02-01", ""],
        "a.b": [1, None, None],
        "a.c.d": ["", "", "é😀"],
        "ids": [[1, 2], [], []],
        "pair": [[0.5, 1], [2, 3], [4, 5]],
        "none": [None] * 3,
        "turns.role": [[], [], ["x", "y"]],
        "turns.score": [[], [], [None, 2]],
    }


@pytest.mark.parametrize(
    ("usual", "last", "expected", "warns"),
    [
        (1, 0.5, [1.0, 0.5], False),
        (None, "x", ["", "x"], False),
        ([], [None, 1.5], [[], [None, 1.5]], False),
        (1, 2**60 + 1, [1, 2**60 + 1], False),
        (0.5, 1e300, [0.5, 1e300], False),
        (0.5, float("inf"), [0.5, float("inf")], False),
        (0.5, 2**60 + 1, ["0.5", str(2**60 + 1)], True),
        (2**60 + 1, None, [str(2**60 + 1), ""], True),
        (1, 2**70, ["1", str(2**70)], True),
        (1, True, ["1", "true"], True),
        (7, "n/a", ["7", "n/a"], True),
        ("x", {"k": ["é"]}, ["x", '{"k": ["é"]}'], True),
        ([1], [2, "b"], [["1"], ["2", "b"]], True),
    ],
)
def test_the_last_line_has_a_say_in_the_type_and_no_value_changes(read, usual, last, expected, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        columns, _ = read(dumped([{"v": usual}] * 30 + [{"v": last}]))
    assert repr(columns["v"]) == repr([expected[0]] * 30 + [expected[1]])
    assert ['"v"' in str(warning.message) for warning in caught] == [True, True] * warns


BAD_LINES = {
    b'{"n": 1': "not JSON",
    b'{"n": 1} {"n": 2}': "Extra data",
    b'{"n": 1, "n": 2}': 'key "n" twice',
    b'{"n": 1, "s": "\xff"}': "not UTF-8",
    b'{"n": 1, "s": "\\udc00"}': "half of a character",
    b"null": "expected an object",
    b"[1]": "expected an object",
    b'{"s":' + b"[" * 50_000 + b"]" * 50_000 + b"}": "32 deep",
}


@pytest.mark.parametrize(("line", "reason"), BAD_LINES.items(), ids=range(len(BAD_LINES)))
def test_a_bad_line_raises_with_its_number_or_is_skipped_and_listed(read, line, reason):
    good = dumped({"n": n, "s": "[{" * 20} for n in range(20)).encode()
    data = good + b"\n" + line + b"\n" + good
    with pytest.raises(dz.SourceError, match=rf"1\.jsonl, line 22: .*{reason}.*on_error"):
        read(good, data)
    columns, skipped = read(data, data, on_error="skip")
    assert columns["n"] == list(range(20)) * 4
    assert [(entry["file"][-7:], entry["line"]) for entry in skipped] == [("0.jsonl", 22), ("1.jsonl", 22)]


def test_an_object_on_two_lines_does_not_make_up_for_two_on_one(read):
    data = '{"a": {"b": 1}}\n' * 9 + '{"a": {"b": 2}}{"a": {"b": 3}}\n{"a":\n{"b": 4}}\n'
    columns, skipped = read(data, on_error="skip")
    assert (columns, [entry["line"] for entry in skipped]) == ({"a.b": [1] * 9}, [10, 11, 12])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\t\n  "),
        lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_is_read_however_it_was_saved(read, saved):
    text = "".join(f'{{"n": {n}, "s": "é\u2028{n}"}}\n' for n in range(20))
    assert read(saved(text), "")[0] == {"n": list(range(20)), "s": [f"é\u2028{n}" for n in range(20)]}


def test_columns_chooses_and_orders_and_the_rest_may_hold_anything(read, monkeypatch):
    monkeypatch.setattr(parser, "MAX_KEYS", 20)
    rows = [{"m": {"x": n, "y": -n}, "odd": {f"k{n}": [[1], []]}, "t": str(n)} for n in range(30)]
    text, numbers = dumped(rows), list(range(30))
    assert list(read(text, columns=["t", "m.x"])[0].items()) == [("t", list(map(str, numbers))), ("m.x", numbers)]
    assert list(read(text + '{"m": {"z": 1}}', columns=["m"])[0]) == ["m.x", "m.y", "m.z"]
    with pytest.raises(dz.SourceError, match=r'No row of .* has "m.z"'):
        read(text, columns=["t", "m.z"])
    with pytest.raises(dz.SourceError, match=r'more than one column is named "m.x"'):
        read(text + '{"m.x": 1}', columns=["m.x"])


def test_an_object_whose_keys_are_data_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "a.jsonl").write_text(dumped({"counts": {f"word{n}": 1}} for n in range(30_000)))
    with pytest.raises(dz.SourceError, match=r"more than 10,000 different keys.*columns="):
        dz.read_json(tmp_path / "a.jsonl").head(30_000)


def test_random_rows_give_the_values_that_were_written(read):
    rng = random.Random(0)
    makers = {
        "i": lambda: rng.randint(-(2**40), 2**40),
        "f": lambda: rng.choice([rng.random() * 10.0 ** rng.randint(-300, 15), rng.randint(-9, 9)]),
        "s": lambda: "".join(rng.choices('ab"\\\n{}[]é😀\0', k=rng.randint(1, 5))),
        "l": lambda: [rng.randint(0, 9) for _ in range(rng.randint(0, 4))],
    }
    for _ in range(12):
        share = rng.choice([0.1, 0.6, 1])
        rows = [{key: make() for key, make in makers.items() if rng.random() < share} for _ in range(60)]
        blanks = {"i": None, "f": None, "s": "", "l": []}
        expected = {key: [row.get(key, blanks[key]) for row in rows] for row in rows for key in row}
        columns, _ = read(dumped(rows[:40]), dumped(rows[40:]))
        assert columns == expected and list(columns) == list(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2}\n]', "starts with a list.*from_pandas"),
        ('{\n "a": 1\n}', "several lines"),
        ("a,b\n1,2\n", "Every line .* is bad"),
        ("\n\n", "no lines"),
        ("{}\n{}\n", "hold no values"),
        ('{"a": [[1], [2, 3]]}\n', 'column "a".*leave it out'),
        ('{"a": {"b": 1}}\n' * 9 + '{"a.b": 2}\n', 'more than one column is named "a.b"'),
        ('{"a": 1}\n{"a": "' + "x" * 300 + '"}\n', "line 2: the line is longer"),
        ('{"a": 1}\n' + "x\n" * 30, "line 22: more than 20 lines are bad"),
    ],
)
def test_what_cannot_be_read_is_refused_even_when_skipping(read, monkeypatch, text, message):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 200)
    monkeypatch.setattr(source, "MAX_SKIPPED", 20)
    monkeypatch.setattr(parser, "MAX_SKIPPED", 20)
    with pytest.raises(dz.SourceError, match=message):
        read(text, on_error="skip")


def test_an_append_keeps_the_stored_columns_and_refuses_new_ones(tmp_path):
    (tmp_path / "0.jsonl").write_text(dumped([{"x": 0.5, "s": "a", "l": [1]}, {"x": 1, "s": "b", "l": []}]))
    pipeline = dz.read_json(tmp_path / "*.jsonl")
    pipeline.write(tmp_path / "store")
    (tmp_path / "1.jsonl").write_text(dumped([{"l": [2], "x": 3}]))
    batch = pipeline.write(tmp_path / "store", mode="append")["train"][:]
    np.testing.assert_array_equal(batch["x"], [0.5, 1, 3])
    assert (batch["s"].tolist(), batch["l"].tolist()) == (["a", "b", ""], [[1], [], [2]])
    (tmp_path / "2.jsonl").write_text(dumped([{"x": 4, "new": 1}]))
    with pytest.raises(dz.SourceError, match=r'2\.jsonl.*adds "new"'):
        pipeline.write(tmp_path / "store", mode="append")


@pytest.mark.parametrize("options", [{"on_error": "ignore"}, {"columns": []}, {"block_size": "some"}])
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises(dz.ArgumentError, match=next(iter(options))):
        dz.read_json("absent.jsonl", **options)
