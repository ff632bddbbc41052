"""Encodings, archives, several files, and limits."""

import bz2
import gzip
import io
import itertools
import lzma
import zipfile

import pyarrow as pa
import pytest

import dz
from dz.sources.csv.options import MAX_COLUMNS
from dz.sources.csv.segment import ParsedSegment
from dz.sources.text_files.limits import MAX_ROW_BYTES
from tests.sources.csv.reading import read, read_alike

NAMES = [f"Zoë {n}" if n % 7 else "€ “x”" for n in range(4_000)]
TEXT = "año,n\n" + "".join(f"{name},{n}\n" for n, name in enumerate(NAMES))
TABLE = {"año": NAMES, "n": list(range(4_000))}


def zipped(data, *names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names or ["t.csv", "__MACOSX/._t.csv"]:
            archive.writestr(name, data)
    return buffer.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_are_detected_over_several_blocks(encoding):
    result = read_alike(TEXT.encode(encoding), sizes=[9_999])
    assert result.lists == TABLE
    is_a_guess = encoding in ("utf-16-le", "utf-16-be", "cp1252")
    assert [f'encoding="{encoding}"' in warning for warning in result.warnings] == ([True] if is_a_guess else [])
    assert read(TEXT.encode(encoding), encoding=encoding).warnings == []


@pytest.mark.parametrize("cell", ["→", "§½°", "\x01é", "😀", "\ue000", "\ufefe", "Ã©", "x # coding: cp1252 é"])
def test_valid_utf_8_is_never_taken_for_another_encoding(cell):
    result = read_alike(f"a,b\n{cell},1\n{cell},2\n", sizes=[4])
    assert (result.lists["a"], result.warnings) == ([cell, cell], [])


@pytest.mark.parametrize("padding", range(4))
def test_utf_16_is_found_wherever_its_pairs_of_code_units_fall(padding):
    cells = ["x" * padding + "😀" * 2_000, "y"]
    assert read(f"a,b\n{cells[0]},1\ny,2\n".encode("utf-16")).lists["a"] == cells


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Привет"), ("shift_jis", "表示ソ"), ("utf-16", "ë")])
def test_a_named_encoding_is_used(encoding, word):
    assert read_alike(f"a|b\n{word}|1\n".encode(encoding), encoding=encoding).lists == {"a": [word], "b": [1]}


def test_windows_1252_is_found_by_its_last_line():
    result = read_alike(b"a,b\n" + b"plain,1\n" * 20_000 + "café,2\n".encode("cp1252"), sizes=[30_000])
    assert result.lists["a"][-2:] == ["plain", "café"]


def test_another_script_is_not_taken_for_windows_1252_in_silence():
    assert "encoding=" in read("a,b\nПривет,1\n".encode("cp1251")).warnings[0]


def test_a_file_in_two_encodings_is_not_read_in_silence_and_its_bad_rows_can_be_skipped():
    data = "a,b\né,1\nx,2\n".encode() + b"\xe9,3\ny,4\n"
    with pytest.raises(dz.SourceError, match=r"line 4: .* not all UTF-8, although line 2"):
        read(data, block_size=8)
    (warning,) = read(data).warnings
    assert 'Windows-1252, which gives "Ã©,1"' in warning
    with pytest.raises(dz.SourceError, match="line 4: the bytes are not valid utf-8"):
        read(data, encoding="utf-8")
    result = read_alike(data, encoding="utf-8", on_error="skip")
    assert (result.lists["b"], [entry["line"] for entry in result.skipped]) == ([1, 2, 4], [4])


@pytest.mark.parametrize("suffix", PACKERS)
def test_archives_are_read_by_their_content(suffix, tmp_path):
    path = tmp_path / f"t.csv.{suffix}"
    path.write_bytes(PACKERS[suffix]((TEXT + "\nSource: us\n").encode()))
    for file in (path, path.read_bytes()):
        result = read(file, block_size=2_000)
        assert result.lists == TABLE
        assert 'line 4,003 "Source: us"' in result.warnings[0]


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("stop", [12, 900, -3])
def test_a_cut_archive_raises_even_when_skipping(suffix, stop):
    with pytest.raises(dz.SourceError, match=r"a\.csv.*cut short"):
        read(PACKERS[suffix](TEXT.encode())[:stop], on_error="skip")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_archives_that_were_joined_are_read_to_the_end(suffix):
    assert read(PACKERS[suffix](b"a,b\n1,2\n") + PACKERS[suffix](b"3,4\n")).lists == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a.csv", "b.csv"], 'found 2: "a.csv", "b.csv"'), (["[Content_Types].xml", "x"], "workbook")],
)
def test_a_zip_of_several_files_says_what_it_is(names, message):
    with pytest.raises(dz.SourceError, match=message):
        read(zipped(b"a\n1\n", *names))


def test_files_are_matched_by_name_whatever_their_dialects():
    result = read_alike(
        "a,b\n1,2.5\n",
        "b,a\n4,3\n",
        "Title\n\nB;A;\n6,5;5;\n".encode("utf-16"),
        gzip.compress(b" a \tb\r\n7\t\r\n"),
        "a,b\n",
    )
    assert (result.lists, result.warnings) == ({"a": [1, 3, 5, 7], "b": [2.5, 4, 6.5, None]}, [])


