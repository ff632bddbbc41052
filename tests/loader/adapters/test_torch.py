import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, DzWarning, UnknownNameError
from tests.loader.stores import ids, loader_threads, series, table
from tests.support import assert_same_batch, everything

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
@pytest.mark.filterwarnings("ignore:.* gave no window")
def test_a_compact_store_is_expanded_on_the_device_bit_for_bit(small, build, pipeline, device, monkeypatch):
    expected, compact = everything(build(pipeline)["train"])["x"], build(pipeline, compact=True)["train"]
    monkeypatch.delattr("dz.steps.expressions.Expansion.fill")
    batches = list(compact.loader(96, last_batch="pad").torch("x", "mask", device=device))
    x, mask = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
    assert x[mask].tobytes() == expected.tobytes() and x.shape[1:] == expected.shape[1:] and not x[~mask].any()


@devices
@pytest.mark.filterwarnings("ignore:.* joined into a field")
def test_products_of_float64_and_missing_values_are_expanded_as_on_the_host(build, device):
    columns = {"a": np.array([1e200, np.nan, 1e-21, -0.0, np.inf, 1 / 3]), "b": np.arange(6) / 7}
    pipeline = dz.from_numpy(columns).polynomial(["a", "b"], 3).select(x=["b", "polynomial"])
    ((x,),) = build(pipeline, compact=True)["train"].loader(6).torch("x", device=device)
    np.testing.assert_array_equal(x.cpu().numpy(), everything(build(pipeline)["train"])["x"], strict=True)


@devices
def test_every_kind_of_number_arrives_unchanged(device):
    columns = {dtype: np.arange(6).astype(dtype) for dtype in ("?", "u1", "u2", "u8", "i1", "i8", "f2", "f8", "c8")}
    dataset = dz.from_numpy(columns).dataset()
    (batch,) = dataset.loader(6).torch(device=device)
    assert_same_batch({name: tensor.cpu().numpy() for name, tensor in batch.items()}, everything(dataset))


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_pytorchs_default_device_changes_nothing(build, default):
    compact = build(table(50), compact=True)["train"]
    with torch.device(default):
        ((x,),) = compact.loader(50).torch("x", device="cpu")
    np.testing.assert_array_equal(x, everything(compact)["x"])


def test_copies_to_a_device_other_than_cuda_block(build, monkeypatch):
    """As for "mps", where a copy that does not block may read a temporary after it is freed."""
    copies, to = [], torch.Tensor.to

    def noted(tensor, *args, **options):
        copies.append(options.get("non_blocking", False))
        return to(tensor, *args, **options)

    compact = build(table(50), compact=True)["train"]
    monkeypatch.setattr(torch.Tensor, "to", noted)
    ((x,),) = compact.loader(50).torch("x", device="meta")
    assert x.is_meta and copies and not any(copies)


def test_products_of_float64_are_left_to_the_host_for_apples_gpus(build, caplog):
    pipeline = dz.from_numpy({"single": np.ones(3, "f4"), "double": np.ones(3) / 3})
    with caplog.at_level("INFO", "dz.loader.adapters"):
        for column in ("single", "double"):
            store = build(pipeline.polynomial([column], 2).select(**{f"of_{column}": ["polynomial"]}), compact=True)
            store["train"].loader(3).torch(device="mps")
    assert [line for line in caplog.messages if "expands" in line] == ['PyTorch expands "of_single" on mps.']


@devices
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_lists_are_nested_tensors_or_padded_and_sparse_fields_are_csr(build, device):
    rows = [[5, 6, 7], [], [8], [], [], []]
    hot = dz.from_numpy({"tokens": dz.Ragged.from_rows(rows), "x": np.array(list("abcabd"))}).one_hot("x")
    dataset = build(hot, compact=True)["train"]
    batches = list(dataset.loader(3, sparse=["x"]).torch("tokens", "x", device=device))
    assert {(tokens.layout, x.layout) for tokens, x in batches} == {(torch.jagged, torch.sparse_csr)}
    assert [row.tolist() for tokens, _ in batches for row in tokens.unbind()] == rows
    assert torch.cat([x.to_dense() for _, x in batches]).tolist() == np.eye(4)[[0, 1, 2, 0, 1, 3]].tolist()
    (mask,), _ = dataset.loader(3, pad=0).torch("tokens_mask", device=device)
    assert mask.tolist() == [[True] * 3, [False] * 3, [True, False, False]]
    if device == "cpu":
        first, _ = DataLoader(dataset.loader(3, sparse=["x"]).torch(), batch_size=None, num_workers=1)
        assert [row.tolist() for row in first["tokens"].unbind()] == rows[:3]
        assert first["x"].to_dense().tolist() == np.eye(4)[:3].tolist()


def keep_busy():
    """Queue some milliseconds of work on the current stream."""
    square = torch.ones(4096, 4096, device="cuda")
    square @ square


@needs_gpu
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_gpu_that_lags_behind_the_loop_reads_the_right_rows(small, build, compact, own_stream):
    expected = everything(build(table(6000))["train"])["x"]
    batches = build(table(6000), compact=compact)["train"].loader(50, shuffle=True).torch("x", "id", device="cuda")
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        found = torch.full(expected.shape, np.nan, device="cuda")
        for x, number in batches:
            keep_busy()
            found[number] = x
        assert found.cpu().numpy().tobytes() == expected.tobytes()


@needs_gpu
def test_a_gpu_that_is_ahead_of_the_copies_waits_for_them():
    values = np.arange(24 << 22, dtype="i4").reshape(24, -1)
    batches = dz.from_numpy({"x": values}).dataset().loader(2).torch("x", device="cuda")
    assert torch.cat([x[:, -1].clone() for (x,) in batches]).tolist() == values[:, -1].tolist()


@needs_gpu
def test_batches_do_not_pile_up_on_a_gpu_that_lags_behind_the_loop():
    batches = dz.from_numpy({"x": np.ones((100, 1 << 20), "u1")}).dataset().loader(1).torch("x", device="cuda")
    addresses = set()
    for (x,) in batches:
        keep_busy()
        addresses.add(x.data_ptr())
    assert len(addresses) <= 16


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


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_data_loader_that_would_batch_the_batches_warns_once(numbers, context, tmp_path):
    workers = {"num_workers": 2 if context == "fork" else 1, "multiprocessing_context": context} if context else {}
    # Through a file, since a forked worker warns in its own process.
    with warnings.catch_warnings(), open(tmp_path / "warnings", "a") as log:
        warnings.simplefilter("always", DzWarning)
        warnings.showwarning = lambda message, *_: print(message, file=log, flush=True)
        assert [x.shape for (x,) in DataLoader(numbers.loader(4000).torch("x"), **workers)] == [(1, 3001, 24)]
    assert (tmp_path / "warnings").read_text().count("Pass batch_size=None") == 1


@pytest.mark.parametrize("options", [{"batch_size": None}, {"collate_fn": lambda batches: batches[0]}])
def test_a_data_loader_that_leaves_the_batches_alone_does_not_warn(numbers, options):
    (x,) = next(iter(DataLoader(numbers.loader(8).torch("x"), **options)))
    assert x.shape == (8, 24)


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
