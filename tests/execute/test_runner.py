"""Both runners give results in order and the earliest error, however items are grouped into tasks."""

import time
from types import SimpleNamespace

import dask
import pytest

import dz
from dz.execute import job
from dz.execute import runner as runner_module
from dz.execute.runner import Cluster, Threads
from dz.execute.tasks import LazyItems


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


def test_results_that_are_ahead_of_a_slow_task_stay_on_the_workers(client, monkeypatch):
    def task(item):
        time.sleep(0.5 if item == 0 else 0)
        return item, bytes(1000)

    monkeypatch.setattr(runner_module, "_MOST_WAITING_BYTES", 1500)
    fetched = []
    results = Cluster(client).map(task, range(6), lambda result: fetched.append(result[0]), 4)
    assert [item for item, _ in results] == list(range(6))
    assert fetched.index(0) <= 2


@pytest.fixture
def lone_scheduler():
    """A client whose cluster has no worker."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False, timeout=5) as client,
    ):
        yield client


def test_a_cluster_with_no_worker_says_so_and_ends_in_time(lone_scheduler, monkeypatch, caplog):
    monkeypatch.setattr(runner_module, "_LOOK_SECONDS", 0.02)
    with dask.config.set({"dz.no-workers-timeout": "2 s"}), pytest.raises(dz.DzError, match="has had no worker"):
        list(Cluster(lone_scheduler).map(abs, range(3), lambda result: None, 8))
    assert "has no worker" in caplog.text


def test_a_scheduler_that_is_lost_gives_a_dz_error(lone_scheduler):
    cluster = lone_scheduler.cluster

    def item(index):
        if index == 2:
            cluster.sync(cluster.scheduler.close)
        return index

    runner = Cluster(lone_scheduler)
    with pytest.raises(dz.DzError, match="cluster went away"):
        list(runner.map(abs, LazyItems(3, item), lambda result: None, 8))
    with pytest.raises(dz.DzError, match="cluster went away"):
        runner.check_workers([])


@pytest.mark.parametrize(
    ("terabytes", "per_thread", "may_raise", "expected"),
    [(1, 4e9, True, 256), (2, 4e9, True, 512), (10, 4e9, True, 2048), (10, 1e9, True, 512), (10, 4e9, False, 256)],
)
def test_a_tasks_default_memory_follows_the_input_and_the_workers(terabytes, per_thread, may_raise, expected):
    runner = SimpleNamespace(memory_per_thread=lambda: per_thread)
    request = SimpleNamespace(memory=256_000_000, may_raise_memory=may_raise, runner=runner)
    listing = SimpleNamespace(parts=[SimpleNamespace(files=[SimpleNamespace(size=terabytes * 10**12)])])
    assert job._task_memory(request, listing) == expected * 1_000_000


def test_a_cluster_tells_the_memory_of_a_thread(client):
    limits = [worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()]
    assert Cluster(client).memory_per_thread() == min(limits)
