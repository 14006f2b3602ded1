"""The job of bench_trainer: a Transformers script that knows nothing of nvres.

With an argument above 0 it saves that often and resumes, as it has to under plain accelerate.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Recorder(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if args.process_index == 1:
            facts = {"time": time.monotonic(), "step": state.global_step, "pid": os.getpid()}
            with Path("records").open("a") as file:
                print(json.dumps(facts), file=file)


every = int(sys.argv[1])
# accelerate's agent keeps the last attempt's keys in its store, on which a plain env:// can fail.
store = Path(f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}").absolute()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
torch.manual_seed(0)
config = GPT2Config(vocab_size=4096, n_positions=64, n_embd=256, n_layer=4, n_head=4)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(4096, (4096, 64))]
saving = {"save_steps": every, "save_total_limit": 2} if every else {"save_strategy": "no"}
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, max_steps=10**6, use_cpu=True, disable_tqdm=True, **saving
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Recorder()])
last = get_last_checkpoint("out") if every and Path("out").is_dir() else None
while last and not Path(last, "trainer_state.json").exists():  # A kill can tear the newest.
    Path(last).rename(f"torn-{os.getpid()}") if rank == 0 else time.sleep(0.1)
    last = get_last_checkpoint("out")
trainer.train(resume_from_checkpoint=last)
