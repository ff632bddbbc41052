"""`read_csv` and `detect_csv` as users call them."""

import functools
import gzip
import json

import numpy as np
import pytest

import dz
from tests.sources.csv.reading import InOrder, as_list, read
from tests.support import assert_same_store, everything, python

MESSY = "Sales in 2024\n\nday;item;price\n;;EUR\n13.01.2024;café;1,5\n14.01.2024;tea;2,25\n\nSource: the till\n"


def saved(folder, text, name="t.csv"):
    path = folder / name
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def rows_of(store):
    return {name: as_list(values) for name, values in everything(store["train"]).items()}


def numbered(count):
    return "n,x,s\n" + "".join(f'{n},{n / 8},"w{n % 5}\n."\n' for n in range(count))


@pytest.mark.parametrize(
    ("name", "rows", "column", "total"),
    [
        ("uci-iris/iris.data", 150, "column_0", 876.5),
        ("uci-adult/adult.test", 16_281, "column_0", 631_173),
        ("uci-wine-quality/winequality-red.csv", 1_599, "total sulfur dioxide", 74_302),
        ("uci-bank-marketing/bank-additional.csv", 4_119, "duration", 1_057_710),
        ("uci-beijing-pm25/pollution.csv", 43_824, "TEMP", 545_544),
        ("penguins/penguins_raw.csv", 344, "Body Mass (g)", 1_437_000),
        ("penguins/penguins.csv", 344, "body_mass_g", 1_437_000),
        ("telco-churn/Telco-Customer-Churn.csv", 7_043, "TotalCharges", 16_056_168.7),
        ("ett/ETTh1.csv", 17_420, "OT", 232_115.78),
    ],
)
def test_public_files_give_their_known_sums(public, build, name, rows, column, total):
    values = everything(build(dz.read_csv(public / name, block_size="300kB"))["train"])[column]
    assert len(values) == rows
    assert np.nansum(values) == pytest.approx(total, abs=0.01)


def test_public_text_is_kept(public):
    banking = read(public / "banking77/train.csv", block_size=50_000).lists
    assert (len(banking["text"]), len(set(banking["category"]))) == (10_003, 77)
    assert list(read(public / "uci-bank-marketing/bank-additional.csv").lists.values())[-1].count("yes") == 451
    assert set(read(public / "uci-adult/adult.test").lists["column_9"]) == {"Male", "Female"}


def test_csv_spectrum_gives_its_json(public):
    paths = sorted((public / "csv-spectrum/csvs").iterdir())
    assert paths
    for path in paths:
        rows = json.loads((public / f"csv-spectrum/json/{path.stem}.json").read_bytes())
        expected = {name: [row[name] for row in rows] for name in rows[0]}
        assert read(path, types=dict.fromkeys(expected, "text")).lists == expected, path.name


def test_titles_do_not_count_in_later_blocks(tmp_path, build):
    path = saved(tmp_path, "One title\nAnother one\na,b\n" + "".join(f"{n},{2 * n}\n" for n in range(100)))
    assert rows_of(build(dz.read_csv(path, block_size=100))) == {"a": list(range(100)), "b": list(range(0, 200, 2))}


def test_blocks_with_other_categories_share_one_vocabulary(tmp_path, build):
    path = saved(tmp_path, "c,n\na,1\nb,1\nc,1\nb,1\nb,1\nb,1\n")
    dataset = build(dz.read_csv(path, block_size=14).one_hot("c"))["train"]
    assert dataset.fields["c"].names == ["c=a", "c=b", "c=c"]
    np.testing.assert_array_equal(everything(dataset)["c"], np.eye(3)[[0, 1, 2, 1, 1, 1]])


def test_a_split_is_the_same_at_any_block_size_and_on_a_cluster(tmp_path, build, client):
    path = saved(tmp_path, numbered(500))
    fractions = {"train": 0.7, "val": 0.3}
    expected = build(dz.read_csv(path).split(fractions))
    assert_same_store(build(dz.read_csv(path, block_size=700).split(fractions), client=client), expected)


def test_an_error_from_a_cluster_has_the_true_line(tmp_path, build, client):
    path = saved(tmp_path, numbered(500) + "1,2\n" + "1,2,x\n")
    with pytest.raises(dz.SourceError, match=r"t\.csv, line 1,002: expected 3 cells, found 2"):
        build(dz.read_csv(path, block_size=700), client=client)


def test_an_error_in_a_later_block_has_the_true_line():
    with pytest.raises(dz.SourceError, match="line 1,002: expected 3 cells"):
        read(numbered(500) + "1,2\n" + "1,2,x\n", block_size=700)


