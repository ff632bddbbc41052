"""From files to pixels: `read_images`, `load_files` and `decode_image`."""

import io
import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import dz
from dz.core import images
from tests.support import everything

QUARTERS = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [120, 120, 120]]], np.uint8)


def quartered(height, width):
    return QUARTERS.repeat(height // 2, 0).repeat(width // 2, 1)


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def decoded(data, size=8, **options):
    source = dz.from_numpy({"image": np.array([data], object)})
    return source.decode_image("image", size, **options).head()["image"][0]


def corners(pixels):
    return pixels[[[0], [-1]], [0, -1]].astype(int)


@pytest.fixture
def photos(tmp_path):
    """Thirty files in two folders. Each is of one grey, eight times its number."""
    for number in range(30):
        folder = tmp_path / "photos" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 24), (8 * number,) * 3).save(
            folder / f"{number}.{('png', 'bmp')[number % 3 > 0]}"
        )
    return tmp_path / "photos"


def numbers(batch):
    return (batch["image"][:, 0, 0, 0] // 8).tolist()


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "JPEG"), ("RGB", "WEBP"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("CMYK", "JPEG")]
)
def test_colours_come_out_right_however_they_were_saved(mode, kind):
    image = Image.fromarray(quartered(200, 200))
    image = image.quantize(4) if mode == "P" else image.convert(mode)
    np.testing.assert_allclose(corners(decoded(encoded(image, kind))), QUARTERS, atol=6)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_grey_keeps_its_levels(kind, scale):
    data = encoded(Image.fromarray(quartered(32, 32)[..., 0] * scale), kind)
    np.testing.assert_array_equal(corners(decoded(data)), QUARTERS[..., [0, 0, 0]])
    np.testing.assert_array_equal(corners(decoded(data, mode="L")), QUARTERS[..., :1])


