import pickle
import runpy
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dz
from tests.support import assert_same_store, everything

SALES = "build sales.csv s.zarr --target churn"


def rows(path="s.zarr", split="train"):
    return everything(dz.open(path)[split])


def names(path="s.zarr"):
    return dz.open(path).fields["x"].names


def rerun(printed):
    """Run the printed recipe where the store was, and compare the two."""
    Path("s.zarr").rename("first.zarr")
    Path("recipe.py").write_text(printed, encoding="utf-8")
    runpy.run_path("recipe.py", run_name="__main__")
    assert_same_store(dz.open("s.zarr"), dz.open("first.zarr"))
    assert dz.open("s.zarr").manifest.recipe == dz.open("first.zarr").manifest.recipe


def test_a_table_gets_the_usual_recipe(run, sales):
    run(SALES)
    x = pd.DataFrame(rows()["x"], columns=names())
    price = sales["price"].fillna(sales["price"].mean())
    np.testing.assert_allclose(x["price"], (price - price.mean()) / price.std(ddof=0), atol=1e-5)
    np.testing.assert_array_equal(x["shop=west"], sales["shop"] == "west")
    np.testing.assert_array_equal(x["member=True"], sales["member"])
    dated = sales["day"].notna()
    months = 2 * np.pi * (sales["day"][dated].dt.month - 1) / 12
    np.testing.assert_allclose(x["day.month_sin"][dated], np.sin(months), atol=1e-6)
    assert np.isfinite(x).all(axis=None)
    np.testing.assert_array_equal(rows()["y"], sales["churn"] == "yes")


def test_ids_free_text_and_empty_columns_are_left_out_with_a_note(run, sales):
    notes = run(SALES).stderr
    for name, why in {"order_id": "looks like an id", "remark": "looks like free text", "unused": "is empty"}.items():
        assert f'"{name}" {why}' in notes
        assert f"--keep {name}" in notes
        assert not any(each.startswith(name) for each in names())


def test_keep_and_drop_overrule_the_guess(run, sales):
    result = run(f"{SALES} --keep order_id,remark --max-categories 5 --drop price --drop 'count, day'")
    assert "looks like" not in result.stderr
    assert {name.partition("=")[0] for name in names()} == {"order_id", "shop", "member", "remark"}
    assert sum(name.startswith("remark") for name in names()) == 5


def test_measurements_and_repeated_categories_are_no_ids(run):
    columns = {"paid": np.arange(300) * 7 + 11, "grid": np.arange(300) * 3, "town": [f"t{n % 60}" for n in range(300)]}
    pd.DataFrame({**columns, "row": range(300), "y": 1}).to_csv("t.csv", index=False)
    assert run("build t.csv s.zarr --target y").stderr.count("Note") == 1
    assert {name.partition("=")[0] for name in names()} == set(columns)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--split train=0.6,val=0.4 --shuffle --seed 3 --compact --memory 64MB --scratch tmp",
        "--split train=0.5,val=0.5 --by order_id --drop order_id --skip-label no --missing west --types count=text",
        "--as-is --overwrite",
    ],
)
def test_the_printed_recipe_builds_the_same_store(run, sales, options):
    rerun(run(f"{SALES} {options}").stdout)


def test_names_stay_text_in_the_recipe_and_on_the_terminal(run):
    odd = ['a"); raise SystemExit("', "b\\'\n\x1b[31m[bold]", "größe, netto"]
    frame = pd.DataFrame({odd[0]: ["p", "", "q\x1b[2J\nimport x"] * 9, odd[1]: range(27), odd[2]: 1.5, "k\nz": "v\nw"})
    frame.to_csv("it's.csv", index=False)
    result = run("build", "it's.csv", "s.zarr", "--header", "--target", odd[0], "--drop", odd[2])
    rerun(result.stdout)
    shown = [result, run("info s.zarr"), run("inspect", "it's.csv", "--header")]
    assert not any("\x1b" in each.output for each in shown)
    assert "[bold]" in shown[2].stdout


