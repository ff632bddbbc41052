"""Both runners give results in order and the earliest error, however items are grouped into tasks."""

import pytest

import dz
from dz.execute.runner import Cluster, Threads


@pytest.fixture(params=["threads", "cluster"])
def runner(request):
    return Threads() if request.param == "threads" else Cluster(request.getfixturevalue("client"))


@pytest.mark.parametrize("ahead", [1, 8, 512])
def test_results_come_in_order_and_each_is_reported_once(runner, ahead):
    reported = []
    assert list(runner.map(lambda item: -item, range(150), reported.append, ahead)) == [-item for item in range(150)]
    assert sorted(reported) == list(range(-149, 1))


def test_the_earliest_error_is_raised_with_its_cause(runner):
    def task(item):
        if item >= 777:
            raise dz.SourceError(f"item {item}") from KeyError(item)

    with pytest.raises(dz.SourceError, match="item 777") as caught:
        list(runner.map(task, range(3000), lambda result: None, 512))
    assert caught.value.__cause__.args == (777,)


def test_short_items_share_tasks(client, monkeypatch):
    tasks, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *args, **options: tasks.append(1) or submit(*args, **options))
    assert sum(Cluster(client).map(abs, range(5000), lambda result: None, 512)) == sum(range(5000))
    assert len(tasks) < 1000
