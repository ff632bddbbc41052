"""TensorFlow, JAX and Keras. Each back end gets its own process: Keras has one for life, and none is safe to fork."""

import functools
import importlib.util
import multiprocessing
import os
import shutil
import unittest
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from tests.loader.stores import ids, numbered, series, table
from tests.support import everything

ALL = list(range(3001))
BACKENDS = ("tensorflow", "jax", "jax-gpu", "torch")


def configure(backend):
    """JAX gets four CPU devices, or as "jax-gpu" a GPU. The others use a GPU if there is one."""
    os.environ.update(KERAS_BACKEND=backend.removesuffix("-gpu"), TF_CPP_MIN_LOG_LEVEL="2")
    if backend == "jax-gpu":
        os.environ.update(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        os.environ.update(JAX_DEFAULT_MATMUL_PRECISION="highest")
    else:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


@pytest.fixture(scope="module")
def processes():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.shutdown()


def call(name, *args):
    globals()[name].body(*args)


def on(*backends):
    """Run a test in the process of each of these back ends. It gets the dataset and a folder."""

    def decorate(body):
        @pytest.mark.parametrize("backend", backends)
        def test(backend, processes, _numbers, tmp_path):
            for module in (backend.removesuffix("-gpu"), "keras"):
                if importlib.util.find_spec(module) is None:
                    pytest.skip(f"{module} is not installed")
            if backend == "jax-gpu" and not (importlib.util.find_spec("jax_plugins") and shutil.which("nvidia-smi")):
                pytest.skip("JAX has no CUDA device")
            if backend not in processes:
                context = multiprocessing.get_context("spawn")
                processes[backend] = ProcessPoolExecutor(1, context, functools.partial(configure, backend))
            processes[backend].submit(call, body.__name__, _numbers, tmp_path).result()

        test.body = body
        return test

    return decorate


def classifier(inputs=40):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(40)])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def labelled(batch, rng):
    return {**batch, "label": batch["id"] % 40}


@on("tensorflow")
def test_tf_data_has_a_signature_and_a_length_and_trains_a_model(numbers, folder):
    import tensorflow as tf

    loader = numbers.loader(64, shuffle=True)
    data = loader.tensorflow("id", "x")
    assert data.element_spec == (tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 24], tf.float32))
    assert len(data) == data.cardinality() == 47
    epochs = [[number for batch, _ in data for number in batch.numpy().tolist()] for _ in range(2)]
    reference = numbers.loader(64, shuffle=True)
    assert epochs == [ids(reference), ids(reference)] and loader.state_dict() == reference.state_dict()

    loader, model = numbers.loader(64, shuffle=True, transform=labelled), classifier()
    model.fit(loader.tensorflow("sparse", "label"), epochs=2, verbose=0, shuffle=False)
    assert loader.stats.rows == 2 * 3001
    assert model.predict(np.eye(40), verbose=0).argmax(1).tolist() == ALL[:40]


@on("tensorflow")
def test_tf_data_resumes_and_its_tensors_outlive_the_epoch(numbers, folder):
    loader = numbers.loader(1000, shuffle=True, last_batch="pad")
    data, first = loader.tensorflow(), list(loader)
    assert data.element_spec["mask"].shape == [1000]
    loader.load_state_dict(loader.state_dict(batches=1))
    rest = list(data)
    assert len(list(data)) == 4
    for found, expected in zip(rest, first[1:], strict=True):
        np.testing.assert_array_equal(found["sparse"], expected["sparse"])


@on("tensorflow")
def test_a_failed_read_does_not_end_a_tf_data_epoch_in_silence(numbers, folder):
    import tensorflow as tf

    dataset = numbered(folder / "s", 100)
    (folder / "s/train/x/c/0/0").unlink()
    with pytest.raises(tf.errors.OpError, match=r"CorruptStoreError.*is missing"):
        list(dataset.loader(10).tensorflow())


