"""Small helpers that many tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent


def everything(dataset):
    """All rows of a dataset as one batch."""
    return dataset[0 : len(dataset)]


def assert_same_batch(actual, expected):
    """The same names in the same order, and the same shapes, dtypes and values."""
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def assert_same_store(actual, expected):
    assert list(actual) == list(expected)
    for split in expected:
        assert_same_batch(everything(actual[split]), everything(expected[split]))


def python(code, *args, env=None, timeout=200):
    """Run code in a new interpreter that can import the checkout, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_across_forks(bucket, timeout):
    """All that is printed, errors too, when two children and their parent after each read an object that holds "x"."""
    code = """
import gc, json, os, sys
from dz.storage import Location
os.dup2(1, 2)
location = Location.of(sys.argv[1], json.loads(sys.argv[2]))
location.read()
for _ in range(2):
    if not os.fork():
        gc.collect()
        print(location.read().decode(), end="", flush=True)
        sys.exit()
    os.wait()
    print(location.read().decode(), end="", flush=True)
"""
    env = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    return python(code, bucket.put("a", b"x"), json.dumps(bucket.options), env=env, timeout=timeout)
