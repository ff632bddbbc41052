"""A data CSV and a label CSV, expanded 30 times, into PyTorch on two ranks, which stop mid-epoch and resume."""

import os
import sys
import tempfile

import inputs
import torch
import torch.distributed as dist
import torch.distributed.nn  # Left for DDP to import, it keeps the group alive, whose threads can abort the exit.

import dz

RANKS = 2


def run_rank(rank, path, work, epochs, interrupt):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{work}/meet-{interrupt}", rank=rank, world_size=RANKS)
    train(rank, path, work, epochs, interrupt)
    dist.destroy_process_group()  # Only now that the model, which also holds the group, is gone.


def train(rank, path, work, epochs, interrupt):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dz.open(path)
    # The loader takes its rank from torch.distributed, and gives every rank the same number of batches.
    loader = store["train"].loader(1024, shuffle=True, memory="256MB")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(*store.fields["x"].shape, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.8)
    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, f"{work}/checkpoint.pt"
    if os.path.exists(checkpoint):
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for _ in range(loader.epoch, 1 if interrupt else epochs):
        for step, (x, y) in enumerate(loader.torch("x", "y"), 1):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).backward()
            optimizer.step()
            if interrupt and step >= len(loader) // 2:
                if rank == 0:  # One rank's state serves all.
                    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                break

    with torch.no_grad():
        batches = store["val"].loader(1024, memory="256MB").torch("x", "y")
        right = sum(int(((model.module(x)[:, 0] > 0) == y).sum()) for x, y in batches)
    dist.all_reduce(totals := torch.tensor([right, loader.stats.rows]))
    if rank == 0:
        right, rows = totals.tolist()
        what = "stopped after" if interrupt else "resumed for"
        print(f"{what} {rows:,} rows: validation accuracy {right / len(store['val']):.3f}", flush=True)


if __name__ == "__main__":
    arguments = inputs.parser(__doc__, "20MB").parse_args()
    folder = inputs.folder(arguments, "two-ranks")
    inputs.write_table(f"{folder}/data.csv", arguments.size, f"{folder}/labels.csv")
    store = (
        dz.zip(dz.read_csv(f"{folder}/data.csv"), dz.read_csv(f"{folder}/labels.csv"))
        .target("label")
        .split({"train": 0.9, "val": 0.1})
        .impute(dz.numeric())
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .select(x=dz.features(), y="label")
        .write(f"{folder}/table.zarr", "overwrite")
    )
    print(store, flush=True)
    with tempfile.TemporaryDirectory() as work:
        for interrupt in (True, False):
            torch.multiprocessing.spawn(run_rank, (store.path, work, arguments.epochs, interrupt), RANKS)
