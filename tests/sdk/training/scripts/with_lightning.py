"""Trains until there has been a finding and a restart. Rank 1 is slow."""

import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from nvres.training.lightning import Callback
from tests.support.jobs import say


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        time.sleep(0.25 if self.global_rank == 1 else 0.01)
        return self.layer(batch)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_start(self):
        self.first = self.global_step
        say(start=self.first, weight=self.layer.weight.sum().item())

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        done = self.global_step + 1
        say(step=done, weight=self.layer.weight.sum().item(), first=self.first)
        self.trainer.should_stop = 0 < self.first <= done - 2


lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    strategy="ddp",
    max_epochs=100,
    callbacks=[Callback(), ModelCheckpoint("saved", save_top_k=0)],
    logger=CSVLogger("logs", flush_logs_every_n_steps=1),
    enable_progress_bar=False,
).fit(Model(), torch.utils.data.DataLoader(torch.randn(2000, 4), 2), ckpt_path="last")
