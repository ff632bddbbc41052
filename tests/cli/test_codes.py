import numpy as np
import pandas as pd
import pytest

import dz


@pytest.fixture
def clicks():
    rng, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "user_id": [f"u{number}" for number in rng.integers(0, 300, rows)],
            "site": rng.choice(["a", "b", "c"], rows),
            "age": rng.integers(18, 80, rows),
            "clicked": rng.integers(0, 2, rows),
        }
    )
    frame.to_csv("clicks.csv", index=False)
    return frame


def test_the_note_on_an_id_names_the_flag_that_keeps_it_as_codes(run, clicks):
    assert "--codes keeps it" in run("build clicks.csv plain.zarr --target clicked").stderr
    assert "left out" not in run("build clicks.csv codes.zarr --target clicked --codes").stderr
    store = dz.open("codes.zarr")
    expected = [clicks[name].astype("category").cat.codes for name in ("user_id", "site")]
    np.testing.assert_array_equal(store["train"][:]["ids"], np.column_stack(expected))
    assert store.fields["x"].names == ["age"]


def test_codes_alone_are_appended_to_and_rare_values_share_a_code(run, clicks):
    flags = "--target clicked --codes --drop age --min-count 3"
    run(f"build clicks.csv s.zarr {flags}")
    clicks[::-1].to_csv("more.csv", index=False)
    run(f"build more.csv s.zarr {flags} --append")
    store = dz.open("s.zarr")
    assert (list(store.fields), len(store["train"])) == (["ids", "y"], 1200)
    assert list(store.fields["ids"].cardinalities) == [(clicks["user_id"].value_counts() >= 3).sum() + 1, 4]


def test_codes_need_a_text_column(run, clicks):
    assert "--types" in run("build clicks.csv s.zarr --target clicked --codes --drop user_id,site", status=1).stderr
