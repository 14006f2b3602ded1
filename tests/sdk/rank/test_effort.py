"""Which loops only poll. The rest may be getting somewhere."""

import sys
import textwrap
import threading
from concurrent.futures import Future

import pytest

from nvres.rank import effort
from nvres.rank.effort import EffortMeter


@pytest.mark.parametrize(
    ("loop", "polls"),
    [
        ("while not ready():\n    sleep(1)", True),
        ("while True:\n    if ready():\n        break\n    print('waiting')\n    sleep(1)", True),
        ("while time.monotonic() < end:\n    sleep(1)", False),
        ("while not ready():\n    tries += 1\n    sleep(1)", False),
        ("while not ready():\n    sleep(1)\n    download()", False),
        ("while not upload.done():\n    sleep(1)", False),
        ("for _ in range(9):\n    sleep(1)", False),
    ],
)
def test_a_loop_polls_if_it_only_tests_and_sleeps(tmp_path, monkeypatch, loop, polls):
    monkeypatch.setattr(effort, "_BUSY_SHARE", float("inf"))  # Other tests' threads may be busy.
    found = []

    def sleep(_):
        found.append(EffortMeter(threading.get_native_id()).measure(sys._getframe(1)))
        raise TimeoutError

    (path := tmp_path / "train.py").write_text(textwrap.dedent(loop))
    names = {"sleep": sleep, "ready": bool, "time": effort.time, "end": 1e18, "tries": 0}
    names["upload"] = Future()
    with pytest.raises(TimeoutError):
        exec(compile(path.read_text(), path, "exec"), names)
    assert found == ["polling" if polls else "unknown"]
