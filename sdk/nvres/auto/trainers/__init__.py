"""Recognises other people's trainers, as the script imports them. One module knows each."""

import functools
import importlib
import sys

from nvres.auto.imports import after_import

_MODULE_FOR = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "accelerate.accelerator": "loops",
    "deepspeed.runtime.engine": "loops",
}


@functools.cache
def recognise(*, keep_progress: bool) -> None:
    for theirs, ours in _MODULE_FOR.items():
        after_import(theirs, functools.partial(_hook, ours, theirs, keep_progress))
    after_import("torch", functools.partial(_hook_torch, keep_progress))


def preload() -> None:
    """Imports the hooks for the trainers that are loaded, and installs none."""
    for theirs in _MODULE_FOR.keys() & sys.modules.keys():
        importlib.import_module(f"{__name__}.{_MODULE_FOR[theirs]}")


def _hook(ours: str, theirs: str, keep_progress: bool) -> None:
    importlib.import_module(f"{__name__}.{ours}").hook(theirs, keep_progress=keep_progress)


def _hook_torch(keep_progress: bool) -> None:
    from nvres.auto.trainers import common

    common.note_presence_in_each_group(keep_progress=keep_progress)
    if keep_progress:
        common.warn_if_none_trains()
