"""What `head` returns, and `to_pandas`."""

import copy
import inspect
import pickle
import re
import typing

import numpy as np
import pandas as pd
import pytest

import dz
from tests.steps.contract import FRAME
from tests.support import ROOT, assert_same_batch


def test_it_stays_a_dict_of_arrays():
    head = dz.from_numpy({"x": np.arange(9)}).head(2)
    for each in (head, pickle.loads(pickle.dumps(head)), copy.deepcopy(head), type(head)(head.items()), {**head}):
        assert isinstance(each, dict)
        assert_same_batch(each, {"x": np.arange(2)})


def test_jax_looks_into_it_as_into_a_dict():
    jax = pytest.importorskip("jax")
    assert jax.tree.map(len, dz.from_numpy({"x": np.arange(9)}).head(2)) == {"x": 2}


def test_it_prints_each_kind_of_column_in_a_few_characters():
    columns = {
        "n": [1 / 3, np.nan],
        "text": ["a" * 100, ""],
        "day": np.array(["2026-01-05", "NaT"], "M8[s]"),
        "image": np.zeros((2, 8, 8), "u1"),
    }
    head = dz.from_numpy(columns).head()
    assert str(head) == repr(head)
    assert [re.split("  +", line) for line in repr(head).splitlines()] == [
        ["n", "text", "day", "image"],
        ["float64", "text", "datetime64[s]", "uint8 (8, 8)"],
        ["0.333333", "a" * 39 + "…", "2026-01-05", "[0, 0, 0, 0, …]"],
        ["nan", '""', "NaT", "[0, 0, 0, 0, …]"],
    ]


def test_lists_bytes_and_sparse_rows_print_and_convert():
    sparse = pytest.importorskip("scipy.sparse")
    from dz.core.ragged import Ragged

    columns = {"list": Ragged([1, 2, 3], [0, 1, 3]), "file": np.array([b"\xff", b"\xff\xfe"], object)}
    head = dz.Head(columns, rare=sparse.csr_array(np.eye(2, 1000)))
    assert re.split("  +", repr(head).splitlines()[-1]) == ["[2, 3]", "<2 B>", "<1 of 1,000 values>"]
    last = head.to_pandas().iloc[1]
    assert (last["list"].tolist(), last["file"], last["rare"].indices.tolist()) == ([2, 3], b"\xff\xfe", [1])


def test_a_large_one_is_wrapped_and_cut_and_says_so():
    text = repr(dz.from_numpy({f"column{number}": np.arange(70) for number in range(61)}).head(70))
    assert max(map(len, text.splitlines())) <= 100
    assert "column59" in text
    assert text.endswith("and 20 more rows and 1 more column")


def test_users_text_stays_text_in_a_terminal_and_a_notebook():
    head = dz.from_numpy({"<b>\x1b": ["<script>\x1b[2J\n"]}).head()
    assert "\x1b" not in repr(head) + head._repr_html_()
    assert len(repr(head).splitlines()) == 3
    assert set(re.findall(r"<(\w+)", head._repr_html_())) == {"table", "thead", "tbody", "tr", "th", "td"}


def test_it_prints_with_no_rows_and_after_the_user_has_changed_it():
    head = dz.from_numpy({"x": [1]}).head(0)
    assert repr(head) == "x\nint64"
    head["note"] = None
    assert "None" in repr(head)


def test_to_pandas_gives_back_the_frame(build):
    pipeline = dz.from_pandas(FRAME)
    pd.testing.assert_frame_equal(pipeline.head(7).to_pandas(), FRAME[:7])
    pd.testing.assert_frame_equal(build(pipeline)["train"].to_pandas(), FRAME)


def test_named_items_become_columns_and_other_arrays_stay_whole(build):
    rows = dz.from_numpy({"a": [1, 2], "c": ["p", "q"], "v": np.eye(2)})
    pipeline = rows.one_hot("c").select(x=["a", "c"], a="a", v="v")
    for frame in (pipeline.head().to_pandas(), build(pipeline, compact=True)["train"].to_pandas()):
        assert np.stack(frame.pop("v")).tolist() == [[1, 0], [0, 1]]
        assert frame.to_dict("list") == {"x[a]": [1, 2], "c=p": [1, 0], "c=q": [0, 1], "a": [1, 2]}


def test_every_class_of_dz_that_a_public_call_returns_can_be_imported_from_dz():
    def annotations(value):
        if inspect.isclass(value):
            members = [member for name, member in inspect.getmembers(value) if not name.startswith("_")]
            functions = [member.fget if isinstance(member, property) else member for member in members]
            yield from (each for function in filter(inspect.isfunction, functions) for each in annotations(function))
            yield from (kind for name, kind in inspect.get_annotations(value).items() if not name.startswith("_"))
        elif value.__name__ not in ("to_json", "summary"):
            yield value.__annotations__.get("return")

    sources = "".join(path.read_text("utf-8") for path in (ROOT / "dz").rglob("*.py"))
    defined = set(re.findall(r"^class (\w+)", sources, re.MULTILINE))

    def classes(annotation):
        if isinstance(annotation, str):
            yield from defined.intersection(re.findall(r"[.\w]+", annotation))
        yield from (each for argument in typing.get_args(annotation) for each in classes(argument))
        if inspect.isclass(annotation) and annotation.__module__.startswith("dz."):
            yield annotation.__name__

    handed = {each for name in dz.__all__ for kind in annotations(getattr(dz, name)) for each in classes(kind)}
    assert {"Head", "Plan", "Stats", "StageKind"} <= handed
    # A pipeline's `source` and `steps` are for dz alone, and `_Labels` only gives lists.
    assert handed - set(dz.__all__) <= {"Source", "Step", "_Labels"}
