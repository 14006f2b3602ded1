import threading

import pytest

from nvres.wire.background import BackgroundCall


def test_a_call_that_is_late_can_be_waited_for_again():
    release = threading.Event()
    call = BackgroundCall(release.wait, "NVML")
    assert not call.wait(-1)
    with pytest.raises(TimeoutError, match="NVML does not answer"):
        call.result(0.001)
    release.set()
    assert call.result() is True
    assert call.wait(0)


def test_the_caller_gets_whatever_the_call_raised():
    def leave():
        raise SystemExit(3)

    with pytest.raises(SystemExit, match="3"):
        BackgroundCall(leave, "leave").result()
