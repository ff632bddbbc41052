"""The real accelerate, Hugging Face Trainer and torchdata, on two ranks unless a test says otherwise."""

import importlib.util
import itertools

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, DzWarning
from tests.loader.adapters.jobs import assert_whole_epochs, reference_steps, run_job
from tests.loader.stores import ids
from tests.support import ROOT

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"{name} is not installed")
    for name in ("accelerate", "torchdata", "transformers")
]
pytestmark.append(pytest.mark.timeout(900))

ROWS = 490  # With 100 in a step, an epoch has five.


@pytest.fixture
def dataset(_numbers):
    return _numbers.subset(range(ROWS))


def steps(batches, epochs=1):
    return [batch["id"].tolist() for _ in range(epochs) for batch in batches]


def start_accelerator(**data_options):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**data_options))


def prepared(accelerator, loader, **options):
    from torch.utils.data import DataLoader

    return accelerator.prepare(DataLoader(loader.torch(), batch_size=None, **options))


def in_a_data_loader(dataset, workers):
    loader, resumed = (dataset.loader(50, shuffle=True) for _ in range(2))
    accelerator = start_accelerator()
    batches = prepared(accelerator, loader, num_workers=workers)
    assert len(batches) == 5
    unbroken = steps(batches, 3)

    # As accelerate's manual resumes.
    batches = prepared(accelerator, resumed, num_workers=workers)
    batches.set_epoch(1)
    assert steps(accelerator.skip_first_batches(batches, 2)) + steps(batches) == unbroken[7:]

    # By the loader's own state, which is that of the rank that reads.
    batches.set_epoch(1)
    assert steps(itertools.islice(batches, 2)) == unbroken[5:7]
    if accelerator.is_main_process:
        loader.load_state_dict(resumed.state_dict(batches=2 if workers else None))
    assert steps(prepared(accelerator, loader, num_workers=workers), 2) == unbroken[7:]
    return unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_that_accelerate_prepares_gives_every_row_once_and_resumes(dataset, workers):
    assert_whole_epochs(run_job(2, in_a_data_loader, dataset, workers), ROWS, 3)


def as_it_is(dataset, folder):
    accelerator = start_accelerator()
    batches = accelerator.prepare(dataset.loader(50, shuffle=True).torch(device=accelerator.device))
    accelerator.register_for_checkpointing(batches)
    unbroken = steps(batches)
    for step, batch in enumerate(batches):
        unbroken.append(batch["id"].tolist())
        if step == 1:
            accelerator.save_state(folder)
    unbroken += steps(batches)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    assert steps(batches, 2) == unbroken[7:]
    return unbroken


def test_batches_that_accelerate_leaves_as_they_are_resume_from_its_checkpoint(dataset, tmp_path):
    assert_whole_epochs(run_job(2, as_it_is, dataset.subset(range(489)), tmp_path), 489, 3)


