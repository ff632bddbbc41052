import functools
import threading
import types

import numpy as np
import pytest

import dz
from dz.steps.identity import identify
from tests.support import assert_same_store, everything, python

SOURCE = dz.from_numpy({"x": np.arange(3000.0), "id": np.arange(3000)})


def four(batch):
    return {name: np.repeat(values, 4) for name, values in batch.items()}


def test_four_rows_for_one_are_all_stored_by_flat_map_and_an_error_from_map(build):
    assert everything(build(SOURCE.flat_map(four))["train"])["id"].tolist() == np.repeat(np.arange(3000), 4).tolist()
    with pytest.raises(dz.StepError, match=r'map "four" returned 8 rows for 2.*flat_map'):
        build(SOURCE.map(four))


def test_a_generator_may_reuse_its_arrays_and_yield_nothing_at_first(build):
    def late(batch):
        out = np.empty(1, int)
        for value in batch["id"][batch["id"] >= 2990]:
            out[0] = value
            yield {"id": out}

    assert everything(build(SOURCE.flat_map(late))["train"])["id"].tolist() == list(range(2990, 3000))


def test_a_function_whose_order_depends_on_the_batch_gives_one_result_at_any_block_size(tmp_path, build):
    def mirrored(batch):
        yield batch
        yield {"x": -batch["x"]}

    (tmp_path / "x.csv").write_text("x\n" + "".join(f"{i}\n" for i in range(1, 40_000)))
    small, large = (dz.read_csv(tmp_path / "x.csv", block_size=size).flat_map(mirrored) for size in (20_000, None))
    assert_same_store(build(small.shuffle(), memory="2MB"), build(large.shuffle()))


@pytest.mark.parametrize("step", ["map", "flat_map"])
@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda b: {"y": b["x"] + 0.7}, '"y" as float64, but as int64'),
        (lambda b: {"y": b["id"][:, None]}, r'"y" as int64 \(1,\), but as int64'),
        (lambda b: {"z": b["id"]}, '"z", but "y"'),
        (lambda b: {"y": b["id"], "z": b["id"][:1]}, "different numbers of rows"),
        (lambda b: {"y": [object()] * len(b["id"])}, "Python objects"),
        (lambda b: None, "returned NoneType"),
    ],
)
def test_every_batch_that_a_function_returns_is_checked(build, step, late, message):
    pipeline = getattr(SOURCE, step)(lambda b: late(b) if b["id"].max() > 2000 else {"y": b["id"]}, name="drifter")
    with pytest.raises(dz.StepError, match=f'"drifter".*{message}'):
        build(pipeline)


def test_a_filter_must_return_bools_and_leave_some_rows(build):
    with pytest.raises(dz.StepError, match="one bool for each row"):
        build(SOURCE.filter(lambda b: b["id"] % 2))
    with pytest.raises(dz.StepError, match="has no rows"):
        build(SOURCE.filter(lambda b: b["id"] < 0))


@pytest.mark.parametrize("cluster", [False, True])
@pytest.mark.parametrize("step", ["map", "filter", "flat_map", "augment"])
def test_an_exception_arrives_with_the_step_the_source_row_and_the_traceback(tmp_path, build, step, cluster, request):
    def fragile(batch, *rest):
        if np.any(batch["x"] == 1777):
            raise ZeroDivisionError("unlucky")
        return batch["x"] >= 0 if step == "filter" else batch

    np.save(tmp_path / "p1.npy", np.arange(1000))
    np.save(tmp_path / "p2.npy", np.arange(1000, 2000))
    pipeline = getattr(dz.read_npy(tmp_path / "p*.npy").shuffle(), step)(fragile, *[2] * (step == "augment"))
    with pytest.raises(dz.StepError, match=rf'{step} "fragile" raised Zero.* row 777 of \S*p2.npy') as caught:
        build(pipeline, client=request.getfixturevalue("client") if cluster else None)
    assert type(caught.value) is dz.StepError
    assert 'raise ZeroDivisionError("unlucky")' in str(caught.value)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_pieces_are_sized_by_the_bytes_that_come_out(build):
    seen = []

    def grow(batch):
        seen.append(len(batch["x"]))
        return {"x": np.broadcast_to(batch["x"][:, None], (len(batch["x"]), 8000))}

    store = build(SOURCE.map(grow, version=1))
    assert max(seen) * 64_000 <= 9e6
    assert store["train"][2999]["x"].tolist() == [2999] * 8000


