"""Keeps a DDP wrapper that outlives `destroy_process_group()` from deadlocking as it is freed.

Its reducer would drop the last reference to the group, and join gloo's threads while holding the
GIL, which they may be waiting for. Dropping the wrapper's own reference releases the GIL.

A cold process is usually spared, because torch's late imports happen to keep its group for ever.
A warm one has made those imports before there was a group.
"""

import sys
from typing import Any


def free_reducers_before_groups() -> None:
    wrapper: Any = sys.modules["torch.nn.parallel"].DistributedDataParallel
    if not hasattr(wrapper, "__del__"):
        wrapper.__del__ = _free_reducer


def _free_reducer(wrapper: object) -> None:
    for holder in ("logger", "reducer"):
        wrapper.__dict__.pop(holder, None)