@pytest.mark.parametrize(
    ("columns", "width"), [({"a": [0.5, 1.5, 4.0]}, 1), ({"a": list("xyx")}, 2), ({"a": ["2024-01-01"] * 3}, 8)]
)
def test_a_table_may_have_one_kind_of_column_and_a_numeric_target(run, columns, width):
    pd.DataFrame({**columns, "price": [10.5, 20.25, 7.0]}).to_csv("t.csv", index=False)
    run("build t.csv s.zarr --target price")
    assert rows()["x"].shape == (3, width)
    assert rows()["y"].tolist() == [10.5, 20.25, 7.0]


@pytest.mark.parametrize(("labels", "kept"), [(["b", "", "a"], [1, 0]), ([1.5, None, 3], [1.5, 3])])
def test_rows_without_a_label_are_left_out_with_a_note(run, labels, kept):
    pd.DataFrame({"a": [1, 2, 4], "y": labels}).to_csv("t.csv", index=False)
    result = run("build t.csv s.zarr --target y")
    assert "missing in 1 of its 3 rows" in result.stderr
    assert rows()["y"].tolist() == kept
    rerun(result.stdout)


def test_what_only_late_rows_show_is_not_lost_in_silence(run, monkeypatch):
    monkeypatch.setattr("dz.cli.recipe._TABLE_ROWS", 10)
    pd.DataFrame({"a": ["1", "2"] * 10 + ["x"] * 20, "y": [0.5] * 39 + [None]}).to_csv("t.csv", index=False)
    assert "y is NaN in 1 rows" in run("build t.csv s.zarr --target y").stderr
    assert names() == ["a=1", "a=2", "a=x"]
    run("build t.csv s.zarr --target y --skip-label '' --overwrite")
    assert len(rows()["y"]) == 39


def test_a_target_that_turns_out_to_be_text_is_pointed_out(run, monkeypatch):
    monkeypatch.setattr("dz.cli.recipe._TABLE_ROWS", 10)
    Path("t.csv").write_text("a,y\n" + "0.123456789,1\n0.123456789,2\n" * 200_000 + "0.5,other\n" * 20_000)
    assert "--overwrite --types y=text" in run("build t.csv s.zarr --target y").stderr
    run("build t.csv s.zarr --target y --overwrite --types y=text")
    assert dz.open("s.zarr").fields["y"].categories == ["1", "2", "other"]


def test_a_class_that_train_lacks_has_a_way_out(run):
    pd.DataFrame({"a": 0.5, "y": ["p", "q"] * 40 + [f"rare{n}" for n in range(8)]}).to_csv("t.csv", index=False)
    line = "build t.csv s.zarr --target y --split train=0.3,val=0.7"
    failed = run(line, status=1).stderr
    assert "fewer than 5 rows" in failed
    assert "On the command line: --skip-label" in failed
    run(line, *(f"--skip-label=rare{n}" for n in range(8)))
    assert dz.open("s.zarr").fields["y"].categories == ["p", "q"]


