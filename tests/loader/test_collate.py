"""Expanding, padding and transforming batches."""

import numpy as np
import pytest

from dz.errors import ArgumentError
from tests.loader.stores import ids, least_memory, series, table
from tests.support import assert_same_batch, everything


@pytest.mark.parametrize("pipeline", [table(3000), series(3000), series(3000, stride=5), series(3000, stride=40)])
@pytest.mark.usefixtures("either_loops")
def test_a_compact_store_gives_the_rows_of_the_dense_one(small, build, pipeline):
    dense, compact = everything(build(pipeline)["train"]), build(pipeline, compact=True)["train"]
    assert_same_batch(everything(compact), dense)
    place = {number: row for row, number in enumerate(dense["id"].tolist())}
    least = least_memory(compact, 16, shuffle=True, rank=0, world_size=2)
    for options in ({}, {"shuffle": True}, {"shuffle": True, "memory": least}):
        batches = [batch for rank in range(2) for batch in compact.loader(16, rank=rank, world_size=2, **options)]
        assert sorted(ids(batches)) == sorted(place)
        for batch in batches:
            rows = [place[number] for number in batch["id"]]
            assert_same_batch(batch, {name: values[rows] for name, values in dense.items()})


def test_a_transform_runs_on_every_batch_with_its_own_random_numbers(numbers):
    def noisy(batch, rng):
        return {"id": batch["id"], "noise": rng.random(len(batch["id"]))}

    loader = numbers.loader(1000, transform=noisy, last_batch="pad")
    batches = [*loader, *loader, *numbers.loader(1000, transform=noisy, last_batch="pad", rank=1, world_size=2)]
    assert {tuple(batch) for batch in batches} == {("id", "noise", "mask")}
    assert len({batch["noise"][0] for batch in batches}) == len(batches)


@pytest.mark.parametrize("result", [None, {}, {"a": np.zeros(2), "b": np.zeros(3)}, {"a": 1}])
def test_a_transform_must_return_a_batch(numbers, result):
    with pytest.raises(ArgumentError, match="transform returned"):
        list(numbers.loader(8, transform=lambda batch, rng: result))
