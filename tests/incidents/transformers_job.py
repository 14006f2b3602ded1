"""An ordinary Transformers script that evaluates and saves. It knows nothing of nvres."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def samples(count):
    return [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (count, 64))]


torch.manual_seed(0)
config = GPT2Config(vocab_size=256, n_embd=96, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "saved",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=200,
    gradient_accumulation_steps=2,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=40,
    save_steps=40,
    save_total_limit=2,
    load_best_model_at_end=True,
    report_to=[],
)
model = GPT2LMHeadModel(config)
Trainer(model, arguments, train_dataset=samples(2000), eval_dataset=samples(2000)).train()
