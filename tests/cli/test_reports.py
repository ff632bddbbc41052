import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dz
from tests.support import python


@pytest.fixture
def store(run, sales):
    with open("sales.csv", "a") as file:
        file.write("1,2,3,4,5,6,7,8,9,10,11\n" + ",1,1,west,True,,,,no\n" * 5)
    result = run("build sales.csv s.zarr --target churn --split train=0.75,val=0.25 --on-error skip")
    assert "Warning: " in result.stderr
    return dz.open("s.zarr")


def test_help_and_version_import_nothing_heavy():
    code = """if True:
        import sys
        from dz.cli import main
        for arguments in (["--version"], ["--help"], *([name, "--help"] for name in main.commands)):
            main(arguments, standalone_mode=False)
        print(sorted({"numpy", "rich", "dask", "pandas", "fsspec"} & sys.modules.keys()))"""
    lines = python(code).splitlines()
    assert (lines[0], lines[-1]) == (f"dz {dz.__version__}", "[]")


def test_inspect_shows_the_dialect_and_the_first_rows(run):
    Path("t.csv").write_text("A title\nname;price\nAda;1,5\nBob;2,25\nCy;3\n")
    printed = run("inspect t.csv --rows 2").stdout
    assert printed.startswith(str(dz.detect_csv("t.csv")))
    assert [line.split() for line in printed.splitlines()[-4:]] == [
        ["name", "price"],
        ["text", "float64"],
        ["Ada", "1.5"],
        ["Bob", "2.25"],
    ]


def test_inspect_reads_little_of_a_large_file(run, bucket):
    Path("t.csv").write_text("a,b\n" + "1.25,some text\n" * 4_000_000)
    url = bucket.link("t.csv")
    printed = run("inspect", url, *(f"-o{key}={value}" for key, value in bucket.options.items())).stdout
    assert sum(request.sent for request in bucket.requests()) < 20e6
    assert int(re.search(r"about ([\d,]+)", printed)[1].replace(",", "")) == pytest.approx(4e6, rel=0.05)


def test_inspect_shows_the_shapes_of_arrays(run):
    np.savez("a.npz", image=np.zeros((70, 4, 3), np.uint8), label=np.arange(70))
    printed = run("inspect a.npz").stdout
    assert "uint8 (4, 3)" in printed
    assert re.search(r"rows +(about )?70\n", printed)


def test_a_folder_of_several_formats_needs_a_choice(run):
    Path("a.csv").write_text("a\n1\n")
    np.save("b.npy", [1, 2])
    assert "--format" in run("inspect .", status=1).stderr
    assert "b.npy" in run("inspect . --format npy").stdout


def test_info_shows_splits_fields_recipe_sources_and_skipped_rows(run, store):
    printed = run("info s.zarr").stdout
    assert re.search(rf"val +{len(store['val'])} ", printed)
    for words in ("405 rows", "float32", '"no", "yes"', ".standardize(dz.numeric())", "sales.csv, line 402"):
        assert words in printed


def test_info_as_json(run, store):
    facts = json.loads(run("info s.zarr --json").stdout)
    assert {name: split["rows"] for name, split in facts["splits"].items()} == {n: len(d) for n, d in store.items()}
    assert facts["stored_bytes"] == sum(
        file.stat().st_size for file in Path("s.zarr").glob("*/*/c/**/0") if file.is_file()
    )
    assert facts["fields"]["y"]["categories"] == ["no", "yes"]
    assert facts["sources"] == [{"path": str(Path("sales.csv").absolute()), "bytes": Path("sales.csv").stat().st_size}]
    assert [entry["line"] for entry in facts["skipped"]] == [402]


def test_verify_fails_on_one_flipped_bit(run, store):
    assert "intact" in run("verify s.zarr").stdout
    shard = Path("s.zarr/val/x/c/0/0")
    data = bytearray(shard.read_bytes())
    data[40] ^= 1
    shard.write_bytes(data)
    result = run("verify s.zarr", status=1)
    assert "val/x" in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("command", ["info", "verify", "bench"])
def test_a_missing_store_is_named(run, command):
    assert "no dz store" in run(command, "nowhere", status=1).stderr


def test_bench_reads_an_epoch_and_sees_slow_storage(run, store, bucket):
    assert f"{len(store['val'])} of {len(store['val'])} rows" in run("bench s.zarr --split val").stdout
    url = bucket.upload("s.zarr")
    bucket.set_latency(0.2)
    printed = run("bench", url, *(f"-o{key}={value}" for key, value in bucket.options.items())).stdout
    assert re.search("limited by +storage", printed)


def write_feather(path):
    pd.DataFrame({"a": [1, 2]}).to_feather(path)


def write_matlab(path):
    Path(path).write_bytes(b"MATLAB 5.0 MAT-file, Platform: GLNXA64".ljust(124) + b"\0\x01IM" + bytes(64))


@pytest.mark.parametrize("line", ["inspect {}", "build {} s.zarr --as-is"])
@pytest.mark.parametrize(
    ("name", "write", "words"),
    [("a.feather", write_feather, "Feather"), ("a.mat", write_matlab, "MATLAB")],
)
def test_a_known_binary_file_is_named_for_what_it_is(run, line, name, write, words):
    write(name)
    result = run(line.format(name), status=1)
    assert words in result.stderr
    assert not result.stdout


def test_a_matlab_file_that_is_hdf5_is_read_as_that(run):
    import h5py

    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"] = np.arange(3.0)
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert "dz.read_hdf5" in run("inspect a.mat").stdout
