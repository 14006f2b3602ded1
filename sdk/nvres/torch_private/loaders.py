"""Looks inside a DataLoader's iterator, from any thread."""

from types import FrameType
from typing import Any

from nvres.torch_private.fallback import Feature, nothing

READING = Feature("reading a DataLoader's state", instead="A hang in a loader is explained less")


@READING.or_else(nothing)
def batches_given(iterator: Any) -> int | None:
    return int(iterator._num_yielded)


@READING.or_else(nothing)
def awaited_worker(frame: FrameType | None) -> tuple[int, int] | None:
    """The number and the process id of the worker whose batch this stack waits for."""
    while frame:
        code = frame.f_code
        if code.co_name == "_next_data" and code.co_filename.endswith("/data/dataloader.py"):
            iterator = frame.f_locals["self"]
            if not hasattr(iterator, "_workers"):
                return None  # It loads in this process.
            task = iterator._task_info.get(iterator._rcvd_idx)
            return (task[0], iterator._workers[task[0]].pid) if task else None
        frame = frame.f_back
    return None
