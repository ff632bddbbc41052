"""A Lightning module that notes its batches. As a script, it fits on two ranks: STORE STRATEGY FOLDER."""

import json
import sys
from pathlib import Path

import lightning
import torch

import dz
from tests.loader.adapters.jobs import meet_through_a_file

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Noting(lightning.LightningModule):
    """`steps` has the ids of each training step, which go to a file for each rank too if there is a `folder`."""

    def __init__(self, make_batches=None, folder=None):
        super().__init__()
        self.layer, self.steps, self.make_batches, self.folder = torch.nn.Linear(24, 1), [], make_batches, folder

    def training_step(self, batch, index):
        batches = batch if isinstance(batch, list) else [batch]
        self.steps.append([row for each in batches for row in each["id"].reshape(-1).tolist()])
        return self.layer(torch.as_tensor(batches[0]["x"])).square().mean()

    def validation_step(self, batch, index):
        pass

    def train_dataloader(self):
        return self.make_batches()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def on_train_end(self):
        if self.folder:
            (Path(self.folder) / f"{self.global_rank}.json").write_text(json.dumps(self.steps))


def launch(dataset, strategy, folder, workers):
    """As a user's script does it: the loader is made, and looked at, before Lightning starts the ranks."""
    batches = dataset.loader(400, shuffle=True).torch()
    assert len(batches) == 8 and len(next(iter(batches))["id"]) == 400
    if workers:
        options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"}
        batches = torch.utils.data.DataLoader(batches, batch_size=None, **options)
    trainer = lightning.Trainer(devices=2, strategy=strategy, max_epochs=3, enable_checkpointing=False, **QUIET)
    trainer.fit(Noting(folder=folder), batches)


if __name__ in ("__main__", "__mp_main__"):
    meet_through_a_file()
if __name__ == "__main__":
    store, strategy, folder = sys.argv[1:]
    launch(dz.open(store)["train"], strategy, folder, workers=2 if strategy == "ddp_spawn" else 0)
