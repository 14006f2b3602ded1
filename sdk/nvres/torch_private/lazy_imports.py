"""The modules that torch imports only when training begins, and which take seconds."""

import importlib

_MODULES = (
    "torch",
    "torch._dynamo",  # By the first optimizer.
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
)


def import_what_training_will() -> None:
    for name in _MODULES:
        importlib.import_module(name)