@on("tensorflow")
def test_tf_distribute_shards_a_loader_of_all_rows_but_not_a_ranks_share(numbers, folder):
    # What a strategy of two workers does to a dataset. test_distribution.py has a real one, where that can run.
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    for world_size in (1, 2):
        seen = []
        for worker in range(2):
            loader = numbers.loader(100, shuffle=True, rank=worker % world_size, world_size=world_size)
            seen += ids(auto_shard_dataset(loader.tensorflow(), 2, worker))
        assert sorted(seen) == ALL


@on("tensorflow")
def test_tf_data_prefetches_to_a_device_only_when_asked(numbers, folder):
    import tensorflow as tf

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.config, "list_logical_devices", lambda *_: [tf.config.LogicalDevice("/device:GPU:0", "GPU")])
        data = numbers.loader(1000).tensorflow()
    assert (
        len(data) == 4 and ids(tf.distribute.MirroredStrategy(["/CPU:0"]).experimental_distribute_dataset(data)) == ALL
    )
    for device in ("cpu", "/CPU:0", "/device:CPU:0", tf.config.list_logical_devices("CPU")[0]):
        assert ids(numbers.loader(1000).tensorflow(device=device)) == ALL
    with pytest.raises(ArgumentError, match=r"GPU:99.*/device:CPU:0"):
        numbers.loader(1000).tensorflow(device="/GPU:99")


def trimmed(batch, rng):
    """As padding to the longest row does, this gives each batch a length of its own."""
    return {**batch, "tokens": batch["sparse"][:, : 1 + batch["id"].max() // 100]}


@on("tensorflow")
def test_tf_data_takes_a_transform_that_gives_each_batch_its_own_length(numbers, folder):
    for shuffle in (False, True):
        loader, reference = (numbers.loader(10, shuffle=shuffle, transform=trimmed) for _ in range(2))
        data = loader.tensorflow("tokens", "x")
        assert [spec.shape.as_list() for spec in data.element_spec] == [[None, None], [None, 24]]
        for (tokens, _), expected in zip(data, reference, strict=True):
            np.testing.assert_array_equal(tokens, expected["tokens"], strict=True)


@on("tensorflow")
def test_tf_data_says_how_to_declare_a_length_that_seldom_varies(numbers, folder):
    import tensorflow as tf

    loader = numbers.loader(100, transform=lambda batch, rng: {"x": batch["x"][:, : len(batch["x"])]})
    with pytest.raises(tf.errors.OpError, match=r'shapes=\{"x": \(None,\)\}'):
        list(loader.tensorflow())
    assert [batch["x"].shape[1] for batch in loader.tensorflow(shapes={"x": (None,)})] == [24] * 30 + [1]
    for shapes in ({"x": (5,)}, {"x": None}, {"x": "long"}, ["x"]):
        with pytest.raises(ArgumentError, match="shapes"):
            loader.tensorflow(shapes=shapes)


@on("jax")
def test_jax_trains_a_model_on_two_whole_epochs_over_four_devices(numbers, folder):
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows", None))

    @jax.jit
    @jax.grad
    def slope(weights, x, number, mask):
        return -(jax.nn.log_softmax(x @ weights) * jax.nn.one_hot(number % 40, 40) * mask[:, None]).sum()

    weights = np.zeros((40, 40), "f4")
    batches = numbers.loader(64, shuffle=True, last_batch="pad").jax("sparse", "id", "mask", sharding=sharding)
    for _ in range(2):
        seen = []
        for x, number, mask in batches:
            assert [shard.data.shape for shard in x.addressable_shards] == [(16, 40)] * 4
            weights = weights - slope(weights, x, number, mask)
            seen += np.asarray(number)[np.asarray(mask)].tolist()
        assert sorted(seen) == ALL and len(batches) == 47
    assert weights.argmax(1).tolist() == ALL[:40]
    with pytest.raises(ArgumentError, match='last_batch="pad"'):
        list(numbers.loader(64).jax(sharding=sharding))


@on("jax")
def test_jax_counts_only_what_it_handed_out_though_it_sends_ahead(numbers, folder):
    loader, resumed = (numbers.loader(100, shuffle=True) for _ in range(2))
    batches = iter(loader.jax(device="cpu"))
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed.jax()) == ids(batches)


@on("jax")
def test_jax_shares_the_memory_of_the_batch(numbers, folder):
    made = []
    loader = numbers.loader(4000, transform=lambda batch, rng: made.append(batch) or batch)
    for devices in (1, 4):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jax.device_count", lambda count=devices: count)
            ((x,),) = loader.jax("x")
        assert x.unsafe_buffer_pointer() == made[-1]["x"].ctypes.data


@on("jax", "jax-gpu")
def test_an_integer_that_jax_would_change_is_refused(numbers, folder):
    loader = dz.from_numpy({"user": np.array([1, 2**32]), "x": np.ones(2)}).dataset().loader(2)
    for batches in (loader.jax(), loader.keras("x", "user")):
        with pytest.raises(ArgumentError, match='"user" holds 4294967296'):
            list(batches)


@on("jax", "jax-gpu")
def test_jax_expands_a_compact_store_on_its_devices_bit_for_bit(numbers, folder):
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows"))
    more_axes = jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec("rows", None, None, None))
    for name, pipeline in {"table": table(700), "series": series(700)}.items():
        expected = everything(pipeline.write(folder / name)["train"])["x"]
        loader = pipeline.write(folder / f"{name}-compact", compact=True)["train"].loader(96, last_batch="pad")
        for place in ({"device": jax.devices()[-1]}, {"sharding": sharding}, {"sharding": more_axes}):
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr("dz.steps.expressions.Expansion.fill")
                batches = list(loader.jax("x", "mask", **place))
            assert batches[0][0].devices() == batches[0][1].devices()
            x, mask = map(np.concatenate, zip(*batches, strict=True))
            assert x[mask].tobytes() == expected.tobytes() and not x[~mask].any()


