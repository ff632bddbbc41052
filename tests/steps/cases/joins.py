"""join, target_encode and fit_map."""

import numpy as np
import pandas as pd

import dz
from tests.steps.contract import COLUMNS, FRAME, Case

KINDS = pd.DataFrame(
    {
        "k": np.array([4, 2, 0, 1, 3, 9], "u1"),
        "name": ["four", "two", "", "öne", "three", "nine"],
        "size": [40, 20, 0, 10, 30, 90],
        "since": np.datetime64("2020-01-01", "us") + np.arange(6) * np.timedelta64(1, "D"),
    }
)
PAIRS = FRAME[["k", "id"]].assign(weight=FRAME["a"] * 2).sample(frac=1, random_state=0)


class MaxAbs:
    def summarize(self, batch):
        return np.abs(batch["a"]).max()

    def merge(self, a, b):
        return max(a, b)

    def finalize(self, summary):
        return {"scale": np.array([summary])}

    def transform(self, batch, state):
        return {**batch, "a": batch["a"] / state["scale"]}


def merged(other, on):
    return {name: values.to_numpy() for name, values in FRAME.merge(other, "left", on).items()}


CASES = {
    "join left": Case(lambda p: p.join(dz.from_pandas(KINDS), "k"), lambda: merged(KINDS.astype({"size": float}), "k")),
    "join inner on two keys": Case(
        lambda p: p.join(dz.from_pandas(PAIRS), ["k", "id"], how="inner"), lambda: merged(PAIRS, ["k", "id"])
    ),
    # A row of train is encoded from the other folds, so it differs from serving: see test_target_encoding.py.
    "target_encode": Case(lambda p: p.split_at("id", {"val": 450}).target_encode(["c", "k"], "b"), dict, False),
    "fit_map": Case(lambda p: p.fit_map(MaxAbs()), lambda: {"a": COLUMNS["a"] / COLUMNS["a"].max(), "c": COLUMNS["c"]}),
}
