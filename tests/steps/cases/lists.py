"""The steps for lists. Each case ends in dense columns, which the suite can compare."""

import numpy as np

import dz
from tests.steps.contract import COLUMNS, Case

WORDS = [[color] * bool(color) + [f"k{k}"] * (k % 3) for color, k in zip(COLUMNS["c"], COLUMNS["k"], strict=True)]
VOCABULARY = sorted({word for row in WORDS for word in row})
CODES = [[VOCABULARY.index(word) for word in row] for row in WORDS]


def add_cells(batch):
    rows = ([color] * bool(color) + [f"k{k}"] * (k % 3) for color, k in zip(batch["c"], batch["k"], strict=True))
    return {"id": batch["id"], "cells": np.array(["|".join(row) for row in rows], object)}


def add_counts(batch):
    return {"id": batch["id"], "counts": dz.Ragged.from_rows([np.arange(k) for k in batch["k"]])}


def codes(pipeline):
    return pipeline.map(add_cells).split_text("cells", "|").encode("cells")


def packed():
    items = np.array([code for row in CODES for code in [*row, 9]])
    return {"cells": items[: len(items) // 16 * 16].reshape(-1, 16)}


def tokenized(pipeline):
    import pytest

    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "red": 1, "blue": 2}, unk_token="?"))
    return pipeline.tokenize("c", words).pad("c", 1, value=-1)


CASES = {
    "split_text, encode, pad": Case(
        lambda p: codes(p).pad("cells", 2, value=-1),
        lambda: {
            "cells": np.array([[*row, -1, -1][:2] for row in CODES]),
            "cells_mask": np.array([[len(row) > 0, len(row) > 1] for row in CODES]),
        },
    ),
    "shuffled lists, pad left": Case(lambda p: p.map(add_counts).shuffle().pad("counts", 3, side="left"), dict, False),
    "multi_hot": Case(
        lambda p: p.map(add_cells).multi_hot("cells", separator="|"),
        lambda: {"cells": np.array([[word in row for word in VOCABULARY] for row in WORDS], np.float32)},
    ),
    "pack": Case(lambda p: codes(p).pack("cells", 16, separator=9), packed),
    "tokenize": Case(
        tokenized, lambda: {"c": np.array([[{"red": 1, "blue": 2, "": -1}.get(c, 0)] for c in COLUMNS["c"]], np.int32)}
    ),
}