def test_a_folder_gives_its_tables_and_no_markers(tmp_path, build):
    folder = tmp_path / "out [v2] é"
    folder.mkdir()
    files = {
        "p10.csv": "a\n3\n",
        "p2.CSV": "A\n2\n",
        "p1.csv.gz": gzip.compress(b"a\n1\n"),
        ".p1.crc": "x",
        "_SUCCESS": "",
    }
    for name, text in files.items():
        saved(folder, text, name)
    assert rows_of(build(dz.read_csv(folder))) == {"a": [1, 2, 3]}


def test_a_placeholder_in_the_path_is_a_column(tmp_path, build):
    for label, text in {"cat": "a,b\n1,2\n3,4\n", "dog": "a,b\n5,6\n"}.items():
        saved(tmp_path, text, f"{label}.csv")
    pipeline = dz.read_csv(tmp_path / "{label}.csv", columns=["label", "b"])
    assert rows_of(build(pipeline)) == {"label": ["cat", "cat", "dog"], "b": [2, 4, 6]}
    assert pipeline.head(2)["label"].tolist() == ["cat", "cat"]


def test_errors_and_warnings_carry_their_hints_out_of_tasks(tmp_path, build):
    with pytest.raises(dz.SourceError) as raised:
        build(dz.read_csv(saved(tmp_path, numbered(100) + "1,2\n1,2,x\n"), block_size=300))
    assert raised.value.hint == {"on_error": "skip", "skip_rows": ..., "skip_footer": ...}
    with pytest.warns(dz.DzWarning) as caught:
        build(dz.read_csv(saved(tmp_path, "Ann,Oslo\nBob,Rome\n")))
    assert [warning.message.hint for warning in caught] == [{"header": ...}]


def test_the_dialect_and_the_types_are_logged(caplog):
    with caplog.at_level("INFO", "dz"):
        read("a;b\n1;x\n")
    assert "delimiter=';'" in caplog.text and "a int64, b text" in caplog.text


def test_skipped_rows_are_listed_in_the_store(tmp_path, build):
    path = saved(tmp_path, "a,b\n1,2\n3\n4,5\n")
    with pytest.warns(dz.DzWarning, match="1 bad row"):
        store = build(dz.read_csv(path, on_error="skip"))
    assert [(entry["file"], entry["line"]) for entry in store.skipped] == [(str(path), 3)]
    assert rows_of(store) == {"a": [1, 4], "b": [2, 5]}


def test_a_bucket_is_read_little_more_than_once(bucket, build):
    data = numbered(200_000).encode()
    url = bucket.put("t.csv", data)
    bucket.requests()
    store = build(dz.read_csv(url, storage_options=bucket.options))
    assert sum(request.sent for request in bucket.requests() if request.kind == "read") < 1.3 * len(data)
    np.testing.assert_array_equal(everything(store["train"])["n"], np.arange(200_000))


@pytest.fixture
def append(tmp_path):
    """Builds a store from one file, and appends whatever text it is given."""
    folder = tmp_path / "days"
    folder.mkdir()
    saved(folder, "n;x;zip;day;\n1;0,5;02134;13/01/2024;\n", "1.csv")
    dz.read_csv(folder).write(tmp_path / "store")

    def add(text):
        saved(folder, text, "2.csv")
        return rows_of(dz.read_csv(folder).write(tmp_path / "store", mode="append"))

    return add


def test_an_append_is_read_with_the_stored_types_and_choices(append):
    assert append("DAY;zip;x;n\n02/03/2024;10001;1,234;2\n") == {
        "n": [1, 2],
        "x": [0.5, 1.234],
        "zip": ["02134", "10001"],
        "day": ["2024-01-13", "2024-03-02"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n;x;zip;day\n2,5;1;a;\n", 'line 2, column "n": expected a whole number, as in the store'),
        ("n;x;zip;day\n;1;a;01/01/2024\n3;1;a;\n", 'line 2, column "n"'),
        ("n;x;zip;day\n007;1;a;\n", 'line 2, column "n"'),
        ("n;x;zip;day\n2;9007199254740993;a;\n", 'line 2, column "x"'),
        ("n;x;zip;day\n2;1;a;01/13/2024\n", "with the day first"),
        ("n;x;zip\n2;1;a\n", 'lacks "day"'),
        ("n;x;zip;day;\n2;1;a;;new\n", "was empty when the store was built"),
    ],
)
def test_an_append_that_does_not_fit_raises(append, text, message):
    with pytest.raises(dz.SourceError, match=rf"2\.csv.*{message}"):
        append(text)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_sample_reads_the_start_and_estimates_the_rest(tmp_path, pack):
    rows = np.random.default_rng(0).integers(10**5, 10**6, (400_000, 2))
    text = "a,b\n" + "".join(f"{a},{b}\n" for a, b in rows.tolist()) + "a,ragged,end\n1,2\n"
    pipeline = dz.read_csv(saved(tmp_path, pack(text.encode())))
    assert pipeline.head(3)["a"].tolist() == rows[:3, 0].tolist()
    source = pipeline.source
    assert source.sample(source.list().parts, 1_000).rows == pytest.approx(400_000, rel=0.25)


