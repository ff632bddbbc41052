import numpy as np
import pytest

import dz


def test_stratify_divides_each_class_in_the_shares(run, sales):
    result = run("build sales.csv s.zarr --target churn --split train=0.8,val=0.2 --stratify churn")
    assert 'stratify="churn"' in result.stdout
    counts = np.bincount(dz.open("s.zarr")["val"][:]["y"])
    assert (abs(counts - 0.2 * sales["churn"].value_counts().sort_index()) < 1).all()


def test_split_by_keeps_a_publishers_files_apart(run, sales, tmp_path):
    (tmp_path / "in").mkdir()
    sales[:300].to_csv("in/train.csv", index=False)
    sales[300:].to_csv("in/test.csv", index=False)
    run("build in/{split}.csv s.zarr --target churn --split-by split")
    store = dz.open("s.zarr")
    assert {name: len(rows) for name, rows in store.items()} == {"train": 300, "test": 100}
    assert not [name for name in store.fields["x"].names if "split" in name]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stratify churn", "Pass --split too"),
        ("--split-by shop --split train=1", "Choose one"),
        ("--split-by shpo", 'Did you mean "shop"'),
    ],
)
def test_flags_that_cannot_work_say_why(flags, message, run, sales):
    assert message in run(f"build sales.csv s.zarr --target churn {flags}", status=1).output
