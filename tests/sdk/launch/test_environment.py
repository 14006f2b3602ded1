from types import SimpleNamespace

import pytest

from nvres.launch.workers import worker_environment
from nvres.wire.nodes import Worker


@pytest.mark.parametrize(("visible", "left"), [(None, "0,2"), ("7, GPU-b,GPU-c", "7,GPU-c")])
def test_a_gpu_that_is_left_out_is_hidden_and_local_ranks_close_up(monkeypatch, visible, left):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    worker = Worker(1, 2, 1, 2, 0, 1, "host", 1, 0, 0, slots=(0, 2))
    found = worker_environment(SimpleNamespace(elastic=None), worker)
    assert (found["LOCAL_RANK"], found["LOCAL_WORLD_SIZE"]) == ("1", "2")
    assert found["CUDA_VISIBLE_DEVICES"] == left


def test_workers_track_nccl_unless_the_user_says_otherwise(nvres_run, monkeypatch):
    monkeypatch.delenv("TORCH_FR_BUFFER_SIZE", raising=False)
    script = """
import os
print("found", os.environ["TORCH_NCCL_ENABLE_TIMING"], os.environ["TORCH_FR_BUFFER_SIZE"])
"""
    run = nvres_run(script, env={"TORCH_NCCL_ENABLE_TIMING": "0"})
    assert run.wait() == 0
    assert "found 0 2000" in run.output
