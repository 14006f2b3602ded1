"""How far training has come, and the random numbers that follow from it."""

import hashlib
import random
from dataclasses import dataclass

import numpy as np
import torch

from nvres import device


@dataclass(frozen=True)
class Progress:
    seed: int
    step: int = 0
    """Steps completed, which is also the number of the next one."""
    epoch: int = 0
    batches: int = 0
    """Taken from this epoch by all ranks together, so that it holds at any world size."""


def derive_seed(*parts: int | str) -> int:
    """32 bits, which is all that numpy and torch's CPU generator use."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def seed_generators(seed: int) -> None:
    """A killed rank's random state is gone, so it is derived and never saved."""
    random.seed(seed)
    np.random.seed(seed)
    # Before CUDA is in use, torch.manual_seed would queue a call and a traceback each time.
    torch.default_generator.manual_seed(seed)
    if gpu := device.initialized():
        gpu.manual_seed_all(seed)  # The model need not be on the current device.
