"""Runs functions as the ranks of a PyTorch job on loopback. They are forked from a process that has the imports."""

import functools
import gc
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

from dz.errors import DzWarning

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",  # It is never used: see `meet_through_a_file`.
    "OMP_NUM_THREADS": "1",
}
_IMPORTS = ["accelerate", "lightning", "torchdata.stateful_dataloader", "transformers.trainer", "torch._dynamo"]
_IMPORTS += ["transformers.models.gpt2.modeling_gpt2"]


def meet_through_a_file():
    """Have ranks meet in the file `$MEETING`. PyTorch's usual server for that listens on every interface."""
    import torch.distributed

    def start(*args, init=torch.distributed.init_process_group, **options):
        place = {"rank": int(os.environ["LOCAL_RANK"]), "world_size": 2}
        init(*args, **{**options, **place, "init_method": f"file://{os.environ['MEETING']}"})

    torch.distributed.init_process_group = start


def _as_rank(function, args, rank, world_size, meeting):
    gc.freeze()  # Trainers collect garbage, and so would copy every page of the process that this was forked from.
    os.environ.update(ENVIRONMENT, MEETING=meeting)
    if world_size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    import torch

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", DzWarning)
    meet_through_a_file()
    return function(*args)


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in _IMPORTS if importlib.util.find_spec(name.partition(".")[0])])
    return context


def run_job(world_size, function, *args):
    """What `function(*args)` returns on each rank. The ranks have the environment that torchrun gives."""
    pools = [ProcessPoolExecutor(1, _context()) for _ in range(world_size)]
    with tempfile.TemporaryDirectory() as folder:
        processes = [pool.submit(os.getpid).result() for pool in pools]
        futures = [
            pool.submit(_as_rank, function, args, rank, world_size, f"{folder}/meeting")
            for rank, pool in enumerate(pools)
        ]
        done, waiting = wait(futures, 850, FIRST_EXCEPTION)
        for future, process in zip(futures, processes, strict=True):
            if future in waiting:
                os.kill(process, 9)  # It would wait for the rank that failed.
        for pool in pools:
            pool.shutdown()
    for future in done:
        future.result()
    return [future.result() for future in futures]


def reference_steps(dataset, batch_size, epochs, rank=0, world_size=1, limit=None, **options):
    """The ids of each step of a bare loop over a shuffled loader."""
    loader = dataset.loader(batch_size, shuffle=True, rank=rank, world_size=world_size, **options)
    return [ids for _ in range(epochs) for ids in [batch["id"].tolist() for batch in loader][:limit]]


def assert_whole_epochs(steps_of_ranks, rows, epochs):
    """Equal step counts, every row once in each epoch over all ranks, and a new order in each."""
    (steps,) = {len(steps) for steps in steps_of_ranks}
    length, orders = steps // epochs, set()
    assert steps == length * epochs
    for first in range(0, steps, length):
        order = [row for taken in steps_of_ranks for ids in taken[first : first + length] for row in ids]
        assert sorted(order) == list(range(rows))
        orders.add(tuple(order))
    assert len(orders) == epochs
