"""Dialects, and what people put around a table."""

import pytest

import dz
from tests.sources.csv.reading import read, read_alike

ROWS = ["Ann,31,1.5", "Bob,42,2.25", "Cy,53,-3.0", "Di,64,4.75"]
TABLE = {"name": ["Ann", "Bob", "Cy", "Di"], "age": [31, 42, 53, 64], "score": [1.5, 2.25, -3.0, 4.75]}
HEADER = "name,age,score"
BODY = "\n".join(ROWS) + "\n"
PLAIN = f"{HEADER}\n{BODY}"

WORDS = {
    "name": ["Ann", "Bob", "Cy", "Di"],
    "city": ["Oslo", "New York", "Rome", "Bonn"],
    "pet": ["cat", "", "dog", "cat"],
}
TEXT = "name,city,pet\nAnn,Oslo,cat\nBob,New York,\nCy,Rome,dog\nDi,Bonn,cat\n"

QUIET = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "double colons": lambda text: text.replace(",", "::"),
    "quoted, with double colons": lambda text: '"' + text.replace(",", '"::"').replace("\n", '"\n"')[:-1],
    "Ctrl-A": lambda text: text.replace(",", "\x01"),
    "padded bars": lambda text: text.replace(",", " | "),
    "space after the delimiter": lambda text: text.replace(",", ", "),
    "space unless a quote follows": lambda text: (
        text.replace(",", ", ").replace(", Rome", ',"Rome"').replace(", dog", ',"dog"').replace(", Bonn", ',"Bonn"')
    ),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "sep line with an unusual sign": lambda text: "\ufeffsep=^\r\n" + text.replace(",", "^"),
    "delimiter after each row": lambda text: text.replace("\n", ",\n"),
    "three delimiters after each row": lambda text: text.replace("\n", ",,,\n"),
    "delimiter after the header alone": lambda text: text.replace("\n", ",\n", 1),
    "delimiter after all but the header": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n"),
    "no last line end": lambda text: text[:-1],
    "Ctrl-Z": lambda text: text + "\x1a",
    "BOM": lambda text: "\ufeff" + text,
    "all quoted": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quoted and padded": lambda text: '"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "rows of spaces": lambda text: text.replace("\n", "\n  \n"),
    "rows of delimiters": lambda text: ",,\n" + text.replace("\n", "\n,,\n") + ",\n,,,,,\n",
    "padded names": lambda text: " " + text.replace(",", " ,", 1).replace("\n", " \n", 1),
    "title": lambda text: "Staff\n\n" + text,
    "two titles": lambda text: "Staff of the firm\nAs of May 2024\n" + text,
    "title with a comma": lambda text: "Staff, May 2024\n" + text,
    "padded title": lambda text: "Staff,,\n,,\n" + text,
    "padded title right above": lambda text: "Staff of the firm,,\n" + text,
    "padded details": lambda text: "Exported by,Eve,\nRows,4,\nDate,2024-05-01,\n,,\n" + text,
    "more details than rows": lambda text: "".join(f"key {n},value {n}\n" for n in range(9)) + "\n" + text,
    "comments": lambda text: "# made by hand, in May, for us\n#\n# units: none\n" + text,
    "a thousand comments": lambda text: f"# {'word ' * 20}\n" * 900 + text,
    "empty first column": lambda text: "," + text.replace("\n", "\n,")[:-1],
}


