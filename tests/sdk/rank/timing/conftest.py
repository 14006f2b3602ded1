import pytest

from nvres import log
from nvres.rank.timing.recorder import Recorder


@pytest.fixture
def recorder():
    recorder = Recorder(start=lambda: True)
    yield recorder
    recorder.reset()


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "_warned", set())
    monkeypatch.setattr(log.log, "warning", lambda form, message: said.append(message))
    return said
