import re

import pytest

import dz


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    pipeline = dz.from_numpy({"x": [1, 2]})
    store = pipeline.write(tmp_path_factory.mktemp("calls") / "x.zarr")
    return {"pipeline": pipeline, "store": store, "dataset": store["train"], "mix": dz.mix([store["train"]])}


@pytest.mark.parametrize(
    ("kind", "name", "right_call"),
    [
        ("pipeline", "loader", 'pipeline.write(path)["train"].loader(batch_size).'),
        ("store", "loader", 'store["train"].loader(batch_size).'),
        ("store", "jax", 'store["train"].loader(batch_size).jax('),
        ("dataset", "torch", "dataset.loader(batch_size).torch("),
        ("mix", "keras", "mix.loader(batch_size).keras("),
    ],
)
def test_a_call_on_the_wrong_object_names_the_right_one(objects, kind, name, right_call):
    with pytest.raises(AttributeError, match=re.escape(right_call)):
        getattr(objects[kind], name)
    assert name not in dir(objects[kind])


def test_any_other_name_gets_the_error_from_which_python_suggests_a_spelling(objects):
    with pytest.raises(AttributeError, match="'Store' object has no attribute 'feilds'") as caught:
        _ = objects["store"].feilds
    assert caught.value.name == "feilds"
    assert caught.value.obj is objects["store"]