@pytest.mark.parametrize("change", QUIET)
@pytest.mark.parametrize(("text", "table"), [(PLAIN, TABLE), (TEXT, WORDS)], ids=["typed", "all text"])
def test_a_table_is_read_however_it_was_saved(change, text, table):
    saved = QUIET[change](text)
    result = read_alike(saved, sizes=[max(11, len(saved) // 12)])
    assert result.lists == table
    assert result.warnings == []


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace(",", " "),
        PLAIN.replace(",", "    ").replace("\n", " \n  "),
        "name  age score\n" + BODY.replace(",", " \t", 3).replace(",", " "),
        "The staff list of this year\n\n" + PLAIN.replace(",", "  "),
        "# name age score\n" + BODY.replace(",", " "),
        "# name,age,score\n" + BODY,
        "People,,Results\n" + PLAIN,
        "People,People,Results\n" + PLAIN,
    ],
)
def test_spaces_and_rows_above_the_names(text):
    assert read_alike(text).lists == TABLE


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{HEADER}\n,years,points\n{BODY}", 'line 2 ",years,points"'),
        (f"{HEADER}\n-,(y),[pt]\n{BODY}", "line 2"),
        (f"{HEADER}\n,-,-\n{BODY}", "line 2"),
        (f"{HEADER}\n----,---,-----\n{BODY}", "line 2"),
        (PLAIN + "\nSource: the payroll\n", 'line 7 "Source: the payroll"'),
        (PLAIN + "Source: the payroll,,\n", "line 6"),
        (PLAIN + "(4 rows)\n", "line 6"),
        (PLAIN + ",,\n,,\nData from database: Staff,,\nLast Updated: 05/01/2024,,\n", 'line 9 "Last Updated'),
        (PLAIN + "\nSpecial value:\n:,not available\n", "line 8"),
        (PLAIN + "\nAll figures are rounded, and some, we think, wrong\n", "line 7"),
        (PLAIN + "Total,190,5.5\n", 'line 6 "Total,190,5.5"'),
        (PLAIN.replace("Cy,", "# checked up to here\nCy,"), 'line 4 "# checked up to here"'),
        (PLAIN.replace("Cy,", f"{HEADER}\nCy,"), "line 4"),
        (PLAIN.replace("Cy,", '\ufeff"Name","Age","Score"\nCy,'), "line 4"),
        ("Staff\n" + PLAIN.replace("Cy,", f"Staff\n{HEADER}\nCy,"), "line 6"),
    ],
)
def test_a_warning_names_what_is_left_out_below_the_header(text, named):
    result = read_alike(text)
    assert result.lists == TABLE
    (warning,) = result.warnings
    assert named in warning


def test_a_header_repeated_in_a_table_of_text_is_left_out():
    assert read_alike(TEXT + TEXT).lists == {name: values * 2 for name, values in WORDS.items()}


