"""A Runner on 23 training and 13 evaluation samples, which no world size here divides."""

import collections
import json
import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nvres
from nvres.training import Hooks, NvresError
from tests.sdk.training.helpers import first_time
from tests.support.jobs import say

SETTINGS = json.loads(sys.argv[1])


def samples(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


def build_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train_loader():
    # The last batch has 2 samples, so one of 3 ranks gets none.
    return DataLoader(samples(23), 3 // int(os.environ["WORLD_SIZE"]), shuffle=True)


def eval_loader():
    return DataLoader(samples(13), 2)


def step(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


class Meddling(Hooks):
    def on_process_start(self, context):
        self.calls = collections.Counter()

    def on_process_end(self, context):
        say(calls=self.calls, rank=context.rank, is_main=context.is_main)

    def on_batch_start(self, context):
        self.count("batch_start", context)
        where = [context.rank, context.training, context.step]
        if where in SETTINGS.get("raise_at", ()) and first_time(str(where)):
            raise ValueError("a fault")
        if where == SETTINGS.get("poison_at"):
            context.batch[0] = context.batch[0] * float("nan")

    def on_batch_end(self, context):
        self.count("batch_end", context)

    def on_epoch_start(self, context):
        self.count("epoch_start", context)

    def on_epoch_end(self, context):
        self.count("epoch_end", context)

    def on_run_start(self, context):
        self.count("run_start", context)

    def on_run_end(self, context):
        self.count("run_end", context)

    def before_update(self, context):
        self.count("update", context)

    def count(self, hook, context):
        assert "run" in hook or context.model.training == context.training
        self.calls[f"{'train' if context.training else 'eval'}/{hook}"] += 1


if __name__ == "__main__":
    runner = nvres.Runner(
        model=build_model,
        optimizer=build_optimizer,
        scheduler=build_scheduler,
        schedule_by="epoch",
        step=step,
        train_loader=train_loader,
        eval_loader=eval_loader,
        hooks=Meddling(),
        device="cpu",
        **SETTINGS.get("runner", {}),
    )
    try:
        if SETTINGS.get("trains", True):
            say(history=runner.train_and_eval(3))
        if SETTINGS.get("evaluates"):
            say(evaluation=runner.evaluate())
    except NvresError as error:
        say(error=str(error))
