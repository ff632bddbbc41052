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
