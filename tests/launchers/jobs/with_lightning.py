"""A Lightning script that never asks to resume. The argument has the Trainer's, as JSON.

It has dropout, batch norm, a data set that draws random numbers, and a scheduler that the
validation drives. Further keys: `workers`, `package`, `save_every`, `mesh` for the sizes of
FSDP2 and of tensor parallelism, and `endless` to train until the test says so.
"""

import importlib
import json
import os
import sys

import torch
from torch import nn

import trouble

given = json.loads(sys.argv[-1])
pl = importlib.import_module(given.pop("package", "lightning.pytorch"))
is_endless, workers = given.pop("endless", False), given.pop("workers", 0)
save_every, mesh = given.pop("save_every", None), given.pop("mesh", None)
if mesh:
    given["strategy"] = pl.strategies.ModelParallelStrategy(*mesh)


class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(4)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def configure_model(self):
        if mesh:
            from torch.distributed.fsdp import fully_shard
            from torch.distributed.tensor import Replicate, parallel

            if mesh[1] > 1:
                plan = {"0": parallel.ColwiseParallel(output_layouts=Replicate())}
                parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            for each in (self.net[0], self.net):
                fully_shard(each, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        trouble.say(start=self.global_step)

    def training_step(self, batch):
        trouble.fail_at("forward", self.global_step + 1)
        if is_endless:
            trouble.disturb()
        if "drift" in os.environ.get("FAULTS", ""):
            self.net[0].bias.data += 1
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        trouble.fail_at("update", self.global_step + 1)
        trouble.say(step=self.global_step + 1, rank=self.global_rank)
        self.trainer.should_stop |= is_endless and trouble.is_over()

    def on_train_batch_end(self, *_):
        trouble.fail_at("callback", self.global_step)
        if "callback" in os.environ.get("FAULTS", ""):
            self.trainer.strategy.barrier()

    def on_save_checkpoint(self, _):
        trouble.fail_at("save", self.global_step)

    def validation_step(self, batch):
        trouble.fail_at("evaluation", self.global_step)
        self.log("error", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "error"}}

    def on_train_end(self):
        trouble.say(weights=trouble.digest(self), rank=self.global_rank)
        trouble.say_steps(self.global_step)


def loader(size, **more):
    more |= {"num_workers": workers, "persistent_workers": workers > 0}
    return torch.utils.data.DataLoader(Noisy(torch.randn(size, 4)), 2, **more)


if __name__ == "__main__":
    pl.seed_everything(0)
    how = {"every_n_train_steps": save_every} if save_every else {"monitor": "loss"}
    defaults = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
    defaults |= {"max_epochs": 10**5 if is_endless else 3, "enable_model_summary": False}
    saver = pl.callbacks.ModelCheckpoint(**how)
    pl.Trainer(
        callbacks=[saver],
        logger=pl.loggers.CSVLogger("logs", flush_logs_every_n_steps=1),
        **defaults | given,
    ).fit(Model(), loader(32, shuffle=True), loader(8))
    if mesh:
        trouble.fail_at("end", 0)
