"""A loop around accelerate, with accumulation, an evaluation and a save."""

import torch
from accelerate import Accelerator

import trouble

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(4, 1)
model.register_forward_hook(trouble.disturb)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
steps = 0
while not trouble.is_over():
    for _ in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(2, 4)).sum() * 0 + 3)
            optimizer.step()
            optimizer.zero_grad()
    if (steps := steps + 1) % 3 == 0:
        with torch.no_grad():
            model.eval()(torch.randn(2, 4))
        model.train()
        accelerator.save_state("saved")
trouble.say_steps(steps)
accelerator.end_training()