@on("jax-gpu")
def test_jax_on_a_gpu_that_lags_behind_the_loop_reads_the_right_rows(numbers, folder):
    import jax

    expected = everything(table(200_000).write(folder / "expected")["train"])["x"]
    square = jax.numpy.ones((4096, 4096))
    for compact in (False, True):
        dataset = table(200_000).write(folder / f"compact-{compact}", compact=compact)["train"]
        found = jax.numpy.full(expected.shape, np.nan)
        for x, number in dataset.loader(2000, shuffle=True).jax("x", "id"):
            square = square @ square / 4096
            found = found.at[number].set(x * square[0, 0])
        assert found.device.platform == "gpu" and np.asarray(found).tobytes() == expected.tobytes()


@on("jax")
def test_keras_may_not_share_out_what_is_shared_out_already(numbers, folder):
    import keras

    if not hasattr(keras.distribution.DataParallel, "auto_shard_dataset"):
        raise unittest.SkipTest("Keras before 3.11 does not show whether it shards")  # pytest's own does not pickle.
    for adapter in ("keras", "tensorflow") if importlib.util.find_spec("tensorflow") else ("keras",):
        with keras.distribution.DataParallel().scope(), pytest.raises(ArgumentError, match="auto_shard_dataset=False"):
            getattr(numbers.loader(8, rank=0, world_size=2), adapter)("x")


TOKENS = [[5, 6, 7], [], [8], [], [], []]
HOT = np.eye(4)[[0, 1, 2, 0, 1, 3]].tolist()


def lists_and_one_hots(folder):
    columns = {"tokens": dz.Ragged.from_rows(TOKENS), "x": np.array(list("abcabd")), "y": np.arange(6, dtype="f4")}
    return dz.from_numpy(columns).one_hot("x").write(folder / "lists", compact=True)["train"]


