"""Writes a tiny language model with its tokenizer, and a data set of text, for TRL's command."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

words = ["<end>", *"abcdefg"]
tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("model")
config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
GPT2LMHeadModel(config).save_pretrained("model")
Path("data").mkdir()
rows = (json.dumps({"text": " ".join(words[1 + n % 5 :])}) for n in range(64))
Path("data/train.jsonl").write_text("\n".join(rows))
