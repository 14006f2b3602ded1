"""Passes no ckpt_path, and has a new folder in each run. It stands still when a test must look."""

import os
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import nvres
from nvres.rank.runtime import get_runtime
from nvres.training.lightning import Callback
from nvres.training.trainers import adapter as trainers
from tests.support.jobs import idle, say

GENERATION = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
trainers.STALLED_SAVE_SECONDS = 1.5


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_train_start(self):
        self.first = self.global_step
        say(start=self.first)
        self.trainer.should_stop = GENERATION == 4

    def on_train_batch_start(self, batch, index):
        if GENERATION == 0 and self.global_step == 12:
            raise ValueError("a passing fault")
        if GENERATION in (1, 2, 3) and self.global_step == self.first:
            say(awaits_order=GENERATION)
            while not get_runtime().save_wanted:
                get_runtime().progress.pings += 1
                time.sleep(0.02)
            if GENERATION == 2:
                self.layer.weight.data.fill_(float("nan"))

    def on_save_checkpoint(self, checkpoint):
        if GENERATION == 3:
            idle()


saver = ModelCheckpoint(every_n_train_steps=10)
lightning.Trainer(
    accelerator="cpu",
    max_epochs=100,
    callbacks=[Callback(Path("ours.ckpt")), saver],
    logger=lightning.pytorch.loggers.CSVLogger("logs"),
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Model(), torch.utils.data.DataLoader(torch.randn(2000, 4), 2))
nvres.shutdown()
os._exit(0)  # On a busy machine Python takes longer to exit than the test's short hang timeout.
