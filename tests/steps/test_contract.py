"""Every step against an independent oracle, and then against itself under other conditions."""

import importlib
import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import dz
from tests.steps.contract import COLUMNS, FRAME
from tests.support import everything

CASES = {
    name: case
    for path in sorted(Path(__file__).with_name("cases").glob("*.py"))
    for name, case in importlib.import_module(f"tests.steps.cases.{path.stem}").CASES.items()
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_close(actual, expected):
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=1e-6 if values.itemsize == 4 else 1e-9)
        else:
            np.testing.assert_array_equal(actual[name], values)


def assert_close_stores(actual, expected):
    assert list(actual) == list(expected)
    for split in expected:
        assert actual[split].fields == expected[split].fields
        assert_close(everything(actual[split]), everything(expected[split]))


@pytest.fixture(scope="module")
def csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / "table.csv"
    FRAME.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.expected is not dict])
def test_a_step_equals_its_oracle_and_leaves_read_only_input_alone(name, build):
    columns = {key: values.copy() for key, values in COLUMNS.items()}
    for values in columns.values():
        values.flags.writeable = False
    assert_close(everything(build(CASES[name].steps(dz.from_numpy(columns)))["train"]), CASES[name].expected())


@each_case
def test_block_size_workers_pickling_and_compactness_change_nothing(case, csv, build, client, request):
    plain = build(case.steps(dz.read_csv(csv)))
    request.getfixturevalue("small_shards")
    small = pickle.loads(cloudpickle.dumps(case.steps(dz.read_csv(csv, block_size=4000))))
    assert_close_stores(build(small, memory="40kB", compact=True), plain)
    assert_close_stores(build(small, memory="80kB", client=client), plain)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.served])
def test_serving_gives_the_stored_rows_bit_for_bit_and_takes_an_empty_batch(name, build):
    pipeline = CASES[name].steps(dz.from_numpy(COLUMNS))
    store = build(pipeline)
    functions = {step.name: step.fn for step in pipeline.steps if hasattr(step, "fn")}
    preprocessor = pickle.loads(cloudpickle.dumps(store.preprocessor(functions)))
    stored = everything(store["train"])
    np.testing.assert_equal(preprocessor(FRAME), stored)
    np.testing.assert_equal(everything(build(dz.from_pandas(FRAME).apply(preprocessor))["train"]), stored)
    nothing = preprocessor({key: values[:0] for key, values in COLUMNS.items()})
    assert_close(nothing, {key: values[:0] for key, values in stored.items()})


@each_case
def test_head_shows_the_first_rows_of_the_build(case, build):
    pipeline = case.steps(dz.from_numpy(COLUMNS))
    assert_close(pipeline.head(4), build(pipeline)["train"][:4])
