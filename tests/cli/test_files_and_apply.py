from pathlib import Path

import numpy as np
import pytest

import dz
from tests.support import assert_same_batch, everything

PIPELINE = """
import dz
from neighbour import FACTOR

def scale(batch):
    return {**batch, "count": batch["count"] * FACTOR}

pipeline = dz.read_csv("sales.csv", columns=["count", "churn"]).target("churn").map(scale)

if __name__ == "__main__":
    raise SystemExit("ran as a program")
"""


@pytest.fixture
def script(sales):
    Path("code").mkdir()
    Path("code/neighbour.py").write_text("FACTOR = 3")
    Path("code/pipeline.py").write_text(PIPELINE)


def test_a_file_is_built_without_its_main_block(run, script, sales):
    assert "400 rows" in run("build code/pipeline.py s.zarr").stdout
    np.testing.assert_array_equal(everything(dz.open("s.zarr")["train"])["count"], sales["count"] * 3)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1", "defines no variable `pipeline`"),
        ("import dz\nmine = dz.read_csv('a.csv')", 'Rename one of "mine"'),
        ("pipeline = 3", "`pipeline` is a int"),
        ("\n\n1 / 0", "p.py, line 3: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import dz\npipeline = dz.from_numpy({'a': [1]}).map(lambda batch: batch['b'])", "line 2"),
    ],
)
def test_a_faulty_file_is_named_without_a_traceback(run, code, words):
    Path("p.py").write_text(code)
    assert words in run("build p.py s.zarr", status=1).stderr


def test_apply_gives_the_stored_rows_in_one_split(run, sales):
    run("build sales.csv s.zarr --target churn --split train=0.5,val=0.5 --missing west --skip-label maybe")
    sales[sales.columns[::-1]].to_csv("new.csv", index=False, sep=";")
    run("apply s.zarr new.csv new.zarr")
    old, new = dz.open("s.zarr"), dz.open("new.zarr")
    assert list(new) == ["train"]
    stored = sorted(row["x"].tobytes() + row["y"].tobytes() for split in old.values() for row in split)
    assert sorted(row["x"].tobytes() + row["y"].tobytes() for row in new["train"]) == stored


def test_apply_reads_cells_as_the_build_did_and_needs_no_target(run):
    Path("t.csv").write_text("size,weight,y\n7.50,1,a\nXL,3,b\n8.00,-999,a\n")
    Path("new.csv").write_text("size,weight\n7.50,1\n8.00,-999\n")
    run("build t.csv s.zarr --target y --missing=-999")
    run("apply s.zarr new.csv new.zarr")
    assert_same_batch(everything(dz.open("new.zarr")["train"]), {"x": dz.open("s.zarr")["train"][[0, 2]]["x"]})


def test_apply_names_a_missing_column_and_spares_the_fitted_store(run, sales):
    run("build sales.csv s.zarr --target churn")
    sales.drop(columns="price").to_csv("new.csv", index=False)
    assert 'no column "price"' in run("apply s.zarr new.csv new.zarr", status=1).stderr
    assert "another path" in run("apply s.zarr sales.csv s.zarr --overwrite", status=1).stderr


def test_apply_takes_functions_from_the_pipeline_file(run, script, sales):
    run("build code/pipeline.py s.zarr")
    assert "--functions" in run("apply s.zarr sales.csv new.zarr", status=1).stderr
    run("apply s.zarr sales.csv new.zarr --functions code/pipeline.py")
    np.testing.assert_array_equal(everything(dz.open("new.zarr")["train"])["count"], sales["count"] * 3)


@pytest.mark.parametrize("new_store", ["link.zarr", "s.zarr/train"])
def test_apply_spares_the_fitted_store_under_any_name(run, sales, new_store):
    run("build sales.csv s.zarr --target churn")
    Path("link.zarr").symlink_to("s.zarr")
    assert "another path" in run("apply s.zarr sales.csv --overwrite", new_store, status=1).stderr
    assert "inside the store" in run("info s.zarr --html link.zarr/zarr.json", status=1).stderr


@pytest.mark.parametrize(
    ("built_from", "new", "expected"),
    [
        ("n;k\n1,5;a\n1.234,5;b\n", "n;k\n1.250;a\n2.000;b\n", [1250, 2000]),
        ("n;k\n1,5;a\n1.234,5;b\n", "n,k\n1.250,a\n2.5,b\n", [1.25, 2.5]),
        ("n;k\n1.5;a\n1,234.5;b\n", "n;k\n1,250;a\n2,000;b\n", [1250, 2000]),
        ("n,k\n25/12/2024,a\n01/02/2024,b\n", "n,k\n03/04/2025,a\n,b\n", np.array(["2025-04-03", "NaT"], "M8[D]")),
        ("n,k\n25/12/2024,a\n01/02/2024,b\n", "n,k\n12/25/2025,a\n", np.array(["2025-12-25"], "M8[D]")),
    ],
)
def test_apply_takes_the_builds_decimal_sign_and_order_of_dates_unless_the_file_shows_its_own(
    run, built_from, new, expected
):
    Path("t.csv").write_text(built_from)
    Path("new.csv").write_text(new)
    run("build t.csv s.zarr --as-is")
    run("apply s.zarr new.csv new.zarr")
    np.testing.assert_array_equal(everything(dz.open("new.zarr")["train"])["n"], expected)


def test_apply_appends_as_the_new_store_began(run):
    Path("t.csv").write_text("n;k\n1,5;a\n1.234,5;b\n")
    run("build t.csv s.zarr --as-is")
    Path("in").mkdir()
    for name, cell in {"1.csv": "1.250", "2.csv": "2.500"}.items():
        Path("in", name).write_text(f"n;k\n{cell};a\n")
        run("apply s.zarr in new.zarr --append")
    assert everything(dz.open("new.zarr")["train"])["n"].tolist() == [1250, 2500]