def test_files_without_headers_are_matched_by_place():
    assert read("1,x\n2,y\n", "3;z;\n").lists == {"column_0": [1, 2, 3], "column_1": ["x", "y", "z"]}
    assert read("a,b\n1,2\n", "3,4\n", names=["p", "q"]).lists == {"p": [1, 3], "q": [2, 4]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("a,b\n1,2\n", "a\n3\n", 'lacks "b"'),
        ("a,b\n1,2\n", "a,b,c\n3,4,5\n", 'has "c" besides'),
        ("a,b\n1,2\n", "3,4\n", "has no header"),
        ("a,b\n1,2\n", "a,b,\n3,4,5\n", "column with no name"),
        ("a,b,\n1,2,3\n", "a,b\n3,4\n", 'lacks the column "column_2"'),
        ("1,2\n", "3,4,5\n", "column with no name"),
        ("a,b\n1,2\n", "a,b\n3,4\n5\n6,7\n", "line 3"),
    ],
)
def test_a_file_with_other_columns_is_named(first, second, message):
    with pytest.raises(dz.SourceError, match=rf"b\.csv.*{message}"):
        read(first, second)


def test_only_the_named_columns_need_be_in_every_file():
    assert read("a,b\n1,2\n", "c,A\n3,4\n", columns=["a"]).lists == {"a": [1, 4]}


def test_an_empty_file_among_others_is_named_in_a_warning():
    result = read("", "a\n1\n", "")
    assert result.lists == {"a": [1]}
    assert [warning[:14] for warning in result.warnings] == ["a.csv is empty", "c.csv is empty"]


def test_small_files_share_tasks_and_one_type():
    result = read(*(f"a,b\n{n},{n if n < 249 else 'NA'}\n" for n in range(250)))
    assert result.lists == {"a": list(range(250)), "b": [*range(249), None]}
    assert result.stages == [("Parsing", 2)]


def test_a_long_cell_within_the_limit_is_read():
    cell = "line, one\n" * 300_000
    result = read(f'a,b\n1,"{cell}"\n2,x\n3,{"y" * 2_000_000}\n', block_size=500_000)
    assert result.lists == {"a": [1, 2, 3], "b": [cell, "x", "y" * 2_000_000]}


@pytest.mark.parametrize(
    ("start", "filler", "line"),
    [
        (b"", b"x", 1),
        (b"a,b\n1,2\n3,", b"x", 3),
        (b"a,b\n" + b"1,2\n" * 50 + b'3,"x\n', b"4,5" + b" " * 400 + b"\n", 52),
    ],
)
def test_a_row_past_the_limit_is_refused_by_name(start, filler, line):
    with pytest.raises(dz.SourceError, match=f"line {line}: the row is longer than 32 MiB, the limit"):
        read(start + filler * (MAX_ROW_BYTES // len(filler) + 500), on_error="skip")


def test_columns_past_the_limit_are_refused_by_name():
    with pytest.raises(dz.SourceError, match="more than 100,000 columns, the limit"):
        read("1," * (MAX_COLUMNS + 5) + "1\n")


def test_skipping_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr("dz.sources.csv.messages.MAX_SKIPPED", 3)
    with pytest.raises(dz.SourceError, match=r'line 15: more than .* the limit for on_error="skip"'):
        read("a,b\n" + "1,2\n" * 10 + "3\n" * 4 + "1,2\n", on_error="skip")


@pytest.mark.parametrize("block_size", [None, 700_000])
@pytest.mark.parametrize(("bad", "options"), [("3\n", {}), ("3,x\n", {"types": {"b": "int"}})])
def test_far_too_many_bad_rows_are_refused_after_a_look_at_few(monkeypatch, block_size, bad, options):
    looked_at = itertools.count()
    skip = ParsedSegment.skip
    monkeypatch.setattr(ParsedSegment, "skip", lambda *args, **kwargs: (next(looked_at), skip(*args, **kwargs)))
    with pytest.raises(dz.SourceError, match='the limit for on_error="skip"'):
        read("a,b\n" + "1,2\n" * 5_000 + bad * 300_000, on_error="skip", block_size=block_size, **options)
    assert next(looked_at) < 1_000


def test_a_task_that_meets_more_than_its_share_of_bad_rows_still_lists_them_all():
    result = read("a,b\n" + "1,2\n" * 30_000 + "3\n" * 4_000 + "1,2\n", on_error="skip", block_size=1_500)
    assert [entry["line"] for entry in result.skipped] == list(range(30_002, 34_002))
    assert len(result.lists["a"]) == 30_001


def test_a_bad_row_among_many_comments_is_the_only_one_counted(monkeypatch):
    monkeypatch.setattr("dz.sources.csv.stages.MAX_SKIPPED", 200)
    monkeypatch.setattr("dz.sources.csv.task.MAX_SKIPPED", 200)
    result = read("a,b\n1,2\n3\n" + "# note\n \n,,,\n1,2\n" * 300, on_error="skip")
    assert [entry["line"] for entry in result.skipped] == [3]