def test_augment_draws_by_seed_row_and_copy_and_leaves_other_splits_alone(build):
    def noisy(row, copy, rng):
        return {"id": row["id"], "x": row["x"] + rng.random(2)}

    def noise(pipeline, seed=0):
        store = build(pipeline.augment(noisy, 3, seed=seed))
        batch = everything(store["train"])
        return store, batch["x"][np.argsort(batch["id"], kind="stable")]

    source = dz.from_numpy({"id": np.arange(50), "x": np.zeros((50, 2), "f4")}).split_at("id", {"val": 40})
    store, drawn = noise(source)
    assert (drawn.dtype, len(np.unique(drawn))) == (np.float32, 240)
    np.testing.assert_equal(everything(store["val"]), {"id": np.arange(40, 50), "x": np.zeros((10, 2))})
    np.testing.assert_array_equal(noise(source.shuffle().filter(lambda b: b["id"] >= 5))[1], drawn[15:])
    assert not np.isin(noise(source, seed=1)[1], drawn).any()
    with pytest.raises(dz.StepError, match=r'only="trian".*Did you mean "train"'):
        build(source.augment(noisy, 2, only="trian"))
    with pytest.raises(dz.StepError, match="not augmented"):
        build(source.augment(lambda row, copy, rng: {"x": row["x"][:1]}, 2))


def test_copies_are_shuffled_apart(build):
    ids = everything(build(SOURCE.augment(lambda row, copy, rng: row, 2).shuffle())["train"])["id"]
    assert np.bincount(ids).tolist() == [2] * 3000
    assert (ids[1:] == ids[:-1]).sum() < 10


PROGRAM = """
import functools, numpy as np
SCALE = {scale}
WORDS = {{"a", "b", "c"}}
class Model:
    def __init__(self): self.weights = np.arange(3) * {weight}
    def predict(self, x): return x * {inner}
MODEL = Model()
@functools.cache
def helper(n): return n and helper(n - 1) + {step}
def make(offset):
    def f(batch, power={power}):
        return [MODEL.predict(v) * SCALE + helper(2) + offset + library.LIMIT for v in batch if v in WORDS]
    return f
f = make({offset})
"""
SETTINGS = {"scale": 1, "weight": 1, "inner": 1, "step": 1, "power": 1, "offset": 1, "limit": 1}


def defined(**changes):
    settings, library = SETTINGS | changes, types.ModuleType("my_library")
    library.LIMIT = settings["limit"]
    namespace = {"__name__": "__main__", "library": library}
    exec("\n" * changes.get("lines", 0) + PROGRAM.format(**settings), namespace)
    return namespace["f"]


@pytest.mark.parametrize("name", SETTINGS)
def test_identity_changes_with_anything_that_the_function_uses(name):
    assert identify(defined()) == identify(defined(lines=3)) != identify(defined(**{name: 2}))


def test_identity_is_the_same_in_another_process():
    code = "from tests.steps.test_functions import *; print(identify(defined()))"
    assert python(code, env={"PYTHONHASHSEED": "7"}).strip() == identify(defined())


def test_identity_follows_partials_and_what_cannot_be_seen_is_never_unchanged():
    assert identify(functools.partial(np.add, 1)) == identify(functools.partial(np.add, 1))
    assert identify(functools.partial(np.add, 1)) != identify(functools.partial(np.add, 2))
    lock = threading.Lock()

    def opaque(batch):
        return lock

    assert identify(opaque) != identify(opaque)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_64_bit_hashes_in_a_python_list_are_refused_and_not_rounded(build, shape):
    hashes = np.array([2**63 + 1, 5, 2**64 - 3], np.uint64)
    source = dz.from_numpy({"id": np.arange(3)})
    with pytest.raises(dz.StepError, match=r'"hash" holds whole numbers too large.*array of 64-bit integers'):
        build(source.map(lambda batch: {"hash": hashes[batch["id"]].reshape(shape).tolist()}))
    stored = build(source.map(lambda batch: {"hash": hashes[batch["id"]].reshape(shape)}))
    assert stored["train"][:]["hash"].ravel().tolist() == hashes.tolist()


def test_64_bit_hashes_in_a_list_from_a_transform_are_refused_too():
    dataset = dz.from_numpy({"hash": np.array([2**63 + 1, 5], np.uint64)}).dataset()
    with pytest.raises(dz.ArgumentError, match="transform returned whole numbers too large"):
        list(dataset.loader(2, transform=lambda batch, rng: {"hash": batch["hash"].tolist()}))