def test_by_keeps_groups_together_and_out_of_x(run, sales):
    run(f"{SALES} --split train=0.5,val=0.5 --by count --as-is")
    assert not set(rows()["count"]) & set(rows(split="val")["count"])
    run(f"{SALES} --split train=0.5,val=0.5 --by count --overwrite")
    assert "count" not in names()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("build sales.csv s.zarr", 1, "needs --target"),
        ("build sales.csv s.zarr --target chrun", 1, 'Did you mean "churn"?'),
        ("build none.csv s.zarr --target y", 1, "none.csv"),
        (f"{SALES} --drop prise", 1, 'Did you mean "price"?'),
        (f"{SALES} --drop churn", 1, "Choose one"),
        (f"{SALES} --drop price,count,shop,member,day", 1, "No column is left"),
        (f"{SALES} --by shop", 1, "--split"),
        (f"{SALES} --split 0.8", 2, "train=0.8,val=0.2"),
        (f"{SALES} --split train=0.8,val=0.3", 1, "add up to 1"),
        (f"{SALES} --memory lots", 2, "512MB"),
        (f"{SALES} --keys a", 1, "--keys cannot be used for csv"),
        (f"{SALES} --append --overwrite", 2, "not both"),
        ("build p.py s.zarr --shuffle", 2, "--shuffle is for data files"),
    ],
)
def test_a_bad_command_says_why_and_writes_nothing(run, sales, line, status, words):
    result = run(line, status=status)
    assert words in result.stderr
    assert not result.stdout
    assert not Path("s.zarr").exists()


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a,y\n" + "1.5,0\n" * 300 + "oops,1\n", 300),
        ("a,y\n" + "1.5,0\n" * 30 + "1,2,3,4\n" + "1.5,0\n" * 30, 60),
        ("a,y\n" + "01/02/2024,0\n03/04/2024,1\n" * 5, 10),
    ],
)
def test_the_flag_that_an_error_offers_is_a_way_out(run, text, count):
    Path("t.csv").write_text(text)
    line = "build t.csv s.zarr --target y"
    offered = run(line, status=1).stderr.rpartition("On the command line: ")[2].strip().split("; ")
    flag = next((flag for flag in offered if "skip" in flag), offered[-1])
    run(line, *shlex.split(flag.replace("[COLUMN=]FORMAT", "%d/%m/%Y")))
    assert len(rows()["y"]) == count


def test_csv_options_reach_the_reader(run):
    Path("t.txt").write_bytes("junk\n1,5|é|1\n-9|a|0\n3,5|a|0\nend\n".encode("cp1252"))
    options = "--delimiter | --skip-rows 1 --skip-footer 1 --no-header --names a,b,y --decimal , --encoding cp1252"
    run(f"build t.txt s.zarr --as-is --missing=-9 --columns b,a {options}")
    assert rows()["b"].tolist() == ["é", "a", "a"]
    np.testing.assert_array_equal(rows()["a"], [1.5, np.nan, 3.5])


def test_a_dry_run_prints_the_plan_and_writes_nothing(run, sales):
    assert "400 rows" in run(f"{SALES} --dry-run --workers 2").stdout
    assert [path.name for path in Path().iterdir()] == ["sales.csv"]


def test_another_recipe_needs_overwrite(run, sales):
    run(SALES)
    run(SALES)
    assert "--overwrite" in run(f"{SALES} --drop price", status=1).stderr
    run(f"{SALES} --drop price --overwrite")
    assert "price" not in names()


def test_an_append_keeps_the_first_builds_choices(run, sales):
    Path("in").mkdir()
    sales.assign(churn=["", *sales["churn"][1:]])[:300].to_csv("in/b.csv", index=False)
    line = "build in s.zarr --target churn --append"
    run(line)
    before = rows()
    sales[300:].assign(remark="same", order_id=1).to_csv("in/a.csv", index=False)
    for _ in range(2):
        run(line)
        assert len(rows()["y"]) == 399
    np.testing.assert_array_equal(rows()["x"][:299], before["x"])


def test_array_files_are_converted_as_they_are(run):
    import h5py
    import zarr

    x = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    np.save("a.npy", x)
    np.savez("a.npz", x=x)
    Path("a.pkl").write_bytes(pickle.dumps({"x": x}))
    with h5py.File("a.h5", "w") as file:
        file["x"] = x
    zarr.create_array("plain", data=x)
    for name in ("a.npy", "a.npz", "a.h5"):
        Path(name.replace(".", "-")).write_bytes(Path(name).read_bytes())
    for name in ("a.npy", "a.npz", "a.pkl", "a.h5", "plain", "a-npy", "a-npz", "a-h5"):
        run("build --overwrite", name, "s.zarr")
        np.testing.assert_array_equal(rows()["x"], x, strict=True)
    rerun(run("build a.npy a-npy s.zarr --overwrite").stdout)
    assert len(rows()["x"]) == 10


