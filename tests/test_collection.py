"""The tests, the linter and the wheel take in every file. Each of those tools passes over some folders by default."""

import fnmatch
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


def files(folder, pattern):
    return {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).rglob(pattern)}


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_pytest_collects_every_test_file():
    pytest.importorskip("torch", reason="files that need a framework are skipped without it")
    collected = {line.partition("::")[0] for line in run("pytest", "--collect-only", "-q").splitlines()}
    assert files("tests", "test_*.py") - collected == set()


def test_ruff_checks_every_file():
    pytest.importorskip("ruff")
    checked = set(run("ruff", "check", "--show-files", ".").splitlines())
    folders = ("dz", "tests", "benchmarks", "examples", "cluster")
    assert {name for folder in folders for name in files(folder, "*.py") if str(ROOT / name) not in checked} == set()


def test_every_folder_of_the_source_is_a_package_so_that_mypy_and_the_layers_cover_it():
    folders = {name.rpartition("/")[0] for name in files("dz", "*.py")}
    assert {folder for folder in folders if not (ROOT / folder / "__init__.py").exists()} == set()


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    pytest.importorskip("hatchling")
    run("hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    wanted = {name for name in files("dz", "*.*") if not fnmatch.fnmatch(name, "*__pycache__*")}
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()
