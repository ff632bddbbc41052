import numpy as np
import pytest

import dz

SOURCE = dz.from_numpy({"g": np.arange(60) // 3, "t": np.arange(60), "x": np.arange(60.0)})
HALVES = {"train": 0.5, "val": 0.5}


def same(row, *rest):
    return row


@pytest.mark.parametrize(
    "steps",
    [
        lambda p: p.standardize("x").split(HALVES),
        lambda p: p.impute("x").drop("g").split_at("t", {"val": 30}),
        lambda p: p.one_hot("g").split(HALVES),
        lambda p: p.bucketize("x", 3).split(HALVES, by="g"),
        lambda p: p.augment(same, 2).split(HALVES),
        lambda p: p.flat_map(same).split(HALVES),
        lambda p: p.split(HALVES).window("x", 2),
        lambda p: p.split(HALVES, by="t").window("x", 2, by="g"),
        lambda p: p.split(HALVES, by="g").window("x", 2),
        lambda p: p.window("x", 2, by="g").split(HALVES),
        lambda p: p.window("x", 2).split_at("t", {"val": 30}),
    ],
)
def test_an_order_that_leaks_is_refused(steps):
    with pytest.raises(dz.StepError, match="leak"):
        steps(SOURCE)


def test_a_window_after_a_shuffle_needs_an_order_and_rows_are_split_once():
    with pytest.raises(dz.StepError, match="order="):
        SOURCE.shuffle().window("x", 2)
    with pytest.raises(dz.StepError, match="split already"):
        SOURCE.split(HALVES).split(HALVES)


@pytest.mark.parametrize(
    ("steps", "rows"),
    [
        (lambda p: p.impute("x", strategy="constant", value=0).hash_encode("t", 4).split(HALVES), 60),
        (lambda p: p.augment(same, 2).split(HALVES, by="g"), 120),
        (lambda p: p.flat_map(same).split(HALVES, by="g").shuffle(), 60),
        (lambda p: p.split(HALVES, by="g").rename({"g": "h"}).window("x", 2, by="h"), 40),
        (lambda p: p.window("x", 2, by="g").split(HALVES, by="g"), 40),
        (lambda p: p.shuffle().split_at("t", {"val": 30}).window("x", 2, order="t"), 58),
    ],
)
def test_an_order_that_does_not_leak_builds(steps, rows, build):
    assert sum(map(len, build(steps(SOURCE)).values())) == rows


def test_the_rules_hold_for_a_window_inside_apply(build):
    source = dz.from_numpy({"g": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 4, 5, 6]})
    serve, halves = build(source.window("x", 2, by="g").select(x="x", group="g")).preprocessor(), {"a": 0.5, "b": 0.5}
    for leaky in (
        lambda: source.shuffle().apply(serve),
        lambda: source.split(halves).apply(serve),
        lambda: source.apply(serve).split(halves),
    ):
        with pytest.raises(dz.StepError, match="window"):
            leaky()
    assert len(source.split(halves, by="g").apply(serve).steps) == len(
        source.apply(serve).split(halves, by="group").steps
    )
