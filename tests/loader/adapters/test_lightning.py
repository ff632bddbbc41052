"""The real Lightning. Each test runs in processes of its own."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from dz.errors import DzWarning
from tests.loader.adapters.jobs import ENVIRONMENT, assert_whole_epochs, reference_steps, run_job
from tests.support import ROOT

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="lightning is not installed"),
    pytest.mark.timeout(900),  # Up to three processes import Lightning, which is slow on a busy machine.
]

ROWS = 499  # With 100 in a step, an epoch has five.


@pytest.fixture
def dataset(_numbers):
    return _numbers.subset(range(ROWS))


def noted(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_a_loader_made_before_lightning_starts_its_ranks_gives_every_row_once(_numbers, tmp_path, strategy):
    command = [sys.executable, "-m", "tests.loader.adapters.lightning_fit", _numbers._reader.store.url, strategy]
    environment = {**os.environ, **ENVIRONMENT, "MEETING": str(tmp_path / "meeting")}
    subprocess.run([*command, tmp_path], cwd=ROOT, env=environment, check=True, timeout=850)
    assert_whole_epochs(noted(tmp_path), 3001, 3)


def in_a_notebook(dataset, folder):
    from tests.loader.adapters.lightning_fit import launch

    launch(dataset, "ddp_notebook", folder, workers=2)


def test_ranks_that_are_forked_from_a_notebook_get_every_row_once(_numbers, tmp_path):
    run_job(1, in_a_notebook, _numbers, tmp_path)
    assert_whole_epochs(noted(tmp_path), 3001, 3)


def wrap(loader, form):
    from torch.utils.data import DataLoader

    if form == "numpy":
        return loader
    if form in ("bare", "reloaded"):
        return loader.torch()
    options = {"num_workers": 2 * ("workers" in form), "persistent_workers": "persistent" in form}
    if "stateful" in form:
        from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
    return DataLoader(loader.torch(), batch_size=None, **options)


def fit(make_batches, folder, checkpoint=None, validation=None, **options):
    """The ids of each step. A run that is not resumed saves `step-N` after every step, and `epoch-N` after each."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.loader.adapters.lightning_fit import QUIET, Noting

    saving = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    callbacks = [
        ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **saving),
        ModelCheckpoint(filename="epoch-{step}", save_on_train_epoch_end=validation is None, **saving),
    ]
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    options = {"max_epochs": 3, "devices": world_size, "strategy": "ddp" if world_size > 1 else "auto", **options}
    options |= {"enable_checkpointing": False} if checkpoint else {"callbacks": callbacks}
    model = Noting(make_batches)
    if validation:
        model.val_dataloader = validation
    else:
        options["limit_val_batches"] = 0
    lightning.Trainer(**QUIET, **options).fit(model, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
    return model.steps


def fit_and_resume(dataset, folder, form, checkpoints, options):
    batch_size = 100 // int(os.environ.get("WORLD_SIZE", 1))

    def make_batches():
        return wrap(dataset.loader(batch_size, shuffle=True), form)

    if form == "reloaded":
        options["reload_dataloaders_every_n_epochs"] = 1
    if options.pop("validates", False):
        # Its first pass is Lightning's sanity check, which stops after two batches.
        options["validation"] = lambda: dataset.loader(batch_size, shuffle=True).torch()
    return {checkpoint: fit(make_batches, folder, checkpoint, **options) for checkpoint in [None, *checkpoints]}


def assert_resumed_runs_go_on_as_unbroken(runs, expected):
    assert runs.pop(None) == expected
    for checkpoint, steps in runs.items():
        assert steps == expected[int(checkpoint.partition("-")[2]) :], checkpoint


FORMS = ["bare", "numpy", "reloaded", "loader", "persistent workers", "stateful", "stateful workers"]


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_run_has_the_batches_of_an_unbroken_one(dataset, tmp_path, form):
    """From the middle of an epoch, from its last batch, and from its end."""
    if "stateful" in form and not importlib.util.find_spec("torchdata"):
        pytest.skip("torchdata is not installed")
    (runs,) = run_job(1, fit_and_resume, dataset, tmp_path, form, ["step-8", "step-5", "epoch-5"], {})
    assert_resumed_runs_go_on_as_unbroken(runs, reference_steps(dataset, 100, 3))


@pytest.mark.parametrize(
    ("form", "limit", "validates"), [("bare", None, True), ("bare", 3, False), ("persistent workers", 3, True)]
)
def test_two_ranks_resume_with_validation_and_with_a_limit_on_batches(dataset, tmp_path, form, limit, validates):
    length = limit or 5
    checkpoints = [f"step-{length + 2}", f"step-{length}", f"epoch-{length}"]
    options = {"limit_train_batches": limit, "validates": validates}
    ranks = run_job(2, fit_and_resume, dataset, tmp_path, form, checkpoints, options)
    if not limit:
        assert_whole_epochs([runs[None] for runs in ranks], ROWS, 3)
    for rank, runs in enumerate(ranks):
        assert_resumed_runs_go_on_as_unbroken(runs, reference_steps(dataset, 50, 3, rank, 2, limit))


@pytest.mark.parametrize("form", ["bare", "workers"])
def test_a_run_that_counts_steps_resumes_with_the_batches_of_an_unbroken_one(dataset, tmp_path, form):
    options = {"max_steps": 15, "max_epochs": -1}
    (runs,) = run_job(1, fit_and_resume, dataset, tmp_path, form, ["step-8", "step-5", "epoch-5"], options)
    assert_resumed_runs_go_on_as_unbroken(runs, reference_steps(dataset, 100, 3))


def fit_two_loaders(dataset, folder):
    def make_batches():
        return [data.loader(100, shuffle=True).torch() for data in (dataset, dataset.subset(range(200)))]

    return {checkpoint: fit(make_batches, folder, checkpoint) for checkpoint in (None, "step-8", "epoch-5")}


def test_a_shorter_loader_beside_a_longer_one_resumes_too(dataset, tmp_path):
    (runs,) = run_job(1, fit_two_loaders, dataset, tmp_path)
    # Each of Lightning's epochs has two and a half passes over the shorter one.
    short = [ids for step, ids in enumerate(reference_steps(dataset.subset(range(200)), 100, 9)) if step % 6 < 5]
    expected = [first + second for first, second in zip(reference_steps(dataset, 100, 3), short, strict=True)]
    assert_resumed_runs_go_on_as_unbroken(runs, expected)


def fit_with(dataset, folder, batch_size, checkpoint, options):
    return fit(lambda: dataset.loader(batch_size, shuffle=True, **options).torch(), folder, checkpoint)


def test_with_virtual_ranks_a_run_of_two_ranks_resumes_on_one(dataset, tmp_path):
    ranks = run_job(2, fit_with, dataset, tmp_path, 50, None, {"virtual_ranks": 4})
    (resumed,) = run_job(1, fit_with, dataset, tmp_path, 100, "step-7", {"virtual_ranks": 4})
    assert resumed == [first + second for first, second in zip(*ranks, strict=True)][7:]


def test_resuming_with_larger_steps_warns_that_lightning_cuts_the_epoch_short(dataset, tmp_path):
    run_job(1, fit_with, dataset, tmp_path, 100, None, {})
    with pytest.raises(DzWarning, match="has 2 batches left, and Lightning takes only 1"):
        run_job(1, fit_with, dataset, tmp_path, 200, "step-2", {})


def fit_in_other_ways(dataset, folder):
    import torch

    loader = dataset.loader(100, shuffle=True)
    loader.set_epoch(7)
    steered = fit(loader.torch, folder)

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            batches = dataset.loader(100, shuffle=True).torch()
            while True:
                yield from batches

    return steered, fit(Endless, folder / "endless", max_steps=15)


def test_a_loader_that_its_user_steers_or_wraps_counts_its_own_epochs(dataset, tmp_path):
    ((steered, wrapped),) = run_job(1, fit_in_other_ways, dataset, tmp_path)
    expected = reference_steps(dataset, 100, 10)
    assert steered == expected[35:] and wrapped == expected[:15]
