from types import SimpleNamespace

import pytest

from nvres.launch import environment
from nvres.wire.nodes import Worker


@pytest.mark.parametrize(("visible", "left"), [(None, "0,2"), ("7, GPU-b,GPU-c", "7,GPU-c")])
def test_a_gpu_that_is_left_out_is_hidden_and_local_ranks_close_up(monkeypatch, visible, left):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    worker = Worker(1, 2, 1, 2, 0, 1, "host", 1, 0, 0, slots=(0, 2))
    found = environment.of_worker(SimpleNamespace(elastic=None), worker)
    assert (found["LOCAL_RANK"], found["LOCAL_WORLD_SIZE"]) == ("1", "2")
    assert found["CUDA_VISIBLE_DEVICES"] == left
