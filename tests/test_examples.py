"""Each example, run small as a program. Its score must be far above chance, which is a half or less."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

import dz
from tests.support import ROOT


def example(name, *arguments, needs=(), env=None):
    """What it printed, and its scores."""
    for module in needs:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), "KERAS_BACKEND": "tensorflow", **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "DzWarning" not in done.stderr, done.stderr[-4000:]
    return done.stdout, [float(score) for score in re.findall(r"validation (?:accuracy|R2) (\S+?),?\s", done.stdout)]


def test_the_demo_learns_and_cleans_up(tmp_path):
    _, scores = example("demo", tmp_path, "--size", "2MB")
    assert scores[-1] > 0.8
    assert not list(tmp_path.iterdir())


def test_pytorch_trains_from_its_own_csv_and_alike_from_that_csv_or_its_store(tmp_path):
    _, scores = example("train_pytorch", tmp_path, "--size", "2MB", needs=["torch"])
    assert scores[-1] > 0.8
    for pattern in ("*/data.csv", "*/data.zarr"):
        assert example("train_pytorch", *tmp_path.glob(pattern), "--epochs", 1)[1] == scores[:1]


def test_volumes_train_keras_from_the_files_and_from_a_store(place):
    env = {f"FSSPEC_GS_{key.upper()}": value for key, value in (place.options or {}).items() if isinstance(value, str)}
    _, scores = example("volumes_keras", place.url, "--size", "30MB", needs=["keras", "tensorflow"], env=env)
    assert len(scores) == 2
    assert min(scores) > 0.7
    assert any(name.endswith(".zarr/zarr.json") for name in place.names())


def test_two_ranks_resume_with_the_rest_of_the_epoch(tmp_path):
    printed, scores = example("two_ranks_pytorch", tmp_path, "--size", "2MB", "--epochs", 1, needs=["torch"])
    before, after = (int(rows.replace(",", "")) for rows in re.findall(r"(?:after|for) ([\d,]+) rows", printed))
    assert min(before, after) > 0
    assert before + after == len(dz.open(*tmp_path.glob("*/table.zarr"))["train"])
    assert scores[-1] > 0.8


@pytest.mark.parametrize(
    ("name", "size", "framework"),
    [
        ("class_folders_tensorflow", "1MB", "tensorflow"),
        ("photos_pytorch", "1MB", "torch"),
        ("pickles_tensorflow", "1MB", "tensorflow"),
        ("one_hot_tensorflow", "30MB", "tensorflow"),
        ("windows_jax", "500kB", "jax"),
    ],
)
def test_an_example_learns(tmp_path, name, size, framework):
    assert example(name, tmp_path, "--size", size, needs=[framework])[1][-1] > 0.8