def test_a_header_repeated_in_another_order_raises_even_when_skipping():
    with pytest.raises(dz.SourceError, match="line 6: the header comes again in another order"):
        read(TEXT + "city,name,pet\nOslo,Eve,cat\n", on_error="skip")


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("1,2\n3,4\n", {"column_0": [1, 3], "column_1": [2, 4]}),
        ("1::122::5\n1::185::4.5\n", {"column_0": [1, 1], "column_1": [122, 185], "column_2": [5, 4.5]}),
        (
            "1::Up, Up (1995)::A|B\n2::It: 2 (1990)::C|D\n3::Heat::E\n",
            {
                "column_0": [1, 2, 3],
                "column_1": ["Up, Up (1995)", "It: 2 (1990)", "Heat"],
                "column_2": ["A|B", "C|D", "E"],
            },
        ),
        ('a::b::c\n1::"x::\ny"::2\n3::z:"::4\n', {"a": [1, 3], "b": ["x::\ny", 'z:"'], "c": [2, 4]}),
        ("1\x01a,b\x01\\N\n2\x01c,d\x015\n", {"column_0": [1, 2], "column_1": ["a,b", "c,d"], "column_2": [None, 5]}),
        ("name\nstd::list\nstd::map\n", {"name": ["std::list", "std::map"]}),
        ("1,a::b::c\n2,d::e::f\n", {"column_0": [1, 2], "column_1": ["a::b::c", "d::e::f"]}),
        ("Ort,Tier\n" + "Bonn,Hund\nKiel,Katze\n" * 3, {"Ort": ["Bonn", "Kiel"] * 3, "Tier": ["Hund", "Katze"] * 3}),
        ("a;\n1\n2\n", {"a": [1, 2]}),
        ("c,A\n3,x\0", {"c": [3], "A": ["x\0"]}),
        ("7\n8\n\n\n", {"column_0": [7, 8]}),
        ('id,text\n1,"Hi\nOh, no"\n2,"a\nb,c"\n', {"id": [1, 2], "text": ["Hi\nOh, no", "a\nb,c"]}),
        ("7\n8\n", {"column_0": [7, 8]}),
        ("1,2,3", {"column_0": [1], "column_1": [2], "column_2": [3]}),
        ("0,1,2\n3,4,5\n", {"column_0": [0, 3], "column_1": [1, 4], "column_2": [2, 5]}),
        ("Ann,NA\nBob,2\n", {"column_0": ["Ann", "Bob"], "column_1": [None, 2]}),
        ("|junk line\n1, a\n2, b\n", {"column_0": [1, 2], "column_1": ["a", "b"]}),
        ("1,5;2,5\n3,5;4,25\n", {"column_0": [1.5, 3.5], "column_1": [2.5, 4.25]}),
        ("  1.5  2\n 13.5 40\n", {"column_0": [1.5, 13.5], "column_1": [2, 40]}),
        ("p,x\ne,x\np,b\ne,b\n", {"column_0": list("pepe"), "column_1": list("xxbb")}),
        ("2019,2020\n2021,2022\n2018,2019\n", {"column_0": [2019, 2021, 2018], "column_1": [2020, 2022, 2019]}),
        ("land,2019,2020\nFiji,5,6\nPeru,7,8\n", {"land": ["Fiji", "Peru"], "2019": [5, 7], "2020": [6, 8]}),
        ("2019,2020\n1.5,2.5\n3.5,4.5\n", {"2019": [1.5, 3.5], "2020": [2.5, 4.5]}),
        ("0,1,2\n0.5,1.5,2.5\n.1,.2,.3\n", {"0": [0.5, 0.1], "1": [1.5, 0.2], "2": [2.5, 0.3]}),
        (",0,1\n0,5,6\n1,7,8\n", {"column_0": [0, 1], "0": [5, 7], "1": [6, 8]}),
        ("land,1/22/20,1/23/20\nFiji,5,6\n", {"land": ["Fiji"], "1/22/20": [5], "1/23/20": [6]}),
        (",a\n0,x\n1,y\n", {"column_0": [0, 1], "a": ["x", "y"]}),
        ("a,,a,a_2\n1,2,3,4\n", {"a": [1], "column_1": [2], "a_3": [3], "a_2": [4]}),
        ("#,name\n1,x\n2,y\n", {"#": [1, 2], "name": ["x", "y"]}),
        ("rgb,name\n#ff0000,red\n#00ff00,green\n", {"rgb": ["#ff0000", "#00ff00"], "name": ["red", "green"]}),
        ('"x" "y"\n"1" 5 "a b"\n"2" 6 "c"\n', {"column_0": [1, 2], "x": [5, 6], "y": ["a b", "c"]}),
        ("x\ty\nu\t5\t1.5\nv\t6\t2.5\n", {"column_0": ["u", "v"], "x": [5, 6], "y": [1.5, 2.5]}),
        ('"","x"\n"1",5\n"2",NA\n', {"column_0": [1, 2], "x": [5, None]}),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", {"id": [1, 2], "tags": ["a|b|c", "d|e|f"]}),
        ("1,a;b\n2,c;d\n", {"column_0": [1, 2], "column_1": ["a;b", "c;d"]}),
        ("Exported by,Eve\nDate,2024-05-01\n\na,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("a,b\nNote: none,1\nNote: none,\n", {"a": ["Note: none"] * 2, "b": [1, None]}),
        ("Room 1\t5\nRoom 2\t6\n", {"column_0": ["Room 1", "Room 2"], "column_1": [5, 6]}),
        ("1,5 2,5\n3,5 4,5\n", {"column_0": [1.5, 3.5], "column_1": [2.5, 4.5]}),
        ("id,v\nx,1;2;3\ny,4;5;6\n", {"id": ["x", "y"], "v": ["1;2;3", "4;5;6"]}),
        ("who;city, state\nAl;Waco, TX\n", {"who": ["Al"], "city, state": ["Waco, TX"]}),
        ("freq,geo\\TIME\t2019 \t2020 \nA,BE\t1.5 \t2 \n", {"freq,geo\\TIME": ["A,BE"], "2019": [1.5], "2020": [2]}),
        ("name\nJohn Smith\nJane Doe\n", {"name": ["John Smith", "Jane Doe"]}),
        ("street\n12 Main St\n7 High Rd\n", {"street": ["12 Main St", "7 High Rd"]}),
        ("word\nthe\nword\nof\n", {"word": ["the", "word", "of"]}),
        ("text\nHi\nOh, no\nYes\nFine\n", {"text": ["Hi", "Oh, no", "Yes", "Fine"]}),
        ('text\n"Oh, no"\n""\nYes\n', {"text": ["Oh, no", "", "Yes"]}),
        ("price\n1,5\n2\n3,25\n", {"price": [1.5, 2, 3.25]}),
        ("at time\n2024-01-02 10:30\n2024-01-03 11:30\n", {"at time": ["2024-01-02T10:30", "2024-01-03T11:30"]}),
        ("a,b\nx,1\nZoe,\n", {"a": ["x", "Zoe"], "b": [1, None]}),
        ("firm,n\nBP,5\nShell,7\nTotal,3\n", {"firm": ["BP", "Shell", "Total"], "n": [5, 7, 3]}),
        ("s,n\nM,1\nTotal,1\nM,2\nTotal,4\n", {"s": ["M", "Total", "M", "Total"], "n": [1, 1, 2, 4]}),
        ('a,b\n5" disk,1\nx"y"z,2\n', {"a": ['5" disk', 'x"y"z'], "b": [1, 2]}),
        ('a\tb\n"Big" Jim\t1\nAl\t2\n', {"a": ['"Big" Jim', "Al"], "b": [1, 2]}),
        ('a,b\n"say \\"hi\\", ok",1\n"c:\\\\",\\N\n', {"a": ['say "hi", ok', "c:\\"], "b": [1, None]}),
        ('a,b\n"c:\\",1\n"d:\\",2\n', {"a": ["c:\\", "d:\\"], "b": [1, 2]}),
        ('"a\nb",c\n1,2\n', {"a\nb": [1], "c": [2]}),
        ("a,b\n x,1\ny ,2\n", {"a": [" x", "y "], "b": [1, 2]}),
        ("a,b\nx\0,1\ny,2\n", {"a": ["x\0", "y"], "b": [1, 2]}),
    ],
)
def test_headers_and_delimiters_are_told_from_their_lookalikes(text, table):
    result = read_alike(text, sizes=[5])
    assert result.lists == table
    assert result.warnings == []


