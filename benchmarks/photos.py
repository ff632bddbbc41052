"""`photos`: JPEGs of about 500 by 375, to batches of 224 by 224, against a `DataLoader` over the files."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import dz
from benchmarks.harness import folder, isolated, main, report
from benchmarks.peers.runs import Result

PHOTOS = 5_000
SIDE = 224
BATCH = 64


def write_photos(path: Path, count: int) -> None:
    """Smooth colour with grain, which JPEG shrinks about as it does a photograph, in ten class folders."""
    rng = np.random.default_rng(0)
    for number in range(count):
        size = int(rng.integers(400, 600)), int(rng.integers(300, 450))
        smooth = Image.fromarray(rng.integers(0, 256, (12, 16, 3), "u1")).resize(size, Image.Resampling.BICUBIC)
        pixels = np.asarray(smooth) + rng.integers(-12, 13, (size[1], size[0], 1), "i2")
        (path / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(path / f"class{number % 10}/{number}.jpg", quality=90)


class Files:
    """What torchvision's `ImageFolder` does with `Resize` and `CenterCrop`, in one resampling."""

    def __init__(self, path: Path) -> None:
        self.files = sorted(path.glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with Image.open(self.files[index]) as image:
            pixels = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE), Image.Resampling.BILINEAR)
        return {"image": np.array(pixels), "label": int(self.files[index].parent.name[-1])}


def epoch(batches: Any) -> tuple[float, float]:
    """Images a second, and a sample of the brightness weighted by label, by which to compare the rows."""
    start, count, brightness = time.perf_counter(), 0, 0.0
    for batch in batches:
        count += len(batch["label"])
        brightness += float(np.asarray(batch["image"])[:, ::32, ::32].mean((1, 2, 3)) @ np.asarray(batch["label"]))
    return count / (time.perf_counter() - start), brightness / count


def from_files(path: Path) -> tuple[float, float]:
    from torch.utils.data import DataLoader

    return epoch(DataLoader(Files(path), BATCH, shuffle=True, num_workers=2, multiprocessing_context="fork"))


def from_store(path: Path) -> tuple[float, float]:
    return epoch(dz.open(path)["train"].loader(BATCH, shuffle=True))


def build(photos: Path, store: Path, max_side: int | None) -> None:
    source = dz.read_images(photos / "{label}/*.jpg", max_side=max_side)
    source.encode("label").decode_image("image", SIDE).shuffle().write(store, "overwrite", compact=True)


def loading(scale: float) -> dict[str, Result]:
    with folder() as root:
        write_photos(root / "photos", int(PHOTOS * scale))
        peer, expected = isolated(from_files, root / "photos").result
        results = {}
        for name, max_side, goal in (("dz_compact", None, 1.0), ("dz_small", 320, 1.8)):
            built = isolated(build, root / "photos", root / "store", max_side)
            speed, brightness = isolated(from_store, root / "store").result
            if abs(brightness / expected - 1) > 0.005:
                raise SystemExit(f"The rows differ from the files': {brightness} against {expected}.")
            measured = f"{speed:,.0f} images/s, {speed / peer:.2f} times the `DataLoader`'s {peer:,.0f}"
            measured += f"; built in {built.seconds:.1f} s and {built.peak / 1e6:.0f} MB"
            report(f"`photos`, `max_side={max_side}`", measured, f"{goal} times", speed / peer >= goal)
            results[name] = Result(built.seconds, speed, built.peak)
    return results | {"dataloader": Result(load=peer)}


def growth(scale: float) -> None:
    """The larger input is the smaller one's files ten times over."""
    with folder() as root:
        write_photos(root / "small", int(PHOTOS * scale))
        for file in (root / "small").glob("*/*.jpg"):
            (root / "large" / file.parent.name).mkdir(parents=True, exist_ok=True)
            for copy in range(10):
                (root / "large" / file.parent.name / f"{copy}-{file.name}").write_bytes(file.read_bytes())
        small, large = (isolated(build, root / name, root / f"{name}.zarr", None) for name in ("small", "large"))
        ratio = large.seconds / small.seconds
        measured = f"{ratio:.1f} times the time, in {large.peak / 1e6:.0f} MB"
        report("`photos` at ten times the size", measured, "12 times, 1 GB", ratio <= 12 and large.peak < 1e9)


if __name__ == "__main__":
    main(__doc__, {"loading": loading, "growth": growth})
