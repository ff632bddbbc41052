"""Steps become stages without a look at any row."""

import numpy as np
import pytest

import dz
from dz.plan.stages import plan_stages
from dz.plan.usage import StepUsage

SOURCE = dz.read_csv("never-read.csv")
SPLITS = {"train": 0.5, "val": 0.5}


def names(pipeline, **options):
    """Those between reading and writing, without their numbers."""
    return [stage.name.partition(" ")[2] for stage in plan_stages(pipeline.steps, 10**8, **options)[1:-2]]


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        (SOURCE.hash_encode("a", 9).select(x=["a"]), []),
        (SOURCE.impute("a").cast("b", "f4").one_hot("b"), ["fit impute, one_hot"]),
        (SOURCE.impute("a").rename({"a": "b"}).rescale("b"), ["fit impute", "fit rescale"]),
        (SOURCE.map(dict).split(SPLITS).shuffle(), ["try map", "split", "shuffle"]),
        (SOURCE.map(dict).split(SPLITS, by="a"), ["try map", "run map", "split"]),
        (SOURCE.augment(dict, 2).standardize("a"), ["try augment", "run augment", "fit standardize"]),
        (SOURCE.map(dict).filter(dict).encode("a"), ["try map", "try filter", "filter", "fit encode"]),
    ],
)
def test_a_function_gets_a_stage_of_its_own_only_where_it_would_run_twice(pipeline, expected):
    assert names(pipeline) == expected


def test_an_append_neither_tries_nor_fits():
    assert names(SOURCE.map(dict).standardize("a").window("a", 2), fitted=True) == ["run map", "window"]


def test_each_stage_names_its_inputs_and_a_sort_gets_the_memory_that_was_asked_for():
    stages = plan_stages(SOURCE.impute("a").standardize("a").shuffle().steps, 123)
    assert [(stage.name, stage.inputs) for stage in stages] == [
        ("1 read", ()),
        ("2 fit impute, standardize", ("1 read",)),
        ("3 shuffle", ("1 read", "2 fit impute, standardize")),
        ("4 write", ("3 shuffle",)),
        ("5 commit", ("4 write",)),
    ]
    assert stages[2].memory == 123


@pytest.mark.parametrize(
    ("pipeline", "named", "needed"),
    [
        (SOURCE.shuffle(), False, True),
        (SOURCE.drop("a"), True, False),
        (SOURCE.drop(dz.numeric() - "b"), False, False),
        (SOURCE.drop(dz.numeric() - "a"), True, True),
        (SOURCE.drop(dz.numeric()).target("a"), True, True),
        (SOURCE.rename({"a": "b"}).drop("b"), True, False),
        (SOURCE.select(x="b"), False, False),
        (SOURCE.window("b", 2, order="a").select(x="b"), True, True),
        (SOURCE.map(dict).drop("a"), False, True),
    ],
)
def test_a_source_learns_whether_a_column_is_named_and_needed(pipeline, named, needed):
    usage = StepUsage(pipeline.steps)
    assert (usage.names("a"), usage.needs("a", dz.Field(np.dtype(float)))) == (named, needed)


def test_a_long_stage_name_leaves_the_printed_texts_in_one_column():
    pipeline = dz.from_numpy({"a": np.arange(9.0), "b": np.arange(9)}).impute("a").standardize("a").one_hot("b")
    read, fit, fit_text, write = repr(pipeline.plan()).splitlines()[-5:-1]
    assert fit == "  stage 2 fit impute, standardize, one_hot"
    assert read.index("the source's") == fit_text.index("from 1") == write.index("from 1, 2")
