"""Which device the GPU benchmarks run on: a CUDA card if there is one, and else the stand-in."""

import os

from tests.gpu import ON_STAND_IN


def choose_device(targets):
    """For the processes started from now on. Returns how to judge a figure that has a target."""
    import torch

    if torch.cuda.is_available() and not ON_STAND_IN:
        targets.note("device", "CUDA, with NCCL")
        return targets.at_most
    os.environ["TEST_DEVICE"] = "stand-in"
    targets.note("device", "the stand-in, whose figures say little about a card")

    def only_note(what, value, limit, unit=""):
        targets.note(what, f"{value:.3g}{unit} (not judged; at most {limit:g}{unit} on a card)")

    return only_note
