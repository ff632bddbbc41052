"""stratify, kfold and split_by. The first two have no oracle for their hash: see test_splits.py."""

import numpy as np

from tests.steps.contract import COLUMNS, Case


def name_parts(batch):
    return {**batch, "part": np.where(batch["k"] == 0, "test", "train")}


CASES = {
    "split stratify": Case(lambda p: p.split({"train": 0.6, "val": 0.3, "test": 0.1}, stratify="c"), dict, False),
    "kfold": Case(lambda p: p.kfold(3, 1), dict, False),
    "split_by": Case(
        lambda p: p.map(name_parts).split_by("part"), lambda: {"id": COLUMNS["id"][COLUMNS["k"] != 0]}, False
    ),
}