@on("tensorflow")
def test_tf_data_gives_ragged_padded_and_sparse_tensors(numbers, folder):
    import tensorflow as tf

    dataset = lists_and_one_hots(folder)
    for transform in (None, lambda batch, rng: batch):
        batches = list(dataset.loader(3, sparse=["x"], transform=transform).tensorflow("tokens", "x"))
        assert [row for tokens, _ in batches for row in tokens.to_list()] == TOKENS
        assert [row for _, x in batches for row in tf.sparse.to_dense(x).numpy().tolist()] == HOT
        padded = dataset.loader(3, pad=0, transform=transform).tensorflow("tokens", "tokens_mask")
        assert [spec.shape.as_list() for spec in padded.element_spec] == [[None, None]] * 2
        assert [tokens[mask].numpy().tolist() for tokens, mask in padded] == [[5, 6, 7, 8], []]


@on("tensorflow")
def test_tf_data_that_was_made_before_its_job_started_says_so(numbers, folder):
    import tensorflow as tf

    data = numbers.loader(100).tensorflow()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tf.errors.OpError, match="after the job has started"):
        patch.setenv("RANK", "0")
        patch.setenv("WORLD_SIZE", "2")
        list(data)


@on("jax", "jax-gpu")
def test_jax_takes_padded_lists_and_sparse_fields(numbers, folder):
    import jax

    dataset = lists_and_one_hots(folder)
    with pytest.raises(ArgumentError, match=r'"tokens" holds lists.*pad=0'):
        dataset.loader(3).jax()
    for place in ({}, {"device": jax.devices()[-1]}):
        batches = list(dataset.loader(3, pad=0, pad_multiple=4, sparse="x").jax("tokens", "x", **place))
        assert batches[0][0].tolist() == [[5, 6, 7, 0], [0] * 4, [8, 0, 0, 0]]
        assert [row for _, x in batches for row in (x @ np.eye(4)).tolist()] == HOT


@on(*BACKENDS)
def test_keras_takes_padded_lists_and_sparse_fields(numbers, folder):
    import keras

    dataset = lists_and_one_hots(folder)
    with pytest.raises(ArgumentError, match=r'"tokens" holds lists.*pad=0'):
        dataset.loader(3).keras("tokens")
    tokens = keras.Input((None,), dtype="int32")
    summing = keras.Model(tokens, keras.ops.sum(tokens, axis=1))
    padded = dataset.loader(2, pad=0, pad_multiple=4)  # Its first two batches have one length, and its last another.
    assert summing.predict(padded.keras("tokens"), verbose=0).tolist() == [18, 0, 8, 0, 0, 0]

    batches = dataset.loader(3, sparse="x").keras("x")
    if keras.backend.backend() == "torch":
        with pytest.raises(ArgumentError, match="no sparse tensors"):
            batches[0]
        return
    layers = [keras.Input((4,), sparse=True), keras.layers.Dense(4, kernel_initializer="identity")]
    assert keras.Sequential(layers).predict(batches, verbose=0).tolist() == HOT


def spied(batches):
    """The ids that Keras takes, by epoch, leaving out what it only looked at."""
    import keras

    taken, epochs, get = [], [], type(batches).__getitem__

    def noted(self, index):
        batch = get(self, index)
        taken.extend(np.asarray(batch[0]["id"]).tolist())
        return batch

    batches.__class__ = type("Spied", (type(batches),), {"__getitem__": noted})
    hooks = {"on_epoch_begin": lambda *_: taken.clear(), "on_epoch_end": lambda *_: epochs.append(list(taken))}
    return epochs, keras.callbacks.LambdaCallback(**hooks)


def two_inputs():
    import keras

    inputs = {"x": keras.Input((24,)), "id": keras.Input((), dtype="int32")}
    echo = keras.ops.cast(keras.ops.expand_dims(inputs["id"], 1), "float32")
    model = keras.Model(inputs, echo + 0 * keras.layers.Dense(1)(inputs["x"]))
    model.compile("sgd", "mse")
    return model


