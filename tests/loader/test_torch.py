import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, UnknownNameError
from tests.loader.stores import ids, loader_threads, series, table
from tests.support import everything

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.set_vital. is deprecated")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@devices
def test_a_model_learns_from_two_whole_epochs(numbers, device):
    torch.manual_seed(0)
    model = torch.nn.Linear(40, 40).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    batches = numbers.loader(64, shuffle=True).torch("sparse", "id", device=device)
    for _ in range(2):
        seen = []
        for x, number in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), number % 40).backward()
            optimizer.step()
            seen += number.tolist()
        assert sorted(seen) == list(range(3001)) and len(batches) == 47
    assert model(torch.eye(40, device=device)).argmax(1).tolist() == list(range(40))


def test_tensors_share_the_memory_of_the_batch(numbers):
    made = []
    loader = numbers.loader(4000, transform=lambda batch, rng: made.append(batch) or batch)
    (batch,) = loader.torch()
    assert list(batch) == ["id", "x", "sparse", "y"] and batch["x"].data_ptr() == made[0]["x"].ctypes.data


def test_a_transform_may_return_any_array_and_new_fields(numbers):
    loader = numbers.loader(5, transform=lambda batch, rng: {"turned": batch["id"].astype(">i4")[::-1]})
    assert next(iter(loader.torch("turned")))[0].tolist() == [4, 3, 2, 1, 0]
    with pytest.raises(UnknownNameError, match='"turned"'):
        next(iter(loader.torch("id")))


@devices
@pytest.mark.parametrize("pipeline", [table(700), series(700)])
def test_a_compact_store_is_expanded_on_the_device_bit_for_bit(small, build, pipeline, device, monkeypatch):
    expected, compact = everything(build(pipeline)["train"])["x"], build(pipeline, compact=True)["train"]
    monkeypatch.delattr("dz.steps.expand.Expansion.fill")
    batches = list(compact.loader(96, last_batch="pad").torch("x", "mask", device=device))
    x, mask = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
    assert x[mask].tobytes() == expected.tobytes() and x.shape[1:] == expected.shape[1:] and not x[~mask].any()


def test_what_pytorch_cannot_take_is_refused_by_name(numbers):
    dataset = dz.from_numpy({"n": np.arange(2), "city": np.array(["a", "b"]), "at": np.zeros(2, "M8[s]")}).dataset()
    with pytest.raises(ArgumentError, match=r'"city" holds text.*encode'):
        dataset.loader(2).torch()
    with pytest.raises(ArgumentError, match=r'"at" holds datetimes.*time_features'):
        dataset.loader(2).torch("n", "at")
    assert len(list(dataset.loader(2).torch("n"))) == 1
    with pytest.raises(ArgumentError, match='"mask"'):
        numbers.loader(8, last_batch="pad").torch("x")
    with pytest.raises(ArgumentError, match="device"):
        numbers.loader(8).torch(device="gpu")


def test_ten_rows_in_four_workers_are_five_batches(numbers):
    batches = DataLoader(numbers.subset(range(10)).loader(2).torch("id"), batch_size=None, num_workers=4)
    assert [batch.tolist() for (batch,) in batches] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_give_the_loaders_own_order_epoch_after_epoch(numbers, context, persistent):
    options = {"shuffle": True, "rank": 1, "world_size": 3}
    reference, loader = numbers.loader(200, **options), numbers.loader(200, **options)
    epochs = [ids(reference) for _ in range(4)]
    workers = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": persistent}
    batches = DataLoader(loader.torch("id"), batch_size=None, **workers)

    def epoch():
        return [number for (batch,) in batches for number in batch.tolist()]

    assert [epoch(), epoch()] == epochs[:2]
    with pytest.raises(ArgumentError, match="batches="):
        loader.state_dict()
    state = loader.state_dict(batches=3)
    assert ids(loader) == epochs[2] and epoch() == epochs[3]
    loader.set_epoch(0)
    assert epoch() == epochs[0]
    loader.load_state_dict(state)
    assert [epoch(), epoch()] == [epochs[1][600:], epochs[2]]


def test_a_peek_through_workers_cannot_put_a_rank_out_of_step(numbers):
    loader = numbers.loader(10, shuffle=True, rank=0, world_size=2)
    batches = DataLoader(loader.torch("id"), batch_size=None, num_workers=2)
    next(iter(batches))
    with pytest.raises(ArgumentError, match="set_epoch"):
        next(iter(batches))
    loader.set_epoch(0)
    assert len(list(batches)) == len(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [3, 7, None])
def test_a_stateful_data_loader_resumes(numbers, workers, steps):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        return stateful(numbers.loader(450, shuffle=True).torch(), batch_size=None, num_workers=workers)

    reference = numbers.loader(450, shuffle=True)
    epochs = [ids(reference) for _ in range(4)]
    first, second = make(), make()
    assert ids(first) == epochs[0]
    seen = ids(itertools.islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert seen + (ids(second) if steps else []) == epochs[1]
    assert ids(second) == epochs[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_works_in_a_plain_data_loader_with_any_sampler(numbers, workers):
    order = torch.randperm(3001, generator=torch.Generator().manual_seed(0))[:300]
    batches = list(DataLoader(numbers, 64, sampler=order, num_workers=workers))
    assert ids(batches) == order.tolist()
    np.testing.assert_array_equal(batches[0]["x"], numbers[order[:64]]["x"])
    assert numbers[order[0]]["id"] == order[0] and not loader_threads()


BUSY = """
import dz, sys, time, torch
def transform(batch, rng):
    until = time.monotonic() + 1.5
    while time.monotonic() < until:
        torch.ones(50, 50) @ torch.ones(50, 50)
    return batch
for _ in (batches := iter(dz.open(sys.argv[1])["train"].loader(8, transform=transform, threads=1).torch("x"))):
    time.sleep(0.05)
    break
"""


@pytest.mark.parametrize("ending", ["", "del batches"], ids=["epoch open", "epoch dropped"])
def test_the_exit_is_clean_while_a_transform_is_inside_pytorch(numbers, ending):
    done = subprocess.run([sys.executable, "-c", BUSY + ending, numbers._reader.store.url], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


DDP = """
import dz, json, sys, torch.distributed.nn
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(24, 1))
optimizer, epochs = torch.optim.SGD(model.parameters(), 0.1), []
batches = dz.open(sys.argv[1])["train"].loader(100, shuffle=True).torch("x", "id")
for _ in range(2):
    epochs.append([])
    for x, number in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        epochs[-1] += number.tolist()
print(json.dumps([epochs, model.module.weight.tolist()]))
del model
torch.distributed.destroy_process_group()
"""


def test_two_real_ranks_train_together_on_an_uneven_number_of_rows(numbers, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-c", DDP, numbers._reader.store.url, tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(2)]
    try:
        (ours, weights), (theirs, other) = (json.loads(rank.communicate(timeout=200)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert weights == other and ours[0] != ours[1]
    assert [sorted(a + b) for a, b in zip(ours, theirs, strict=True)] == [list(range(3001))] * 2