@pytest.mark.parametrize(
    ("text", "table"),
    [
        (
            '"Source","Bank",\n\n"Updated","2024-06-28",\n\n"Land","1960","1961","2023",\n"Fiji","","","",\n"Peru","","7","8.5",\n',
            {"Land": ["Fiji", "Peru"], "1960": ["", ""], "1961": [None, 7], "2023": [None, 8.5]},
        ),
        (
            "Anomalies, January\nUnits: degrees\nMissing: -999\nYear,Value\n1880,-0.12\n1881,0.1\n",
            {"Year": [1880, 1881], "Value": [-0.12, 0.1]},
        ),
        (
            "#YY DIR SPD\n#yr deg m/s\n2024 120 5.5\n2024 130 6.5\n",
            {"#YY": [2024] * 2, "DIR": [120, 130], "SPD": [5.5, 6.5]},
        ),
        (" id | name \n----+------\n  1 | fig\n  2 | pear\n(2 rows)\n\n", {"id": [1, 2], "name": ["fig", "pear"]}),
        ("| id | name |\n|---|---|\n| 1 | fig |\n| 2 | pear |\n", {"id": [1, 2], "name": ["fig", "pear"]}),
        ("By,Eve\nDate,2024-05-01\n\nname,n\nAl,3\nBo,4\nCy,5\n", {"name": ["Al", "Bo", "Cy"], "n": [3, 4, 5]}),
        ("A title\n\na::b::c\n1::2::3\n4::5::6\n\nSource: here\n", {"a": [1, 4], "b": [2, 5], "c": [3, 6]}),
        ("é,b\n1,2\n\nSource: ".encode() + b"caf\xe9\n", {"é": [1], "b": [2]}),
        ("id,x\n" + "1,2\n2,3\n" * 4 + "Mean,2.5\nMax,3\n", {"id": [1, 2] * 4, "x": [2, 3] * 4}),
        ('18.5  8\t"a b"\n15.0  6\t"c"\n', {"column_0": [18.5, 15], "column_1": [8, 6], "column_2": ["a b", "c"]}),
    ],
)
def test_exports_of_portals_loggers_and_databases(text, table):
    assert read_alike(text).lists == table


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("Al,2000\nBo,3500\nCy,50\n", "header="),
        ("A001,red\nA002,blue\nA003,green\n", "header="),
        ("Ann,Oslo\nBob,Rome\nCy,Bonn\n", "header="),
        ("apple\npear\nfig\n", "header="),
        ("What a film\tgood\nNot for me\tbad\nIt was so so\tfair\n", "header="),
        ("price\n1,5\n2,25\n", "delimiter="),
        ("name city\nAnn Oslo\nBob Rome\n", "delimiter="),
        ("400,410,420\n0.1,0.2,0.3\n0.2,0.3,0.4\n", "header="),
        ("ham\tGo on\nham\tOk\nspam\tWin\nham\tNo\n", "header="),
        ("name,,\nAl,x,y\nBo,z,w\n", "skip_rows="),
        ("name\nSmith, John\nDoe, Jane\n", "delimiter="),
    ],
)
def test_a_guess_that_could_lose_a_row_or_a_column_warns(text, option):
    (warning,) = read(text).warnings
    assert "line 1" in warning
    assert option in warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b;c\nd,e;f\n", "delimiter="),
        ("1,2,x\n3,4,5\n6,7,8\n", "header=True or header=False"),
        ("a,b,c\n1,2\n3,4,5\n6,7,8\n", "line 2: expected 3 cells, found 2"),
        ("a,b,c\n1,2,3\n4,5\n", "line 3: expected 3 cells, found 2"),
        ("a,b,c\nx,2,3\ny,4,5\nz\n", "line 4: expected 3 cells, found 1"),
        ("a,b\n1,2,3\n", "line 2: expected 2 cells, found 3"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: expected 2 cells, found 3"),
        ("a,b\n1,2\n3,4,5\n", "line 3: expected 2 cells, found 3"),
        ("a,b\nx,y\nz\nu,v\n", "line 3: expected 2 cells, found 1"),
        ("id,who,note\n1,Al,\n2,Doe, Jo,\n3,Cy,\n", "line 3: expected 3 cells, found 4"),
        ('a,b\n1,"x\ny"\n\n2,3,4\n5,6\n', "line 5: expected 2 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote opens a cell here"),
        ('a,b\n1,x\n2,"y\n3,"z"\n4,w\n', "line 3: text follows the closing quote"),
        ("", "is empty"),
        ("\ufeff\n \n", "is empty"),
        ("a,b\n", "no rows"),
        ("<!DOCTYPE html>\n<html>", "web page"),
        (b"PAR1\x15\x04", "read_parquet"),
        (b"MATLAB 5.0 MAT-file, Platform: posix", "a MATLAB file"),
        (b"ARROW1\0\0\xff\xff", "a Feather"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a PNG image"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "a JPEG image"),
        (b"SQLite format 3\0", "a database"),
        (b"\xd0\xcf\x11\xe0\xa1", "Excel"),
    ],
)
@pytest.mark.parametrize("block_size", [None, 4])
def test_bad_and_ambiguous_files_raise_with_the_place(text, message, block_size):
    with pytest.raises(dz.SourceError, match=rf"a\.csv.*{message}"):
        read(text, block_size=block_size)


