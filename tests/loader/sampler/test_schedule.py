"""Dividing an epoch among ranks and steps."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dz.errors import ArgumentError
from dz.loader.sampler.schedule import Batching, Position, Schedule

batchings = st.builds(Batching, st.integers(1, 5), st.integers(1, 9), st.sampled_from(["keep", "drop", "pad"]))


@settings(max_examples=300)
@given(st.integers(0, 200), st.lists(st.tuples(batchings, st.integers(0, 12)), min_size=1, max_size=4))
def test_every_draw_comes_once_however_the_batching_changes(count, legs):
    position, seen = Position(), []
    for number, (batching, steps) in enumerate(legs, 1):
        try:
            schedule, first = position.resume(count, batching)
        except ArgumentError:
            left = count - len(seen)
            assert batching.last_batch == "keep"
            assert -(-left // (batching.world_size * batching.batch_size)) * batching.world_size > left
            return
        last = schedule.steps if number == len(legs) else min(schedule.steps, first + steps)
        for rank in range(batching.world_size):
            for step in range(first, last):
                batch = [
                    draw for start, stop in schedule.rank_intervals(rank, step, step + 1) for draw in range(start, stop)
                ]
                assert len(batch) == schedule.batch_rows(rank, step) <= batching.batch_size
                assert len(batch) >= {"keep": 1, "drop": batching.batch_size, "pad": 0}[batching.last_batch]
                seen += batch
        position = position.after(batching, last - first)
    assert len(set(seen)) == len(seen) and set(seen) <= set(range(count))
    assert count - len(seen) < (batching.world_size * batching.batch_size if batching.last_batch == "drop" else 1)


def test_five_rows_give_two_ranks_two_batches_each():
    schedule = Schedule.of([(0, 5)], Batching(2, 2, "keep"))
    assert [[schedule.batch_rows(rank, step) for step in range(schedule.steps)] for rank in range(2)] == [
        [2, 1],
        [1, 1],
    ]
