"""Fails when torchelastic changes what the launcher relies on."""

import os

import pytest
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousClosedError
from torch.distributed.launcher.api import LaunchConfig

from nvres.torch_private.elastic import ElasticAgent
from nvres.wire.nodes import Outcome
from tests.support.ports import free_port


def test_a_late_agent_is_turned_away_and_can_still_read_the_store(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHELASTIC_ENABLE_FILE_TIMER", "1")
    monkeypatch.setenv("TORCHELASTIC_TIMER_FILE", str(tmp_path / "timer"))
    place = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{free_port()}", "run_id": "job"}
    config = LaunchConfig(1, 1, 2, logs_specs=DefaultLogsSpecs(os.devnull), **place)
    first = ElasticAgent(config, "train.py")
    joined = first.join_round()
    assert (joined.rank, joined.size) == (0, 1)
    first.lasting_store.set("key", "value")
    first.handler.shutdown()

    late = ElasticAgent(config, "train.py")
    with pytest.raises(RendezvousClosedError):
        late.join_round()
    assert late.lasting_store.get("key") == b"value"
    assert first.start_watchdog()["TORCHELASTIC_TIMER_FILE"] == str(tmp_path / "timer")
    assert first.run_around(lambda: Outcome(True)).ok
    assert not late.run_around(lambda: Outcome(False)).ok
