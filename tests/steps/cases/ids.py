"""The steps of a click log: rare ids, stacks of codes, clipped logarithms and crosses."""

import numpy as np

import dz
from tests.steps.contract import COLUMNS, Case


def codes(*categories):
    return np.array([categories.index(c) if c in categories else len(categories) for c in COLUMNS["c"]])


CASES = {
    "encode min_count": Case(lambda p: p.encode("c", min_count=30), lambda: {"c": codes("blue", "green", "red")}),
    "stack": Case(
        lambda p: p.encode("c", max_categories=2).encode("k").select(ids=dz.stack(dz.codes())),
        lambda: {"ids": np.column_stack([COLUMNS["k"], codes("green", "red")])},
    ),
    "clip and log1p": Case(
        lambda p: p.clip(["b", "k"], min=1, max=3).log1p("b").clip("id", max=9.5),
        lambda: {
            "b": np.log1p(COLUMNS["b"].clip(1, 3)),
            "k": COLUMNS["k"].clip(1, 3),
            "id": COLUMNS["id"].clip(None, 9.5),
        },
    ),
    "cross": Case(lambda p: p.cross(["c", "k", "t"], 1000), dict),
}