def test_class_folders_give_a_row_for_each_file(run):
    for number, label in enumerate(["cat", "cat", "dog"]):
        Path("data", label).mkdir(parents=True, exist_ok=True)
        np.savez(f"data/{label}/{number}.npz", image=np.full((2, 2), number))
    run("build 'data/{label}/*.npz' as-is.zarr")
    assert rows("as-is.zarr")["label"].tolist() == ["cat", "cat", "dog"]
    run("build data/cat cats.zarr --per-file")
    assert rows("cats.zarr")["image"].shape == (2, 2, 2)
    rerun(run("build 'data/{label}/*.npz' s.zarr --target label").stdout)
    assert rows()["label"].tolist() == [0, 0, 1]
    assert rows()["image"][:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["parquet", "pkl"])
def test_tables_in_other_formats_get_the_same_recipe(run, sales, suffix):
    {"parquet": sales.to_parquet, "pkl": sales.to_pickle}[suffix](f"sales.{suffix}")
    run(SALES)
    run(f"build sales.{suffix} other.zarr --target churn")
    assert_same_store(dz.open("other.zarr"), dz.open("s.zarr"))


def test_a_bucket_is_reached_with_storage_options(run, sales, bucket):
    options = [f"-o{key}={value}" for key, value in bucket.options.items()]
    store = bucket / "s.zarr"
    printed = run("build --target churn", bucket.upload("sales.csv"), store, *options).stdout
    run(SALES)
    assert_same_store(dz.open(store, storage_options=bucket.options), dz.open("s.zarr"))
    Path("recipe.py").write_text(printed)
    run("build recipe.py again.zarr")
    assert_same_store(dz.open("again.zarr"), dz.open("s.zarr"))
    for command in ("info --html page.html", "verify", "bench"):
        assert store in run(command, store, *options).stdout


def test_a_secret_option_is_not_printed(run, sales):
    result = run("build sales.csv memory://cli/s.zarr --target churn --dry-run -o key=hunter22")
    assert "hunter22" not in result.output
    assert 'storage_options={"key": os.environ["STORAGE_KEY"]}' in result.stdout
    compile(result.stdout, "recipe.py", "exec")


@pytest.mark.parametrize(
    ("source", "target", "count", "left_out"),
    [
        ("telco-churn/*.csv", "Churn", 7043, ["customerID"]),
        ("uci-bank-marketing", "conversion", 4119, []),
        ("uci-adult/adult.test", "column_14", 16281, []),
        ("uci-iris/iris.data", "column_4", 150, []),
        ("uci-wine-quality", "quality", 1599, []),
        ("uci-beijing-pm25", "pm2.5", 41757, ["No"]),
        ("penguins/penguins_raw.csv", "Species", 344, ["Individual ID"]),
        ("ett/ETTh1.csv", "OT", 17420, []),
    ],
)
def test_public_tables_build_with_no_more_than_a_target(run, public, source, target, count, left_out):
    result = run("build", public / source, "s.zarr", "--target", target, "--split", "train=0.8,val=0.2")
    assert [line.split('"')[1] for line in result.stderr.splitlines() if "--keep" in line] == left_out
    batches = [rows(), rows(split="val")]
    assert sum(len(batch["y"]) for batch in batches) == count
    assert all(np.isfinite(values).all() for batch in batches for values in batch.values())


def test_infinite_labels_are_pointed_out_and_can_be_left_out(run):
    pd.DataFrame({"a": [1, 2, 4, 8], "y": [0.5, np.inf, -np.inf, 2]}).to_csv("t.csv", index=False)
    warning = run("build t.csv s.zarr --target y").stderr
    assert "y is infinite in 2 rows" in warning
    result = run("build t.csv s.zarr --target y " + warning.rpartition("build again with ")[2].rstrip(".\n"))
    assert rows()["y"].tolist() == [0.5, 2]
    rerun(result.stdout)


