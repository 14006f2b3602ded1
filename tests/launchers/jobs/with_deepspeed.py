"""A loop around DeepSpeed's engine, at the ZeRO stage that the last argument names."""

import sys

import deepspeed
import torch

import trouble

config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    # With small groups, ZeRO 3 steps torch's optimizer several times in a step.
    "zero_optimization": {"stage": int(sys.argv[-1]), "sub_group_size": 16},
    "csv_monitor": {"enabled": True, "output_path": "logs"},
}
deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
model[1].register_forward_hook(trouble.disturb)
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
while not trouble.is_over():
    for _ in range(2):
        engine.backward(engine(torch.randn(2, 4)).sum() * 0 + 3)
        engine.step()
    if engine.global_steps % 3 == 0:
        with torch.no_grad():
            engine.eval()
            engine(torch.randn(2, 4))
        engine.train()
        engine.save_checkpoint("saved", "last")
trouble.say_steps(engine.global_steps)
