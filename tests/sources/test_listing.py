import zipfile

import pandas as pd
import pytest

import dz
from dz.sources.listing import find, locate

NAMES = ["p10.npy", "p2.npy", "notes.txt", ".hidden.npy", "_SUCCESS", "cat/1.npy", "dog/1.npy", "dog/deep/2.npy"]


@pytest.fixture(params=["local", "bucket"])
def listed(request, tmp_path):
    """`listed(*patterns)` gives the root and the matches, by name, among `NAMES` and two odd names."""
    for name in [*NAMES, "odd [1]/a*.npy", "odd [1]/ab.npy"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    base, options = str(tmp_path), None
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        base, options = bucket.upload(tmp_path, "d"), bucket.options

    def look(*patterns):
        root, matches = find(locate([f"{base}/{pattern}" for pattern in patterns], options), [".npy"])
        return root.removeprefix(base), {m.file.location.url[len(base) + 1 :]: m.labels for m in matches}

    return look


@pytest.mark.parametrize(
    ("patterns", "root", "names"),
    [
        (["*.npy"], "", ["p2.npy", "p10.npy"]),
        (["p?.npy"], "", ["p2.npy"]),
        (["p[!2]*"], "", ["p10.npy"]),
        ([".*"], "", [".hidden.npy"]),
        (["dog"], "/dog", ["dog/1.npy", "dog/deep/2.npy"]),
        (["dog/**/*.npy"], "/dog", ["dog/1.npy", "dog/deep/2.npy"]),
        (["dog/1.npy"], "/dog", ["dog/1.npy"]),
        (["dog/1.npy", "cat/*"], "", ["dog/1.npy", "cat/1.npy"]),
        (["odd [1]"], "/odd [1]", ["odd [1]/a*.npy", "odd [1]/ab.npy"]),
        (["odd [1]/a*.npy"], "/odd [1]", ["odd [1]/a*.npy"]),
    ],
)
def test_files_come_in_natural_order_below_their_root(listed, patterns, root, names):
    found_root, found = listed(*patterns)
    assert (found_root, list(found)) == (root, names)


def test_a_folder_leaves_out_hidden_files_markers_and_other_formats(listed):
    assert not {"notes.txt", ".hidden.npy", "_SUCCESS"} & listed("")[1].keys()
    assert "p2.npy" in listed("")[1]


def test_a_placeholder_matches_within_one_segment(listed):
    labels = {f"{animal}/1.npy": {"label": animal, "n": "1"} for animal in ("cat", "dog")}
    assert {name: tag for name, tag in listed("{label}/{n}.npy")[1].items() if "odd" not in name} == labels


def test_no_match_says_what_is_there(listed):
    with pytest.raises(dz.SourceError, match=r"No file matches .*\*\.csv.*p2\.npy"):
        listed("*.csv")
    with pytest.raises(dz.SourceError, match="no file"):
        listed("absent")


def test_a_relative_path_is_fixed_when_the_source_is_made(tmp_path, monkeypatch):
    (tmp_path / "a.npy").touch()
    monkeypatch.chdir(tmp_path)
    locations = locate("a.npy", None)
    monkeypatch.chdir("/")
    assert find(locations)[0] == str(tmp_path)


@pytest.mark.parametrize("paths", [[], 7, None, {"x": "a.npz"}, [["a"]]])
def test_what_is_not_paths_is_refused(paths):
    with pytest.raises(dz.DzError, match="path"):
        locate(paths, None)


def save_parquet(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"a": [number]}).to_parquet(folder / name)


def test_files_that_a_folder_leaves_out_are_named_if_they_may_hold_rows(tmp_path):
    save_parquet(tmp_path, "part-0.parquet", "000000_0", "late.parquet.gzip")
    for name in ("README", "LICENSE.txt", "schema.json", "labels.csv", "_SUCCESS", "_committed_17"):
        (tmp_path / name).touch()
    with pytest.warns(
        dz.DzWarning, match=r'left out 2 of the files.*: "000000_0", "late\.parquet\.gzip"\. Pass a glob'
    ):
        assert dz.read_parquet(tmp_path).head()["a"].tolist() == [0]
    assert dz.read_parquet([tmp_path / "*.parquet*", tmp_path / "0*"]).head()["a"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*.parquet"])
def test_folders_that_start_with_an_underscore_are_passed_over_unless_asked_for(tmp_path, pattern):
    save_parquet(tmp_path, "new/a.parquet", "_staging/a.parquet")
    assert dz.read_parquet(tmp_path / pattern).head()["a"].tolist() == [0]
    assert dz.read_parquet(tmp_path / "_staging").head()["a"].tolist() == [1]
    assert dz.read_parquet(tmp_path / "_*/*.parquet").head()["a"].tolist() == [1]


def test_in_other_formats_such_a_folder_gives_a_warning_and_may_be_a_label(tmp_path):
    for name in ("yes", "_background_noise_"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.npy").touch()
    with pytest.warns(dz.DzWarning, match=r'left out 1 .*"_background_noise_/1\.npy"'):
        assert len(find(locate(tmp_path, None), [".npy"])[1]) == 1
    _, matches = find(locate(tmp_path / "{label}/*.npy", None))
    assert [match.labels["label"] for match in matches] == ["_background_noise_", "yes"]


@pytest.mark.parametrize(("pattern", "values"), [("*.csv", [2, 10]), ("**/*.csv", [7, 2, 10]), ("d", [7])])
def test_a_pattern_finds_the_members_of_an_archive(tmp_path, rows, pattern, values):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, value in {"p10.csv": 10, "p2.csv": 2, "d/a.csv": 7, "d/README.md": 0}.items():
            archive.writestr(name, f"a,b\n{value},x\n")
    assert rows(dz.read_csv(f"zip://{pattern}::{tmp_path}/all.zip"))["a"].tolist() == values


def test_a_placeholder_in_an_archive_is_a_column(tmp_path, rows):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for label in ("cat", "dog"):
            archive.writestr(f"{label}/a.parquet", pd.DataFrame({"a": [1]}).to_parquet())
    pipeline = dz.read_parquet(f"zip://{{label}}/*.parquet::{tmp_path}/all.zip").target("label")
    assert rows(pipeline)["label"].tolist() == ["cat", "dog"]