def test_skipping_a_large_whole_label_spares_its_neighbour(run):
    pd.DataFrame({"a": [1, 2, 4], "y": [2**53, 2**53 + 1, 7]}).to_csv("t.csv", index=False)
    run(f"build t.csv s.zarr --target y --skip-label {2**53 + 1}")
    assert rows()["y"].tolist() == [2**53, 7]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_folder_can_give_the_target_of_a_table(run, suffix):
    for number, label in enumerate(["cat", "dog"]):
        Path("data", label).mkdir(parents=True)
        frame = pd.DataFrame({"weight": [number + 0.5, number + 0.75]})
        getattr(frame, f"to_{suffix}")(f"data/{label}/part.{suffix}", index=False)
    result = run(f"build 'data/{{label}}/*.{suffix}' s.zarr --target label")
    assert (rows()["y"].tolist(), names(), result.stderr) == ([0, 0, 1, 1], ["weight"], "")
    rerun(result.stdout)


def test_a_parquet_column_that_cannot_be_held_can_be_dropped(run):
    import pyarrow as pa
    import pyarrow.parquet as pq

    tags = pa.array([[[1], [2, 3]], []])
    pq.write_table(pa.table({"a": [0.5, 1.5], "tags": tags, "y": [3, 4]}), "t.parquet")
    assert "tags" in run("build t.parquet s.zarr --target y", status=1).stderr
    run("build t.parquet s.zarr --target y --drop tags")
    assert (names(), rows()["y"].tolist()) == (["a"], [3, 4])


def test_decode_applies_a_files_metadata_in_the_build_and_in_apply(run):
    import h5py

    with h5py.File("w.nc", "w") as file:
        file["rain"] = np.array([10, -9999, 30], np.int16)
        file["rain"].attrs.update(_FillValue=np.int16(-9999), scale_factor=0.5)
    assert "On the command line: --decode" in run("build w.nc raw.zarr").stderr
    assert not run("build w.nc s.zarr --decode").stderr
    run("apply s.zarr w.nc new.zarr")
    for path in ("s.zarr", "new.zarr"):
        np.testing.assert_array_equal(rows(path)["rain"], [5, np.nan, 15])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_members_of_an_archive_are_a_source(run, suffix):
    with zipfile.ZipFile("all.zip", "w") as archive:
        for number in (1, 2):
            frame = pd.DataFrame({"a": [number]})
            archive.writestr(f"{number}.{suffix}", getattr(frame, f"to_{suffix}")(index=False))
    run("build --as-is", f"zip://*.{suffix}::{Path('all.zip').absolute()}", "s.zarr")
    assert rows()["a"].tolist() == [1, 2]


@pytest.mark.parametrize(("between", "flag"), [("::", "::"), ("\x01", r"\x01")])
def test_a_delimiter_may_be_long_or_a_control_character(run, between, flag):
    Path("t.dat").write_text(f"1{between}122\n2{between}185\n")
    run("build t.dat s.zarr --as-is --no-header --names user,film --delimiter", flag)
    assert rows()["film"].tolist() == [122, 185]


def test_blank_lines_can_be_kept_in_the_build_and_in_apply(run):
    Path("t.csv").write_text("a\n1.5\n\n3.5\n")
    assert "--skip-blank-lines or --keep-blank-lines" in run("build t.csv less.zarr --as-is").stderr
    assert not run("build t.csv quiet.zarr --as-is --skip-blank-lines").stderr
    printed = run("build t.csv s.zarr --as-is --keep-blank-lines").stdout
    run("apply s.zarr t.csv new.zarr")
    for path in ("s.zarr", "new.zarr"):
        np.testing.assert_array_equal(rows(path)["a"], [1.5, np.nan, 3.5])
    rerun(printed)
