"""The command on images, JSON Lines and lists."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dz


@pytest.fixture
def photos():
    for number in range(8):
        label = ("red", "blue")[number % 2]
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60, 40), label).save(f"photos/{label}/{number}.png")


def test_class_folders_become_pixels_and_labels(run, photos):
    run("build photos/{label}/*.png s.zarr --target label --max-side 30 --image-size 16 --compact")
    store = dz.open("s.zarr")
    rows = store["train"][:]
    assert rows["image"].shape == (8, 16, 16, 3) and store.fields["label"].categories == ["blue", "red"]
    np.testing.assert_array_equal(rows["image"][:, 0, 0, 0], 255 * rows["label"])


def test_a_folder_of_images_is_inspected_and_its_page_has_thumbnails(run, photos):
    assert "dz.read_images" in run("inspect photos").stdout
    run("build photos s.zarr")
    run("info s.zarr --html page.html")
    page = Path("page.html").read_text()
    assert page.count("<img") == 6 and "bytes in a row" in page


def test_json_lines_are_a_table_whose_lists_are_left_out_or_kept_and_drawn_by_length(run):
    rows = [{"age": 20 + number, "tags": list(range(number % 3)), "y": number % 2} for number in range(30)]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "dz.read_json" in run("inspect a.jsonl").stdout
    assert '"tags"' in run("build a.jsonl s.zarr --target y").stderr
    assert dz.open("s.zarr").fields["x"].names == ["age"]
    run("build a.jsonl lists.zarr --as-is")
    assert dz.open("lists.zarr")["train"][:]["tags"].tolist() == [row["tags"] for row in rows]
    run("info lists.zarr --html page.html")
    assert "items in a row" in Path("page.html").read_text()