BOTH = {"x": "x", "id": "id"}


@on(*BACKENDS)
def test_keras_fits_a_model(numbers, folder):
    model, batches = classifier(), numbers.loader(64, shuffle=True, transform=labelled).keras("sparse", "label")
    checks = numbers.loader(1000, transform=labelled, last_batch="pad").keras("sparse", "label", "mask")
    history = model.fit(batches, epochs=2, validation_data=checks, verbose=0).history
    assert history["val_loss"][1] < history["val_loss"][0] < 0.5
    assert (model.predict(numbers.loader(1000).keras("sparse"), verbose=0).argmax(1) == np.arange(3001) % 40).all()


@on(*BACKENDS)
def test_keras_gets_whole_epochs_in_the_loaders_order_and_probes_cost_no_rows(numbers, folder):
    for count, size in [(5, 2), (3001, 500)]:
        loader, reference = (numbers.subset(range(count)).loader(size, shuffle=True) for _ in range(2))
        epochs, callback = spied(batches := loader.keras(BOTH, "y"))
        two_inputs().fit(batches, epochs=2, callbacks=[callback], verbose=0)
        assert len(batches) == -(-count // size)
        assert epochs == [ids(reference), ids(reference)]
        assert loader.state_dict() == reference.state_dict()


@on(*BACKENDS)
def test_keras_resumes_with_a_short_epoch_and_goes_on_with_whole_ones(numbers, folder):
    loader, reference = (numbers.loader(500, shuffle=True) for _ in range(2))
    first = ids(reference)
    loader.load_state_dict(reference.state_dict(batches=4))
    epochs, callback = spied(batches := loader.keras(BOTH, "y"))
    two_inputs().fit(batches, epochs=2, callbacks=[callback], verbose=0)
    assert epochs == [first[2000:], ids(reference)]


@on("jax")
def test_the_batch_that_keras_takes_from_tf_data_to_build_its_model_costs_no_epoch(numbers, folder):
    if not importlib.util.find_spec("tensorflow"):
        raise unittest.SkipTest("tensorflow is not installed")
    loader, reference = (numbers.loader(500, shuffle=True, rank=1, world_size=2) for _ in range(2))
    first = ids(reference)
    loader.load_state_dict(reference.state_dict(batches=1))
    two_inputs().fit(
        loader.tensorflow().map(lambda batch: ({name: batch[name] for name in BOTH}, batch["y"])), epochs=2
    )
    second = ids(reference)
    assert loader.state_dict() == reference.state_dict() and loader.stats.rows == len(first[500:] + second)


@on(*BACKENDS)
def test_keras_goes_on_through_an_epoch_with_steps_per_epoch(numbers, folder):
    loader, reference = (numbers.loader(100, shuffle=True) for _ in range(2))
    epochs, callback = spied(batches := loader.keras(BOTH, "y"))
    two_inputs().fit(batches, epochs=3, steps_per_epoch=2, callbacks=[callback], verbose=0)
    seen = [number for epoch in epochs for number in epoch]
    assert len(set(seen)) == len(seen) >= 600 and seen[:200] == ids(reference)[:200]


@on(*BACKENDS)
def test_keras_gets_the_batch_that_it_asks_for_without_a_shuffle(numbers, folder):
    epochs, callback = spied(batches := numbers.loader(500).keras(BOTH, "y"))
    assert [batches[index][0]["id"][0] for index in (3, 0, 1, 1, -1)] == [1500, 0, 500, 500, 3000]
    model = two_inputs()
    model.fit(batches, epochs=2, callbacks=[callback], verbose=0)
    assert [sorted(epoch) for epoch in epochs] == [ALL, ALL]
    assert model.predict(batches, verbose=0)[:, 0].tolist() == ALL
