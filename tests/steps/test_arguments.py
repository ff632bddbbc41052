"""A bad argument is an `ArgumentError`, whichever it is."""

import inspect

import numpy as np
import pytest

import dz

SOURCE = dz.from_numpy({"a": np.arange(9.0), "b": np.arange(9), "t": np.arange(9).astype("M8[D]")})
GOOD = {
    "split": {"fractions": {"train": 1}},
    "split_at": {"column": "b", "starts": {"val": 5}},
    "impute": {"cols": "a"},
    "standardize": {"cols": "a"},
    "rescale": {"cols": "a"},
    "encode": {"cols": "b"},
    "one_hot": {"cols": "b"},
    "bucketize": {"cols": "a", "bins": 2},
    "hash_encode": {"cols": "a", "size": 2},
    "polynomial": {"cols": ["a"]},
    "time_features": {"cols": "t"},
    "cast": {"cols": "a", "dtype": "f4"},
    "drop": {"cols": "a"},
    "rename": {"mapping": {"a": "c"}},
    "map": {"fn": dict},
    "flat_map": {"fn": dict},
    "filter": {"fn": lambda batch: batch["b"] > 1},
    "augment": {"fn": lambda row, copy, rng: row, "copies": 2},
    "window": {"cols": "a", "size": 2, "order": "b"},
    "lag": {"cols": "a", "steps": 1, "order": "b"},
    "rolling": {"cols": "a", "size": 2, "order": "b"},
    "kfold": {"folds": 2, "fold": 0},
    "clip": {"cols": "a", "min": 0},
    "log1p": {"cols": "a"},
    "cross": {"cols": ["a", "b"], "size": 4},
    "target_encode": {"cols": "b", "target": "a"},
    "shuffle": {},
    "apply": {"preprocessor": None},
    "head": {},
    "plan": {},
}
BAD = [object(), [["a", 1], 2], {"a": ["b"]}, np.zeros((2, 2))]
TAKE_ANYTHING = {"self", "name", "version"}


@pytest.mark.parametrize("method", GOOD)
def test_every_argument_of_a_step_refuses_nonsense(method):
    for argument in inspect.signature(getattr(dz.Pipeline, method)).parameters.keys() - TAKE_ANYTHING:
        for bad in BAD[:2] if argument in ("cols", "by", "only") else BAD:
            with pytest.raises(dz.ArgumentError):
                getattr(SOURCE, method)(**{**GOOD[method], argument: bad}).head()


@pytest.mark.parametrize("argument", ["path", "mode", "client", "memory", "scratch"])
@pytest.mark.parametrize("bad", BAD[:3])
def test_so_does_write(tmp_path, argument, bad):
    with pytest.raises(dz.ArgumentError):
        SOURCE.write(**{"path": tmp_path / "s", argument: bad})


def test_a_preprocessor_takes_functions_by_name(build):
    with pytest.raises(dz.ArgumentError, match="functions by name"):
        build(SOURCE).preprocessor([dict])
