"""A JAX job of two processes on loopback, each with three CPU devices. One job serves all the tests."""

import importlib.util
import multiprocessing
import os
import socket
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from dz.errors import ArgumentError, DzWarning
from tests.loader.stores import source

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")

ROWS = 999


def join(port, process):
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")
    import jax

    warnings.simplefilter("error", DzWarning)
    # Gloo would listen on the host's own address, and placing arrays needs no collectives.
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jax.devices()


def leave():
    import jax

    jax.distributed.shutdown()


def read_shards(dataset, devices, spec, options, epochs, state):
    """For each batch of `x`: the global shape, and the index and values of each shard in this process."""
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices())[devices], ("outer", "inner"))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    loader = dataset.loader(100, shuffle=True, **options)
    if state:
        loader.load_state_dict(state)
    batches = loader.jax(sharding=sharding)
    return [
        (batch["x"].shape, [(shard.index, np.asarray(shard.data)) for shard in batch["x"].addressable_shards])
        for _ in range(epochs)
        for batch in batches
    ]


@pytest.fixture(scope="module")
def read(_numbers):
    """`read(spec, ...)` runs an epoch in both processes, and returns the global batches of `x` without padding."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context, join, (port, process)) for process in range(2)]

    def read(spec, devices=((0, 1), (3, 4)), rows=ROWS, epochs=1, state=None, **options):
        arguments = _numbers.subset(range(rows)), np.array(devices), spec, options, epochs, state
        futures = [pool.submit(read_shards, *arguments) for pool in pools]
        batches = []
        for (shape, shards), (other_shape, other_shards) in zip(*(future.result() for future in futures), strict=True):
            assert shape == other_shape
            batch = np.full(shape, np.nan, "f4")
            for index, values in shards + other_shards:
                batch[index] = values
            for index, values in shards + other_shards:
                np.testing.assert_array_equal(batch[index], values, "Replicas differ.")
            batches.append(batch[batch.any(axis=1)])
        return batches

    yield read
    for future in [pool.submit(leave) for pool in pools]:
        future.result()
    for pool in pools:
        pool.shutdown()


def assert_every_row_once(batches, rows=ROWS):
    assert sorted(np.concatenate(batches).tolist()) == sorted(source(rows)["x"].tolist())


@pytest.mark.parametrize("spec", [[("outer", "inner")], ["outer"], ["outer", "inner"]], ids=str)
def test_the_ranks_batches_make_one_global_array(read, spec):
    batches = read(spec, last_batch="pad")
    assert [len(batch) for batch in batches] == [200, 200, 200, 200, 199]
    assert_every_row_once(batches)


@pytest.mark.parametrize("virtual_ranks", [None, 4])
def test_each_epoch_has_a_new_order_and_a_state_gives_the_batches_that_follow(read, _numbers, virtual_ranks):
    options = {"last_batch": "pad", "virtual_ranks": virtual_ranks}
    unbroken = read(["outer"], epochs=2, **options)
    assert_every_row_once(unbroken[5:])
    assert not np.array_equal(unbroken[0], unbroken[5])
    stopped = _numbers.subset(range(ROWS)).loader(100, shuffle=True, rank=0, world_size=2, **options)
    list(stopped)
    resumed = read(["outer"], epochs=2, state=stopped.state_dict(batches=2), **options)
    np.testing.assert_array_equal(np.concatenate(resumed), np.concatenate(unbroken[2:]))


def test_last_batches_are_kept_only_if_they_have_one_size_on_all_ranks(read):
    assert_every_row_once(read(["outer"], rows=998), 998)
    with pytest.raises(ArgumentError, match=r'99 rows and others 100.*last_batch="pad"'):
        read(["outer"])


@pytest.mark.parametrize("spec", [[], ["inner"], [None, "outer"]], ids=str)
def test_processes_that_hold_the_same_rows_must_read_the_same_batches(read, spec):
    with pytest.raises(ArgumentError, match="rank=0, world_size=1"):
        read(spec, last_batch="pad")
    assert_every_row_once(read(spec, last_batch="pad", rank=0, world_size=1))


def test_processes_whose_rows_overlap_in_part_are_refused(read):
    with pytest.raises(ArgumentError, match="some of the same rows"):
        read(["inner"], devices=[[0, 1, 4], [2, 3, 5]], last_batch="pad")


def test_a_loader_of_all_rows_warns_that_a_global_batch_would_repeat_them(read):
    with pytest.raises(DzWarning, match="world_size=1"):
        read(["outer"], last_batch="pad", world_size=1)