@pytest.mark.parametrize(
    ("text", "options", "table"),
    [
        ("1,2\n3,4\n", {"header": True}, {"1": [3], "2": [4]}),
        ("a,b\nc,d\n", {"header": False}, {"column_0": ["a", "c"], "column_1": ["b", "d"]}),
        ("a,b\nu,v\nc,d\n", {"header": 2}, {"a": ["c"], "b": ["d"]}),
        ("a,b\n1,2\n", {"names": ["x", "y"]}, {"x": [1], "y": [2]}),
        ("1,2\n3,4\n", {"names": ["x", "y"]}, {"x": [1, 3], "y": [2, 4]}),
        ('"open\n9,9\na,b\n1,2\n', {"skip_rows": 2}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\n3,4\n\n", {"skip_footer": 1}, {"a": [1], "b": [2]}),
        ("a,b\nx,2\nTotal,2\n", {"skip_footer": 0}, {"a": ["x", "Total"], "b": [2, 2]}),
        ("a,b,c\n1,2,3\n", {"columns": ["c", "a"]}, {"c": [3], "a": [1]}),
        ("a,b\n1,\n,2\n,\n", {"columns": ["a"]}, {"a": [1, None]}),
        ("1,2\n3,4\n", {"header": 0}, {"1": [3], "2": [4]}),
        ("1,2\n3,4\n", {"header": 0, "names": ["x", "y"]}, {"x": [3], "y": [4]}),
        ("1,2\n3,4\n", {"header": None}, {"column_0": [1, 3], "column_1": [2, 4]}),
        ("a::b\nx::y:z\n", {"delimiter": "::"}, {"a": ["x"], "b": ["y:z"]}),
        ("a~|~b\nx|y~|~2\n", {"delimiter": "~|~"}, {"a": ["x|y"], "b": [2]}),
        ("a\x01b\nx\x012\n", {"delimiter": "\x01"}, {"a": ["x"], "b": [2]}),
        ("a,b\n1,2\n\n,\n \n3,4\n", {"skip_blank_lines": False}, {"a": [1, *[None] * 3, 3], "b": [2, *[None] * 3, 4]}),
        ("\n1\n\n", {"skip_blank_lines": False}, {"column_0": [None, 1, None]}),
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\n", {"delimiter": ""}, {"a,b": [1.2]}),
        ('a,b\n"x,1\ny,2\n', {"quote": ""}, {"a": ['"x', "y"], "b": [1, 2]}),
        ("a,b\n'x,y',1\n", {"quote": "'"}, {"a": ["x,y"], "b": [1]}),
        ("%x,y\na,b\n%z,1\nu,2\n", {"comment": "%"}, {"a": ["u"], "b": [2]}),
    ],
)
def test_options_overrule_detection(text, options, table):
    result = read_alike(text, **options)
    assert list(result.lists.items()) == list(table.items())
    assert result.warnings == []


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("blank", ["", " "])
def test_blank_lines_in_one_column_are_counted_in_a_warning_or_kept(end, blank):
    text = end.join(["v", "1.5", blank, "3.5", blank, "5.5", ""])
    result = read_alike(text, sizes=[3, 7])
    (warning,) = result.warnings
    assert result.lists == {"v": [1.5, 3.5, 5.5]}
    assert "line 3: blank lines were left out of the only column, 2 in all" in warning
    for skip, values in {False: [1.5, None, 3.5, None, 5.5], True: [1.5, 3.5, 5.5]}.items():
        result = read_alike(text, sizes=[3, 7], skip_blank_lines=skip)
        assert (result.lists, result.warnings) == ({"v": values}, [])


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("closed_in", [101, 140])
def test_a_quote_that_swallows_rows_warns(delimiter, closed_in, either_path):
    titles = [{100: '"Never closed', closed_in: '12"'}.get(row, "Fine") for row in range(200)]
    text = "id,title,n\n" + "".join(f"{row},{title},5\n" for row, title in enumerate(titles))
    text = text.replace(",", delimiter)
    (warning,) = read_alike(text, sizes=[300]).warnings
    assert "line 102: a quoted cell holds lines that look like rows" in warning and 'quote=""' in warning
    result = read(text, quote="")
    assert (result.lists["title"], result.warnings) == (titles, [])
    assert read(text, quote='"').warnings == []


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("a,b,c,d\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4], "c": ["", ""], "d": ["", ""]}),
        ("a,b,c\nx,y\nu,v\n", {"a": ["x", "u"], "b": ["y", "v"], "c": ["", ""]}),
        ("a,b,c\n1\n2\n", {"a": [1, 2], "b": ["", ""], "c": ["", ""]}),
        (
            "a,b,c\n" + "1,2\n" * 3_000 + "3,4,5\n",
            {"a": [1] * 3_000 + [3], "b": [2] * 3_000 + [4], "c": [None] * 3_000 + [5]},
        ),
    ],
    ids=range(4),
)
def test_rows_that_are_all_shorter_than_the_header_lack_its_last_columns(text, table):
    result = read_alike(text, sizes=[len(text) // 3])
    assert result.lists == table
    (warning,) = result.warnings
    assert '"c"' in warning and "columns=" in warning
    assert read(text, columns=["a"]).warnings == []