@pytest.mark.parametrize("pack", [bytes, functools.partial(gzip.compress, compresslevel=1)])
def test_long_notes_that_begin_late_are_staged_in_small_frames(tmp_path, monkeypatch, pack):
    notes = [""] * 40_000 + [f"note {n} " + "word " * 2_000 for n in range(1_200)]
    text = "id,note\n" + "".join(f"{n},{note}\n" for n, note in enumerate(notes))
    source = dz.read_csv(saved(tmp_path, pack(text.encode()))).source
    monkeypatch.setattr(InOrder, "task_bytes", 4 << 20)
    rows = source.open(source.list().parts, InOrder(tmp_path / "scratch")).rows
    frames = [table["note"] for table in rows.scan(0, len(rows), ["note"])]
    assert max(frame.nbytes for frame in frames) < 4 << 20
    assert [note for frame in frames for note in frame.decode()] == notes


def test_head_does_not_guess_in_silence(tmp_path):
    with pytest.raises(dz.SourceError, match="date_format="):
        dz.read_csv(saved(tmp_path, "d,n\n01/02/2026,1\n")).head()
    with pytest.warns(dz.DzWarning, match="a later one may still decide"):
        dz.read_csv(saved(tmp_path, "d,n\n" + "01/02/2026,1\n" * 200_000)).head()


def test_a_clean_file_is_read_without_pandas(tmp_path):
    code = "import sys, dz; dz.read_csv(sys.argv[1]).head(); print('pandas' in sys.modules)"
    assert python(code, saved(tmp_path, 'd,n,x,s\n2024-01-02,1,"1,234.5",a\n,,2.5,\n')).strip() == "False"


def test_detection_lists_what_it_leaves_out(tmp_path):
    found = dz.detect_csv(saved(tmp_path, MESSY.encode("cp1252")))
    assert found.options == {
        "delimiter": ";",
        "encoding": "cp1252",
        "skip_rows": 2,
        "header": 2,
        "skip_footer": 1,
        "decimal": ",",
    }
    assert found.columns == {"day": "datetime", "item": "text", "price": "float"}
    assert (found.titles, found.units, found.notes) == (
        [(1, "Sales in 2024")],
        [(4, ";;EUR")],
        [(8, "Source: the till")],
    )
    assert 'line 1: "Sales in 2024"' in str(found)


@pytest.mark.parametrize(
    "text",
    [
        MESSY.encode("cp1252"),
        MESSY.encode("utf-16"),
        gzip.compress(MESSY.encode()),
        "\ufeffsep=;\r\na;b\r\n1;2\r\n",
        "|junk\n1, a\n2, b\n",
        "# note\n# x y\n1 2\n3 4\n",
        '"x" "y"\n"1" 5 "a b"\n"2" 6 "c"\n',
        "name\nSmith, John\nDoe, Jane\n",
        "a,b,\n1,2,\n",
        b"a,b\n" + b"x,1\n" * 1_500_000 + b"\xc3\xa9,2\n\nSource: us\n",
    ],
    ids=range(10),
)
def test_detected_options_give_the_same_rows_with_no_warning(tmp_path, text):
    path = saved(tmp_path, text)
    result = read(path, **dz.detect_csv(path).options)
    assert (result.lists, result.warnings) == (read(path).lists, [])


def test_a_report_cannot_drive_a_terminal(tmp_path):
    assert "\x1b" not in str(dz.detect_csv(saved(tmp_path, "\x1b[2J title\n\n\x1b[1ma,b\n1,2\n")))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "ab"},
        {"delimiter": r"\|"},
        {"header": "infer"},
        {"skip_blank_lines": "no"},
        {"skip_rows": -1},
        {"encoding": "nope"},
        {"decimal": ";"},
        {"types": {"a": "number"}},
        {"columns": []},
        {"names": ["a", "a"]},
        {"date_format": "%Q"},
        {"date_format": "dd/mm/yyyy"},
        {"on_error": "ignore"},
        {"block_size": 0},
    ],
)
def test_an_option_that_cannot_work_raises_at_once(options):
    with pytest.raises(dz.DzError, match="type" if "types" in options else next(iter(options))):
        dz.read_csv("absent.csv", **options)


@pytest.mark.parametrize("options", [{"columns": ["prise"]}, {"types": {"prise": "int"}}])
def test_an_unknown_column_gets_a_suggestion(tmp_path, build, options):
    with pytest.raises(dz.SourceError, match='Did you mean "price"'):
        build(dz.read_csv(saved(tmp_path, "id,price\n1,2\n"), **options))


def test_a_missing_file_is_named(tmp_path, build):
    with pytest.raises(dz.SourceError, match=r"absent\.csv"):
        build(dz.read_csv(tmp_path / "absent.csv"))
