"""Trains until there has been a finding and a restart. Rank 1 is slow."""

import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from nvres.training.transformers import Callback
from tests.support.jobs import say


class Reporter(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.first = state.global_step
        say(start=self.first, weight=weight())

    def on_step_end(self, args, state, control, **_):
        say(step=state.global_step, weight=weight(), first=self.first)
        control.should_training_stop = 0 < self.first <= state.global_step - 2

    def on_log(self, args, state, control, logs, **_):
        say(logged=logs)


def weight():
    return model.transformer.wpe.weight.sum().item()


config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
delay = 0.25 if os.environ["RANK"] == "1" else 0.01
model.transformer.register_forward_hook(lambda *_: time.sleep(delay))
arguments = TrainingArguments(
    "saved", use_cpu=True, ddp_backend="gloo", max_steps=10**4, disable_tqdm=True, report_to=[]
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (64, 8))]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Reporter()])
trainer.add_callback(Callback(trainer))
Path("saved").mkdir(exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint("saved"))