def with_stateful_data_loader(dataset):
    accelerator = start_accelerator(use_stateful_dataloader=True)
    first, second = (
        prepared(accelerator, dataset.loader(100 // accelerator.num_processes, shuffle=True)) for _ in "12"
    )
    unbroken = steps(first)
    for step, batch in enumerate(first):
        unbroken.append(batch["id"].tolist())
        if step == 1:
            state = first.state_dict()
    unbroken += steps(first)
    if accelerator.is_main_process:
        second.load_state_dict(state)
    assert steps(second, 2) == unbroken[7:]
    return unbroken


@pytest.mark.parametrize("world_size", [1, 2])
def test_accelerates_stateful_data_loader_resumes_though_it_reads_ahead(dataset, world_size):
    assert_whole_epochs(run_job(world_size, with_stateful_data_loader, dataset), ROWS, 3)


def with_uneven_shares(dataset):
    import warnings

    accelerator = start_accelerator()
    with warnings.catch_warnings(record=True, action="always", category=DzWarning) as caught:
        kept = ids(prepared(accelerator, dataset.loader(50, shuffle=True)))
    padded = prepared(accelerator, dataset.loader(50, shuffle=True, last_batch="pad", virtual_ranks=4))
    real = [batch["id"][batch["mask"]].tolist() for batch in padded]
    with pytest.raises(ArgumentError, match=r"dispatch_batches=False.*no DataLoader"):
        list(prepared(start_accelerator(dispatch_batches=False), dataset.loader(50)))
    return kept, [str(warning.message) for warning in caught], real


def test_a_last_step_that_accelerate_fills_up_is_warned_of_and_padding_avoids_it(dataset):
    odd = dataset.subset(range(489))
    (kept, (message,), real), (other_kept, _, other_real) = run_job(2, with_uneven_shares, odd)
    assert len(kept + other_kept) == 490 and set(kept + other_kept) == set(range(489))
    assert "fills it up with 1 that" in message and 'last_batch="pad"' in message
    assert [a + b for a, b in zip(real, other_real, strict=True)] == reference_steps(odd, 100, 1, virtual_ranks=4)


def with_torchdata(dataset, workers):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    made = (dataset.loader(50, shuffle=True).torch() for _ in range(2))
    first, second = (StatefulDataLoader(each, batch_size=None, num_workers=workers) for each in made)
    torch.distributed.init_process_group("gloo")
    unbroken = steps(first)
    for step, batch in enumerate(first):
        unbroken.append(batch["id"].tolist())
        if step == 2:
            second.load_state_dict(first.state_dict())
    unbroken += steps(first)
    assert steps(second, 2) == unbroken[8:]
    return unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_gives_every_row_once_on_two_ranks_and_resumes(dataset, workers):
    assert_whole_epochs(run_job(2, with_torchdata, dataset, workers), ROWS, 3)


def token_rows(count):
    """Each row's first token is its number."""
    tokens = (np.arange(count)[:, None] + np.arange(4)) % 512
    return dz.from_numpy({"input_ids": tokens, "labels": tokens}).dataset()


def streaming_trainer():
    """The class that the manual shows."""
    manual = (ROOT / "docs/trainers.md").read_text()
    (block,) = [block for block in manual.split("```") if "class StreamingTrainer" in block]
    names = {}
    exec(block.partition("\n")[2].partition("\n\n\nloader =")[0], names)
    return names["StreamingTrainer"]


def train(form, folder, checkpoint=None):
    import transformers

    config = transformers.GPT2Config(vocab_size=512, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model, seen = transformers.GPT2LMHeadModel(config), []
    model.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(inputs["input_ids"][:, 0].tolist()) if model.training else None,
        with_kwargs=True,
    )
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 1, "use_cpu": True}
    options |= {"disable_tqdm": True, "report_to": []}
    if checkpoint:
        options["save_strategy"] = "no"
    loader = token_rows(ROWS).loader(50, shuffle=True)
    kind, extras, unseen = streaming_trainer(), {}, token_rows(22)
    if form != "subclass":
        kind = transformers.Trainer
    if form == "collator":
        options |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
        extras, unseen = {"data_collator": lambda batches: batches[0]}, unseen.loader(4).torch()
    trainer = kind(model, transformers.TrainingArguments(folder, **options), train_dataset=loader.torch(), **extras)
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    if not checkpoint:
        assert trainer.predict(unseen).label_ids[:, 0].tolist() == list(range(22))
    trainer.accelerator.wait_for_everyone()
    return seen, loader.stats.batches


def train_and_resume(form, folder):
    unbroken, _ = train(form, folder)
    # An epoch has three updates, of two, two and one batches.
    for checkpoint, batches_done in {3: 5, 5: 9}.items():
        seen, batches_read = train(form, folder, checkpoint)
        assert seen == unbroken[batches_done:]
        assert form != "subclass" or batches_read == len(seen)
    return unbroken


@pytest.mark.parametrize("form", ["subclass", "collator"])
def test_the_trainer_gives_every_row_once_and_resumes_exactly(tmp_path, form):
    assert_whole_epochs(run_job(2, train_and_resume, form, tmp_path), ROWS, 3)


def test_a_trainer_that_would_batch_the_batches_warns_with_the_form_that_is_right(tmp_path):
    with pytest.raises(DzWarning, match=r"batch_size=8.*get_train_dataloader"):
        run_job(1, train, "plain", tmp_path)
