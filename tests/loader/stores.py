"""Stores whose rows can be checked from their ids alone."""

import re
import threading

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError


def source(count, first=0):
    ids = np.arange(first, first + count)
    noise = np.sin(ids[:, None] * 12.9898 + np.arange(24) * 78.233).astype("f4")
    return {"id": ids, "x": noise, "sparse": np.eye(40, dtype="f4")[ids % 40], "y": (ids % 3).astype("i1")}


def numbered(path, count, first=0, **options):
    return dz.from_numpy(source(count, first)).write(path, **options)["train"]


def ids(batches):
    return [int(number) for batch in batches for number in batch["id"]]


def checked_ids(batches):
    """The ids, once every other field is known to belong to them."""
    batches = list(batches)
    found = ids(batches)
    expected = source(max(found, default=0) + 1)
    for name in batches[0].keys() & expected.keys() if batches else ():
        values = np.concatenate([batch[name] for batch in batches])
        np.testing.assert_array_equal(values, expected[name][found], strict=True)
    return found


def table(count, features=("colour", "a", "polynomial", "size", "b")):
    """A recipe with every kind of expansion, and a category that the fit leaves out."""
    rng = np.random.default_rng(0)
    columns = {
        "id": np.arange(count),
        "a": rng.normal(size=count).astype("f4"),
        "b": rng.normal(size=count).astype("f4"),
        "colour": rng.choice([f"c{n}" for n in range(30)], count),
        "size": rng.choice(["s", "m", "l"], count),
    }
    pipeline = dz.from_numpy(columns).target("id").polynomial(["a", "b"], 3)
    pipeline = pipeline.one_hot("colour", max_categories=20).one_hot("size")
    return pipeline.select(x=list(features), id="id")


def series(count, **window):
    """Windows over groups of uneven length, some too short for any."""
    rng = np.random.default_rng(1)
    columns = {
        "id": np.arange(count),
        "group": np.sort(rng.integers(0, 40, count) ** 2 // 40),
        "value": rng.normal(size=count).astype("f4"),
        "kind": rng.choice(["p", "q", "r"], count),
    }
    pipeline = dz.from_numpy(columns).one_hot("kind")
    pipeline = pipeline.window(["value", "kind"], 12, by="group", order="id", target="value", **window)
    return pipeline.select(x=["value", "kind"], target="target", id="id")


def loader_threads():
    return [thread.name for thread in threading.enumerate() if thread.name in ("dz-loader", "dz-decode", "dz-read")]


def least_memory(dataset, batch_size, **options):
    with pytest.raises(ArgumentError, match="least that works") as caught:
        dataset.loader(batch_size, memory=1, **options)
    return re.search(r'memory="(.*?)"', str(caught.value))[1]


def remote(bucket, path, name="s"):
    return dz.open(bucket.upload(path, name), storage_options=bucket.options)["train"]


def jitter(batch, rng):
    return {**batch, "noise": rng.random(len(batch["id"]))}
