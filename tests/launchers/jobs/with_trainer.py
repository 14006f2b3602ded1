"""A Transformers script that never asks to resume. The argument has TrainingArguments, as JSON.

Dropout and the collator draw random numbers. Further keys: `stream` for an IterableDataset, `lora`
for PEFT, and `endless` to train until the test says so.
"""

import json
import os
import random
import sys

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import trouble

given = json.loads(sys.argv[-1])
is_endless, is_stream = given.pop("endless", False), given.pop("stream", False)
has_lora, resumes_from = given.pop("lora", False), given.pop("resume", None)
if given.get("fsdp"):
    import fsdp_on_cpu  # noqa: F401


class Tester(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        trouble.say(start=state.global_step)

    def on_step_end(self, args, state, control, **_):
        trouble.say(step=state.global_step, rank=args.process_index)
        trouble.fail_at("callback", state.global_step)
        if is_endless or "callback" in os.environ.get("FAULTS", ""):
            control.should_training_stop |= trouble.is_over()

    def on_pre_optimizer_step(self, args, state, control, **_):
        trouble.fail_at("update", state.global_step + 1)

    def on_log(self, args, state, control, logs, **_):
        trouble.say(logged=logs)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randint(16, (999, 8), generator=torch.Generator().manual_seed(1)))


def collate(rows):
    tokens = torch.stack(rows)
    tokens[:, random.randrange(8)] = torch.randint(16, ())
    return {"input_ids": tokens, "labels": tokens}


def in_forward(module, *_):
    step = trainer.state.global_step
    trouble.fail_at(*(("forward", step + 1) if module.training else ("evaluation", step)))
    if is_endless:
        trouble.disturb()


set_seed(0)
config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
model.transformer.register_forward_hook(in_forward)
if has_lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
defaults = {"use_cpu": True, "max_steps": 10**5 if is_endless else 20, "disable_tqdm": True}
defaults |= {"per_device_train_batch_size": 2, "learning_rate": 0.01, "report_to": []}
arguments = TrainingArguments("out", remove_unused_columns=False, **defaults | given)
data = list(torch.randint(16, (32, 8)))
trainer = Trainer(
    model,
    arguments,
    collate,
    train_dataset=Stream() if is_stream else data,
    eval_dataset=data[:8],
    callbacks=[Tester()],
)
trainer.train(resume_from_checkpoint=resumes_from)
trouble.fail_at("end", 0)
trouble.say(weights=trouble.digest(model), rank=arguments.process_index)
trouble.say_steps(trainer.state.global_step)
torch.distributed.destroy_process_group()