def test_what_is_transparent_is_white_unless_alpha_is_kept():
    data = encoded(Image.new("RGBA", (9, 9), (0, 0, 0, 0)))
    assert (decoded(data) == 255).all() and not decoded(data, mode="RGBA").any()


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_an_image_is_upright_by_exif_also_once_it_is_shrunk(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(quartered(160, 320), turns)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    for max_side, size in ((None, (320, 160)), (64, (64, 32))):
        source = dz.read_images(tmp_path, max_side=max_side)
        pixels = source.decode_image("image", (8, 16)).head()["image"][0]
        np.testing.assert_allclose(corners(pixels), QUARTERS, atol=8)
        assert sorted(Image.open(io.BytesIO(source.head()["image"][0])).size) == sorted(size)


def test_the_centre_is_cut_out_or_the_whole_is_stretched():
    stripes = np.array([0, 100, 200], np.uint8).repeat(60)[None].repeat(40, 0)
    data = encoded(Image.fromarray(stripes))
    assert set(decoded(data, 4, mode="L").ravel()) == {100}
    assert decoded(data, (2, 9), mode="L", crop=False)[0, ::4, 0].tolist() == [0, 100, 200]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_compact_store_keeps_the_files_and_loads_what_a_dense_one_does(photos, build, client, small_shards, scaled):
    pipeline = dz.read_images(photos / "{label}/*").encode("label").decode_image("image", 64).shuffle()
    pipeline = pipeline.rescale("image") if scaled else pipeline
    dense, compact = build(pipeline), build(pipeline, compact=True, client=client)
    compact.verify()
    assert compact.manifest.layout.arrays[1].field.is_bytes and compact.fields == dense.fields
    expected = everything(dense["train"])
    np.testing.assert_equal(everything(compact["train"]), expected)
    np.testing.assert_equal(compact["train"][[7, 2]], dense["train"][[7, 2]])
    batches = list(compact["train"].loader(4, shuffle=True, seed=1))
    loaded = {name: np.concatenate([batch[name] for batch in batches]) for name in expected}
    order, stored_order = (np.argsort(rows["image"][:, 0, 0, 0]) for rows in (loaded, expected))
    np.testing.assert_array_equal(loaded["image"][order], expected["image"][stored_order])
    np.testing.assert_array_equal(loaded["label"][order], np.arange(30) % 2)


def test_images_are_appended_and_served(photos, tmp_path):
    def write(pattern, **options):
        return dz.read_images(photos / pattern).decode_image("image", 4).write(tmp_path / "s", compact=True, **options)

    write("cat/*")
    store = write("*/*", mode="append")
    assert numbers(store["train"][:]) == [*range(0, 30, 2), *range(1, 30, 2)]
    serve = pickle.loads(pickle.dumps(store.preprocessor()))
    assert serve({"image": (photos / "dog/7.bmp").read_bytes()})["image"].tolist() == [[[[56] * 3] * 4] * 4]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_image_is_named_or_skipped_and_a_compact_build_finds_it(photos, build, kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    whole = encoded(noise, kind)
    (photos / "dog/cut.jpg").write_bytes(whole[:-300])
    with pytest.raises(dz.SourceError, match=r'cut\.jpg is a truncated.*on_error="skip"'):
        build(dz.read_images(photos))
    with pytest.warns(dz.DzWarning, match="Skipped 1 bad file"):
        store = build(dz.read_images(photos, on_error="skip"))
    assert len(store["train"]) == 30 and store.skipped[0]["file"].endswith("cut.jpg")
    source = dz.from_numpy({"image": np.array([whole, whole, whole[:-300]], object)})
    with pytest.raises(dz.StepError, match=r"truncated.*row 2 "):
        build(source.decode_image("image", 8), compact=True)


def test_too_many_pixels_are_refused_from_the_header(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(dz.StepError, match="more than 1,000 pixels"):
        decoded(encoded(Image.new("L", (40, 40)))[:60])


def test_the_missing_extra_is_named(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(dz.DzError, match="extra `images`"):
        dz.read_images(photos).head()


def listing(path, names):
    path.write_text("file,label\n" + "".join(f"{name},{name[:3] or 0}\n" for name in names))
    return dz.read_csv(path)


def test_files_named_in_a_table_are_loaded_kept_compact_appended_and_served(photos, tmp_path, client):
    def write(table, names, **options):
        steps = listing(tmp_path / table, names).load_files("file", root=photos).decode_image("file", 4)
        pipeline = steps.encode("label").rename({"file": "image"})
        return pipeline.write(tmp_path / "s", compact=True, client=client, **options)

    write("a.csv", ["dog/3.png", "cat/../cat/2.bmp"])
    store = write("b.csv", ["cat/0.png", "dog/1.bmp"], mode="append")
    assert numbers(store["train"][:]) == [3, 2, 0, 1]
    assert any(array.field.is_bytes for array in store.manifest.layout.arrays)
    assert numbers(store.preprocessor()({"file": [str(photos / "dog/5.bmp")], "label": ["dog"]})) == [5]
    with pytest.raises(dz.StepError, match="leads out of root"):
        store.preprocessor()({"file": "../a.csv", "label": "dog"})


@pytest.mark.parametrize(
    ("path", "problem"),
    [("dog/2.bmp", "names no file"), ("cat/../../t.csv", "leads out"), ("/photos/x", "leads out"), ("", "no file's")],
)
def test_a_path_that_cannot_be_read_is_named_or_skipped(photos, tmp_path, build, path, problem):
    source = listing(tmp_path / "t.csv", ["cat/0.png", path, "dog/1.bmp"])
    with pytest.raises(dz.StepError, match=rf"{problem}.*row 1 of .*t\.csv"):
        build(source.load_files("file", root=photos))
    with pytest.warns(dz.DzWarning, match="Skipped 1 bad file"):
        store = build(source.load_files("file", root=photos, on_error="skip"))
    assert store["train"][:]["file"].tolist() == [(photos / name).read_bytes() for name in ("cat/0.png", "dog/1.bmp")]
    assert [each["file"] for each in store.skipped] == [path]


@pytest.mark.parametrize("compact", [False, True])
def test_a_damaged_image_that_a_table_names_is_skipped_as_a_missing_one_is(photos, tmp_path, compact):
    (photos / "cut.bmp").write_bytes((photos / "dog/1.bmp").read_bytes()[:-20])

    def write(table, names, **options):
        loaded = listing(tmp_path / table, names).load_files("file", root=photos, on_error="skip")
        pipeline = loaded.decode_image("file", 4, **options).rename({"file": "image"})
        return pipeline.write(tmp_path / "s", mode="append", compact=compact)

    with pytest.warns(dz.DzWarning, match="Skipped 2 bad files"):
        write("a.csv", ["cat/0.png", "cut.bmp", "gone.png", "dog/3.png"])
    with pytest.warns(dz.DzWarning, match="Skipped 1 bad file.*cut.bmp.*truncated"):
        store = write("b.csv", ["cut.bmp", "cat/2.bmp"])
    assert (numbers(store["train"][:]), store["train"][:]["label"].tolist()) == ([0, 3, 2], ["cat", "dog", "cat"])
    assert [each["file"] for each in store.skipped] == ["gone.png", "cut.bmp", "cut.bmp"]
    assert any(array.field.is_bytes for array in store.manifest.layout.arrays) == compact
    with pytest.raises(dz.StepError, match="truncated"):
        store.preprocessor()({"file": "cut.bmp", "label": "cut"})


def test_damaged_bytes_are_skipped_and_listed_by_their_row_and_a_compact_store_keeps_the_others(build):
    files = [encoded(Image.new("L", (8, 8), 8 * number)) for number in range(4)]
    columns = {"image": [*files[:3], b"text"], "mask": [files[0], files[1][:45], *files[2:]]}
    source = dz.from_numpy({name: np.array(values, object) for name, values in columns.items()})
    pipeline = source.decode_image("image", 4, on_error="skip").decode_image("mask", 4, mode="L", on_error="skip")
    with pytest.warns(dz.DzWarning, match="Skipped 2 bad rows.*row 3: .*not an image"):
        store = build(pipeline, compact=True)
    assert numbers(store["train"][:]) == numbers(pipeline.head()) == [0, 2]
    assert [each["row"] for each in store.skipped] == [3, 1]
    assert all(array.field.is_bytes for array in store.manifest.layout.arrays)


def test_files_in_a_bucket_are_loaded_and_appended_with_options_that_the_store_does_not_keep(photos, tmp_path, bucket):
    for name in ("cat/0.png", "dog/1.bmp"):
        bucket.link(photos / name, f"photos/{name}")
        source = listing(tmp_path / f"{name[:3]}.csv", [name])
        pipeline = source.load_files("file", root=bucket / "photos", storage_options=bucket.options)
        store = pipeline.write(tmp_path / "s", mode="append")
    assert store["train"][1]["file"] == (photos / "dog/1.bmp").read_bytes()
    assert "endpoint_url" not in (tmp_path / "s/zarr.json").read_text()


def test_a_pattern_for_any_extension_passes_over_what_windows_leaves(tmp_path):
    for name, kind in {"cat/a.JPG": "JPEG", "dog/b.png": "PNG"}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(quartered(4, 4)).save(tmp_path / name, kind)
    for name in ("cat/Thumbs.db", "dog/desktop.ini"):
        (tmp_path / name).write_bytes(b"no image")
    assert dz.read_images(tmp_path / "{label}/*").target("label").head()["label"].tolist() == ["cat", "dog"]
